"""Pelvic incidence, pelvic tilt and the SRS-Schwab sagittal modifiers.

A point or vector in the sagittal plane is a complex number whose real part is anterior and whose imaginary part is
inferior. Every function of points accepts arrays of Monte Carlo samples.
"""

import numpy as np

from spinemap.core.measurements import Estimate

# The limits between the modifiers 0, + and ++ (Schwab et al., Spine 2012), by the name of the measure that they grade.
SCHWAB_LIMITS = {
    "pi_minus_ll_deg": (10, 20),
    "pelvic_tilt_deg": (20, 30),
    "vertical_axis_c7_s1_mm": (40, 95),
}


def compute_tilt_deg(point: np.ndarray, hip_axis: np.ndarray) -> np.ndarray:
    """Return the angle from the vertical to the line from `hip_axis` to `point`; positive if `point` is posterior.

    For the midpoint of the superior endplate of S1, this is the pelvic tilt.
    """
    return np.angle(1j / (hip_axis - point), deg=True)


def compute_pelvic_incidence_deg(midpoint: np.ndarray, endplate_vector: np.ndarray, hip_axis: np.ndarray) -> np.ndarray:
    """Return the angle between the normal of the superior endplate of S1 and the line from its `midpoint` to the hips.

    Args:
        midpoint: The midpoint of the endplate.
        endplate_vector: A vector along the endplate, from posterior to anterior.
        hip_axis: The midpoint between the centres of the femoral heads.
    """
    return np.angle(1j * endplate_vector / (hip_axis - midpoint), deg=True)


def compute_pelvic_incidence_3d_deg(
    midpoint_mm: np.ndarray, normal: np.ndarray, left_hip_mm: np.ndarray, right_hip_mm: np.ndarray
) -> np.ndarray:
    """Return the pelvic incidence in the plane perpendicular to the line through both femoral head centres.

    Args:
        midpoint_mm: The centre of the superior endplate of S1, as [..., 3] in a right-handed frame such as LPS.
        normal: The cranial normal of that endplate.
        left_hip_mm: The centre of the patient's left femoral head.
        right_hip_mm: The centre of the patient's right femoral head.
    """
    left = left_hip_mm - right_hip_mm
    left = left / np.linalg.norm(left, axis=-1, keepdims=True)
    radius = midpoint_mm - (left_hip_mm + right_hip_mm) / 2
    radius = radius - left * np.sum(radius * left, axis=-1, keepdims=True)
    return np.degrees(np.arctan2(np.sum(np.cross(radius, normal) * left, axis=-1), np.sum(radius * normal, axis=-1)))


def grade_schwab_modifier(measure_name: str, value: Estimate) -> Estimate:
    """Return the modifier, 0 to 2 for 0, + and ++, for the `value` of `measure_name`, a key of `SCHWAB_LIMITS`.

    The uncertainty of the modifier is its largest change within the uncertainty of `value`.
    """
    lower_limit, upper_limit = SCHWAB_LIMITS[measure_name]

    def get_grade(number: float) -> int:
        rounded = round(number, 1)  # the modifier must agree with the reported value
        return int(rounded >= lower_limit) + int(rounded > upper_limit)

    grade = get_grade(value)
    return Estimate(
        grade, max(get_grade(value + value.uncertainty) - grade, grade - get_grade(value - value.uncertainty))
    )
