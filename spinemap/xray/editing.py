"""Manual edits of an X-ray result: moved points, edited masks, relabeled levels, and added or deleted bodies."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding, Resolution, filter_unresolved
from spinemap.core.levels import Level, Numbering, are_adjacent_levels
from spinemap.core.result import MAX_CONFIDENCE, MAX_FLAGGED_CONFIDENCE
from spinemap.spine.consistency import check_centroid_spacing, describe_count_variant
from spinemap.spine.numbering import WIDE_GAP_RATIO, compute_gap_ratios
from spinemap.xray import geometry
from spinemap.xray.bodies import build_vertebra, convert_body_to_level, get_view_class, stack_corners
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.labeling.renumbering import renumber_bodies
from spinemap.xray.model import XrayModel
from spinemap.xray.placement import interpolate_corners, locate_point
from spinemap.xray.preprocessing import convert_to_grayscale, resample_to_square_pixels
from spinemap.xray.result import XrayResult, XrayVertebra
from spinemap.xray.result_builder import build_xray_result
from spinemap.xray.sensitivity.alternatives import get_anchor_indices

INTERPOLATED_UNCERTAINTY_RATIO = 1.5  # a multiple of the uncertainty above which a corner is hidden
MOVE_TOLERANCE_PX = 0.01  # a smaller displacement is rounding error from saving a scene
MANUAL_CORNER_ERROR_WIDTHS = 0.02  # standard error of a manually placed corner along each axis
RASTERIZATION_TOLERANCE_PX = 2.0  # a smaller displacement results from rasterizing the polygon
_VARIANT_LEVELS = (Level.T13, Level.L6)  # to specify one of these is to confirm an atypical count
_TOO_FEW_BODIES_MESSAGE = "At least two vertebral bodies must remain."


def apply_point_edits(
    result: XrayResult, points_px: Mapping[str, np.ndarray], deleted_levels: Container[Level] = ()
) -> XrayResult:
    """Return `result` with its corners moved to `points_px`, and without the bodies of `deleted_levels`.

    For a body without corners, the centroid is moved instead.
    """
    points = {name: point * (1, result.options.pixel_aspect_ratio) for name, point in points_px.items()}
    original_bodies = [body for body in result.to_square_pixels().vertebrae if body.level not in deleted_levels]
    if len(original_bodies) < 2:
        raise SpineMapError(_TOO_FEW_BODIES_MESSAGE)
    moved_bodies = [_move_body(body, points) for body in original_bodies]
    unedited_levels = {
        original.level for original, moved in zip(original_bodies, moved_bodies, strict=True) if moved is original
    }
    # Moving or deleting a body resolves only the review flags about the segmentation of that body.
    review_flags = [
        flag
        for flag in result.review_flags
        if flag.resolution is not Resolution.EDIT_SEGMENTATION or unedited_levels & set(flag.levels)
    ]
    return build_xray_result(result, moved_bodies, review_flags)


def apply_mask_edits(result: XrayResult, edited_pixels_px: Mapping[Level, np.ndarray]) -> XrayResult:
    """Return `result` with corners fitted to the edited masks, given as (x, y) pixels in `edited_pixels_px`.

    A body whose mask is empty is removed.
    """
    deleted_levels = {level for level, pixels in edited_pixels_px.items() if not len(pixels)}
    refitted_levels = edited_pixels_px.keys() - deleted_levels
    points = {}
    for body in result.vertebrae:
        if body.level in refitted_levels and (polygon := body.get_polygon_px()) is not None:
            # After whitening, the body is roughly isotropic, so a corner is the extreme pixel in its direction.
            polygon_centroid = polygon.mean(axis=0)
            inverse_covariance = np.linalg.pinv(np.cov(polygon.T))
            for name, corner in body.corners_px.items():
                projections = (edited_pixels_px[body.level] - corner) @ inverse_covariance @ (corner - polygon_centroid)
                extreme_pixel = edited_pixels_px[body.level][projections.argmax()]
                if np.linalg.norm(extreme_pixel - corner) > RASTERIZATION_TOLERANCE_PX:
                    points[f"{body.level.name} {name}"] = extreme_pixel
    return apply_point_edits(result, points, deleted_levels)


def restore_body(result: XrayResult, level: Level, previous_result: XrayResult) -> XrayResult:
    """Return `result` with the deleted body of `level` and its review flags restored from `previous_result`."""
    body = previous_result.to_square_pixels().vertebrae[previous_result.levels.index(level)]
    bodies = sorted([*result.to_square_pixels().vertebrae, body], key=lambda vertebra: vertebra.level.index)
    pairs = list(pairwise(vertebra.level for vertebra in bodies))
    review_flags = [
        flag
        for flag in previous_result.review_flags
        if level in flag.levels
        and flag not in result.review_flags
        and (flag.code is not Code.GAP_WIDE or flag.levels in pairs)
    ]
    return build_xray_result(result, bodies, [*result.review_flags, *review_flags])


def relabel_body(result: XrayResult, current_level: Level, new_level: Level) -> XrayResult:
    """Return `result` with the body of `current_level` relabeled as `new_level`, and the others renumbered to match."""
    _validate_new_level(result, current_level, new_level)
    gap_ratios = _compute_gap_ratios(result.to_square_pixels().vertebrae)
    new_levels = renumber_bodies(result.levels, gap_ratios, {result.levels.index(current_level): new_level}).levels
    return _assign_levels(result, new_levels, {new_level}, _check_inferred_count(result.levels, new_levels, new_level))


def add_body(
    result: XrayResult, point_px: np.ndarray, level: Level | None = None, radiograph: sitk.Image | None = None
) -> XrayResult:
    """Return `result` with a body added at `point_px`, and the others renumbered if no level is missing there.

    Args:
        result: A result with corners.
        point_px: The centre of the body, in input pixels. If a body is there already, it is relabeled as `level`.
        level: The level of the body. By default, it is counted from the other bodies.
        radiograph: The image on which the refiner locates the corners. Without it, they are interpolated and hidden.

    Raises:
        SpineMapError: If the point is not on the spine, or if no level is available for the body.
    """
    if not result.get_corners_px():
        raise SpineMapError("A vertebral body cannot be added to a result of the hough method, which has no corners.")
    if level and level not in result.view.levels:
        raise SpineMapError(f"{level.name} cannot be added to a {result.view.name} radiograph.")
    bodies = list(result.to_square_pixels().vertebrae)
    corners = stack_corners(bodies, get_view_class(result))
    center_px = np.multiply(point_px, (1, result.options.pixel_aspect_ratio))
    index, is_new = locate_point(corners, center_px, "The point")
    if not is_new:
        if level is None:
            raise SpineMapError(f"The point lies in {result.levels[index].name}, which is already in the result.")
        return relabel_body(result, result.levels[index], level)

    centroids = np.insert([body.centre_px for body in bodies], index, center_px, axis=0)
    new_levels = _number_with_added_body(result, compute_gap_ratios(centroids), index, level)
    added_body = _build_body(result, interpolate_corners(corners, index, center_px), new_levels[index], radiograph)
    other_levels = new_levels[:index] + new_levels[index + 1 :]
    # The added body resolves the flag of the gap that it fills, whether or not the labels skipped a level there.
    filled_gap = Code.GAP_WIDE.create_finding(*result.levels[max(index - 1, 0) : index + 1])
    result = replace(result, review_flags=tuple(flag for flag in result.review_flags if flag != filled_gap))
    bodies, review_flags = _relabel_bodies(result, other_levels, is_specified=level is not None)
    for body_index, body in enumerate(bodies):
        # A landmark that becomes an ordinary body gains two corners, which the refiner can locate.
        previous_corners = result.vertebrae[other_levels.index(body.level)].corners_px
        if radiograph is not None and body.corners_px.keys() - previous_corners.keys():
            body_corners = stack_corners([body], get_view_class(result))[0]
            bodies[body_index] = replace(
                _build_body(result, body_corners, body.level, radiograph), confidence=body.confidence
            )
    confidence = 1 if level else min(MAX_CONFIDENCE, *(body.confidence for body in bodies[max(index - 1, 0) :][:2]))
    bodies = sorted([*bodies, replace(added_body, confidence=confidence)], key=lambda body: body.level.index)
    review_flags += _check_inferred_count(result.levels, new_levels, level)
    review_flags += [Code.BODY_FAINT.create_finding(added_body.level)] if added_body.hidden_corners else []
    return build_xray_result(result, bodies, review_flags)


def delete_body(result: XrayResult, level: Level, renumber: bool | None = None) -> XrayResult:
    """Return `result` without the body of `level`.

    With `renumber`, the body was a false detection, so the other bodies are renumbered to close the gap. Without it,
    `level` counts as not seen. By default, they are renumbered unless the gap has room for a body.
    """
    if level not in result.levels:
        raise SpineMapError(f"{level.name} cannot be deleted, because it is not in the result.")
    index, edited = result.levels.index(level), apply_point_edits(result, {}, {level})
    if index in (0, len(edited.levels)):
        return edited
    gap_ratios = _compute_gap_ratios(edited.to_square_pixels().vertebrae)
    if renumber is None:
        renumber = len(gap_ratios) > 1 and gap_ratios[index - 1] <= WIDE_GAP_RATIO
    if not renumber:
        return edited
    gap_ratios[index - 1] = 1
    new_levels = renumber_bodies(edited.levels, gap_ratios, {}, get_anchor_indices(edited)).levels
    obsolete_flags = [flag for flag in edited.review_flags if _is_flag_of_gap(flag, level, edited.levels[index - 1 :])]
    edited = replace(edited, review_flags=tuple(flag for flag in edited.review_flags if flag not in obsolete_flags))
    bodies, review_flags = _relabel_bodies(edited, new_levels, is_specified=False)
    return build_xray_result(edited, bodies, [*review_flags, *_check_inferred_count(result.levels, new_levels)])


def _is_flag_of_gap(flag: Finding, deleted_level: Level, levels_from_gap: Numbering) -> bool:
    """Return whether `flag` is about the spacing at `deleted_level`, between the first two of `levels_from_gap`."""
    is_spacing_flag = flag.code in (Code.GAP_WIDE, Code.GAP_NARROW)
    return is_spacing_flag and (deleted_level in flag.levels or flag.levels == levels_from_gap[:2])


def _number_with_added_body(result: XrayResult, gap_ratios: np.ndarray, index: int, level: Level | None) -> Numbering:
    """Return the levels of the bodies of `result` and of a body inserted at `index`, whose `level` may be specified."""
    levels = [*result.levels[:index], None, *result.levels[index:]]
    constraints, anchor_indices = {index: level} if level else {}, []
    if level is None:
        anchor_indices = [anchor_index + (anchor_index >= index) for anchor_index in get_anchor_indices(result)]
        # A body beyond a landmark shows that the landmark was mislabeled.
        if index == len(result.levels) and result.levels[-1] is Level.S1:
            constraints, anchor_indices = {index: Level.S1}, []
        elif index == 0 and result.levels[0] is Level.C2:
            constraints, anchor_indices = {index: Level.C2}, []
    new_levels = renumber_bodies(levels, gap_ratios, constraints, anchor_indices).levels
    if new_levels[index] not in result.view.levels or new_levels[index] in new_levels[:index]:
        raise SpineMapError(
            f"The added body would be {new_levels[index].name}, which cannot be added to this {result.view.name} "
            "radiograph. Specify its level, or correct the other labels first."
        )
    return new_levels


def _build_body(result: XrayResult, corners: np.ndarray, level: Level, radiograph: sitk.Image | None) -> XrayVertebra:
    """Return a body of `level` for `result`, with `corners` refined on `radiograph`, or hidden if there is none."""
    model, view_class = XrayModel(result.model_directory), get_view_class(result)
    corners = geometry.extrapolate_missing_corners(corners, level, view_class.facing_sign)
    uncertainties = np.full(4, INTERPOLATED_UNCERTAINTY_RATIO * model.thresholds.max_corner_uncertainty)
    if radiograph is not None:
        grayscale = resample_to_square_pixels(convert_to_grayscale(radiograph), result.options.pixel_aspect_ratio)
        (refined_corners,), (refined_uncertainties,), _ = refine_corners(grayscale, corners[None], [level], model)
        # The refiner may outline a more conspicuous neighbour instead.
        if geometry.contains_points(corners, refined_corners.mean(axis=0)):
            corners, uncertainties = refined_corners, refined_uncertainties
    return build_vertebra(level, corners, uncertainties, MAX_CONFIDENCE, view_class, model)


def _relabel_bodies(
    result: XrayResult, new_levels: Numbering, is_specified: bool
) -> tuple[list[XrayVertebra], list[Finding]]:
    """Return the bodies of `result` with `new_levels`, and its review flags. The view may exclude a level.

    If `is_specified`, the new levels are counted from one that the user chose, which resolves the numbering flags.
    """
    square_result, level_mapping = result.to_square_pixels(), dict(zip(result.levels, new_levels, strict=True))
    centroids = np.array([body.centre_px for body in square_result.vertebrae])
    spacing_flags = list(check_centroid_spacing(centroids, result.levels))
    # Relabeling resolves a gap that it closes, unless the centroid spacing also indicates that gap.
    obsolete_flags = [
        flag
        for pair in pairwise(result.levels)
        if not are_adjacent_levels(*pair)
        and are_adjacent_levels(*(level_mapping[level] for level in pair))
        and (flag := Code.GAP_WIDE.create_finding(*pair)) not in spacing_flags
    ]
    resolutions = [Resolution.SPECIFY_LEVEL, Resolution.SPECIFY_COUNT] if is_specified else []
    if describe_count_variant(result.levels) and not describe_count_variant(new_levels):
        resolutions.append(Resolution.SPECIFY_COUNT)
    review_flags = [
        flag.remap_levels(level_mapping)
        for flag in filter_unresolved(result.review_flags, *resolutions)
        if flag not in obsolete_flags
    ]
    has_gap_flag = any(flag.code in (Code.GAP_WIDE, Code.GAP_NARROW) for flag in review_flags)
    bodies = []
    for index, (body, level) in enumerate(zip(square_result.vertebrae, new_levels, strict=True)):
        if level in result.view.levels and level not in new_levels[:index]:
            confidence = MAX_FLAGGED_CONFIDENCE if has_gap_flag else MAX_CONFIDENCE
            if not is_specified:
                confidence = body.confidence if level is body.level else min(body.confidence, MAX_FLAGGED_CONFIDENCE)
            bodies.append(replace(convert_body_to_level(body, level, square_result), confidence=confidence))
    if len(bodies) < 2:
        raise SpineMapError(_TOO_FEW_BODIES_MESSAGE)
    changed_levels = [new for old, new in level_mapping.items() if new is not old]
    if changed_levels and not is_specified:
        review_flags.append(Code.RECOUNTED.create_finding(changed_levels[0], changed_levels[-1]))
    return bodies, review_flags


def _compute_gap_ratios(bodies: Sequence[XrayVertebra]) -> np.ndarray:
    return compute_gap_ratios(np.array([body.centre_px for body in bodies]))


def _check_inferred_count(
    previous_levels: Numbering, new_levels: Numbering, specified_level: Level | None = None
) -> list[Finding]:
    """Return a review flag if `new_levels` have an atypical count that `specified_level` does not confirm."""
    variant = describe_count_variant(new_levels)
    is_new_variant = variant not in ("", describe_count_variant(previous_levels))
    return [Code.COUNT_UNUSUAL.create_finding()] if is_new_variant and specified_level not in _VARIANT_LEVELS else []


def rename_bodies(result: XrayResult, level_mapping: Mapping[Level, Level]) -> XrayResult:
    """Return `result` with its bodies relabeled according to `level_mapping`; other bodies keep their levels."""
    for current_level, new_level in level_mapping.items():
        _validate_new_level(result, current_level, new_level)
    new_levels = tuple(level_mapping.get(level, level) for level in result.levels)
    for upper, lower in pairwise(new_levels):
        if upper.index >= lower.index:
            raise SpineMapError(f"The body labelled {upper.name} lies above {lower.name}. Correct the segment names.")
    return _assign_levels(result, new_levels, specified_levels=set(level_mapping.values()))


def _validate_new_level(result: XrayResult, current_level: Level, new_level: Level) -> None:
    if current_level not in result.levels or new_level not in result.view.levels:
        raise SpineMapError(
            f"{current_level.name} cannot be relabelled as {new_level.name} on this {result.view.name} radiograph."
        )


def _assign_levels(
    result: XrayResult, new_levels: Numbering, specified_levels: Container[Level], new_flags: Sequence[Finding] = ()
) -> XrayResult:
    """Return `result` with `new_levels`, of which the user chose `specified_levels`, and with `new_flags` added."""
    bodies, review_flags = _relabel_bodies(result, new_levels, is_specified=True)
    bodies = [replace(body, confidence=1) if body.level in specified_levels else body for body in bodies]
    return build_xray_result(result, bodies, [*review_flags, *new_flags])


def find_moved_levels(before: XrayResult, after: XrayResult) -> list[Level]:
    """Return the levels whose centroid or corners differ between `before` and `after`."""
    previous_points = {body.level: _stack_points(body) for body in before.vertebrae}
    return [
        body.level for body in after.vertebrae if np.abs(_stack_points(body) - previous_points[body.level]).max() > 1e-6
    ]


def _stack_points(body: XrayVertebra) -> np.ndarray:
    return np.array([body.centre_px, *body.corners_px.values()])


def has_changed_bodies(before: XrayResult, after: XrayResult) -> bool:
    """Return whether a body of `before` has been moved, relabeled or deleted in `after`."""
    return after.levels != before.levels or bool(find_moved_levels(before, after))


def _move_body(body: XrayVertebra, points_px: Mapping[str, np.ndarray]) -> XrayVertebra:
    level_name = body.level.name
    original_px = np.array(list(body.corners_px.values()) or [body.centre_px])
    keys = [f"{level_name} {corner_name}" for corner_name in body.corners_px] or [level_name]
    edited_px = np.array([points_px.get(key, point) for key, point in zip(keys, original_px, strict=True)])
    if np.abs(edited_px - original_px).max() < MOVE_TOLERANCE_PX:
        return body
    centroid = edited_px.mean(axis=0)
    # The centroids of C2 and S1 keep their position relative to their single endplate.
    if len(edited_px) == 2:
        original_endplate, edited_endplate = original_px @ (1, 1j), edited_px @ (1, 1j)
        similarity = (edited_endplate[1] - edited_endplate[0]) / (original_endplate[1] - original_endplate[0])
        moved_centroid = edited_endplate[0] + similarity * (body.centre_px @ (1, 1j) - original_endplate[0])
        centroid = np.array([moved_centroid.real, moved_centroid.imag])
    corners = dict(zip(body.corners_px, edited_px, strict=False))
    moved_corners = {
        name for name, point in corners.items() if np.abs(point - body.corners_px[name]).max() >= MOVE_TOLERANCE_PX
    }
    errors = body.corner_errors_px | dict.fromkeys(moved_corners, MANUAL_CORNER_ERROR_WIDTHS * body.width_px)
    return replace(
        body,
        centre_px=centroid,
        corners_px=corners,
        corner_errors_px=errors,
        hidden_corners=body.hidden_corners - moved_corners,
    )
