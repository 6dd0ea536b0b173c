"""Comparison of the measurements of a radiograph with those of each plausible alternative."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from spinemap.core.findings import Finding
from spinemap.core.measurements import Measurements
from spinemap.spine.sensitivity import iter_moved_names
from spinemap.xray.measure import measure_neck
from spinemap.xray.result import XrayResult
from spinemap.xray.sensitivity.alternatives import Alternative, list_alternatives

MIN_BODY_COUNT = 2  # fewer bodies cannot be measured


def update_affected_measurements(result: XrayResult) -> XrayResult:
    """Return the measured `result` with `affected_measurements` set on each review flag.

    A flag that is not about the detection or the numbering affects the measures that it names, or else all of them.
    """
    square_result = result.to_square_pixels()

    @cache
    def find_moved_names(alternative: Alternative) -> set[str]:
        bodies = alternative.apply(square_result)
        is_measurable = len(bodies) >= MIN_BODY_COUNT
        measurements = measure_neck(replace(square_result, vertebrae=bodies)) if is_measurable else None
        return set(_iter_moved_names(result.measurements, measurements))

    def assess_flag(flag: Finding) -> Finding:
        alternatives = list_alternatives(square_result, flag) if result.measurements.by_level else []
        if alternatives is None:
            names = result.measurements.get_affected_names([replace(flag, affected_measurements=None)])
        else:
            moved_names = {name for alternative in alternatives for name in find_moved_names(alternative)}
            names = tuple(name for name in result.measurements.definitions if name in moved_names)
        return replace(flag, affected_measurements=names)

    return replace(result, review_flags=tuple(map(assess_flag, result.review_flags)))


def _iter_moved_names(reported: Measurements, alternative: Measurements | None) -> Iterator[str]:
    """Yield the names of the `reported` values that `alternative` withholds, or moves beyond their uncertainty."""
    definitions = reported.definitions
    yield from iter_moved_names(reported.overall, alternative.overall if alternative else {}, definitions)
    for level, values in reported.by_level.items():
        # Every shift vacates a level at one end, so only the levels that both have are compared.
        if alternative is None or level in alternative.by_level:
            yield from iter_moved_names(values, alternative.by_level[level] if alternative else {}, definitions)
