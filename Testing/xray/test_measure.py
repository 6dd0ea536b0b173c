from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from support.stacked_spines import (
    BODY_CORNERS,
    FULL_SPINE,
    LUMBAR,
    S_CURVE_TILTS_DEG,
    STANDING_TILTS_DEG,
    build_spine_result,
)

from spinemap import Code, Level, SpineMapError
from spinemap.spine.fracture_grading import THORACOLUMBAR_LEVELS, WALL_SITE_INDICES, load_bundled_norms
from spinemap.xray.annotations import build_annotations
from spinemap.xray.calibration import get_patient_left_side, get_pixel_calibration
from spinemap.xray.editing import apply_point_edits, relabel_body
from spinemap.xray.geometry import build_rotation_matrix
from spinemap.xray.measure import measure_neck, update_measurements
from spinemap.xray.result import XrayOptions, XrayResult, XrayVertebra
from spinemap.xray.storage import xray_result_from_json, xray_result_to_json
from spinemap.xray.views import CERVICAL_BODY_LEVELS, FRONTAL, LATERAL

CORNERS, LEVELS = LATERAL.corner_names, CERVICAL_BODY_LEVELS


def measure_synthetic_neck(bend_deg=0, facing="right", levels=LEVELS, slip_px=0, pixel_mm=None):
    """Measure bodies of 40 x 30 pixels, 40 apart, with C4 and above shifted anteriorly by `slip_px`."""
    bodies, mirror = [], (1 if facing == "right" else -1, 1)
    for index, level in enumerate(levels):
        center = np.array([slip_px * (index < 3), 40 * index])
        corners = (center + BODY_CORNERS @ build_rotation_matrix(np.radians(bend_deg * (index - 2))).T) * mirror
        corners_by_name = dict(list(zip(CORNERS, corners, strict=True))[2 * (level is Level.C2) :])
        bodies.append(XrayVertebra(level, center * mirror, corners_by_name, 1))
    options = XrayOptions(pixel_mm=pixel_mm, calibration_plane=pixel_mm and "patient")
    return measure_neck(XrayResult(vertebrae=tuple(bodies), facing=facing, size_px=(500, 500), options=options))


@pytest.mark.parametrize("facing", ["left", "right"])
@pytest.mark.parametrize("bend", [4, -3])
def test_angle_signs_are_independent_of_facing(facing, bend):
    measurements = measure_synthetic_neck(bend, facing)
    overall = measurements.get_rounded_values()
    assert [overall[f"{name}_deg"] for name in ("lordosis_c2_c7", "lordosis_c2_c6", "c7_slope")] == [
        5 * bend,
        4 * bend,
        3 * bend,
    ]
    assert [measurements.get_rounded_values(level)["segmental_angle_deg"] for level in LEVELS] == [bend] * 5 + [None]


@pytest.mark.parametrize("facing", ["left", "right"])
def test_lengths_are_independent_of_facing(facing):
    measurements = measure_synthetic_neck(facing=facing, slip_px=6, pixel_mm=0.5)
    c4 = measurements.get_rounded_values(Level.C4)
    assert [c4[f"{name}_mm"] for name in ("anterior_height", "posterior_disc_below", "slip")] == [15, 5, 3]
    assert (c4["slip_widths"], measurements.get_rounded_values(Level.C3)["slip_mm"]) == (0.15, 0)
    assert measurements.get_rounded_values()["sagittal_vertical_axis_mm"] == 13


def test_millimeters_require_calibration():
    c4 = measure_synthetic_neck().get_rounded_values(Level.C4)
    assert {value for name, value in c4.items() if name.endswith("_mm")} == {None}
    assert (c4["anterior_height_widths"], measure_synthetic_neck().by_level[Level.C4]["slip_mm"].code) == (
        0.75,
        Code.NOT_CALIBRATED,
    )


def test_measurements_that_require_c7_are_withheld_without_it():
    measurements = measure_synthetic_neck(4, levels=LEVELS[:5], pixel_mm=0.5)
    assert [name for name, value in measurements.get_rounded_values().items() if value is not None] == [
        "lordosis_c2_c6_deg",
        "scale_at",
    ]
    assert Level.C7 in measurements.overall["lordosis_c2_c7_deg"].levels


