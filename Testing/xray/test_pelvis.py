"""Spinopelvic parameters, on a constructed spine with a sacral slope of 40° and a lordosis of 60°."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from support.stacked_spines import FULL_SPINE, STANDING_TILTS_DEG, build_spine_result

from spinemap import Code, Level, SpineMapError
from spinemap.xray import pipeline, preprocessing, storage
from spinemap.xray.annotations import build_annotations
from spinemap.xray.editing import apply_point_edits
from spinemap.xray.geometry import ViewClass, build_rotation_matrix
from spinemap.xray.measure import update_measurements
from spinemap.xray.measurement_editing import apply_hip_edits, confirm_hip_centres, set_hip_centres
from spinemap.xray.network_method import DetectionOutput
from spinemap.xray.result import HipCentres, XrayOptions
from spinemap.xray.user_points import parse_hip_centres, parse_level_points

SPINE = build_spine_result(STANDING_TILTS_DEG, FULL_SPINE, pixel_mm=1)
S1_MIDPOINT = np.mean(list(SPINE.vertebrae[-1].corners_px.values()), axis=0)
PELVIC_TILT_DEG = 32
HIP_AXIS = S1_MIDPOINT + 120 * np.array([np.sin(np.radians(PELVIC_TILT_DEG)), np.cos(np.radians(PELVIC_TILT_DEG))])
HIP_CENTRES = HIP_AXIS + np.array([[-9, 4], [9, -4]])
T1_ANTERIOR_OFFSET, T1_INFERIOR_OFFSET = SPINE.get_centroids_px()["T1"] - HIP_AXIS
EXPECTED_VALUES = {
    "pelvic_incidence_deg": 72,
    "pelvic_tilt_deg": PELVIC_TILT_DEG,
    "pi_minus_ll_deg": 12,
    "t1_pelvic_angle_deg": PELVIC_TILT_DEG + np.degrees(np.arctan2(T1_ANTERIOR_OFFSET, -T1_INFERIOR_OFFSET)),
    "schwab_pi_ll_grade": 1,
    "schwab_pt_grade": 2,
}
PROPOSED = update_measurements(replace(SPINE, hips=HipCentres(tuple(map(tuple, HIP_CENTRES)), 6, is_proposed=True)))


def get_pelvic_values(result):
    return {name: result.measurements.get_rounded_values()[name] for name in EXPECTED_VALUES}


@pytest.mark.parametrize("facing", ["left", "right"])
@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("aspect_ratio", [1, 1.4])
def test_parameters_are_independent_of_facing_rotation_and_pixel_shape(facing, quarter_turns, aspect_ratio):
    matrix = np.diag([1 if facing == "right" else -1, 1]) @ build_rotation_matrix(quarter_turns * np.pi / 2)

    def transform(points):
        return (points @ matrix + 1500) / (1, aspect_ratio)

    bodies = tuple(body.transform_points(transform) for body in SPINE.vertebrae)
    options = XrayOptions(pixel_aspect_ratio=aspect_ratio)
    result = replace(SPINE, vertebrae=bodies, facing=facing, options=options, size_px=(3000, 3000))
    result = set_hip_centres(result, transform(HIP_CENTRES))
    withheld = dict.fromkeys(["pelvic_tilt_deg", "schwab_pt_grade"] if quarter_turns else [])
    assert get_pelvic_values(result) == pytest.approx(EXPECTED_VALUES | withheld, abs=0.06)
    assert result.measurements.overall["lordosis_l4_s1_deg"] == pytest.approx(24)
    for name, annotation in build_annotations(result).items():
        if (measure_name := f"{name.lower().replace(' ', '_')}_deg") in EXPECTED_VALUES:
            first, vertex, second = annotation.points * (1, aspect_ratio) @ (1, 1j)
            drawn_deg = abs(np.angle((first - vertex) / (second - vertex), deg=True))
            assert drawn_deg == pytest.approx(abs(EXPECTED_VALUES[measure_name]))


def test_error_of_sacral_slope_cancels_in_pi_minus_ll():
    sacrum = replace(SPINE.vertebrae[-1], corner_errors_px=dict.fromkeys(SPINE.vertebrae[-1].corners_px, 3))
    overall = set_hip_centres(replace(SPINE, vertebrae=(*SPINE.vertebrae[:-1], sacrum)), HIP_AXIS).measurements.overall
    assert overall["pi_minus_ll_deg"].uncertainty < overall["pelvic_incidence_deg"].uncertainty / 2


@pytest.mark.parametrize(
    "hip_centres",
    [[S1_MIDPOINT + 5], [S1_MIDPOINT - (0, 120)], [S1_MIDPOINT + 240], HIP_AXIS + np.array([[-95, 0], [95, 0]])],
)
def test_implausible_hips_withhold_the_parameters_for_review(hip_centres):
    result = set_hip_centres(SPINE, hip_centres)
    assert set(get_pelvic_values(result).values()) == {None}
    assert [finding.code for finding in result.unresolved_findings] == [Code.HIPS_IMPLAUSIBLE]


def test_missing_parameters_need_review_only_if_the_user_gave_hips():
    neck = build_spine_result([0] * 6, FULL_SPINE[:6])
    for result, expected in (
        (SPINE, (Code.HIPS_NOT_LOCATED, False)),
        (neck, (Code.NOT_SEEN, False)),
        (set_hip_centres(neck, HIP_AXIS), (Code.HIPS_IMPLAUSIBLE, True)),
    ):
        assert (result.measurements.overall["pelvic_incidence_deg"].code, result.needs_review) == expected


def test_proposed_hips_flag_exactly_the_hip_dependent_measures():
    stored = storage.xray_result_from_json(json.loads(json.dumps(storage.xray_result_to_json(PROPOSED))))
    corrected = apply_point_edits(stored, {"L2 anterior_superior": SPINE.get_corners_px()["L2 anterior_superior"] + 1})
    for result in (PROPOSED, stored, corrected, apply_hip_edits(stored, PROPOSED.get_hip_centres_px())):
        assert set(result.flagged_measurements) == EXPECTED_VALUES.keys()
        assert result.hips.error_px == 6


@pytest.mark.parametrize(
    "resolve",
    [
        confirm_hip_centres,
        lambda result: replace(result.mark_reviewed(), reviewed=False),
        lambda result: apply_hip_edits(result, {"hip 2": HIP_AXIS}),
    ],
)
def test_confirming_or_moving_hips_resolves_the_flag(resolve):
    for result in (resolve(PROPOSED), update_measurements(resolve(PROPOSED))):
        assert not result.needs_review
        assert get_pelvic_values(result) == pytest.approx(EXPECTED_VALUES, abs=0.06)


def test_hips_survive_reopening_and_can_be_moved_in_the_markups(tmp_path):
    image = sitk.Image(SPINE.size_px, sitk.sitkUInt8)
    storage.write_xray_result(PROPOSED, tmp_path, image)
    assert json.loads((tmp_path / "result.json").read_text("utf-8"))["hip_centres"] == HIP_CENTRES.round(2).tolist()
    assert not storage.has_xray_edits(tmp_path, image)
    path = tmp_path / storage.POINT_MARKUPS_FILENAME
    content = json.loads(path.read_bytes())
    content["markups"][-1]["controlPoints"][0]["position"][0] -= 10
    path.write_text(json.dumps(content))
    edited = storage.read_edited_xray_result(tmp_path, image)
    assert storage.has_xray_edits(tmp_path, image)
    assert not edited.hips.is_proposed
    assert edited.hip_centres == pytest.approx(HIP_CENTRES - [[10, 0], [0, 0]], abs=0.01)


def test_points_are_in_the_pixels_of_a_downsampled_input(monkeypatch):
    received_points = {}

    def detect_constructed_spine(radiograph, model, options, level_points_px):
        received_points.update(level_points_px)
        return DetectionOutput(list(SPINE.vertebrae), ViewClass.FACING_RIGHT, [])

    monkeypatch.setattr(pipeline, "detect_with_network", detect_constructed_spine)
    monkeypatch.setattr(preprocessing, "MIN_DOWNSAMPLED_PIXEL_COUNT", 500 * 1200)
    result = pipeline.localize_xray(np.zeros((2400, 1000), np.uint8), hip_centres=2 * HIP_CENTRES, levels="L3@400,1500")
    assert get_pelvic_values(result) == pytest.approx(EXPECTED_VALUES, abs=0.06)
    assert received_points[Level.L3].tolist() == [200, 750]
    assert result.options.level_points == ("L3@400,1500",)


@pytest.mark.parametrize("argument", ["1,2 3.5,4", "1, 2; 3.5, 4", ["1,2", (3.5, 4)], np.array([[1, 2], [3.5, 4]])])
def test_hip_centres_are_parsed(argument):
    assert parse_hip_centres(argument, (10, 10)) == ((1, 2), (3.5, 4))


@pytest.mark.parametrize("argument", ["1", "1,2,3", "a,b", "nan,1", "1,11", "-1,2", "1,1 2,2 3,3", (1, 2, 3), 5])
def test_invalid_hip_centres_are_rejected(argument):
    with pytest.raises(SpineMapError, match="hip centre"):
        parse_hip_centres(argument, (10, 10))


@pytest.mark.parametrize("argument", ["L5", "L5@1", "X@1,2", "L5@1,20", "L5@1,2 L5@3,4"])
def test_invalid_level_points_are_rejected(argument):
    with pytest.raises(SpineMapError):
        parse_level_points(argument, (10, 10))


@pytest.mark.parametrize(("offset_px", "is_plausible"), [(0, True), (-200, False)])
def test_pipeline_keeps_only_a_plausible_proposal(monkeypatch, offset_px, is_plausible):
    detection = DetectionOutput(list(SPINE.vertebrae), ViewClass.FACING_RIGHT, [])
    monkeypatch.setattr(pipeline, "detect_with_network", lambda *_: detection)
    monkeypatch.setattr(pipeline, "propose_hip_centres", lambda *_: (HIP_CENTRES + offset_px, 6.0))
    result = pipeline.localize_xray(np.zeros((1200, 500), np.uint8))
    assert result.hips == (PROPOSED.hips if is_plausible else HipCentres())
    assert set(result.flagged_measurements) == (EXPECTED_VALUES.keys() if is_plausible else set())


@pytest.mark.parametrize("is_proposed", [True, False])
def test_extreme_incidence_is_reported_only_for_user_centres(is_proposed):
    hip_axis = S1_MIDPOINT + 120 * np.array([np.sin(np.radians(-30)), np.cos(np.radians(-30))])
    result = update_measurements(replace(SPINE, hips=HipCentres((tuple(hip_axis),), 6, is_proposed=is_proposed)))
    assert get_pelvic_values(result)["pelvic_incidence_deg"] == (None if is_proposed else 10)
