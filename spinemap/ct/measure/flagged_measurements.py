"""The measurements that each finding of a CT result could move beyond their uncertainty."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from spinemap.core.chosen_angles import parse_chosen_angles
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measure_definitions import MeasureScope
from spinemap.core.measurements import Measurements, MeasurementValues, get_withheld_findings
from spinemap.ct.canal_section import CANAL_NAMES
from spinemap.ct.measure import density
from spinemap.ct.measure.alternatives import SEGMENTATION_CODES, Alternative, list_alternatives
from spinemap.ct.measure.angles import AXIAL_ROTATION
from spinemap.ct.measure.endplates import DISC_NAMES
from spinemap.ct.measure.fractures import CRUSH_RATIO, FRACTURE_TYPE, GRADE_NAMES, WEDGE_RATIO, is_fractured
from spinemap.ct.measure.listhesis import MEYERDING_GRADE, SLIP
from spinemap.ct.measure.spine import HEIGHT_NAMES, measure_body_geometry
from spinemap.ct.result import CtResult
from spinemap.spine.fracture_grading import CLASSIC_GRADE_KEY, GENANT_GRADE_KEY, HEIGHT_LOSS_KEY, load_bundled_norms
from spinemap.spine.sensitivity import iter_moved_names

# The level whose attenuation summarises a scan, in order of preference. Published thresholds refer to L1, and the
# nearest levels differ least from L1.
DENSITY_LEVELS = Level.L1, Level.T12, Level.L2, Level.T11, Level.L3, Level.T10, Level.L4
_ROI_NAMES = (*density.DENSITY_NAMES, density.BMD)
_ATTENUATION_NAMES = tuple(name for name in _ROI_NAMES if name != "trabecular_region_ml")
_LATERALITY_NAMES = (AXIAL_ROTATION, "left_pedicle_mm", "right_pedicle_mm")
_POSTERIOR_WALL_NAMES = (
    *CANAL_NAMES,
    *(HEIGHT_NAMES[-1], WEDGE_RATIO, "biconcave_ratio", CRUSH_RATIO, SLIP, MEYERDING_GRADE),
    *(HEIGHT_LOSS_KEY, GENANT_GRADE_KEY, CLASSIC_GRADE_KEY, FRACTURE_TYPE, "volume_ml", "body_volume_ml"),
)
_NAMES_BY_CODE: dict[Code, tuple[str, ...]] = {
    Code.GRADE_UNCERTAIN: (GENANT_GRADE_KEY, FRACTURE_TYPE),
    Code.DENSITY_UNLIKE_NEIGHBOURS: _ATTENUATION_NAMES,
    Code.NOT_HOUNSFIELD: (*_ATTENUATION_NAMES, "aorta_hu", "contrast"),
    Code.CANAL_CONTRAST: _POSTERIOR_WALL_NAMES,
    # All planes are derived from the spine, so a wrong header matters only if it mirrors the patient.
    Code.LIES_ON_SIDE: _LATERALITY_NAMES,
    Code.TRANSFORMS_DIFFER: _LATERALITY_NAMES,
}
_INVALID_INPUT_CODES = (Code.SPACING_IMPOSSIBLE, Code.DISCS_FILLED)


def update_affected_measurements(result: CtResult) -> CtResult:
    """Return the newly measured `result` with `affected_measurements` computed for every finding."""
    measurements = result.measurements
    moved_names_cache: dict[Alternative, set[str]] = {}

    def assess_warning(warning: Finding) -> Finding:
        return _set_affected_names(warning, _find_warning_names(result, warning, moved_names_cache), measurements)

    # Equal reasons are merged across levels, so they must affect the same names.
    names_by_code: dict[Code, set[str]] = defaultdict(set)
    for reason in measurements.findings[len(measurements.value_warnings) :]:
        names_by_code[reason.code].update(_iter_withheld_names(measurements, reason) if reason.needs_review else ())

    def assess_reasons(values: MeasurementValues) -> MeasurementValues:
        return values | {
            name: _set_affected_names(reason, names_by_code[reason.code], measurements)
            for name, reason in get_withheld_findings(values).items()
        }

    assessed_measurements = replace(
        measurements,
        by_level={level: assess_reasons(values) for level, values in measurements.by_level.items()},
        overall=assess_reasons(measurements.overall),
        value_warnings=tuple(map(assess_warning, measurements.value_warnings)),
    )
    review_flags = tuple(map(assess_warning, result.review_flags))
    return replace(result, measurements=assessed_measurements, review_flags=review_flags)


def _set_affected_names(finding: Finding, names: Collection[str], measurements: Measurements) -> Finding:
    ordered_names = tuple(name for name in measurements.definitions if name in names) if names else ()
    return replace(finding, affected_measurements=ordered_names)


def _find_warning_names(result: CtResult, warning: Finding, cache: dict[Alternative, set[str]]) -> set[str]:
    """Return the reported names that `warning` affects. `cache` holds the names that each alternative moves."""
    measurements = result.measurements
    if warning.code in _NAMES_BY_CODE:
        return _get_reported_names_at_any_level(measurements).intersection(_NAMES_BY_CODE[warning.code])
    if not warning.needs_review:
        return set(warning.measurements)
    alternatives = list_alternatives(result, warning)
    if alternatives is None:
        return set(measurements.get_affected_names([replace(warning, affected_measurements=None)]))
    names: set[str] = set()
    for alternative in alternatives:
        if alternative not in cache:
            cache[alternative] = set(_iter_alternative_names(result, alternative))
        names |= cache[alternative]
    for level in warning.levels if warning.code in SEGMENTATION_CODES else ():
        level_names = _get_reported_names(measurements.by_level.get(level, {}))
        names |= _select_relevant_names(level_names, level, measurements)
    return names


def _iter_withheld_names(measurements: Measurements, reason: Finding) -> Iterator[str]:
    """Yield the names of the values that `reason` withholds, and that a correction could supply."""
    if reason.code in _INVALID_INPUT_CODES:
        names = {name for values in (measurements.overall, *measurements.by_level.values()) for name in values}
        yield from (name for name in names if measurements.definitions[name].scope is not MeasureScope.IMAGE)
    elif reason.measurements[0] in measurements.overall:
        yield from reason.measurements
    else:
        for level in reason.levels:
            yield from _select_relevant_names(set(reason.measurements), level, measurements)
            if reason.code is Code.SHAPE_IMPOSSIBLE:  # the angles that end at this body
                overall_reasons = get_withheld_findings(measurements.overall)
                yield from (name for name, overall_reason in overall_reasons.items() if level in overall_reason.levels)


def _select_relevant_names(names: set[str], level: Level, measurements: Measurements) -> set[str]:
    """Return `names` without the measures for which the value at `level` cannot enter the summary of the scan."""
    summary_level = _find_density_level(measurements.by_level)
    if summary_level and level not in DENSITY_LEVELS[: DENSITY_LEVELS.index(summary_level) + 1]:
        names = names.difference(_ROI_NAMES)
    return names.difference(GRADE_NAMES) if level.is_cervical else names


def _iter_alternative_names(result: CtResult, alternative: Alternative) -> Iterator[str]:
    """Yield the names of the values of `result` that `alternative` moves beyond their uncertainty."""
    reported, definitions = result.measurements, result.measurements.definitions
    moved = _measure_alternative(result, alternative)
    yield from iter_moved_names(reported.overall, moved.overall, definitions)
    if not alternative.has_sacrum:
        yield from _get_reported_names(reported.by_level[result.levels[-1]]) & {*DISC_NAMES, MEYERDING_GRADE}

    summary_level = _find_density_level(reported.by_level)
    if summary_level:
        moved_level = _find_density_level(moved.by_level)
        roi_values = {name: value for name, value in reported.by_level[summary_level].items() if name in _ROI_NAMES}
        yield from iter_moved_names(roi_values, moved.by_level[moved_level] if moved_level else {}, definitions)
    # Every shift vacates a level at one end, so only the values that both numberings have are compared.
    for level in reported.by_level.keys() & moved.by_level.keys():
        names = _get_reported_names(moved.by_level[level]).difference(_ROI_NAMES if summary_level else ())
        common_values = {name: value for name, value in reported.by_level[level].items() if name in names}
        yield from iter_moved_names(common_values, moved.by_level[level], definitions)
    if _get_fractured_levels(reported) != _get_fractured_levels(moved):  # also at a vacated level
        yield from _get_reported_names_at_any_level(reported) & {GENANT_GRADE_KEY, FRACTURE_TYPE}
    if sum(not vertebra.body_partial for vertebra in result.vertebrae) == 1 and alternative.levels != result.levels:
        for values in reported.by_level.values():  # a single body has no counterpart under another numbering
            yield from iter_moved_names(values, {}, definitions)


def _measure_alternative(result: CtResult, alternative: Alternative) -> Measurements:
    """Measure the bodies of `result` under `alternative`. Values that need voxels move with their vertebra."""
    vertebrae_by_old_level = {
        vertebra.level: replace(vertebra, level=level)
        for vertebra, level in zip(result.vertebrae, alternative.levels, strict=True)
        if vertebra.level not in alternative.excluded_levels and not level.is_sacral
    }
    if not vertebrae_by_old_level:
        return Measurements(result.kind)
    has_sacrum = alternative.has_sacrum and result.levels[-1] in vertebrae_by_old_level
    measurements = measure_body_geometry(
        list(vertebrae_by_old_level.values()),
        load_bundled_norms(),
        result.sacrum if has_sacrum else None,
        result.hips,
        parse_chosen_angles(result.options.angles),
    ).measurements
    by_level = {
        vertebra.level: result.measurements.by_level[old_level] | measurements.by_level[vertebra.level]
        for old_level, vertebra in vertebrae_by_old_level.items()
    }
    return replace(measurements, by_level=by_level)


def _find_density_level(values_by_level: dict[Level, MeasurementValues]) -> Level | None:
    """Return the first of `DENSITY_LEVELS` that has an attenuation and is not an outlier, or None."""
    outlier_levels = {finding.levels[0] for finding in density.check_attenuation_outliers(values_by_level)}
    return next(
        (
            level
            for level in DENSITY_LEVELS
            if level not in outlier_levels
            and isinstance(values_by_level.get(level, {}).get(density.TRABECULAR_HU), float)
        ),
        None,
    )


def _get_fractured_levels(measurements: Measurements) -> set[Level]:
    return {level for level, values in measurements.by_level.items() if is_fractured(values)}


def _get_reported_names_at_any_level(measurements: Measurements) -> set[str]:
    return set().union(*map(_get_reported_names, (measurements.overall, *measurements.by_level.values())))


def _get_reported_names(values: MeasurementValues) -> set[str]:
    return values.keys() - get_withheld_findings(values)
