"""The default X-ray method: detect the spine, refine the corners of each body, and raise review flags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from PIL import Image

from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level, are_adjacent_levels
from spinemap.xray.bodies import build_vertebra
from spinemap.xray.detection.search import SearchResult, apply_rotation, search_orientations, undo_rotation
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.quality import assess_labeling
from spinemap.xray.labeling.spine import build_detected_spine
from spinemap.xray.model import XrayCalibration, XrayModel
from spinemap.xray.result import ListhesisEstimate, XrayOptions, XrayVertebra

NO_SPINE_MESSAGE = "No spine found. Is this a frontal or a lateral radiograph of the spine?"


@dataclass(frozen=True)
class DetectionOutput:
    """The output of a detection method.

    Args:
        bodies: The labeled vertebral bodies in craniocaudal order.
        view_class: The view and the facing direction of the radiograph.
        review_flags: The warnings about the detection and the labeling.
        rotation_count: The number of anticlockwise 90-degree rotations that were applied before detection.
    """

    bodies: list[XrayVertebra]
    view_class: ViewClass
    review_flags: list[Finding]
    rotation_count: int = 0

    def to_input_orientation(self, radiograph: Image.Image) -> "DetectionOutput":
        """Return a copy with all points in the coordinates of the unrotated `radiograph`."""
        bodies = [
            body.transform_points(lambda points: undo_rotation(points, self.rotation_count, radiograph.size))
            for body in self.bodies
        ]
        return replace(self, bodies=bodies, rotation_count=0) if self.rotation_count else self


def detect_with_network(
    radiograph: Image.Image,
    model: XrayModel,
    options: XrayOptions,
    level_points_px: Mapping[Level, np.ndarray] | None = None,
) -> DetectionOutput:
    """Detect and label the bodies on a grayscale `radiograph` with square pixels, using `model` and `options`.

    `level_points_px` holds a point of `radiograph` in the body of each level that the user specified.
    """
    search_result = search_orientations(radiograph, model)
    spine = build_detected_spine(
        search_result.search.radiograph,
        search_result.detections,
        model,
        view=options.view,
        top=Level[options.top] if options.top else None,
        level_points_px={
            level: apply_rotation(np.asarray(point_px, float), search_result.rotation_count, radiograph.size)
            for level, point_px in (level_points_px or {}).items()
        },
    )
    if spine is None:
        raise SpineMapError(NO_SPINE_MESSAGE)
    confidences, review_flags = assess_labeling(spine, model.thresholds)
    bodies = [
        build_vertebra(level, corners, uncertainties, float(confidence), spine.view_class, model)
        for level, corners, uncertainties, confidence in zip(
            spine.levels, spine.corners, spine.corner_uncertainties, confidences, strict=True
        )
    ]
    return DetectionOutput(
        bodies if spine.view_class is ViewClass.FRONTAL else _attach_listheses(bodies, spine.listheses, model),
        spine.view_class,
        [*_check_second_spine(search_result, radiograph), *review_flags],
        search_result.rotation_count,
    )


def _attach_listheses(bodies: list[XrayVertebra], listheses: np.ndarray, model: XrayModel) -> list[XrayVertebra]:
    """Return the lateral `bodies` with their `listheses`, calibrated for `model`, where the next level is detected."""
    error_scale = XrayCalibration.from_description(model.config, is_frontal=False).listhesis_error_scale
    updated_bodies = list(bodies)
    for index, (upper, lower) in enumerate(pairwise(bodies)):
        fraction, error = listheses[index].tolist()
        if np.isfinite(fraction) and are_adjacent_levels(upper.level, lower.level):
            estimate = ListhesisEstimate(fraction, error_scale * error, upper.compute_corner_offset(lower))
            updated_bodies[index] = replace(upper, listhesis=estimate)
    return updated_bodies


def _check_second_spine(search_result: SearchResult, radiograph: Image.Image) -> Iterator[Finding]:
    assert search_result.detections
    if second_spine := search_result.search.find_second_spine(search_result.detections):
        centroids = np.array([sequence.centroids.mean(axis=0) for sequence in (second_spine, search_result.detections)])
        ((delta_x, delta_y),) = np.diff(undo_rotation(centroids, search_result.rotation_count, radiograph.size), axis=0)
        horizontal_side, vertical_side = "right" if delta_x > 0 else "left", "bottom" if delta_y > 0 else "top"
        yield Code.TWO_SPINES.create_finding(
            where=f"at the {horizontal_side if abs(delta_x) > abs(delta_y) else vertical_side}"
        )
