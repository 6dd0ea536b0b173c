import pytest

from spinemap import Level, SpineMapError
from spinemap.core.chosen_angles import ChosenAngle, normalize_chosen_angles
from spinemap.core.measure_definitions import MEASURE_DEFINITIONS, get_measure_definitions
from spinemap.core.types import Modality


@pytest.mark.parametrize(
    "angles", ["t12:l4; T5 : T12", ["T12:L4", "T5:T12", "t5:t12"], [("T12", Level.L4), ["t5", "t12"]]]
)
def test_angles_are_normalized_and_sorted(angles):
    assert normalize_chosen_angles(angles) == ("T5:T12", "T12:L4")


@pytest.mark.parametrize("angles", ["T10", "T10-L2", "T10:", "T1:T2:T3", "L2:T10", "C1:C7", "S1:S1", "T10:X2", [5]])
def test_invalid_angle_is_rejected(angles):
    with pytest.raises(SpineMapError):
        normalize_chosen_angles(angles)


def test_measures_of_chosen_angles_follow_the_fixed_measures():
    names = ["angle_l2_s1_lordosis_deg", "angle_t10_l2_lordosis_deg", "angle_t10_l2_kyphosis_deg", "status"]
    fixed_measures = MEASURE_DEFINITIONS[Modality.XRAY]
    assert list(get_measure_definitions(Modality.XRAY, names)) == [*fixed_measures, names[2], names[0]]
    assert fixed_measures[names[0]].unit == "°"
    assert ChosenAngle.from_measure_name(names[0]) == (Level.L2, Level.S1)
