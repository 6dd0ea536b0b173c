"""Labeling of constructed detections, with a refiner that leaves their corners unchanged."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from PIL import Image

from spinemap import Code, Level, SpineMapError, localize_xray
from spinemap.core.levels import STANDARD_LEVELS, format_level_range
from spinemap.xray import geometry
from spinemap.xray.detection.candidates import BodyDetections
from spinemap.xray.detection.corner_refinement import RefinedBodies
from spinemap.xray.detection.search import _is_unambiguous_spine, apply_rotation, undo_rotation
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling import spine as spine_module
from spinemap.xray.labeling import trimming
from spinemap.xray.labeling.assignment import label_bodies
from spinemap.xray.labeling.quality import assess_labeling
from spinemap.xray.labeling.spine import build_detected_spine
from spinemap.xray.labeling.view_classification import classify_view
from spinemap.xray.model import XrayModel, XrayThresholds
from spinemap.xray.placement import align_with_adjacent_endplates, align_with_centerline

CLASS_NAMES = [level.name for level in STANDARD_LEVELS[1:]]
LUMBAR = ["L1", "L2", "L3", "L4", "L5", "S1"]
BODY_CORNERS_PX = np.array([(-20, -15), (20, -15), (20, 15), (-20, 15)])
CONFIDENT_SCORE, FAINT_SCORE = 0.8, 0.35


@pytest.fixture
def model(monkeypatch):
    def keep_corners(radiograph, corners, levels, model):
        return RefinedBodies(corners, np.full((len(corners), 4), 0.05), np.full((len(corners), 2), np.nan))

    for module in (spine_module, trimming):
        monkeypatch.setattr(module, "refine_corners", keep_corners)
    model = XrayModel()
    model.thresholds = XrayThresholds(0.1, 0.3, 0.45, 1, 2, 0.15)
    return model


def get_point_px(position):
    """Return the centroid of a body that is `position` spacings below the first."""
    return np.array([100, 60 + 40.0 * position])


def create_detections(names, positions=None, scores=None, view_class=ViewClass.FACING_LEFT):
    """Return a body for each predicted level in `names`. A name such as `L5/S1` splits the probability."""
    probabilities = np.full((len(names), len(CLASS_NAMES) + 1), 0.002)
    for index, name in enumerate(names):
        probabilities[index, [CLASS_NAMES.index(part) for part in name.split("/")]] = 1
    centroids = np.array([get_point_px(position) for position in positions or range(len(names))])
    return BodyDetections(
        centroids[:, None] + BODY_CORNERS_PX,
        np.array([(scores or {}).get(index, CONFIDENT_SCORE) for index in range(len(names))]),
        probabilities / probabilities.sum(axis=1, keepdims=True),
        np.eye(len(ViewClass))[[view_class] * len(names)],
    )


def label_detections(model, detections, top=None, **positions):
    """Return the level range, the position of the last body and the flags, with each named level at its position."""
    points_px = {Level[name]: get_point_px(position) for name, position in positions.items()}
    spine = build_detected_spine(Image.new("F", (200, 1200)), detections, model, top=top, level_points_px=points_px)
    last_position = round((spine.corners[-1, :, 1].mean() - 60) / 40, 1)
    _, flags = assess_labeling(spine, model.thresholds)
    return format_level_range(spine.levels), last_position, {flag.code for flag in flags}


@pytest.mark.parametrize("view_class", [ViewClass.FACING_LEFT, ViewClass.FACING_RIGHT])
def test_bias_of_model_is_subtracted_from_slope_of_c2_alone(model, view_class):
    model.c2_tilt_bias_deg = 2
    detections = create_detections(CLASS_NAMES[:6], view_class=view_class)
    corners = build_detected_spine(Image.new("F", (200, 1200)), detections, model).corners
    delta_x, delta_y = (corners[:, 3] - corners[:, 2]).T
    assert np.degrees(np.arctan2(delta_y, np.abs(delta_x))) == pytest.approx([-2, 0, 0, 0, 0, 0])


def test_faint_s2_is_excluded_without_flag(model):
    detections = create_detections([*LUMBAR, "S1"], scores={6: FAINT_SCORE})
    assert label_detections(model, detections) == ("L1-S1", 5, set())


def test_thoracic_count_does_not_lower_confidence_on_lumbar_view():
    posteriors = label_bodies(create_detections(["T11", "T12", *LUMBAR]), 3, {}).posteriors
    assert posteriors[:2] == pytest.approx(posteriors[2], abs=0.005)


def test_confident_body_below_s1_is_flagged(model):
    *_, codes = label_detections(model, create_detections([*LUMBAR, "S1"]))
    assert codes & {Code.LEFT_OUT_AS_SACRUM, Code.NUMBERING_UNCERTAIN}


@pytest.mark.parametrize("s1_score", [CONFIDENT_SCORE, FAINT_SCORE])
def test_l5_that_resembles_s1_is_labeled_by_count_and_flagged(model, s1_score):
    detections = create_detections([*LUMBAR[:4], "L5/S1", "S1"], scores={5: s1_score})
    assert label_detections(model, detections) == ("L1-S1", 5, {Code.NUMBERING_UNCERTAIN})


@pytest.mark.parametrize("constraint", [{"top": Level.T12}, {"L5": 5}, {"S1": 6}, {"L2": 2, "L4": 4}], ids=str)
def test_specified_level_moves_s1_to_body_below(model, constraint):
    detections = create_detections([*LUMBAR, "S1"], scores={6: FAINT_SCORE})
    assert label_detections(model, detections, **constraint) == ("T12-S1", 6, set())


@pytest.mark.parametrize("constraint", [{"top": Level.L2}, {"S1": 4}], ids=str)
def test_specified_level_moves_s1_to_body_above(model, constraint):
    assert label_detections(model, create_detections(LUMBAR), **constraint) == ("L2-S1", 4, set())


def test_specified_s1_adds_undetected_body(model):
    assert label_detections(model, create_detections(LUMBAR), S1=6) == ("T12-S1", 6, set())


def test_specified_s1_anchors_frontal_view(model):
    detections = create_detections(LUMBAR[:5], view_class=ViewClass.FRONTAL)
    assert label_detections(model, detections, S1=4) == ("L2-L5", 3, set())


def test_specified_levels_confirm_six_lumbar_vertebrae(model):
    assert label_detections(model, create_detections(["T12", *LUMBAR]), L1=0, S1=6) == ("L1-S1", 6, set())


def test_specified_s1_keeps_distant_c2_and_flags_count(model):
    level_range, last_position, codes = label_detections(model, create_detections(CLASS_NAMES), S1=24)
    assert (level_range, last_position) == ("C2-S1", 24)
    assert Code.COUNT_UNUSUAL in codes


def test_specified_levels_remove_faint_body_between_them(model):
    detections = create_detections(["T12", *LUMBAR], scores={2: FAINT_SCORE})
    assert label_detections(model, detections, L1=1, L2=3)[:2] == ("T12-L5", 6)


def test_count_from_specified_level_across_faint_body_is_uncertain(model):
    detections = create_detections(CLASS_NAMES[6:14], scores={3: FAINT_SCORE})
    assert label_detections(model, detections, top=Level.T1)[2] == {Code.BODY_FAINT, Code.NUMBERING_UNCERTAIN}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"L2": 3, "L4": 1}, "L4 lies above .* L2"),
        ({"L2": 1, "L3": 1.2}, "L2 and L3 .* same"),
        ({"L1": 0, "L2": 3}, "L1 as body 1 and L2 as body 4"),
        ({"top": Level.L1, "L1": 2}, "L1 .* two"),
        ({"S1": 12}, "S1 lies about 7 levels"),
        ({"C1": 0}, "C1 cannot"),
    ],
    ids=str,
)
def test_contradictory_levels_are_rejected(model, constraint, message):
    with pytest.raises(SpineMapError, match=message):
        label_detections(model, create_detections(LUMBAR), **constraint)


def test_point_beside_spine_is_rejected(model):
    with pytest.raises(SpineMapError, match="L3 lies beside"):
        build_detected_spine(
            Image.new("F", (200, 400)),
            create_detections(LUMBAR),
            model,
            level_points_px={Level.L3: np.array([170, 140])},
        )


@pytest.mark.parametrize("score", [FAINT_SCORE, 0.7])
def test_duplicate_detection_is_removed(model, score):
    detections = create_detections(["L1", "L2", *LUMBAR[1:]], [0, 1, 1.45, 2, 3, 4, 5], {2: score})
    assert label_detections(model, detections) == ("L1-S1", 5, set())


def test_missed_body_is_interpolated_and_flagged(model):
    detections = create_detections(["L1", "L2", "L4", "L5", "S1"], [0, 1, 3, 4, 5])
    assert label_detections(model, detections) == ("L1-S1", 5, {Code.BODY_FAINT})


@pytest.mark.parametrize(
    ("first_name", "frontal_probability", "expected"),
    [("C2", 0.8, ViewClass.FACING_LEFT), ("C2", 0.98, ViewClass.FRONTAL), ("C3", 0.8, ViewClass.FRONTAL)],
)
def test_c2_overrules_indecisive_frontal_view(first_name, frontal_probability, expected):
    view_probabilities = np.tile([1 - frontal_probability, 0, frontal_probability, 0], (3, 1))
    detections = replace(create_detections([first_name, "C4", "C5"]), view_probabilities=view_probabilities)
    assert classify_view(detections, None) is expected


def test_centerline_reduces_tilt_of_outlier_only():
    corners = create_detections(LUMBAR[:5]).corners
    corners[2] = get_point_px(2) + BODY_CORNERS_PX @ geometry.build_rotation_matrix(np.radians(8)).T
    aligned = align_with_centerline(corners, STANDARD_LEVELS[-6:-1])
    tilts_deg = np.angle(-geometry.compute_anterior_vector(aligned) @ (1, 1j), deg=True)
    assert tilts_deg == pytest.approx([0, 0, 6, 0, 0])


def test_adjacent_endplates_reduce_tilt_of_thoracic_outlier_only():
    names = ["T9", "T10", "T11", "T12", "L1", "L2", "L3"]
    corners = create_detections(names).corners
    for index in (1, 5):
        corners[index] = get_point_px(index) + BODY_CORNERS_PX @ geometry.build_rotation_matrix(np.radians(8)).T
    aligned = align_with_adjacent_endplates(corners, tuple(Level[name] for name in names))
    tilts_deg = np.angle(-geometry.compute_anterior_vector(aligned) @ (1, 1j), deg=True)
    assert tilts_deg == pytest.approx([0, 5.2, 1.4, 0, 0, 8, 0])


def test_adjacent_endplates_preserve_wedged_body():
    corners = create_detections(["T9", "T10", "T11"]).corners
    corners[1, [0, 3], 1] += (5, -5)
    assert align_with_adjacent_endplates(corners, (Level.T9, Level.T10, Level.T11)) == pytest.approx(corners)


@pytest.mark.parametrize(
    ("names", "faint_names", "expected"),
    [
        (CLASS_NAMES, ["T2"], "T2"),
        (CLASS_NAMES, ["T2", "T5"], "T2-T5"),
        (CLASS_NAMES, ["C2", "T2"], "C2-T2"),
        (LUMBAR, ["L3"], "L1-L3"),
    ],
)
def test_faint_body_lowers_confidence_only_where_it_separates_from_landmarks(model, names, faint_names, expected):
    detections = create_detections(names, scores={names.index(name): FAINT_SCORE for name in faint_names})
    spine = build_detected_spine(Image.new("F", (200, 1200)), detections, model)
    confidences, _ = assess_labeling(spine, model.thresholds)
    assert format_level_range(list(compress(spine.levels, confidences < 0.9))) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"names": [*CLASS_NAMES, "S1"], "scores": {24: 0.1}}, True),
        ({"names": CLASS_NAMES[1:]}, False),
        ({"names": [*CLASS_NAMES[:8], *CLASS_NAMES[7:]]}, False),
        ({"names": CLASS_NAMES, "scores": {23: 0.2}}, False),
        ({"names": CLASS_NAMES, "positions": [*range(8), *range(9, 25)]}, False),
    ],
    ids=["complete", "no C2", "extra body", "faint S1", "wide gap"],
)
def test_search_stops_early_only_for_unambiguous_spine(arguments, expected):
    assert _is_unambiguous_spine(create_detections(**arguments), min_body_score=0.3) == expected


@pytest.mark.parametrize("rotation_count", range(4))
def test_rotation_of_point_matches_rotation_of_image(rotation_count):
    pixels, point_px = np.zeros((30, 20)), np.array([3.5, 7.5])
    pixels[7, 3] = 1
    rotated_px = apply_rotation(point_px, rotation_count, (20, 30))
    assert rotated_px == pytest.approx(np.argwhere(np.rot90(pixels, rotation_count))[0, ::-1] + 0.5)
    assert undo_rotation(rotated_px, rotation_count, (20, 30)) == pytest.approx(point_px)


def test_specified_level_renumbers_sample(radiograph, xray_result):
    centroid_px = xray_result.get_centroids_px()["C5"]
    result = localize_xray(radiograph, levels={"C6": tuple(centroid_px)})
    assert result.get_centroids_px()["C6"] == pytest.approx(centroid_px, abs=1)
    assert result["C6"].confidence == 1
