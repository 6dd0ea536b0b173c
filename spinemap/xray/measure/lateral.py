"""Body heights, disc heights, listhesis and sagittal alignment on a lateral radiograph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinemap.core.chosen_angles import parse_chosen_angles
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level, are_adjacent_levels
from spinemap.core.measurements import Measurements, MeasurementValues
from spinemap.core.types import Modality
from spinemap.xray.measure.grades import compute_genant_grades
from spinemap.xray.measure.listhesis import measure_listhesis
from spinemap.xray.measure.monte_carlo import (
    SampledSpine,
    SamplesOrFinding,
    XrayEndplate,
    compute_lordosis_deg,
    summarize_samples,
)
from spinemap.xray.measure.pelvis import flag_proposed_hips, grade_schwab_modifiers, measure_pelvis
from spinemap.xray.result import XrayResult

SLOPE_LEVELS = {"c7_slope_deg": Level.C7, "t1_slope_deg": Level.T1, "sacral_slope_deg": Level.S1}
# The sagittal vertical axis runs from the centroid of the first level to the posterosuperior corner of the second.
SVA_LEVELS = {"sagittal_vertical_axis": (Level.C2, Level.C7), "vertical_axis_c7_s1": (Level.C7, Level.S1)}


class EndplateId(NamedTuple):
    """An endplate of `level`: the superior endplate if `is_superior`, and otherwise the inferior endplate."""

    level: Level
    is_superior: bool


class AngleDefinition(NamedTuple):
    """An angle between the endplates `top` and `bottom`. `sign` is 1 if lordosis is positive, and -1 if kyphosis is."""

    top: EndplateId
    bottom: EndplateId
    sign: int = 1


SAGITTAL_ANGLES = {
    "lordosis_c2_c7_deg": AngleDefinition(EndplateId(Level.C2, False), EndplateId(Level.C7, False)),
    "lordosis_c2_c6_deg": AngleDefinition(EndplateId(Level.C2, False), EndplateId(Level.C6, False)),
    "kyphosis_t4_t12_deg": AngleDefinition(EndplateId(Level.T4, True), EndplateId(Level.T12, False), -1),
    "lordosis_l1_l5_deg": AngleDefinition(EndplateId(Level.L1, True), EndplateId(Level.L5, False)),
    "lordosis_l1_s1_deg": AngleDefinition(EndplateId(Level.L1, True), EndplateId(Level.S1, True)),
    "lordosis_l4_s1_deg": AngleDefinition(EndplateId(Level.L4, True), EndplateId(Level.S1, True)),
}


def get_sagittal_angles(result: XrayResult) -> dict[str, AngleDefinition]:
    """Return `SAGITTAL_ANGLES`, followed by the angles that the user chose for `result`, by measure name."""
    return SAGITTAL_ANGLES | {
        angle.sagittal_name: AngleDefinition(
            EndplateId(angle.upper, angle.upper is not Level.C2),
            EndplateId(angle.lower, angle.lower is Level.S1),
            -1 if angle.is_kyphosis else 1,
        )
        for angle in parse_chosen_angles(result.options.angles)
    }


def measure_lateral(result: XrayResult) -> Measurements:
    """Compute the lateral measurements of `result`, which must have corners and square pixels."""
    spine = SampledSpine(result)
    grades, warnings = compute_genant_grades(spine)
    by_level = {level: _measure_body(spine, level) | grades[level] for level in spine.bodies}
    overall = _measure_sagittal_alignment(spine, result)
    return Measurements(Modality.XRAY, by_level, overall, (*warnings, *flag_proposed_hips(result.hips, overall)))


def _measure_sagittal_alignment(spine: SampledSpine, result: XrayResult) -> MeasurementValues:
    angles_deg = {name: _compute_angle_deg(spine, angle) for name, angle in get_sagittal_angles(result).items()}
    values = {name: summarize_samples(samples) for name, samples in angles_deg.items()}
    for name, level in SLOPE_LEVELS.items():
        endplate = _get_upright_endplate(spine, level)
        values[name] = endplate if isinstance(endplate, Finding) else summarize_samples(endplate.slope_deg)
    for name, (top, bottom) in SVA_LEVELS.items():
        are_both_detected = {top, bottom} <= spine.bodies.keys()
        endplate = (
            _get_upright_endplate(spine, bottom)
            if are_both_detected
            else Code.NOT_BOTH_SEEN.create_finding(top, bottom)
        )
        anterior_offset = (
            endplate if isinstance(endplate, Finding) else (spine.compute_centroid(top) - endplate.posterior).real
        )
        values |= spine.convert_lengths({name: anterior_offset}, _get_reference_endplate(spine, bottom))
    values |= measure_pelvis(spine, result.hips, angles_deg["lordosis_l1_s1_deg"])
    return values | grade_schwab_modifiers(values) | {"scale_at": spine.calibration_plane}


def _compute_angle_deg(spine: SampledSpine, angle: AngleDefinition) -> SamplesOrFinding:
    endplate_ids = angle.top, angle.bottom
    if any(endplate_id.level not in spine.bodies for endplate_id in endplate_ids):
        return Code.NOT_BOTH_SEEN.create_finding(angle.top.level, angle.bottom.level)
    top_deg, bottom_deg = (spine.estimate_slope_deg(*endplate_id) for endplate_id in endplate_ids)
    if isinstance(top_deg, Finding):
        return top_deg
    if isinstance(bottom_deg, Finding):
        return bottom_deg
    return angle.sign * ((bottom_deg - top_deg + 180) % 360 - 180)


def _get_upright_endplate(spine: SampledSpine, level: Level) -> XrayEndplate | Finding:
    return (
        spine.get_superior_endplate(level)
        if spine.is_upright or level not in spine.bodies
        else Code.FILM_TURNED.create_finding()
    )


def _get_reference_endplate(spine: SampledSpine, level: Level) -> XrayEndplate | None:
    return spine.inferior_endplates.get(level) or spine.superior_endplates.get(level)


def _measure_body(spine: SampledSpine, level: Level) -> MeasurementValues:
    caudal_level = next((lower for lower in spine.bodies if are_adjacent_levels(level, lower)), None)
    inferior = spine.get_inferior_endplate(level)
    caudal_superior = caudal_inferior = (
        spine.get_superior_endplate(caudal_level) if caudal_level else Code.BELOW_NOT_SEEN.create_finding()
    )
    if caudal_level and caudal_level is not Level.S1:
        caudal_inferior = spine.get_inferior_endplate(caudal_level)
    anterior_disc, posterior_disc, listhesis = _measure_disc(
        inferior, caudal_superior, spine.inferior_endplates.get(caudal_level) if caudal_level else None
    )
    listhesis, meyerding_grade = measure_listhesis(spine, level, caudal_level, listhesis)
    anterior_height, posterior_height = _compute_wall_heights(spine.get_superior_endplate(level), inferior)
    lengths_px = {
        "anterior_height": anterior_height,
        "posterior_height": posterior_height,
        "anterior_disc_below": anterior_disc,
        "posterior_disc_below": posterior_disc,
        "slip": listhesis,
    }
    return {
        "segmental_angle_deg": summarize_samples(compute_lordosis_deg(inferior, caudal_inferior)),
        **spine.convert_lengths(lengths_px, _get_reference_endplate(spine, level)),
        "meyerding_grade": meyerding_grade,
    }


def _compute_wall_heights(
    superior: XrayEndplate | Finding, inferior: XrayEndplate | Finding
) -> Sequence[SamplesOrFinding]:
    if isinstance(superior, Finding):
        return superior, superior
    if isinstance(inferior, Finding):
        return inferior, inferior
    return np.abs(superior.anterior - inferior.anterior), np.abs(superior.posterior - inferior.posterior)


def _measure_disc(
    cranial_inferior: XrayEndplate | Finding,
    caudal_superior: XrayEndplate | Finding,
    caudal_inferior: XrayEndplate | None,
) -> Sequence[SamplesOrFinding]:
    """Return the anterior disc height, the posterior disc height and the listhesis, in pixels.

    Heights are perpendicular to the caudal endplate. Listhesis is measured from the posterior wall line of the caudal
    body, or, because S1 shows no wall, from the normal to its endplate.
    """
    if isinstance(cranial_inferior, Finding):
        return [cranial_inferior] * 3
    if isinstance(caudal_superior, Finding):
        return [caudal_superior] * 3
    rotation = np.abs(caudal_superior.vector) / caudal_superior.vector
    anterior, posterior = (
        (cranial_inferior.anterior - caudal_superior.anterior) * rotation,
        (cranial_inferior.posterior - caudal_superior.posterior) * rotation,
    )
    wall = (caudal_inferior.posterior - caudal_superior.posterior) * rotation if caudal_inferior else np.array(1j)
    return -anterior.imag, -posterior.imag, posterior.real - posterior.imag * wall.real / wall.imag
