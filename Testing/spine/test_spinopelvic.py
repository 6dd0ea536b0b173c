import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from spinemap.core.measurements import Estimate
from spinemap.spine.spinopelvic import compute_pelvic_incidence_3d_deg, grade_schwab_modifier


def test_pelvic_incidence_in_3d_is_independent_of_pose():
    slope, tilt = np.radians([40, 12])
    hip_axis = 100 * np.array([0, -np.sin(tilt), -np.cos(tilt)])
    half_separation = np.array([85, 0, 0])
    vectors = [(7, 0, 0), (0, -np.sin(slope), np.cos(slope)), hip_axis + half_separation, hip_axis - half_separation]
    for rotation in Rotation.random(10, 0):
        assert compute_pelvic_incidence_3d_deg(*rotation.apply(vectors)) == pytest.approx(52)


@pytest.mark.parametrize(
    ("value", "uncertainty", "expected"),
    [(-25, 3, (0, 0)), (9.9, 0, (0, 0)), (9.96, 0, (1, 0)), (20, 0, (1, 0)), (20.1, 0, (2, 0)), (8, 3, (0, 1))],
)
def test_schwab_modifier_agrees_with_reported_value(value, uncertainty, expected):
    grade = grade_schwab_modifier("pi_minus_ll_deg", Estimate(value, uncertainty))
    assert (grade, grade.uncertainty) == expected
