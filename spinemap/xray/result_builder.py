"""The last step of every run, edit and reopening of an X-ray result: regions, consistency checks and measurements."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Numbering, are_adjacent_levels
from spinemap.xray.geometry import assign_regions
from spinemap.xray.measure import update_measurements
from spinemap.xray.result import XrayResult, XrayVertebra
from spinemap.xray.sensitivity.assessment import update_affected_measurements


def build_xray_result(
    previous_result: XrayResult, bodies: Sequence[XrayVertebra], review_flags: Iterable[Finding]
) -> XrayResult:
    """Return a checked and measured result that consists of `bodies`.

    Args:
        previous_result: The result before the edit, or for a run, a result without bodies. It provides the view, the
            options and all other fields.
        bodies: The labeled bodies in craniocaudal order, in square pixels.
        review_flags: The flags from the detection, or those that the edit leaves unresolved.
    """
    aspect_ratio, levels = previous_result.options.pixel_aspect_ratio, tuple(body.level for body in bodies)
    vertebrae = tuple(body.scale_y(1 / aspect_ratio) for body in assign_regions(list(bodies)))
    updated_flags = _update_gap_flags(review_flags, previous_result.levels, levels)
    result = update_measurements(replace(previous_result, vertebrae=vertebrae, review_flags=updated_flags))
    return update_affected_measurements(result)


def _update_gap_flags(
    review_flags: Iterable[Finding], previous_levels: Numbering, levels: Numbering
) -> tuple[Finding, ...]:
    """Flag each new gap in `levels`, and drop the gap flags of two levels that are no longer consecutive bodies.

    A gap that `previous_levels` already has is not flagged again, because the user may have resolved it.
    """
    previous_pairs, pairs = list(pairwise(previous_levels)), list(pairwise(levels))
    obsolete_flags = [Code.GAP_WIDE.create_finding(*pair) for pair in previous_pairs if pair not in pairs]
    retained_flags = [flag for flag in review_flags if flag not in obsolete_flags]
    gap_flags = [
        Code.GAP_WIDE.create_finding(*pair)
        for pair in pairs
        if pair not in previous_pairs and not are_adjacent_levels(*pair)
    ]
    return (*retained_flags, *(flag for flag in gap_flags if flag not in retained_flags))
