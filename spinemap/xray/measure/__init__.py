"""Angles and distances from the body corners on a radiograph, as defined in `core/measure_definitions/`."""

from dataclasses import replace

from spinemap.core.measurements import Measurements
from spinemap.core.types import Modality
from spinemap.xray.measure.frontal import measure_frontal
from spinemap.xray.measure.lateral import measure_lateral
from spinemap.xray.result import XrayResult
from spinemap.xray.views import FRONTAL


def update_measurements(result: XrayResult) -> XrayResult:
    """Return `result` with its measurements recomputed from its current corners."""
    return replace(result, measurements=measure_neck(result))


def measure_neck(result: XrayResult) -> Measurements:
    """Compute the measurements of a radiograph of any part of the spine.

    Args:
        result: The result of `localize_xray`. The Hough method provides no corners, and therefore no measurements.
    """
    if not result.get_corners_px():
        return Measurements(Modality.XRAY)
    result = result.to_square_pixels()
    return measure_frontal(result) if result.view is FRONTAL else measure_lateral(result)