@pytest.mark.parametrize(
    ("stated", "imager", "expected"),
    [
        (None, None, (None, None)),
        ("0\\0", "", (None, None)),
        ("0.2\\0.3", None, (0.3, "unknown")),
        (None, "0.2\\0.2", (0.2, "detector")),
        ("0.2\\0.2", "0.200\\0.200 ", (0.2, "detector")),
        ("0.17\\0.17", "0.2\\0.2", (0.17, "patient")),
        ("0.17\\0.17", None, (0.17, "unknown")),
    ],
)
def test_calibration_comes_only_from_dicom_tags(stated, imager, expected):
    radiograph = sitk.Image(8, 8, sitk.sitkUInt8)
    radiograph.SetSpacing((0.1, 0.1))
    for tag, value in (("0028|0030", stated), ("0018|1164", imager)):
        if value is not None:
            radiograph.SetMetaData(tag, value)
    assert get_pixel_calibration(radiograph) == expected


def replace_body(result, level, **changes):
    bodies = tuple(replace(body, **changes) if body.level is level else body for body in result.vertebrae)
    return update_measurements(replace(result, vertebrae=bodies))


def test_sagittal_alignment_of_full_spine():
    result = build_spine_result(STANDING_TILTS_DEG, FULL_SPINE, pixel_mm=1)
    overall, centres = result.measurements.get_rounded_values(), result.get_centroids_px()
    names = "t1_slope", "kyphosis_t4_t12", "lordosis_l1_l5", "lordosis_l1_s1", "sacral_slope"
    assert [overall[f"{name}_deg"] for name in names] == [22.5, 35, 48, 60, 40]
    anterior_offset = centres["C7"][0] - result.get_corners_px()["S1 posterior_superior"][0]
    assert overall["vertical_axis_c7_s1_mm"] == pytest.approx(anterior_offset, abs=0.06)
    assert result.measurements.get_rounded_values(Level.L5)["segmental_angle_deg"] == 12
    prominent_angles = {
        name
        for name, drawing in build_annotations(result).items()
        if drawing.is_visible_by_default and drawing.markup_type == "Angle"
    }
    assert prominent_angles == {"C2-C7 angle", "T4-T12 angle", "L1-S1 angle", "S1 slope"}


def measure_kyphosis_with_hidden_bodies(*names):
    result = build_spine_result(STANDING_TILTS_DEG, FULL_SPINE)
    bodies = tuple(
        replace(body, hidden_corners=frozenset(body.corners_px)) if body.level.name in names else body
        for body in result.vertebrae
    )
    return update_measurements(replace(result, vertebrae=bodies)).measurements.overall["kyphosis_t4_t12_deg"]


def test_uncertainty_of_interpolated_slope_grows_with_hidden_range_until_it_is_withheld():
    kyphoses = [measure_kyphosis_with_hidden_bodies(*names) for names in ([], ["T4"], ["T1", "T2", "T3", "T4"])]
    assert all(abs(kyphosis - 35) < kyphosis.uncertainty for kyphosis in kyphoses)
    assert kyphoses[0].uncertainty < kyphoses[1].uncertainty < kyphoses[2].uncertainty / 1.5
    assert measure_kyphosis_with_hidden_bodies("T2", "T3", "T4", "T5", "T6").code is Code.ENDPLATE_HIDDEN


def test_angle_uncertainty_follows_from_corner_errors():
    angle = build_spine_result(STANDING_TILTS_DEG, FULL_SPINE).measurements.overall["lordosis_l1_s1_deg"]
    assert angle.uncertainty == pytest.approx(1.96 * np.degrees(2 * 0.3 / 40), rel=0.1)


@pytest.mark.parametrize(("slip_widths", "grade"), [(0.02, 0), (-0.3, 0), (0.2, 1), (0.4, 2), (0.8, 4)])
def test_listhesis_on_sacrum_is_measured_and_graded(slip_widths, grade):
    result = build_spine_result([0] * 6, LUMBAR)
    moved = {
        name: point + np.array([40 * slip_widths, 0])
        for name, point in result.get_corners_px().items()
        if name[0] == "L"
    }
    last = apply_point_edits(result, moved).measurements.get_rounded_values(Level.L5)
    assert (last["slip_widths"], last["meyerding_grade"]) == (pytest.approx(slip_widths), grade)


def test_only_wedged_body_is_graded():
    heights = np.exp(load_bundled_norms().log_sizes[:, WALL_SITE_INDICES])
    heights[THORACOLUMBAR_LEVELS.index(Level.L1), 0] *= 0.72
    measurements = build_spine_result([0] * 17, THORACOLUMBAR_LEVELS, heights=heights).measurements
    grades = {level: measurements.get_rounded_values(level)["genant_grade"] for level in THORACOLUMBAR_LEVELS}
    assert {level: grade for level, grade in grades.items() if grade} == {Level.L1: 2}


