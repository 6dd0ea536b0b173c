"""Classification of the view and the facing direction of a radiograph from its detected bodies."""

import numpy as np

from spinemap.xray.detection.candidates import BodyDetections
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.assignment import get_landmark_probabilities
from spinemap.xray.views import ViewName

_LATERAL_CLASSES = [ViewClass.FACING_LEFT, ViewClass.FACING_RIGHT]
# Frontal radiographs typically have a mean frontal probability near 1, and a fused cervical spine has about 0.8.
MIN_DECISIVE_FRONTAL_PROBABILITY = 0.9
MIN_LATERAL_C2_PROBABILITY = 0.4


def classify_view(detections: BodyDetections, view: ViewName | None) -> ViewClass:
    """Return the view class of a radiograph with `detections`, whose `view` the user may have specified.

    Fused or flattened bodies resemble those of a frontal view. The mandible obscures C2 on a frontal view, so a
    detected C2 overrules a frontal probability that is not decisive.
    """
    probabilities = detections.mean_view_probabilities
    frontal_probability = probabilities[ViewClass.FRONTAL] / probabilities[[*_LATERAL_CLASSES, ViewClass.FRONTAL]].sum()
    if view:
        is_frontal = view is ViewName.FRONTAL
    elif np.max(get_landmark_probabilities(detections)[:, 0]) > MIN_LATERAL_C2_PROBABILITY:
        is_frontal = frontal_probability > MIN_DECISIVE_FRONTAL_PROBABILITY
    else:
        is_frontal = frontal_probability > 0.5
    return ViewClass.FRONTAL if is_frontal else _LATERAL_CLASSES[probabilities[_LATERAL_CLASSES].argmax()]
