"""Thoracolumbar radiographs, projected from the sample scan, whose levels are known from its CT result."""

import json
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.projections import PROJECTION_AXES, project_volume, resample_isotropic

from spinemap import Code, Level, SpineMapError, localize_xray, read_result
from spinemap.cli import main
from spinemap.core.levels import STANDARD_LEVELS
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.model import XrayModel
from spinemap.xray.preprocessing import convert_to_grayscale

MAX_MISSED_BODIES = {"frontal": 1, "lateral": 0}


@pytest.fixture(scope="module")
def isotropic_ct(chest):
    return resample_isotropic(chest)


@pytest.mark.parametrize("view", PROJECTION_AXES)
def test_view_is_recognized_and_top_level_labels_all_bodies(isotropic_ct, chest_result, view):
    radiograph = project_volume(isotropic_ct[0], view)
    result = localize_xray(radiograph)
    assert (result.view.name, result.facing) == (view, "left" if view == "lateral" else None)
    assert Code.ENDS_NOT_SEEN in [finding.code for finding in result.unresolved_findings]

    true_centroids = {}
    for vertebra in chest_result.vertebrae:
        superior_index, horizontal_index = np.delete(
            isotropic_ct[1].to_index(np.array(vertebra.centre_lps_mm)), PROJECTION_AXES[view]
        )
        true_centroids[vertebra.level] = np.array([horizontal_index + 0.5, len(radiograph) - superior_index - 0.5])
    true_levels = [
        min(true_centroids, key=lambda level: np.linalg.norm(true_centroids[level] - body.centre_px))
        for body in result.vertebrae
    ]
    labeled = localize_xray(radiograph, top=true_levels[0])
    errors_px = [
        np.linalg.norm(true_centroids[level] - body.centre_px)
        for level, body in zip(true_levels, labeled.vertebrae, strict=True)
    ]
    assert max(errors_px) < 10
    # Projected bodies are blurred, so one may be missed. That shifts the levels below it by one, and must be flagged.
    shifts = [
        STANDARD_LEVELS.index(level) - STANDARD_LEVELS.index(label)
        for level, label in zip(true_levels, labeled.levels, strict=True)
    ]
    assert shifts == sorted(shifts)
    assert shifts[-1] <= MAX_MISSED_BODIES[view]
    if shifts[-1]:
        (flag,) = (finding for finding in labeled.unresolved_findings if finding.code is Code.NUMBERING_UNCERTAIN)
        assert flag.levels[0].index <= labeled.levels[shifts.index(1)].index
        assert flag.levels[1] is labeled.levels[-1]
    assert list(labeled.levels[:3]) == true_levels[:3]
    assert len(set(true_levels)) >= 10
    assert labeled.confidences[0] == 1
    assert labeled.vertebrae[0].centre_px == pytest.approx(result.vertebrae[0].centre_px, abs=1)
    assert Code.ENDS_NOT_SEEN not in [finding.code for finding in labeled.findings]


def test_cli_processes_frontal_radiograph(isotropic_ct, tmp_path):
    radiograph = project_volume(isotropic_ct[0], "frontal")
    Image.fromarray((255 * radiograph / radiograph.max()).astype(np.uint8)).save(tmp_path / "radiograph.png")
    assert main(["xray", str(tmp_path / "radiograph.png"), "-o", str(tmp_path / "out"), "--view", "Frontal"]) == 0
    report = json.loads((tmp_path / "out/result.json").read_text())
    assert list(report["vertebrae"]["T6"]["corners"]) == [
        "left_superior",
        "right_superior",
        "right_inferior",
        "left_inferior",
    ]
    overall = report["measurements"]
    assert overall["cobb_deg"] == max(curve["cobb_deg"] for curve in overall["curves"]) < 20
    assert (report["view"], overall["sides_of"]) == ("frontal", "picture")
    assert read_result(tmp_path / "out").measurements.get_rounded_values() == {
        name: overall[name] for name in overall.keys() - {"curves", "uncertainty", "withheld"}
    }
    with pytest.raises(SpineMapError, match=r"(?i)hough"):
        localize_xray(radiograph, method="hough")


@pytest.mark.slow
def test_ct_slice_is_rejected(isotropic_ct, chest_result):
    hu, grid = isotropic_ct
    t6 = chest_result.vertebrae[chest_result.levels.index(Level.T6)]
    horizontal_index = round(grid.to_index(np.array(t6.centre_lps_mm))[2])
    with pytest.raises(SpineMapError, match=r"(?i)no spine"):
        localize_xray(sitk.GetImageFromArray(hu[::-1, :, horizontal_index].clip(-400, 1000)))


@pytest.mark.parametrize("name", ["frontal/aasce_p001_1", "lateral/wholespine_03"])
def test_validation_radiographs_pass_independent_scorer(shared, tmp_path, name):
    (radiograph,) = (path for path in (shared / "data/spine_films").glob(f"{name}.*") if path.suffix != ".json")
    assert main(["xray", str(radiograph), "-o", str(tmp_path)]) == 0
    command = [shared / "tools/score.py", "film", tmp_path / "result.json", radiograph.with_suffix(".json")]
    scores = json.loads(subprocess.check_output([sys.executable, *command]))
    assert scores["found"] >= 0.85 * scores["vertebrae"]
    assert max(error for key, error in scores.items() if key.endswith("deg_error") and error is not None) < 10


def test_refinement_does_not_merge_two_detections(radiograph, xray_result):
    bodies = xray_result.vertebrae[1:5]
    true_corners = np.array([list(body.corners_px.values()) for body in bodies])
    false_positive = 0.7 * true_corners[0] + 0.3 * true_corners[1]  # a detection that spans a disc
    model, levels = XrayModel(), [None] * 5
    corners, uncertainties, _ = refine_corners(
        convert_to_grayscale(radiograph), np.array([true_corners[0], false_positive, *true_corners[1:]]), levels, model
    )
    assert corners[1] == pytest.approx(false_positive)
    assert (uncertainties > model.thresholds.max_corner_uncertainty).all(axis=1).tolist() == [
        False,
        True,
        False,
        False,
        False,
    ]
