"""Edits of an X-ray result that leave its bodies unchanged: the hip centres and the chosen angles."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spinemap.core.chosen_angles import AngleArgument, normalize_chosen_angles
from spinemap.core.errors import SpineMapError
from spinemap.xray.measure import update_measurements
from spinemap.xray.result import HIP_LABELS, HipCentres, XrayResult
from spinemap.xray.result_builder import build_xray_result
from spinemap.xray.user_points import HipArgument, parse_hip_centres
from spinemap.xray.views import LATERAL

HIP_MOVE_TOLERANCE_PX = 0.02  # a smaller displacement is rounding error from result.json or from a saved scene


def set_hip_centres(result: XrayResult, hip_centres: HipArgument) -> XrayResult:
    """Return `result` with the user's `hip_centres`, in pixels of the input image. An empty sequence removes them."""
    points = parse_hip_centres(hip_centres, result.size_px)
    if points and (result.view is not LATERAL or not result.get_corners_px()):
        raise SpineMapError("Hip centres require a lateral radiograph that was measured with the network method.")
    return _rebuild_result(replace(result, hips=HipCentres(points)))


def confirm_hip_centres(result: XrayResult) -> XrayResult:
    """Return `result` with its proposed hip centres confirmed where they are."""
    return update_measurements(replace(result, hips=replace(result.hips, is_proposed=False)))


def apply_hip_edits(result: XrayResult, points_px: Mapping[str, np.ndarray]) -> XrayResult:
    """Return `result` with the hip centres that `points_px` holds under `HIP_LABELS`; other labels are ignored.

    Moving, adding or deleting a centre confirms those that remain. If none has changed, `result` itself is returned.
    """
    points = [points_px[label] for label in HIP_LABELS if label in points_px]
    stored_points = result.hips.points_px
    if len(points) == len(stored_points) and np.allclose(points, stored_points, rtol=0, atol=HIP_MOVE_TOLERANCE_PX):
        return result
    return set_hip_centres(result, points)


def set_chosen_angles(result: XrayResult, angles: AngleArgument) -> XrayResult:
    """Return `result` with `angles`, such as `["T5:T12"]`, in place of its chosen angles."""
    return _rebuild_result(replace(result, options=replace(result.options, angles=normalize_chosen_angles(angles))))


def _rebuild_result(result: XrayResult) -> XrayResult:
    """Measure `result` again, and reassess which measurements its review flags affect."""
    return build_xray_result(result, result.to_square_pixels().vertebrae, result.review_flags)
