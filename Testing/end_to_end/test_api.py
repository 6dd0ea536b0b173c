"""The public Python API, as a notebook uses it."""

import copy
import inspect
import io
import pickle
import re

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support import phantoms

import spinemap
from spinemap import Level, SpineMapError
from spinemap.cli.parser import build_parser
from spinemap.samples import CERVICAL_XRAY_PATH


def test_result_has_a_short_repr_and_is_indexed_by_level(chest_result, xray_result):
    assert repr(chest_result) == "<CtResult C6-L3 (17)>"
    assert repr(xray_result.mark_reviewed()) == "<XrayResult C2-C7 (6), reviewed>"
    vertebra = chest_result.vertebrae[chest_result.levels.index(Level.L1)]
    assert chest_result["l1"].centre_lps_mm == copy.copy(chest_result[Level.L1]).centre_lps_mm == vertebra.centre_lps_mm
    assert (
        chest_result["L1"]["trabecular_hu"] == chest_result.measurements.get_rounded_values(Level.L1)["trabecular_hu"]
    )
    assert ("L1" in chest_result, "L5" in chest_result) == (True, False)
    with pytest.raises(KeyError, match=r"L5.*C6-L3"):
        chest_result["L5"]


def test_result_has_a_length_and_is_indexed_by_whole_spine_measurement(chest_result):
    assert len(chest_result) == 17
    assert chest_result["cobb_deg"] == chest_result.measurements.get_rounded_values()["cobb_deg"] > 0
    assert chest_result["cobb_deg_uncertainty"] > 0
    assert ("lordosis_l1_s1_deg" in chest_result, chest_result["lordosis_l1_s1_deg"]) == (True, None)
    with pytest.raises(KeyError, match="each level"):
        chest_result["trabecular_hu"]


def test_dataframe_has_nan_for_withheld_values(chest_result):
    pytest.importorskip("pandas")
    frame = chest_result.to_dataframe()
    assert list(frame.index) == phantoms.get_level_names(chest_result)
    assert frame.loc["L1", "trabecular_hu_uncertainty"] == chest_result["L1"]["trabecular_hu_uncertainty"] > 0
    assert np.isnan(frame.loc["L3", "trabecular_hu"])
    assert frame["cobb_deg"].nunique() == 1


def test_xray_result_from_a_path_renders_saves_and_reloads(xray_result, tmp_path):
    result = pickle.loads(pickle.dumps(spinemap.localize_xray(str(CERVICAL_XRAY_PATH))))
    result.save(tmp_path)
    reloaded = spinemap.read_result(tmp_path)
    assert reloaded["C5"] == result["C5"] == xray_result["C5"]
    from_path, from_pixels, from_disk = (
        Image.open(io.BytesIO(source._repr_png_())) for source in (result, xray_result, reloaded)
    )
    np.testing.assert_array_equal(from_path, from_disk)
    np.testing.assert_allclose(np.asarray(from_pixels, int), from_disk, atol=1)


def test_tilde_expands_to_the_user_directory(xray_result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    xray_result.save("~/out")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert spinemap.read_result("~/out").levels == xray_result.levels
    assert tuple(spinemap.compare_results("~/out", "~/out").matching.level_map) == xray_result.levels
    sitk.WriteImage(phantoms.build_column_mask(), tmp_path / "home/mask.nrrd")
    assert spinemap.read_mask("~/mask.nrrd").GetSize() == spinemap.read_scan("~/mask.nrrd").GetSize()
    assert spinemap.read_film("~/out/preview.png").GetDimension() == 2
    (tmp_path / "home/study").mkdir()
    with pytest.raises(SpineMapError, match=r"(?i)(results|output).*input"):
        spinemap.run_cohort("xray", "~/study", "~/study")


def test_segment_ct_accepts_paths(tmp_path):
    sitk.WriteImage(phantoms.build_column_mask(), tmp_path / "mask.nrrd")
    result = spinemap.segment_ct(mask=tmp_path / "mask.nrrd", keep_labels=True)
    assert list(result) == ["L1", "L2", "L3", "L4"]
    assert result._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(SpineMapError, match="does not exist"):
        spinemap.segment_ct("absent.nii.gz")


def test_public_names_are_listed_and_their_parameters_documented():
    assert {"segment_ct", "localize_xray", "compare_results", "read_result"} <= set(dir(spinemap))
    for name in spinemap.__all__:
        member = getattr(spinemap, name)
        docstring = member.__doc__ or ""
        # A dataclass gets its signature as a docstring, and a decorator can prepend the text "None".
        assert re.match(r"[A-Z`]\S* \S+ ", docstring), name
        assert not docstring.startswith(("None", f"{name}(")), name
        if inspect.isfunction(member):
            for parameter in inspect.signature(member).parameters:
                assert re.search(rf"^\s*{parameter}:|`{parameter}`", docstring, re.MULTILINE), (name, parameter)
    assert "keep_labels:" in spinemap.segment_ct.__doc__


@pytest.mark.parametrize("command", ["ct a", "xray a", "cohort CT a", "compare a b", "agree a b", "evaluate ct a b"])
def test_commands_accept_the_common_options(command):
    args = build_parser().parse_args([*command.split(), "-o", "out", "--quiet", "--overwrite"])
    assert (args.quiet, args.overwrite) == (True, True)
