"""Geometry along a sequence of bodies: the position of a point, and the pose of a body that its neighbours imply."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level, Numbering, are_adjacent_levels
from spinemap.xray import geometry
from spinemap.xray.views import INFERIOR_CORNERS

SPACING_WINDOW_GAP_COUNT = 3  # the local centroid spacing is the median of this many gaps on either side of a body
MAX_SPACING_BODY_HEIGHTS = 1.7  # a larger centroid spacing contains a missed body
# The middle of a disc is half a spacing from a centroid. A point that is further from every centroid is in a new body.
MIN_NEW_BODY_OFFSET_SPACINGS = 0.62
MAX_NEW_BODY_OFFSET_SPACINGS = 4.5  # the levels cannot be counted across a longer gap
MAX_LATERAL_OFFSET_WIDTHS = 0.75  # from the axis of the nearest body, whose wall is at 0.5
LATERAL_OFFSET_WIDTHS_PER_SPACING = 0.35  # the additional tolerance for the curvature of the spine
# The weight of the centerline in the tilt of a body on a frontal view. It was chosen on the calibration radiographs,
# where a higher weight raises the error of single tilts.
CENTERLINE_TILT_WEIGHT = 0.25
# The weight of the adjacent endplates in the tilt of a thoracic body on a lateral view. On the training radiographs it
# lowers the error of the thoracic slopes by 10%, and would raise that of the lumbar slopes.
ADJACENT_ENDPLATE_TILT_WEIGHT = 0.35


class SpinePosition(NamedTuple):
    """The body at `body_index`, or if `is_new`, the `body_index` at which a body must be inserted."""

    body_index: int
    is_new: bool


def locate_point(corners: np.ndarray, point_px: np.ndarray, point_name: str) -> SpinePosition:
    """Return the position of `point_px` along the two or more bodies with the given `corners`.

    Raises:
        SpineMapError: If the point is not on the spine. The message starts with `point_name`.
    """
    offsets_px = point_px - corners.mean(axis=1)
    index = int(np.linalg.norm(offsets_px, axis=1).argmin())
    inferior = geometry.compute_inferior_vector(corners[index])
    inferior = inferior / np.linalg.norm(inferior)
    axial_offset = offsets_px[index] @ inferior / estimate_spacing_px(corners, index)
    lateral_offset = abs(offsets_px[index] @ geometry.rotate_90_degrees(inferior))
    is_new = bool(abs(axial_offset) > MIN_NEW_BODY_OFFSET_SPACINGS)
    max_lateral_offset = MAX_LATERAL_OFFSET_WIDTHS + is_new * LATERAL_OFFSET_WIDTHS_PER_SPACING * abs(axial_offset)
    if not lateral_offset <= max_lateral_offset * geometry.compute_body_width(corners[index]):
        raise SpineMapError(f"{point_name} lies beside the detected spine. Give the centre of a vertebral body.")
    if abs(axial_offset) > MAX_NEW_BODY_OFFSET_SPACINGS:
        raise SpineMapError(
            f"{point_name} lies about {abs(axial_offset):.0f} levels from the nearest detected vertebral body, which "
            "is too far to count the levels. Give a vertebral body nearer to the detected spine."
        )
    return SpinePosition(index + int(is_new and axial_offset > 0), is_new)


def estimate_spacing_px(corners: np.ndarray, index: int) -> float:
    """Return the typical centroid spacing near the body at `index` of `corners`, disregarding missed bodies."""
    nearby = corners[max(index - SPACING_WINDOW_GAP_COUNT, 0) : index + SPACING_WINDOW_GAP_COUNT + 1]
    spacings_px = np.linalg.norm(np.diff(nearby.mean(axis=1), axis=0), axis=1)
    heights_px = np.linalg.norm(geometry.compute_inferior_vector(nearby), axis=1)
    return float(min(np.median(spacings_px), MAX_SPACING_BODY_HEIGHTS * heights_px.max()))


def interpolate_corners(corners: np.ndarray, index: int, center_px: np.ndarray) -> np.ndarray:
    """Return the corners of a body at `center_px` that is inserted before `index` of `corners`.

    Its shape is the mean shape of the adjacent bodies, weighted by their inverse distances.
    """
    neighbors = corners[max(index - 1, 0) : index + 1]
    centroids = neighbors.mean(axis=1)
    weights = 1 / (np.linalg.norm(centroids - center_px, axis=1) + 1e-6)
    return center_px + np.average(neighbors - centroids[:, None], axis=0, weights=weights)


def align_with_centerline(corners: np.ndarray, levels: Numbering) -> np.ndarray:
    """Return the frontal `corners` with each body rotated towards the normal of the line between its two neighbours.

    That line is a second estimate of the tilt, whose error is independent of the corners of the body. A body that lacks
    an adjacent one of `levels` on either side is unchanged.
    """
    centroids, rotations_rad = corners.mean(axis=1), np.zeros(len(corners))
    for index in _find_interior_indices(levels):
        normal = geometry.rotate_90_degrees(centroids[index + 1] - centroids[index - 1]) @ (1, 1j)
        rotations_rad[index] = np.angle(normal / (geometry.compute_anterior_vector(corners[index]) @ (1, 1j)))
    return _rotate_bodies(corners, CENTERLINE_TILT_WEIGHT * rotations_rad)


def align_with_adjacent_endplates(corners: np.ndarray, levels: Numbering) -> np.ndarray:
    """Return the lateral `corners` with each thoracic body rotated towards the endplates across its two discs.

    Thoracic discs are nearly parallel, so these endplates give a second estimate of the tilt. A rigid rotation
    preserves any wedging of the body. A body that lacks an adjacent one of `levels` on either side is unchanged.
    """
    points, rotations_rad = corners @ (1, 1j), np.zeros(len(corners))
    superior_vectors, inferior_vectors = points[:, 0] - points[:, 1], points[:, 3] - points[:, 2]
    disc_angles_rad = np.angle(superior_vectors[1:] / inferior_vectors[:-1])
    for index in _find_interior_indices(levels):
        if levels[index].is_thoracic:
            rotations_rad[index] = (disc_angles_rad[index] - disc_angles_rad[index - 1]) / 2
    return _rotate_bodies(corners, ADJACENT_ENDPLATE_TILT_WEIGHT * rotations_rad)


def correct_c2_tilt(corners: np.ndarray, levels: Numbering, bias_deg: float) -> np.ndarray:
    """Return the lateral `corners` with `bias_deg` subtracted from the slope of C2, if `levels` start with it.

    The slope is positive if the anterior end is lower. The midpoint of the inferior endplate is unchanged.
    """
    if levels[0] is not Level.C2:
        return corners
    midpoint = corners[0, INFERIOR_CORNERS].mean(axis=0)
    rotation = geometry.build_rotation_matrix(-geometry.compute_facing_sign(corners) * np.radians(bias_deg))
    return np.concatenate([midpoint + (corners[:1] - midpoint) @ rotation.T, corners[1:]])


def _find_interior_indices(levels: Numbering) -> list[int]:
    """Return the indices of the `levels` that have an anatomically adjacent level on both sides."""
    is_adjacent = [are_adjacent_levels(*pair) for pair in pairwise(levels)]
    return [index for index, pair in enumerate(pairwise(is_adjacent), start=1) if all(pair)]


def _rotate_bodies(corners: np.ndarray, angles_rad: np.ndarray) -> np.ndarray:
    """Return `corners` with each body rotated about its centroid by the corresponding one of `angles_rad`."""
    centroids = corners.mean(axis=1, keepdims=True)
    rotations = np.array([geometry.build_rotation_matrix(angle_rad).T for angle_rad in angles_rad])
    return centroids + (corners - centroids) @ rotations