def test_hidden_endplate_is_withheld_until_its_corner_is_moved():
    result = replace_body(
        build_spine_result(STANDING_TILTS_DEG, FULL_SPINE), Level.C7, hidden_corners=frozenset({"anterior_inferior"})
    )
    assert result.measurements.overall["lordosis_c2_c7_deg"].code is Code.ENDPLATE_HIDDEN
    assert result.measurements.get_rounded_values()["c7_slope_deg"] == 25
    name = "C7 anterior_inferior"
    edited = apply_point_edits(result, {name: result.get_corners_px()[name] + 0.02})
    assert edited.measurements.get_rounded_values()["lordosis_c2_c7_deg"] == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize(
    ("left_side", "sides", "sides_of"),
    [
        (None, ["left", "right"], "picture"),
        ("left", ["left", "right"], "patient"),
        ("right", ["right", "left"], "patient"),
    ],
)
def test_frontal_curves_have_sides_levels_and_angles(left_side, sides, sides_of):
    measurements = build_spine_result(
        S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, FRONTAL, patient_left_side=left_side
    ).measurements
    main, lower = measurements.curves
    assert [main.convex_side, lower.convex_side, measurements.overall["sides_of"]] == [*sides, sides_of]
    assert main.is_image_side == lower.is_image_side == ("image left" in str(main)) == (left_side is None)
    assert (main.upper_level, main.apex_level, main.lower_level) == (Level.T1, Level.T5, Level.T9)
    assert measurements.overall["cobb_deg"] == main.cobb_deg == pytest.approx(np.ptp(S_CURVE_TILTS_DEG), abs=0.5)
    assert measurements.get_rounded_values()["t1_tilt_deg"] == (20 if left_side == "right" else -20)


@pytest.mark.parametrize(("quarter_turns", "side", "is_image_side"), [(2, "right", False), (1, "left", True)])
def test_patient_left_refers_to_rotated_image_as_displayed(quarter_turns, side, is_image_side):
    upright = build_spine_result(S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, FRONTAL, patient_left_side="left")
    rotation = build_rotation_matrix(quarter_turns * np.pi / 2)
    bodies = tuple(body.transform_points(lambda points: points @ rotation) for body in upright.vertebrae)
    curve = measure_neck(replace(upright, vertebrae=bodies)).curves[0]
    assert (curve.convex_side, curve.is_image_side) == (side, is_image_side)


@pytest.mark.parametrize("left_side", [None, "right"])
def test_stored_curve_retains_its_laterality_reference(left_side):
    result = build_spine_result(S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, FRONTAL, patient_left_side=left_side)
    content = xray_result_to_json(result)
    for entry in content["measurements"]["curves"]:
        del entry["sides_of"]  # release 0.2.0 stores it only for the whole result
    assert list(map(str, xray_result_from_json(content).measurements.curves)) == list(
        map(str, result.measurements.curves)
    )


def test_rotated_frontal_image_retains_cobb_angle_but_withholds_balance():
    upright = build_spine_result(S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, FRONTAL)
    bodies = tuple(
        body.transform_points(lambda points: points @ build_rotation_matrix(np.pi / 2)) for body in upright.vertebrae
    )
    overall = measure_neck(replace(upright, vertebrae=bodies)).overall
    assert overall["cobb_deg"] == pytest.approx(upright.measurements.overall["cobb_deg"], abs=0.1)
    assert overall["coronal_balance_widths"].code is Code.FILM_TURNED


@pytest.mark.parametrize(
    ("tag", "side"), [("L\\F", "right"), ("R\\F ", "left"), ("A\\F", None), ("L\\H", None), ("", None)]
)
def test_patient_left_comes_from_patient_orientation_tag(tag, side):
    radiograph = sitk.Image(8, 8, sitk.sitkUInt8)
    radiograph.SetMetaData("0020|0020", tag)
    assert get_patient_left_side(radiograph) == side


def test_renaming_one_body_relabels_all_and_resolves_only_labeling_findings():
    findings = Code.ENDS_NOT_SEEN.create_finding(), Code.BODY_FAINT.create_finding(Level.L2)
    result = relabel_body(replace(build_spine_result([0] * 6, LUMBAR), review_flags=findings), Level.L1, Level.T12)
    assert result.levels == FULL_SPINE[-7:-1]
    assert result.review_flags == (Code.BODY_FAINT.create_finding(Level.L1),)
    assert result.measurements.by_level[Level.L5]["anterior_height_widths"].code is Code.ENDPLATE_HIDDEN
    with pytest.raises(SpineMapError, match=r"S1.*frontal|frontal.*S1"):
        relabel_body(build_spine_result(S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, FRONTAL), Level.L5, Level.S1)
