"""The spinopelvic parameters of a lateral radiograph, from the superior endplate of S1 and the hip centres."""

from dataclasses import replace

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Estimate, MeasurementValues, withhold_values
from spinemap.spine.spinopelvic import compute_pelvic_incidence_deg, compute_tilt_deg, grade_schwab_modifier
from spinemap.xray.measure.monte_carlo import SampledSpine, SamplesOrFinding, XrayEndplate, summarize_samples
from spinemap.xray.result import HipCentres

HIP_ANGLE_NAMES = ("pelvic_incidence_deg", "pelvic_tilt_deg", "pi_minus_ll_deg", "t1_pelvic_angle_deg")
# The measure that each SRS-Schwab modifier grades.
SCHWAB_MODIFIERS = {
    "schwab_pi_ll_grade": "pi_minus_ll_deg",
    "schwab_pt_grade": "pelvic_tilt_deg",
    "schwab_sva_grade": "vertical_axis_c7_s1_mm",
}
HIP_DEPENDENT_NAMES = (
    *HIP_ANGLE_NAMES,
    *(name for name, graded_name in SCHWAB_MODIFIERS.items() if graded_name in HIP_ANGLE_NAMES),
)
# The lengths below are in widths of the superior endplate of S1, which is about 35 mm in an adult.
MANUAL_HIP_ERROR_WIDTHS = 0.06  # the assumed standard error, along each axis, of a hip axis that a user places
HIP_DISTANCE_RANGE_WIDTHS = (1, 7)  # the hip axis typically lies 3 widths from the endplate
MAX_HIP_SEPARATION_WIDTHS = 4  # the femoral heads are about 5 widths apart on a frontal view
PELVIC_INCIDENCE_RANGE_DEG = (-10, 130)  # wider than any reported range, including high-grade spondylolisthesis
# Beyond three SD of the population, a proposal is more likely wrong than right.
PROPOSED_INCIDENCE_RANGE_DEG = (20, 110)


def measure_pelvis(spine: SampledSpine, hips: HipCentres, lordosis_deg: SamplesOrFinding) -> MeasurementValues:
    """Return the values of `HIP_ANGLE_NAMES`, given the samples of the L1-S1 lordosis in `lordosis_deg`."""
    endplate = spine.get_superior_endplate(Level.S1)
    if isinstance(endplate, Finding):
        if hips.points_px and not hips.is_proposed:  # the user expects these values, so their absence needs review
            endplate = Code.HIPS_IMPLAUSIBLE.create_finding(fault="the superior endplate of S1 is not visible")
        return withhold_values(HIP_ANGLE_NAMES, endplate)
    if not hips.points_px:
        return withhold_values(HIP_ANGLE_NAMES, Code.HIPS_NOT_LOCATED.create_finding())
    error_px = MANUAL_HIP_ERROR_WIDTHS * abs(endplate.vector[0]) if hips.error_px is None else hips.error_px
    hip_axis = spine.sample_point(np.mean(hips.points_px, axis=0), error_px)
    if fault := _find_hip_fault(endplate, hip_axis[0], hips):
        return withhold_values(HIP_ANGLE_NAMES, Code.HIPS_IMPLAUSIBLE.create_finding(fault=fault))

    incidence_deg = compute_pelvic_incidence_deg(endplate.midpoint, endplate.vector, hip_axis)
    tilt_deg = compute_tilt_deg(endplate.midpoint, hip_axis)
    t1_angle_deg: SamplesOrFinding = Code.NOT_SEEN.create_finding(Level.T1)
    if Level.T1 in spine.bodies:  # as an angle between two lines, it is independent of the rotation of the image
        t1_angle_deg = np.angle((spine.compute_centroid(Level.T1) - hip_axis) / (endplate.midpoint - hip_axis), True)
    samples = (
        incidence_deg,
        tilt_deg if spine.is_upright else Code.FILM_TURNED.create_finding(),
        lordosis_deg if isinstance(lordosis_deg, Finding) else incidence_deg - lordosis_deg,
        t1_angle_deg,
    )
    return dict(zip(HIP_ANGLE_NAMES, map(summarize_samples, samples), strict=True))


def grade_schwab_modifiers(values: MeasurementValues) -> MeasurementValues:
    """Return the SRS-Schwab sagittal modifiers for the whole-spine `values`; withheld where the graded value is."""
    return {
        name: grade_schwab_modifier(graded_name, value) if isinstance(value := values[graded_name], Estimate) else value
        for name, graded_name in SCHWAB_MODIFIERS.items()
    }


def flag_proposed_hips(hips: HipCentres, values: MeasurementValues) -> list[Finding]:
    """Return a review finding for the reported `values` that depend on `hips`, if these are an unconfirmed proposal."""
    names = tuple(name for name in HIP_DEPENDENT_NAMES if not isinstance(values[name], Finding))
    finding = replace(Code.HIPS_PROPOSED.create_finding(), measurements=names, affected_measurements=names)
    return [finding] if hips.is_proposed and names else []


def _find_hip_fault(endplate: XrayEndplate, hip_axis: np.ndarray, hips: HipCentres) -> str | None:
    """Return the reason why no pelvis has the superior `endplate` of S1 and this `hip_axis`, or None if one can."""
    width_px, midpoint = abs(endplate.vector[0]), endplate.midpoint[0]
    separation_widths = np.linalg.norm(np.subtract(hips.points_px[0], hips.points_px[-1])) / width_px
    if separation_widths > MAX_HIP_SEPARATION_WIDTHS:
        return f"the hip centres lie {separation_widths:.1f} endplate widths apart, too far for a lateral view"
    distance_widths = abs(hip_axis - midpoint) / width_px
    if not HIP_DISTANCE_RANGE_WIDTHS[0] <= distance_widths <= HIP_DISTANCE_RANGE_WIDTHS[1]:
        return f"the hip axis lies {distance_widths:.1f} endplate widths from S1, where about 3 is typical"
    incidence_deg = compute_pelvic_incidence_deg(midpoint, endplate.vector[0], hip_axis)
    min_deg, max_deg = PROPOSED_INCIDENCE_RANGE_DEG if hips.is_proposed else PELVIC_INCIDENCE_RANGE_DEG
    if not min_deg <= incidence_deg <= max_deg:
        return f"the hip centres would give a pelvic incidence of {incidence_deg:.0f}°"
    return None
