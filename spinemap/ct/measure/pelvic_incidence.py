"""The pelvic incidence, from the superior endplate of S1 and the centres of the femoral heads."""

import numpy as np

from spinemap.core.findings import Code
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValue
from spinemap.core.types import Annotation
from spinemap.ct.hips import Hips
from spinemap.ct.measure.endplates import CtEndplate
from spinemap.spine.spinopelvic import compute_pelvic_incidence_3d_deg

PELVIC_INCIDENCE = "pelvic_incidence_deg"
SACRAL_ENDPLATE_LINE = "sacral endplate"
NORMAL_LINE = "pelvic incidence normal"
RADIUS_LINE = "pelvic incidence radius"
NORMAL_LINE_LENGTH_MM = 60
MIDPOINT_ERROR_MM = 1.5  # the position of the endplate's midpoint depends on both rims
PLAUSIBLE_RANGE_DEG = (10, 115)  # includes high-grade spondylolisthesis


def measure_pelvic_incidence(
    sacral_endplate: CtEndplate | None, hips: Hips
) -> tuple[MeasurementValue, dict[str, Annotation]]:
    """Return the pelvic incidence of `sacral_endplate` and `hips`, and the lines of its construction by name."""
    if sacral_endplate is None:
        return Code.NOT_SEEN.create_finding(Level.S1), {}
    if not hips.is_complete:
        return hips.reason, {}
    rims_lps_mm, normal = sacral_endplate.points_lps_mm[[0, -1]], sacral_endplate.axes[:, 2]
    midpoint_lps_mm, (right_lps_mm, left_lps_mm) = rims_lps_mm.mean(axis=0), hips.centers_lps_mm
    angle_deg = float(compute_pelvic_incidence_3d_deg(midpoint_lps_mm, normal, left_lps_mm, right_lps_mm))
    if not PLAUSIBLE_RANGE_DEG[0] < angle_deg < PLAUSIBLE_RANGE_DEG[1]:
        return Code.HIPS_IMPLAUSIBLE.create_finding(fault=f"the pelvic incidence would be {angle_deg:.0f}°"), {}
    hip_axis_lps_mm = hips.centers_lps_mm.mean(axis=0)
    position_error_mm = np.hypot(MIDPOINT_ERROR_MM, np.linalg.norm([head.error_mm for head in hips.heads]) / 2)
    radius_error_deg = np.degrees(position_error_mm / np.linalg.norm(midpoint_lps_mm - hip_axis_lps_mm))
    end_points = {
        SACRAL_ENDPLATE_LINE: rims_lps_mm,
        NORMAL_LINE: [midpoint_lps_mm, midpoint_lps_mm - NORMAL_LINE_LENGTH_MM * normal],
        RADIUS_LINE: [midpoint_lps_mm, hip_axis_lps_mm],
    }
    return (
        Estimate(angle_deg, Z_95 * np.hypot(sacral_endplate.tilt_error_deg, radius_error_deg)),
        {name: Annotation("Line", np.array(points)) for name, points in end_points.items()},
    )
