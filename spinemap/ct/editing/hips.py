"""Manual placement of the centres of the femoral heads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from spinemap.core.errors import SpineMapError
from spinemap.ct.body_shape import CtBody
from spinemap.ct.editing.state import EditState
from spinemap.ct.hips import FemoralHead, Hips
from spinemap.ct.result import CtResult

HIP_LABELS = ("right hip", "left hip")
POSITION_TOLERANCE_MM = 0.05  # a smaller displacement is rounding error from saving a scene
USER_POINT_ERROR_MM = 2.0
# Both ranges include small children.
HIP_DISTANCE_RANGE_MM = (50, 280)
SPINE_DISTANCE_RANGE_MM = (40, 260)  # from the centroid of the last vertebral body


def get_hip_centers(result: CtResult) -> dict[str, np.ndarray]:
    """Return the LPS centre of each located femoral head of `result`, keyed by one of `HIP_LABELS`."""
    centers_lps_mm, last_vertebra = result.hips.centers_lps_mm, result.vertebrae[-1]
    if len(centers_lps_mm) != 1:
        return dict(zip(HIP_LABELS, centers_lps_mm, strict=False))
    is_left = (centers_lps_mm[0] - last_vertebra.centre_lps_mm) @ _get_left_axis(last_vertebra.body) > 0
    return {HIP_LABELS[int(is_left)]: centers_lps_mm[0]}


def apply_hip_centers(edit_state: EditState, points_lps_mm: Iterable[np.ndarray | Sequence[float]]) -> EditState:
    """Return `edit_state` with femoral heads at `points_lps_mm`, which are up to two points in any order.

    A head whose centre is among the points keeps its fitted sphere.
    """
    last_vertebra = edit_state.vertebrae[-1]
    left_axis = _get_left_axis(last_vertebra.body)
    points = sorted((np.asarray(point, float) for point in points_lps_mm), key=lambda point: point @ left_axis)
    if len(points) > len(HIP_LABELS):
        raise SpineMapError(f"There can be at most 2 hip centres, got {len(points)}.")
    for point in points:
        _validate_distance(
            point - last_vertebra.centroid_lps_mm, SPINE_DISTANCE_RANGE_MM, f"the body of {last_vertebra.level.name}"
        )
    if len(points) == len(HIP_LABELS):
        _validate_distance(points[1] - points[0], HIP_DISTANCE_RANGE_MM, "the other hip centre")
    heads = tuple(_find_or_create_head(edit_state.hips, point) for point in points)
    return edit_state if heads == edit_state.hips.heads else replace(edit_state, hips=Hips(heads))


def _get_left_axis(body: CtBody) -> np.ndarray:
    return body.shape.axes[:, 0] if body.shape else np.array([1.0, 0, 0])


def _validate_distance(offset_mm: np.ndarray, range_mm: tuple[int, int], reference_name: str) -> None:
    distance_mm = np.linalg.norm(offset_mm)
    if not range_mm[0] <= distance_mm <= range_mm[1]:
        raise SpineMapError(
            f"A hip centre must lie {range_mm[0]} to {range_mm[1]} mm from {reference_name}, got {distance_mm:.0f} mm."
        )


def _find_or_create_head(hips: Hips, center_lps_mm: np.ndarray) -> FemoralHead:
    for head in hips.heads:
        if np.linalg.norm(center_lps_mm - head.center_lps_mm) <= POSITION_TOLERANCE_MM:
            return head
    return FemoralHead(tuple(center_lps_mm.tolist()), USER_POINT_ERROR_MM)
