"""The values that summarise one case. A value that its inputs do not support is withheld with a finding.

An abnormality is reported even if other levels were not assessed. Its absence is reported only if all levels were.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from statistics import median

from spinemap.cohort.summary_measures import (
    BMD_COLUMN,
    DENSITY_COLUMN,
    LOW_DENSITY_COLUMN,
    LOW_DENSITY_HU,
    LOW_DENSITY_KVP,
)
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import STANDARD_LEVELS, Level, are_adjacent_levels, get_standard_level
from spinemap.core.measurements import Estimate, Measurements, MeasurementValue, MeasurementValues, withhold_values
from spinemap.core.types import Modality
from spinemap.ct.measure.density import OUTLIER_DIFFERENCE_FRACTION, OUTLIER_DIFFERENCE_HU, REGION_RADIUS_LEVELS
from spinemap.ct.measure.flagged_measurements import DENSITY_LEVELS
from spinemap.spine.alignment import MIN_CURVE_DEG
from spinemap.spine.fracture_grading import CLASSIC_GRADE_KEY, GENANT_GRADE_KEY, GRADE_PROBABILITY_KEY
from spinemap.xray.measure.grades import MIN_GRADING_BODY_COUNT
from spinemap.xray.measure.listhesis import grade_listhesis

MEYERDING_GRADE_COLUMN = "meyerding_grade"
LOW_DENSITY_LEVELS = Level.T12, Level.L1, Level.L2
_IMAGE_EDGE_CODES = Code.BODY_CUT, Code.ENDPLATE_HIDDEN
_LOWER_LUMBAR_LEVELS = Level.L4, Level.L5, Level.L6  # the most common levels of anterolisthesis
_UNCERTAIN_LISTHESIS_CODES = Code.LISTHESIS_UNCERTAIN, Code.LISTHESIS_INDETERMINATE


@dataclass(frozen=True)
class CaseSummary:
    """The `values` of one case by column name, and the `warnings` that arise from deriving them."""

    values: MeasurementValues
    warnings: tuple[Finding, ...] = ()


def summarize_case(
    measurements: Measurements, review_flags: Sequence[Finding] = (), density_level: Level | None = None
) -> CaseSummary:
    """Derive the summary of a case from its per-level `measurements` and the `review_flags` of its result.

    `density_level` is the level that a reader chose for the attenuation. It is used even if it is an outlier.
    """
    parts = (
        _summarize_density(measurements, review_flags, density_level),
        _summarize_fractures(measurements),
        _summarize_listhesis(measurements),
        _summarize_curves(measurements),
    )
    return CaseSummary(
        {name: value for part in parts for name, value in part.values.items()},
        tuple(warning for part in parts for warning in part.warnings),
    )


def _summarize_density(
    measurements: Measurements, review_flags: Sequence[Finding], chosen_level: Level | None
) -> CaseSummary:
    values_by_level = _get_values_by_level(measurements, DENSITY_COLUMN)
    if not values_by_level:
        return CaseSummary({})
    names = [name for name in (DENSITY_COLUMN, BMD_COLUMN) if _get_values_by_level(measurements, name)]
    hu_by_level = _select_numbers(values_by_level)
    flagged_levels = {
        level
        for warning in measurements.value_warnings
        if DENSITY_COLUMN in warning.measurements
        for level in warning.levels
    }
    warnings = []
    candidate_levels = (chosen_level,) if chosen_level else DENSITY_LEVELS
    for level in candidate_levels:
        if level not in hu_by_level or (level in flagged_levels and not chosen_level):
            continue
        if not chosen_level and (warning := _check_density_outlier(level, hu_by_level)):
            warnings.append(warning)
            continue
        values = {name: measurements.by_level[level][name] for name in names} | {"density_level": level.name}
        values[LOW_DENSITY_COLUMN] = _check_threshold_conditions(level, measurements.overall, review_flags) or (
            "yes" if hu_by_level[level] <= LOW_DENSITY_HU else "no"
        )
        return CaseSummary(values, tuple(warnings))
    candidate_values = [values_by_level[level] for level in candidate_levels if level in values_by_level]
    reason = _get_common_reason(candidate_values) or Code.NO_DENSITY_LEVEL.create_finding()
    return CaseSummary(withhold_values([*names, "density_level", LOW_DENSITY_COLUMN], reason), tuple(warnings))


def _check_density_outlier(level: Level, hu_by_level: dict[Level, float]) -> Finding | None:
    """Return a warning if the attenuation of `level` is far from the median of its region.

    The check of releases 0.1.0 and 0.2.0 compares only the nearest levels, so their results miss adjacent lesions.
    """
    median_hu = median(
        hu
        for other_level, hu in hu_by_level.items()
        if abs(_get_standard_index(other_level) - _get_standard_index(level)) <= REGION_RADIUS_LEVELS
    )
    if abs(hu_by_level[level] - median_hu) <= max(OUTLIER_DIFFERENCE_HU, OUTLIER_DIFFERENCE_FRACTION * median_hu):
        return None
    return Code.DENSITY_UNLIKE_NEIGHBOURS.create_finding(
        level, hu=f"{hu_by_level[level]:.0f}", usual=f"{median_hu:.0f}"
    )


def _check_threshold_conditions(
    level: Level, acquisition: MeasurementValues, review_flags: Sequence[Finding]
) -> Finding | None:
    """Return the reason why `LOW_DENSITY_HU` does not apply at `level`, or None if it applies."""
    if level not in LOW_DENSITY_LEVELS:
        return Code.THRESHOLD_NEEDS_LEVEL.create_finding()
    if acquisition.get("kvp") != LOW_DENSITY_KVP:
        return Code.THRESHOLD_NEEDS_120_KVP.create_finding()
    if acquisition.get("contrast") != "no":
        return Code.THRESHOLD_NEEDS_UNENHANCED.create_finding()
    return next((flag for flag in review_flags if flag.code is Code.SMALL_SPINE), None)


def _summarize_fractures(measurements: Measurements) -> CaseSummary:
    values_by_level = _get_values_by_level(measurements, GENANT_GRADE_KEY)
    if not values_by_level:
        return CaseSummary({})
    grades = _select_numbers(values_by_level)
    thoracolumbar_values = [value for level, value in values_by_level.items() if _is_thoracolumbar(level)]
    warnings: tuple[Finding, ...] = ()
    reason = None
    if not thoracolumbar_values:
        reason = Code.NOT_GRADED_IN_NECK.create_finding()
    elif not grades:
        reason = _get_common_reason(thoracolumbar_values) or Code.TOO_FEW_BODIES.create_finding()
    elif ungraded_levels := _find_ungraded_levels(values_by_level):
        reason = Code.LEVELS_NOT_GRADED.create_finding(*ungraded_levels)
        warnings = (reason,)
    elif len(grades) < MIN_GRADING_BODY_COUNT:
        reason = Code.TOO_FEW_BODIES.create_finding()
        warnings = (reason,)
    values: MeasurementValues = {
        "worst_genant_grade": int(max(grades.values(), default=0)),
        "fractures": sum(grade >= 1 for grade in grades.values()),
        "fractures_grade_2_or_3": sum(grade >= 2 for grade in grades.values()),
        "fracture_levels": _format_abnormal_levels(grades),
    }
    if classic_values := _get_values_by_level(measurements, CLASSIC_GRADE_KEY):
        values["worst_genant_classic_grade"] = int(max(_select_numbers(classic_values).values(), default=0))
    values = _withhold_normal_values(values, reason) | {"graded_vertebrae": len(grades)}
    if probabilities := _select_numbers(_get_values_by_level(measurements, GRADE_PROBABILITY_KEY)):
        values["lowest_grade_probability"] = float(min(probabilities.values()))
    return CaseSummary(values, warnings)


def _find_ungraded_levels(values_by_level: dict[Level, MeasurementValue]) -> list[Level]:
    """Return the thoracolumbar levels within the field of view that are undetected or have no Genant grade."""

    def is_at_image_edge(level: Level) -> bool:
        value = values_by_level[level]
        return isinstance(value, Finding) and value.code in _IMAGE_EDGE_CODES

    levels = list(dropwhile(is_at_image_edge, reversed(list(dropwhile(is_at_image_edge, values_by_level)))))
    ungraded_levels = {level for level in levels if isinstance(values_by_level[level], Finding)}
    ungraded_levels.update(_iter_undetected_levels(list(values_by_level)))
    return [level for level in Level if level in ungraded_levels and _is_thoracolumbar(level)]


def _summarize_listhesis(measurements: Measurements) -> CaseSummary:
    values_by_level = {
        level: value
        for level, value in _get_values_by_level(measurements, MEYERDING_GRADE_COLUMN).items()
        if not (isinstance(value, Finding) and value.code is Code.NO_ENDPLATES)  # CT never grades C1 and C2
    }
    if not values_by_level:
        return CaseSummary({})
    grades = _select_numbers(values_by_level)
    uncertain_levels = [
        level
        for level, value in values_by_level.items()
        if (isinstance(value, Finding) and value.code in _UNCERTAIN_LISTHESIS_CODES)
        or (value == 0 and _is_legacy_grade_indeterminate(level, measurements.by_level[level]))
    ]
    unmeasured_levels = _find_unmeasured_listhesis_levels(
        list(values_by_level), [*grades, *uncertain_levels], measurements.kind
    )
    warnings = [
        code.create_finding(*levels)
        for code, levels in (
            (Code.LISTHESIS_NOT_MEASURED, unmeasured_levels),
            (Code.LISTHESIS_UNCERTAIN, uncertain_levels),
        )
        if levels
    ]
    worst_grade = max(grades.values(), default=0)
    highest_bound = max((grade + _get_uncertainty(grade) for grade in grades.values()), default=0)
    values: MeasurementValues = {
        "worst_meyerding_grade": Estimate(worst_grade, max(highest_bound - worst_grade, _get_uncertainty(worst_grade))),
        "slip_levels": _format_abnormal_levels(grades),
    }
    return CaseSummary(_withhold_normal_values(values, next(iter(warnings), None)), tuple(warnings))


def _is_legacy_grade_indeterminate(level: Level, values: MeasurementValues) -> bool:
    """Return whether `values` come from release 0.1.0 or 0.2.0, and their listhesis does not support grade 0.

    Those releases, whose results have no grade probability, report an indeterminate listhesis as grade 0.
    """
    slip_widths = values.get("slip_widths")
    return (
        GRADE_PROBABILITY_KEY not in values
        and isinstance(slip_widths, Estimate)
        and grade_listhesis(level, slip_widths) != 0
    )


def _find_unmeasured_listhesis_levels(
    levels: list[Level], graded_levels: Collection[Level], kind: Modality
) -> list[Level]:
    """Return the `levels` that lack a Meyerding grade, except where an examination normally ends.

    A cervical radiograph must show the discs down to C6-C7, and a lumbar radiograph those down to the sacrum. A CT
    scan may end at any level, so beyond its graded levels only `_LOWER_LUMBAR_LEVELS` count.
    """
    if not graded_levels:
        return levels
    graded_indices = [level.index for level in graded_levels]

    def is_required(level: Level) -> bool:
        return level in _LOWER_LUMBAR_LEVELS if kind is Modality.CT else not (level.is_thoracic or level is Level.C7)

    return [
        level
        for level in levels
        if level not in graded_levels
        and not level.is_sacral
        and (min(graded_indices) < level.index < max(graded_indices) or is_required(level))
    ]


def _summarize_curves(measurements: Measurements) -> CaseSummary:
    if not measurements.curves:
        reason = measurements.overall.get("cobb_deg")
        return CaseSummary({"curves": reason} if isinstance(reason, Finding) else {})
    largest_curve = max(measurements.curves, key=lambda curve: curve.cobb_deg)
    # A radiograph has no per-level height, and measures every detected body.
    levels = [
        level
        for level, values in measurements.by_level.items()
        if _is_thoracolumbar(level) and not isinstance(values.get("middle_height_mm"), Finding)
    ]
    cut_levels = [
        level
        for level in (largest_curve.upper_level, largest_curve.lower_level)
        if level in (levels[0], levels[-1]) and get_standard_level(level) not in (Level.T1, Level.L5)
    ]
    is_cut = cut_levels and largest_curve.cobb_deg >= MIN_CURVE_DEG
    return CaseSummary(
        {"curves": "; ".join(map(str, measurements.curves))},
        (Code.CURVE_CUT.create_finding(*cut_levels),) if is_cut else (),
    )


def _withhold_normal_values(values: MeasurementValues, reason: Finding | None) -> MeasurementValues:
    """Return `values` with each zero and each empty list of levels replaced by `reason`, unless it is None."""
    return {name: value or reason for name, value in values.items()} if reason else values


def _get_values_by_level(measurements: Measurements, name: str) -> dict[Level, MeasurementValue]:
    return {level: values[name] for level, values in measurements.by_level.items() if name in values}


def _select_numbers(values_by_level: dict[Level, MeasurementValue]) -> dict[Level, float]:
    return {level: value for level, value in values_by_level.items() if isinstance(value, int | float)}


def _get_common_reason(values: Sequence[MeasurementValue]) -> Finding | None:
    """Return the finding that withholds all `values`, apart from truncated bodies, or None if there is no such one."""
    values = [value for value in values if not (isinstance(value, Finding) and value.code is Code.BODY_CUT)]
    reasons = [value for value in values if isinstance(value, Finding)]
    is_common = len(reasons) == len(values) and len({reason.code for reason in reasons}) == 1
    return reasons[0] if is_common else None


def _iter_undetected_levels(levels: Sequence[Level]) -> Iterator[Level]:
    for upper, lower in pairwise(levels):
        if not are_adjacent_levels(upper, lower):
            yield from (level for level in STANDARD_LEVELS if upper.index < level.index < lower.index)


def _get_standard_index(level: Level) -> int:
    return STANDARD_LEVELS.index(get_standard_level(level))


def _get_uncertainty(value: float) -> float:
    return value.uncertainty if isinstance(value, Estimate) else 0


def _is_thoracolumbar(level: Level) -> bool:
    return not (level.is_cervical or level.is_sacral)


def _format_abnormal_levels(grades: dict[Level, float]) -> str:
    return " ".join(level.name for level, grade in grades.items() if grade >= 1)
