"""Vertebrae whose bodies are constructed from the norms, so that tests of the measurements need no voxels."""

import numpy as np

from spinemap.ct.body_shape import HEIGHT_SITES, BodyShape, CtBody
from spinemap.ct.measure.spine import measure_body_geometry
from spinemap.ct.result import CtVertebra
from spinemap.spine.fracture_grading import get_thoracolumbar_indices, load_bundled_norms

PITCH_MM = 32


def build_vertebrae(levels, height_factors=None, error_mm=0.3, has_moved_points=False, reader_grades=None):
    """Return a straight spine of normal vertebrae with the thoracic or lumbar `levels`.

    Args:
        levels: The levels, from superior to inferior.
        height_factors: The factors of the anterior, middle and posterior height, by level.
        error_mm: The standard error of each endplate.
        has_moved_points: Whether the bodies in `height_factors` count as edited.
        reader_grades: The grades that a user assigned, by level.
    """
    vertebrae, height_factors = [], height_factors or {}
    all_sizes_mm = np.exp(load_bundled_norms().log_sizes[get_thoracolumbar_indices(levels)])
    for index, (level, sizes_mm) in enumerate(zip(levels, all_sizes_mm, strict=True)):
        factors = np.interp(HEIGHT_SITES[:, 1], (0.2, 0.5, 0.8), height_factors.get(level, (1, 1, 1)))
        site_heights_mm, centre = sizes_mm[:-2] * factors, np.array([0.0, 0, -PITCH_MM * index])
        points = np.tile(centre, (2, 3, 1))
        points[..., 1] += np.array([-0.5, 0, 0.5]) * sizes_mm[-2]
        points[..., 2] += np.outer((0.5, -0.5), site_heights_mm[[0, 2, 4]])
        normals = np.array([[0.0, 0, 1]] * 2)
        shape = BodyShape(np.eye(3), points, normals, site_heights_mm, sizes_mm[-1], 2e4, np.full(2, error_mm))
        is_edited = has_moved_points and level in height_factors
        body = CtBody(shape, has_moved_points=is_edited, reader_grade=(reader_grades or {}).get(level))
        vertebrae.append(CtVertebra(level, tuple(centre), 0.6, False, False, 3e4, body))
    return vertebrae


def measure_vertebrae(vertebrae):
    """Return the measurements of `vertebrae` that need no voxels."""
    return measure_body_geometry(vertebrae, load_bundled_norms()).measurements
