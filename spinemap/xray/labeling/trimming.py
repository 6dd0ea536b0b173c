"""Removal of the detections that are not bodies of the spine: duplicates, the dens, S2 and truncated bodies."""

import numpy as np
from PIL import Image

from spinemap.spine.numbering import compute_gap_ratios
from spinemap.xray import geometry
from spinemap.xray.detection.candidates import BodyDetections
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.assignment import get_landmark_probabilities
from spinemap.xray.model import XrayModel, XrayThresholds

LANDMARK_PROBABILITY_THRESHOLD = 0.5
MAX_OVERHANG_BODY_SIZES = 0.12  # a body that extends further beyond the image border is truncated
MAX_DUPLICATE_GAP_RATIO = 0.8  # two detections that are further apart, relative to the local spacing, are two bodies
MIN_SPACING_BODY_HEIGHTS = 0.85  # below 1, because the outlines of tilted bodies overlap in projection
MIN_DUPLICATE_TEST_BODY_COUNT = 4  # fewer bodies give no local spacing


def remove_duplicates(
    detections: BodyDetections, radiograph: Image.Image, view_class: ViewClass, model: XrayModel
) -> BodyDetections:
    """Return `detections` without one of each two consecutive detections of the same body on `radiograph`.

    Two confident detections may be two low bodies, so one is removed only if the refiner of `model` finds no room for
    both.
    """
    is_retained = np.ones(len(detections), bool)
    for index in _find_duplicate_candidates(detections):
        pair = slice(index, index + 2)
        if not is_retained[pair].all():
            continue
        scores = detections.scores[pair]
        if scores.min() >= model.thresholds.confident_body_score:
            initial_corners = geometry.reorder_corners(detections.corners[pair], view_class.facing_sign)
            corners, uncertainties, _ = refine_corners(radiograph, initial_corners, [None, None], model)
            is_visible = (uncertainties <= model.thresholds.max_corner_uncertainty).any(axis=1)
            if is_visible.all() and not are_overlapping(corners):
                continue
            scores = scores + is_visible
        is_retained[index + scores.argmin()] = False
    return detections[is_retained]


def _find_duplicate_candidates(detections: BodyDetections) -> list[int]:
    """Return the index of the upper body of each close pair that spans a level too few, the clearest case first.

    The number of levels between the detections on either side of the pair is the mean of two estimates: from the
    centroid spacing, and from the predicted levels.
    """
    if len(detections) < MIN_DUPLICATE_TEST_BODY_COUNT:
        return []
    gap_ratios = compute_gap_ratios(detections.centroids)
    predicted_levels = detections.level_probabilities @ np.arange(detections.level_probabilities.shape[1])
    deficits = {}
    for index in np.flatnonzero(gap_ratios < MAX_DUPLICATE_GAP_RATIO).tolist():
        first, last = max(index - 1, 0), min(index + 2, len(gap_ratios))
        level_span = np.mean([gap_ratios[first:last].sum(), predicted_levels[last] - predicted_levels[first]])
        deficits[index] = last - first - level_span
    return sorted((index for index in deficits if deficits[index] > 0.5), key=deficits.__getitem__, reverse=True)


def are_overlapping(corners: np.ndarray) -> bool:
    """Return whether the centroids of the two bodies with the given `corners` are too close for both to exist."""
    spacing_px = np.linalg.norm((corners[1] - corners[0]).mean(axis=0))
    height_px = np.linalg.norm(geometry.compute_inferior_vector(corners), axis=1).mean()
    return bool(spacing_px < MIN_SPACING_BODY_HEIGHTS * height_px)


def get_visible_mask(detections: BodyDetections, radiograph: Image.Image, thresholds: XrayThresholds) -> np.ndarray:
    """Return whether each of `detections` is neither truncated by the border of `radiograph` nor obscured."""
    # The extrapolated corners of C2 and S1 may lie outside the image, so their centroids are tested instead.
    is_landmark = get_landmark_probabilities(detections).max(axis=1) > LANDMARK_PROBABILITY_THRESHOLD
    points = np.where(is_landmark[:, None, None], detections.centroids[:, None], detections.corners)
    overhang_px = np.maximum(-points, points - radiograph.size).max(axis=(1, 2))
    is_complete = overhang_px < MAX_OVERHANG_BODY_SIZES * geometry.compute_body_size(detections.corners)
    return is_complete & (detections.scores >= thresholds.visible_body_score)


def find_visible_range(detections: BodyDetections, radiograph: Image.Image, thresholds: XrayThresholds) -> range:
    """Return the indices from the first to the last visible body, without the dens and without a faint S2.

    The dens or S2, if detected as a body, would shift the numbering. A confident body below the most probable S1 is
    retained, so that the numbering decides which of the two is S1.
    """
    probabilities = get_landmark_probabilities(detections)
    is_confident = detections.scores >= thresholds.confident_body_score
    is_landmark = (probabilities > LANDMARK_PROBABILITY_THRESHOLD) & is_confident[:, None]
    c2_index, s1_index = (probabilities * detections.scores[:, None] * is_landmark).argmax(axis=0)
    first_index = c2_index if is_landmark[c2_index, 0] else 0
    last_index = len(detections) - 1
    if is_landmark[s1_index, 1] and s1_index < last_index:
        last_index = s1_index + is_confident[s1_index + 1]
    if first_index >= last_index:
        first_index, last_index = 0, len(detections) - 1
    visible_mask = get_visible_mask(detections, radiograph, thresholds)
    visible_indices = first_index + np.flatnonzero(visible_mask[first_index : last_index + 1])
    return range(visible_indices[0], visible_indices[-1] + 1) if len(visible_indices) else range(0)
