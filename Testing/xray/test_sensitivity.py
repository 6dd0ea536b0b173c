"""The measurements that each review flag affects, and edits that add or delete a body."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from support.stacked_spines import FULL_SPINE, LUMBAR, S_CURVE_TILTS_DEG, STANDING_TILTS_DEG, build_spine_result

from spinemap import Code, Level, SpineMapError
from spinemap.xray.editing import add_body, apply_point_edits, delete_body, relabel_body
from spinemap.xray.result_builder import build_xray_result
from spinemap.xray.storage import xray_result_from_json, xray_result_to_json
from spinemap.xray.views import FRONTAL

LORDOSIS, KYPHOSIS, CERVICAL_LORDOSIS = "lordosis_l1_s1_deg", "kyphosis_t4_t12_deg", "lordosis_c2_c7_deg"
ANGLE_NAMES = {LORDOSIS, KYPHOSIS, CERVICAL_LORDOSIS}


def add_flags(result, *flags):
    return build_xray_result(result, result.vertebrae, flags)


def create_faint_flags(*names):
    return [Code.BODY_FAINT.create_finding(Level[name]) for name in names]


def get_flag_codes(result):
    return [flag.code for flag in result.review_flags]


@pytest.fixture(scope="module")
def standing():
    return build_spine_result(STANDING_TILTS_DEG, FULL_SPINE)


@pytest.fixture(scope="module")
def lumbar():
    return build_spine_result(STANDING_TILTS_DEG[-6:], LUMBAR)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (create_faint_flags("T2"), set()),
        (create_faint_flags("S1"), {LORDOSIS}),
        (create_faint_flags("T1", "T6"), {KYPHOSIS}),
        ([Code.NUMBERING_UNCERTAIN.create_finding(Level.C2, Level.T1)], {CERVICAL_LORDOSIS}),
        ([Code.SCALE_IMPOSSIBLE.create_finding(pixel="9", pitch="360")], set()),
        ([Code.TWO_SPINES.create_finding(where="at the left")], ANGLE_NAMES),
    ],
    ids=["faint T2", "faint S1", "compensating miscounts", "cervical numbering", "scale", "two spines"],
)
def test_flag_affects_only_angles_that_it_could_move(standing, flags, expected):
    result = add_flags(standing, *flags)
    assert all(flag.affected_measurements is not None for flag in result.review_flags)
    assert ANGLE_NAMES.intersection(result.flagged_measurements) == expected


def test_miscount_shifts_only_side_without_anchor():
    result = add_flags(build_spine_result(STANDING_TILTS_DEG[6:], FULL_SPINE[6:]), *create_faint_flags("T8"))
    assert ANGLE_NAMES.intersection(result.flagged_measurements) == {KYPHOSIS}


def test_uncertain_numbering_affects_end_vertebrae_but_not_cobb_angle():
    tilts_deg = np.r_[0, 0, S_CURVE_TILTS_DEG[2:-2], 0, 0]
    result = add_flags(build_spine_result(tilts_deg, FULL_SPINE[6:-1], FRONTAL), Code.ENDS_NOT_SEEN.create_finding())
    assert "cobb_upper_level" in result.flagged_measurements
    assert "cobb_deg" not in result.flagged_measurements


def test_faint_end_vertebra_with_outlying_tilt_affects_cobb_angle():
    result = build_spine_result([0, 5, 25, 0, -5, -10, -5], FULL_SPINE[10:17], FRONTAL)
    assert "cobb_deg" in add_flags(result, *create_faint_flags("T7")).flagged_measurements
    assert "cobb_deg" not in add_flags(result, *create_faint_flags("T9")).flagged_measurements


def test_chosen_angle_is_assessed():
    result = build_spine_result(STANDING_TILTS_DEG[-6:], LUMBAR, angles=("L2:L4",))
    (name,) = (name for name in result.measurements.overall if "l2_l4" in name)
    assert name in add_flags(result, Code.ENDS_NOT_SEEN.create_finding()).flagged_measurements


def test_flagged_measurements_follow_reopening_and_corrections(lumbar):
    result = add_flags(lumbar, Code.LEFT_OUT_AS_SACRUM.create_finding())
    reopened = xray_result_from_json(xray_result_to_json(result))
    assert LORDOSIS in result.flagged_measurements
    assert reopened.flagged_measurements == apply_point_edits(reopened, {}).flagged_measurements
    assert reopened.flagged_measurements == result.flagged_measurements
    confirmed = relabel_body(reopened, Level.L3, Level.L3)
    assert (confirmed.levels, confirmed.review_flags) == (LUMBAR, ())


def test_kyphosis_is_interpolated_across_hidden_endplate(standing):
    bodies = [
        replace(body, hidden_corners=frozenset({"anterior_superior"})) if body.level in (Level.T4, Level.L1) else body
        for body in standing.vertebrae
    ]
    values, expected = build_xray_result(standing, bodies, []).measurements.overall, standing.measurements.overall
    assert values[KYPHOSIS] == pytest.approx(expected[KYPHOSIS], abs=2)
    assert values[KYPHOSIS].uncertainty > expected[KYPHOSIS].uncertainty + 0.5
    assert values[LORDOSIS].code is Code.ENDPLATE_HIDDEN


def test_added_body_fills_gap_of_deleted_body(lumbar):
    without_l3 = delete_body(lumbar, Level.L3)
    assert (without_l3.not_seen, get_flag_codes(without_l3)) == ((Level.L3,), [Code.GAP_WIDE])
    result = add_body(without_l3, lumbar["L3"].centre_px)
    assert (result.levels, get_flag_codes(result)) == (LUMBAR, [Code.BODY_FAINT])
    assert np.allclose(result["L3"].get_polygon_px(), lumbar["L3"].get_polygon_px(), atol=1)
    assert len(result["L3"].hidden_corners) == 4


@pytest.mark.parametrize(("level", "is_recounted"), [(None, True), (Level.S1, False)])
def test_body_added_below_s1_becomes_s1(lumbar, level, is_recounted):
    result = add_body(lumbar, 2 * lumbar["S1"].centre_px - lumbar["L5"].centre_px, level)
    assert result.levels == (Level.T12, *LUMBAR)
    assert (Code.RECOUNTED in get_flag_codes(result)) == is_recounted


def test_added_body_is_refined_on_radiograph(radiograph, xray_result):
    expected = xray_result["C5"]
    result = add_body(
        delete_body(xray_result, Level.C5), expected.centre_px + 3, None, sitk.GetImageFromArray(radiograph)
    )
    assert (result.levels, result.review_flags) == (xray_result.levels, ())
    assert np.allclose(result["C5"].get_polygon_px(), expected.get_polygon_px(), atol=2)


@pytest.mark.parametrize(("offset_px", "message"), [((0, 0), "lies in L3"), ((90, 0), "beside")])
def test_point_without_room_for_body_is_rejected(lumbar, offset_px, message):
    with pytest.raises(SpineMapError, match=message):
        add_body(lumbar, lumbar["L3"].centre_px + offset_px)


def test_deleting_duplicate_renumbers_from_s1(lumbar):
    l1, l2, *lower_bodies = lumbar.vertebrae
    duplicate = l2.transform_points(lambda points: points + np.array([0, 18]))
    bodies = [replace(l1, level=Level.T12), replace(l2, level=Level.L1), duplicate, *lower_bodies]
    flags = [Code.GAP_NARROW.create_finding(Level.L1, Level.L2)]
    result = delete_body(build_xray_result(lumbar, bodies, flags), Level.L2)
    assert (result.levels, get_flag_codes(result)) == (LUMBAR, [Code.RECOUNTED])
