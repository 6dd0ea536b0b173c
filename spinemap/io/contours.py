"""Tracing of a binary slice as closed polygons without nested holes."""

from collections.abc import Iterator, Sequence

import numpy as np
from contourpy import FillType, contour_generator


def iter_keyhole_polygons(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one polygon of (column, row) vertices for each connected region of the 2D `mask`.

    The edges run midway between the pixel centres inside and outside the mask. Each hole is joined to the outline by a
    channel of zero width, so the polygons have the same meaning whether a reader combines them by union or by XOR.
    """
    if not mask.any():
        return
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    padded_crop = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    regions = contour_generator(z=padded_crop, fill_type=FillType.OuterOffset).filled(0.5, 1.5)
    for vertices, offsets in zip(*regions, strict=True):
        outline, *holes = (ring[:-1] for ring in np.split(vertices, offsets[1:-1]))  # a ring repeats its first vertex
        yield _remove_collinear_vertices(_join_holes(outline, holes)) + np.array([columns[0], rows[0]]) - 1


def _join_holes(polygon: np.ndarray, holes: Sequence[np.ndarray]) -> np.ndarray:
    """Join the top vertex of each of `holes` to the next vertex above it, which is on `polygon` or an earlier hole."""
    for hole in sorted(holes, key=lambda ring: ring[:, 1].min()):
        hole_from_top = np.roll(hole, -hole[:, 1].argmin(), axis=0)
        column, row = hole_from_top[0]
        is_above = (polygon[:, 0] == column) & (polygon[:, 1] < row)
        index = np.where(is_above, polygon[:, 1], -np.inf).argmax()
        polygon = np.vstack([polygon[: index + 1], hole_from_top, hole_from_top[:1], polygon[index:]])
    return polygon


def _remove_collinear_vertices(polygon: np.ndarray) -> np.ndarray:
    outgoing_edges = np.roll(polygon, -1, axis=0) - polygon
    incoming_edges = np.roll(outgoing_edges, 1, axis=0)
    return polygon[incoming_edges[:, 0] * outgoing_edges[:, 1] != incoming_edges[:, 1] * outgoing_edges[:, 0]]
