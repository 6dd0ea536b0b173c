"""The alternative numberings and detections that each review flag of a radiograph makes plausible.

They are derived from the result alone, so they are the same after a run, a correction and reopening.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import STANDARD_LEVELS, Level, Numbering, are_adjacent_levels
from spinemap.xray.bodies import convert_body_to_level, get_view_class, stack_corners
from spinemap.xray.placement import interpolate_corners
from spinemap.xray.result import XrayResult, XrayVertebra
from spinemap.xray.views import FRONTAL, has_both_endplates

ADJACENT_LEVEL_STEPS = (-1, 1)
UNANCHORED_LEVEL_STEPS = (-2, -1, 1, 2)  # without a landmark, the detector's labels can be off by two levels
MISCOUNT_CODES = (Code.BODY_FAINT, Code.GAP_WIDE, Code.GAP_NARROW)  # a body may be missed or spurious at such a flag


@dataclass(frozen=True)
class LevelShift:
    """The hypothesis that the true levels of the bodies at `indices` are `step` levels more caudal."""

    indices: range
    step: int

    def apply(self, result: XrayResult) -> tuple[XrayVertebra, ...]:
        """Return the relabeled bodies of `result`, without those whose new level is occupied or not in the view."""
        spine_levels = _get_spine_levels(result.levels)
        bodies = {body.level: body for index, body in enumerate(result.vertebrae) if index not in self.indices}
        for body in result.vertebrae[self.indices.start : self.indices.stop]:
            level_index = spine_levels.index(body.level) + self.step
            if 0 <= level_index < len(spine_levels) and (level := spine_levels[level_index]) in result.view.levels:
                bodies.setdefault(level, convert_body_to_level(body, level, result))
        return tuple(bodies[level] for level in spine_levels if level in bodies)


@dataclass(frozen=True)
class SpuriousBody:
    """The hypothesis that the detection at `index` is not a vertebral body."""

    index: int

    def apply(self, result: XrayResult) -> tuple[XrayVertebra, ...]:
        """Return the other bodies of `result`."""
        return result.vertebrae[: self.index] + result.vertebrae[self.index + 1 :]


@dataclass(frozen=True)
class MisplacedBody:
    """The hypothesis that the body at `index` has the shape and the tilt that its neighbours imply."""

    index: int

    def apply(self, result: XrayResult) -> tuple[XrayVertebra, ...]:
        """Return the bodies of `result`, with interpolated corners for the misplaced one."""
        body, others = result.vertebrae[self.index], SpuriousBody(self.index).apply(result)
        neighbors, center_px = others[max(self.index - 1, 0) : self.index + 1], body.centre_px
        if len(neighbors) == 2 and all(
            are_adjacent_levels(upper.level, lower.level)
            for upper, lower in pairwise((neighbors[0], body, neighbors[1]))
        ):
            center_px = np.mean([neighbor.centre_px for neighbor in neighbors], axis=0)
        corners = interpolate_corners(stack_corners(neighbors, get_view_class(result)), 1, center_px)
        corners_px = dict(zip(result.view.corner_names, corners, strict=True))
        return *others[: self.index], replace(body, centre_px=center_px, corners_px=corners_px), *others[self.index :]


Alternative = LevelShift | SpuriousBody | MisplacedBody


def list_alternatives(result: XrayResult, flag: Finding) -> list[Alternative] | None:
    """Return the alternatives to the bodies of `result` that `flag` makes plausible.

    Return None if `flag` is not about the detection or the numbering of the bodies.
    """
    indices, all_indices = _get_flagged_indices(result, flag), range(len(result.levels))
    match flag.code:
        case Code.AXIS_NOT_SEEN | Code.ENDS_NOT_SEEN:
            return [LevelShift(all_indices, step) for step in UNANCHORED_LEVEL_STEPS]
        case Code.AXIS_UNCERTAIN | Code.NUMBERING_UNCERTAIN | Code.RECOUNTED:
            return _list_shifts(indices)
        case Code.COUNT_UNUSUAL:
            cervical_count = sum(level.is_cervical for level in result.levels)
            return _list_shifts(all_indices[cervical_count:])
        case Code.LEFT_OUT_AS_SACRUM:
            return [LevelShift(all_indices, -1)]
        case Code.GAP_WIDE:
            return _list_miscounts(result, indices)
        case Code.GAP_NARROW | Code.BODY_FAINT:
            misdetections = [alternative for index in indices for alternative in _list_misdetections(result, index)]
            return [*misdetections, *_list_miscounts(result, indices)]
        case Code.SCALE_IMPOSSIBLE:  # the lengths in mm are withheld, and no other value depends on the scale
            return []
    return None


def _get_flagged_indices(result: XrayResult, flag: Finding) -> range:
    """Return the indices of the bodies from the first to the last level of `flag`, which may have been deleted."""
    if not flag.levels:
        return range(len(result.levels))
    level_indices = [level.index for level in result.levels]
    return range(*np.searchsorted(level_indices, [flag.levels[0].index, flag.levels[-1].index + 1]).tolist())


def _list_shifts(indices: range) -> list[Alternative]:
    return [LevelShift(indices, step) for step in ADJACENT_LEVEL_STEPS if indices]


def _list_misdetections(result: XrayResult, index: int) -> list[Alternative]:
    """Return the errors of the body at `index` that leave the other labels as they are."""
    is_end = index in (0, len(result.levels) - 1)
    if not has_both_endplates(result.levels[index]):
        return [SpuriousBody(index)]
    return [MisplacedBody(index), SpuriousBody(index)] if is_end else [MisplacedBody(index)]


def _list_miscounts(result: XrayResult, flagged_indices: range) -> list[Alternative]:
    """Return the numberings that follow if a body is missed or spurious at `flagged_indices`.

    The labels shift on the side that has no anchor. Between two anchors the count is confirmed, so they shift only as
    far as another flag, where the opposite error may compensate.
    """
    body_count, anchor_indices = len(result.levels), get_anchor_indices(result)
    position = _get_miscount_position(flagged_indices)
    if not flagged_indices or position in anchor_indices or not 0 < position < body_count - 1:
        return []
    upper_anchor = max((index for index in anchor_indices if index < position), default=None)
    lower_anchor = min((index for index in anchor_indices if index > position), default=None)
    if upper_anchor is None or lower_anchor is None:
        return [
            *(_list_shifts(range(int(position) + 1)) if upper_anchor is None else ()),
            *(_list_shifts(range(int(position + 0.5), body_count)) if lower_anchor is None else ()),
        ]
    positions = [
        other_position
        for flag in result.review_flags
        if flag.code in MISCOUNT_CODES
        and upper_anchor < (other_position := _get_miscount_position(_get_flagged_indices(result, flag))) < lower_anchor
    ]
    first, last = min(positions), max(positions)
    return _list_shifts(range(int(first + 0.5), int(last) + 1)) if last - first >= 1 else []


def _get_miscount_position(flagged_indices: range) -> float:
    """Return the index of a flagged body, or the half-integer position of a flagged gap."""
    return (flagged_indices.start + flagged_indices.stop - 1) / 2


def get_anchor_indices(result: XrayResult) -> list[int]:
    """Return the indices of the bodies from which the levels are counted: landmarks and user-specified levels."""
    last_lumbar_levels = {result.levels[-1]} & {Level.L5, Level.L6} if result.view is FRONTAL else set()
    return [
        index
        for index, body in enumerate(result.vertebrae)
        if body.confidence == 1 or not has_both_endplates(body.level) or body.level in last_lumbar_levels
    ]


def _get_spine_levels(levels: Numbering) -> list[Level]:
    """Return all levels of a spine that has the vertebra counts that `levels` imply."""
    pairs = list(pairwise(levels))
    absent_levels = {Level.T12: (Level.T11, Level.L1) in pairs, Level.L5: (Level.L4, Level.S1) in pairs}
    return [level for level in Level if level in levels or (level in STANDARD_LEVELS and not absent_levels.get(level))]
