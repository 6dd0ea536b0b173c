"""The region of a scan that the pipeline needs: the spine and the adjacent anatomy."""

import numpy as np
import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.geometry import BoundingBox
from spinemap.core.levels import STANDARD_LEVELS, Level
from spinemap.core.types import ignore_progress
from spinemap.ct.model import CtModel
from spinemap.ct.segmentation.inference import extract_spine_points, run_locator
from spinemap.ct.segmentation.pose_search import MIN_MEAN_LEVEL_PROBABILITY

# Covers the aorta, the ribs, the femoral heads, and the anatomy from which the locator infers the level.
IN_PLANE_CROP_MARGIN_MM = 100
SUPERIOR_CROP_MARGIN_MM = 80  # covers the skull base
INFERIOR_CROP_MARGIN_MM = 160  # covers the whole sacrum
BAND_HEIGHT_MM = 20  # about one vertebra
MIN_BAND_LEVEL_PROBABILITY = 0.2  # a femur may be detected as spine, but its top level probability is about 0.1
CRANIAL_END_LEVELS = (Level.C1, Level.C2, Level.C3)
CAUDAL_END_LEVELS = (Level.L4, Level.L5, Level.S1)


def find_spine_bounding_box(scan: sitk.Image, model: CtModel) -> BoundingBox | None:
    """Return a box with wide margins around the spine in `scan`, or None if the locator of `model` is unsure.

    Where the detected spine stops short of its anatomical end, the box extends beyond the scan, because the locator may
    have missed vertebrae there.
    """
    locator_prediction = run_locator(scan, model, ignore_progress)
    try:
        points_lps_mm = extract_spine_points(locator_prediction)
    except SpineMapError:  # the pipeline will try other poses on the uncropped scan
        return None
    band_indices = points_lps_mm[:, 2] // BAND_HEIGHT_MM
    bands = np.unique(band_indices)
    level_probabilities = np.array(
        [locator_prediction.get_level_probabilities(points_lps_mm[band_indices == band]) for band in bands]
    )
    has_level = level_probabilities.max(axis=1) > MIN_BAND_LEVEL_PROBABILITY
    if not has_level.any() or level_probabilities[has_level].max(axis=1).mean() < MIN_MEAN_LEVEL_PROBABILITY:
        return None
    caudal_level, cranial_level = (
        STANDARD_LEVELS[level_index] for level_index in level_probabilities[has_level][[0, -1]].argmax(axis=1)
    )
    length_mm = BoundingBox.from_image(scan).size_mm[2]
    inferior_margin_mm = INFERIOR_CROP_MARGIN_MM if caudal_level in CAUDAL_END_LEVELS else length_mm
    superior_margin_mm = SUPERIOR_CROP_MARGIN_MM if cranial_level in CRANIAL_END_LEVELS else length_mm
    spine_box = BoundingBox.from_points(points_lps_mm[np.isin(band_indices, bands[has_level])])
    return BoundingBox(
        spine_box.min_lps_mm - (IN_PLANE_CROP_MARGIN_MM, IN_PLANE_CROP_MARGIN_MM, inferior_margin_mm),
        spine_box.max_lps_mm + np.array([IN_PLANE_CROP_MARGIN_MM, IN_PLANE_CROP_MARGIN_MM, superior_margin_mm]),
    )
