"""Corrections of results in Python, and the saving of stored results."""

import numpy as np
import pytest
from support.command_line import read_files
from support.ct_results import assert_voxels_equal

import spinemap
from spinemap import SpineMapError
from spinemap.samples import CERVICAL_XRAY_PATH


def test_ct_grade_and_points_are_measured_and_saved(short_slab_result, tmp_path):
    original, points = short_slab_result["L2"], short_slab_result.points
    superior_axis = original.body.shape.axes[:, 2]
    moved_points = {"L2 front upper": points["L2 front upper"] - 4 * superior_axis, "L2 roi": points["L2 roi"] + 2}
    corrected = short_slab_result.mark_reviewed().with_points(moved_points).with_grade("l2", 0)
    assert corrected["L2"]["anterior_height_mm"] == pytest.approx(original["anterior_height_mm"] - 4, abs=0.3)
    assert corrected["L2"]["posterior_height_mm"] == original["posterior_height_mm"]
    assert (short_slab_result["L2"], corrected.reviewed) == (original, False)
    assert_voxels_equal(corrected.labels, short_slab_result.labels)
    corrected.save(tmp_path)
    stored = spinemap.read_result(tmp_path)
    assert (stored["L2"]["genant_grade"], stored["L2"]["grade_from"]) == (0, "reader")
    assert stored.points["L2 roi"] == pytest.approx(moved_points["L2 roi"], abs=0.01)
    assert "replaced" in short_slab_result.save(tmp_path, overwrite=True)


def test_stored_ct_result_is_copied_but_needs_its_own_scan_for_a_correction(short_slab_result, slab, tmp_path):
    short_slab_result.save(tmp_path / "first")
    stored = spinemap.read_result(tmp_path / "first")
    stored.save(tmp_path / "copy")
    assert read_files(tmp_path / "copy") == read_files(tmp_path / "first")
    with pytest.raises(SpineMapError, match="image="):
        stored.with_grade("L2", 1)
    with pytest.raises(SpineMapError, match="image="):
        stored.mark_reviewed().save(tmp_path / "reviewed")
    with pytest.raises(SpineMapError, match="not the scan of this result"):
        spinemap.read_result(tmp_path / "first", image=slab).with_grade("L2", 1)


def test_stored_result_of_a_mask_is_relabelled_and_given_hips_without_an_image(phantom_results, tmp_path):
    phantom_results["L1"].save(tmp_path)
    corrected = spinemap.read_result(tmp_path).with_level("L1", "L2")
    assert list(corrected) == ["L2", "L3", "L4", "L5"]
    hip_centres = np.add(corrected["L5"].centre_lps_mm, [(-85, -30, -100), (85, -30, -100)])
    np.testing.assert_allclose(corrected.with_hip_centres(hip_centres[::-1]).hip_centres, hip_centres)


def test_stored_radiograph_is_corrected_and_saved_elsewhere(xray_result, tmp_path):
    xray_result.save(tmp_path / "first")
    stored = spinemap.read_result(tmp_path / "first", image=CERVICAL_XRAY_PATH)
    position = stored.points["C7 anterior_inferior"] + (0, 6)
    corrected = stored.with_points({"C7 anterior_inferior": position}).with_hip_centres([(20, 30)])
    assert abs(corrected["lordosis_c2_c7_deg"] - stored["lordosis_c2_c7_deg"]) > 2
    corrected.with_level("C7", "T1").save(tmp_path / "second")
    saved = spinemap.read_result(tmp_path / "second")
    assert saved.points["T1 anterior_inferior"] == pytest.approx(position)
    assert saved.hip_centres == ((20, 30),)
    assert spinemap.read_result(tmp_path / "first").levels == xray_result.levels


@pytest.mark.parametrize(
    ("method_name", "arguments", "pattern"),
    [
        ("with_level", ("C3", "C4"), "C3"),
        ("with_grade", ("L2", 4), "got 4"),
        ("with_points", ({"L2 top": (0, 0, 0)},), "L2 front upper"),
        ("with_points", ({"L2 roi": (0, float("nan"), 0)},), "three finite"),
        ("with_points", ({"L2 roi": (900, 0, 0)},), "must lie in L2"),
        ("with_hip_centres", ([(1, 2)],), "three finite"),
    ],
)
def test_invalid_ct_correction_is_rejected(short_slab_result, method_name, arguments, pattern):
    with pytest.raises(SpineMapError, match=pattern):
        getattr(short_slab_result, method_name)(*arguments)
