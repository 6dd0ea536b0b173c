"""Trimming, labeling and corner refinement of a detected body sequence.

Training also uses this module, so it must not depend on SimpleITK.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level, get_standard_level
from spinemap.spine.numbering import Labeling
from spinemap.xray import geometry
from spinemap.xray.detection.candidates import BodyDetections
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.sequence import INTERPOLATED_BODY_SCORE, BodySequence, constrain_sequence, label_sequence
from spinemap.xray.labeling.trimming import are_overlapping, find_visible_range, get_visible_mask, remove_duplicates
from spinemap.xray.labeling.view_classification import classify_view
from spinemap.xray.model import XrayCalibration, XrayModel, XrayThresholds
from spinemap.xray.placement import align_with_adjacent_endplates, align_with_centerline, correct_c2_tilt
from spinemap.xray.views import ViewName, has_both_endplates

LOWEST_CERVICAL_VIEW_LEVEL = Level.T8  # a cervical radiograph extends no further caudally


@dataclass(frozen=True)
class DetectedSpine:
    """The labeled bodies on a radiograph, in craniocaudal order.

    Args:
        view_class: The view and the facing direction of the radiograph.
        detections: All detected bodies, including those whose levels the view excludes.
        labeling: The levels of all `detections`.
        body_indices: The indices in `detections` of the bodies that the view includes.
        corners: The corners for each of `body_indices`, in the order of the view. The missing corners of C2 and S1 are
            extrapolated.
        corner_uncertainties: The uncertainty of each of `corners`, in body widths.
        listheses: The `RefinedBodies.listheses` for each of `body_indices`.
        level_constraints: The user-specified levels, by index in `detections`.
    """

    view_class: ViewClass
    detections: BodyDetections
    labeling: Labeling
    body_indices: list[int]
    corners: np.ndarray
    corner_uncertainties: np.ndarray
    listheses: np.ndarray
    level_constraints: Mapping[int, Level]

    @property
    def levels(self) -> tuple[Level, ...]:
        """Return the level for each of `body_indices`."""
        return tuple(self.labeling.levels[index] for index in self.body_indices)

    @property
    def specified_mask(self) -> np.ndarray:
        """Return whether the user specified the level for each of `body_indices`."""
        return np.isin(self.body_indices, list(self.level_constraints))

    def select_bodies(self, mask: np.ndarray) -> "DetectedSpine":
        """Return a copy with those of `body_indices` for which `mask` is true."""
        return replace(
            self,
            body_indices=np.compress(mask, self.body_indices).tolist(),
            corners=self.corners[mask],
            corner_uncertainties=self.corner_uncertainties[mask],
            listheses=self.listheses[mask],
        )


def select_visible_bodies(
    detections: BodyDetections | None, radiograph: Image.Image, thresholds: XrayThresholds
) -> BodyDetections | None:
    """Return `detections` without the end bodies that are truncated or obscured.

    Return None if, by `thresholds`, the detections are not a spine, or if `radiograph` is not a spine radiograph.
    """
    if detections is None or not _is_spine(detections, thresholds):
        return None
    _, visible, _ = _split_detections(detections, radiograph, thresholds)
    return visible if len(visible) > 1 else None


def build_detected_spine(
    radiograph: Image.Image,
    detections: BodyDetections | None,
    model: XrayModel,
    *,
    view: ViewName | None = None,
    top: Level | None = None,
    level_points_px: Mapping[Level, np.ndarray] | None = None,
) -> DetectedSpine | None:
    """Label `detections` and refine their corners. Return None if they are not a spine.

    Args:
        radiograph: The upright grayscale image, with square pixels.
        detections: The body sequence that the search found on `radiograph`.
        model: The networks and thresholds.
        view: The user-specified view, or None to classify it automatically.
        top: The user-specified level of the first body.
        level_points_px: A point of `radiograph` in the body of each user-specified level.

    Raises:
        SpineMapError: If `top` and `level_points_px` contradict each other or the detections.
    """
    if detections is None or not _is_spine(detections, model.thresholds):
        return None
    view_class, level_points_px = classify_view(detections, view), level_points_px or {}
    for level in level_points_px.keys() - {*view_class.view.levels, Level.S1}:
        raise SpineMapError(f"{level.name} cannot be specified on a {view_class.view.name} radiograph.")
    detections = remove_duplicates(detections, radiograph, view_class, model)
    above, visible, below = _split_detections(detections, radiograph, model.thresholds)
    if len(visible) < 2:
        return None
    calibration = XrayCalibration.from_description(model.config, view_class is ViewClass.FRONTAL)
    sequence = label_sequence(visible, calibration.effective_sample_size)
    if top:
        # `top` refers to the first body in the unconstrained result, not to an excluded detection above it.
        if (spine := _refine_bodies(radiograph, sequence, view_class, model)) is None:
            return None
        first_index, labeling = spine.body_indices[0], sequence.labeling
        labeling = Labeling(labeling.levels[first_index:], labeling.posteriors[first_index:], ())
        above, sequence = above[:0], BodySequence(sequence.detections[first_index:], labeling)
    if top or level_points_px:
        sequence = constrain_sequence(sequence, (above, below), top, level_points_px, model.thresholds)
    return _refine_bodies(radiograph, sequence, view_class, model)


def _is_spine(detections: BodyDetections, thresholds: XrayThresholds) -> bool:
    return (
        detections.compute_spine_score(thresholds.confident_body_score) >= thresholds.min_spine_score
        and detections.mean_view_probabilities.argmax() != ViewClass.NOT_SPINE_RADIOGRAPH
    )


def _split_detections(
    detections: BodyDetections, radiograph: Image.Image, thresholds: XrayThresholds
) -> tuple[BodyDetections, BodyDetections, BodyDetections]:
    """Return the visible detections above the bodies of the spine, those bodies, and the visible detections below."""
    spine_range = find_visible_range(detections, radiograph, thresholds)
    indices = np.flatnonzero(get_visible_mask(detections, radiograph, thresholds))
    return (
        detections[indices[indices < spine_range.start]],
        detections[list(spine_range)],
        detections[indices[indices >= spine_range.stop]],
    )


def _refine_bodies(
    radiograph: Image.Image, sequence: BodySequence, view_class: ViewClass, model: XrayModel
) -> DetectedSpine | None:
    detections, labeling = sequence.detections, sequence.labeling
    body_indices = _select_body_indices(labeling, view_class, model)
    if len(body_indices) < 2:
        return None
    levels = [labeling.levels[index] for index in body_indices]
    refined = refine_corners(
        radiograph, geometry.reorder_corners(detections.corners[body_indices], view_class.facing_sign), levels, model
    )
    spine = DetectedSpine(view_class, detections, labeling, body_indices, *refined, sequence.level_constraints)
    spine = _trim_overlapping_ends(_remove_hidden_bodies(spine, model.thresholds))
    if view_class is ViewClass.FRONTAL:
        return replace(spine, corners=align_with_centerline(spine.corners, spine.levels))
    corners = correct_c2_tilt(spine.corners, spine.levels, model.c2_tilt_bias_deg)
    return replace(spine, corners=align_with_adjacent_endplates(corners, spine.levels))


def _remove_hidden_bodies(spine: DetectedSpine, thresholds: XrayThresholds) -> DetectedSpine:
    """Remove the end bodies that have neither a confident score nor visible corners, and hidden interpolated bodies.

    The detector tends to continue the sequence where the shoulders obscure the spine.
    """
    anatomical_mask = np.array([geometry.get_anatomical_corner_mask(level) for level in spine.levels])
    is_hidden_corner = spine.corner_uncertainties > thresholds.max_corner_uncertainty
    all_corners_visible = ~(is_hidden_corner & anatomical_mask).any(axis=1)
    any_corner_visible = (~is_hidden_corner & anatomical_mask).any(axis=1)
    is_landmark = ~anatomical_mask.all(axis=1)
    scores = spine.detections.scores[spine.body_indices]
    is_confident = scores >= thresholds.confident_body_score
    is_visible = all_corners_visible | (is_confident & (any_corner_visible | is_landmark))
    # S1 anchors the numbering, and typically has a lower score than the other bodies.
    is_visible[-1] |= spine.levels[-1] is Level.S1 and any_corner_visible[-1]
    # An obscured thoracic body must not cause a review flag on the cervical numbering.
    if _is_cervical_view(spine):
        is_thoracic = np.array([level.is_thoracic for level in spine.levels])
        is_obscured = is_thoracic & ~(is_confident & all_corners_visible)
        is_visible &= is_obscured.cumsum() == 0
    is_visible |= spine.specified_mask
    is_retained = (scores != INTERPOLATED_BODY_SCORE) | any_corner_visible | spine.specified_mask
    if is_visible.sum() >= 2:
        is_retained &= (is_visible.cumsum() > 0) & (is_visible[::-1].cumsum()[::-1] > 0)
    return spine.select_bodies(is_retained) if is_retained.sum() >= 2 else spine


def _trim_overlapping_ends(spine: DetectedSpine) -> DetectedSpine:
    """Remove an end body that refinement has left on its more confident neighbour, as at the border of the image."""
    scores, is_retained = spine.detections.scores[spine.body_indices], np.ones(len(spine.levels), bool)
    for end, neighbor in ((0, 1), (-1, -2)):
        is_duplicate = scores[end] < scores[neighbor] and are_overlapping(spine.corners[[end, neighbor]])
        is_retained[end] = not is_duplicate or spine.specified_mask[end] or not has_both_endplates(spine.levels[end])
    return spine.select_bodies(is_retained) if is_retained.sum() >= 2 else spine


def _is_cervical_view(spine: DetectedSpine) -> bool:
    """Return whether `spine` is lateral, starts at C2, and ends at or above `LOWEST_CERVICAL_VIEW_LEVEL`."""
    first_level, last_level = spine.levels[0], spine.levels[-1]
    return (
        spine.view_class is not ViewClass.FRONTAL
        and first_level is Level.C2
        and last_level.index <= LOWEST_CERVICAL_VIEW_LEVEL.index
    )


def _select_body_indices(labeling: Labeling, view_class: ViewClass, model: XrayModel) -> list[int]:
    supported_levels = set(model.levels) & set(view_class.view.levels)
    levels = labeling.levels
    return [
        index
        for index, level in enumerate(levels)
        if get_standard_level(level) in supported_levels and level not in levels[:index]
    ]
