"""Listhesis and its Meyerding grade on a lateral radiograph."""

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValue
from spinemap.spine.listhesis import MIN_LISTHESIS_FRACTION, compute_meyerding_grade, convert_fraction_to_grade
from spinemap.xray.measure.monte_carlo import (
    SampledSpine,
    SamplesOrFinding,
    sample_standard_errors,
    summarize_samples,
)

# A larger change of the corner offset is an edit, and not rounding error from result.json.
CORNER_OFFSET_TOLERANCE = 0.002
# About 3.5 mm at a lumbar level. On the training radiographs, the levels without listhesis measure at most 0.06.
DEFINITE_LISTHESIS_FRACTION = 0.1
# Listhesis elsewhere is so rare that an imprecise value near 0 is no reason for a review.
COMMON_LISTHESIS_LEVELS = (Level.L3, Level.L4, Level.L5, Level.L6)


def measure_listhesis(
    spine: SampledSpine, level: Level, caudal_level: Level | None, corner_listhesis_px: SamplesOrFinding
) -> tuple[SamplesOrFinding, MeasurementValue]:
    """Return samples of the listhesis of `level` over `caudal_level` in pixels, and its Meyerding grade.

    The refiner's direct estimate is used unless a corner of the disc has been moved since. Then, or if there is no such
    estimate, the value is `corner_listhesis_px`, which is computed from the corners.
    """
    body, listhesis_px = spine.bodies[level], corner_listhesis_px
    if caudal_level is None:
        assert isinstance(listhesis_px, Finding)
        return listhesis_px, _flag_unmeasured_level(level, listhesis_px)
    endplate_lengths_px = np.abs(spine.superior_endplates[caudal_level].vector)
    estimate, corner_offset = body.listhesis, body.compute_corner_offset(spine.bodies[caudal_level])
    if estimate and abs(corner_offset - estimate.corner_offset) < CORNER_OFFSET_TOLERANCE:
        listhesis_px = (estimate.fraction + estimate.error * sample_standard_errors(level.value)) * endplate_lengths_px
    if isinstance(listhesis_px, Finding):
        return listhesis_px, _flag_unmeasured_level(level, listhesis_px)
    fraction = summarize_samples(listhesis_px / endplate_lengths_px)
    assert isinstance(fraction, Estimate)
    return listhesis_px, grade_listhesis(level, fraction)


def grade_listhesis(level: Level, fraction: Estimate) -> MeasurementValue:
    """Return the Meyerding grade of `level`, or a finding if `fraction` neither shows nor excludes anterolisthesis.

    The uncertainty of a large listhesis is mostly about its size and not about its presence. At the levels where
    listhesis is common, one standard error therefore suffices for a grade.
    """
    grade = compute_meyerding_grade(fraction)
    error = fraction.uncertainty / Z_95
    is_common = level in COMMON_LISTHESIS_LEVELS
    if grade > 0 or (fraction < MIN_LISTHESIS_FRACTION and fraction + error < DEFINITE_LISTHESIS_FRACTION):
        return grade
    if is_common and fraction >= max(DEFINITE_LISTHESIS_FRACTION, error):
        measured_grade = convert_fraction_to_grade(fraction)
        return Estimate(measured_grade, max(measured_grade, grade.uncertainty - measured_grade))
    needs_review = is_common or fraction >= DEFINITE_LISTHESIS_FRACTION
    return (Code.LISTHESIS_INDETERMINATE if needs_review else Code.LISTHESIS_UNCERTAIN).create_finding()


def _flag_unmeasured_level(level: Level, reason: Finding) -> Finding:
    return Code.LISTHESIS_INDETERMINATE.create_finding() if level in (Level.L4, Level.L5, Level.L6) else reason
