"""Input and output specifications of the X-ray networks, which are stored in model.json for inference."""

from spinemap.core.levels import STANDARD_LEVELS
from spinemap.models.specs import XrayNetworkSpec
from spinemap.xray import model
from spinemap.xray.geometry import ViewClass

DETECTOR_LEVELS = STANDARD_LEVELS[1:]  # the atlas has no body
# The channels are a centroid logit, a logit per level plus one for any lower level, the offset of each corner
# (clockwise from the top left of the image), and a logit per view class.
DETECTOR_SPEC = XrayNetworkSpec(
    name=model.DETECTOR,
    input_size_multiple=32,
    output_stride=4,
    output_channels={"heat": 1, "level": len(DETECTOR_LEVELS) + 1, "offsets": 8, "look": len(ViewClass)},
    level_names=tuple(level.name for level in DETECTOR_LEVELS),
    body_width_px=22,
)
# The input is one body, upright and facing right. The output per corner is x, y and an uncertainty: half the output
# stride plus the predicted error. The listhesis channels are a heatmap for each superior corner of the body below, a
# correction for the inclination of its posterior wall, and the error.
REFINER_SPEC = XrayNetworkSpec(
    name=model.REFINER,
    input_size_multiple=16,
    output_stride=4,
    output_channels={"corners": 4, "errors": 4, "listhesis": 4},
    body_width_px=44,
    crop_size_px=96,
)
# The input is the pelvis, upright and facing right. The output per femoral head is that of the refiner per corner.
HIP_LOCATOR_SPEC = XrayNetworkSpec(
    name=model.HIP_LOCATOR,
    input_size_multiple=8,
    output_stride=4,
    output_channels={"centres": 2, "errors": 2},
    body_width_px=13,
    crop_size_px=96,
)
