"""Atomic output: no data is lost to --overwrite, a concurrent run, a locked file, a failed export or a memory error."""

import io
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import SimpleITK as sitk
from PIL import Image
from support import phantoms
from support.command_line import read_files, run_command
from support.file_locks import hold_files_open

from spinemap import SpineMapError, read_film, read_result, write_ct_result, write_xray_result
from spinemap.core.errors import OUT_OF_MEMORY_MESSAGE
from spinemap.io import meshes, slicer_formats
from spinemap.models.model import Model
from spinemap.models.onnx_session import OnnxNetwork
from spinemap.samples import CERVICAL_XRAY_PATH


def accept_result(output):
    write_ct_result(read_result(output).mark_reviewed(), output, overwrite=True)


def paint_labels(output):
    labels = sitk.ReadImage(output / "vertebrae.seg.nrrd")
    labels[:5, :5, :5] = 20
    sitk.WriteImage(labels, output / "vertebrae.seg.nrrd", True)


def move_centroid(output):
    slicer_formats.write_point_markups(output / "centroids.mrk.json", centres={"L1": (30, 22, 110)})


@pytest.mark.parametrize("edit_result", [accept_result, paint_labels, move_centroid])
def test_overwrite_archives_manual_edits_and_reports_the_path(fake_ct_command, tmp_path, capsys, edit_result):
    output = tmp_path / "out"
    run_command(*fake_ct_command, "-o", output)
    edit_result(output)
    original_files = read_files(output)
    for _ in range(2):  # the second run replaces an unedited result
        assert run_command(*fake_ct_command, "-o", output, "--top", "T1", "--overwrite") == 0
    (archive,) = (output / "replaced").iterdir()
    assert read_files(archive) == original_files
    assert capsys.readouterr().out.count(str(archive)) == 1
    assert read_result(output).levels[0].name == "T1"


def test_overwrite_archives_exported_and_released_corrections(xray_result, first_release, tmp_path):
    radiograph = read_film(CERVICAL_XRAY_PATH)
    write_xray_result(xray_result, tmp_path / "out", radiograph, by_hand=True)
    for output in (tmp_path / "out", first_release / "xray"):
        original_files = read_files(output)
        assert "replaced" in write_xray_result(xray_result, output, radiograph, overwrite=True)
        assert read_files(output / "replaced/earlier") == original_files


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_writes_leave_one_complete_result(phantom_results, tmp_path, monkeypatch, overwrite):
    results = phantom_results.values()
    barrier, written_tops = threading.Barrier(2), []

    def write_exclusively(*arguments, real_write=slicer_formats.write_point_markups, **keywords):
        with pytest.raises(threading.BrokenBarrierError):  # the lock must exclude the other thread
            barrier.wait(0.5)
        written_tops.append(next(iter(keywords["centres"])))
        real_write(*arguments, **keywords)

    monkeypatch.setattr(slicer_formats, "write_point_markups", write_exclusively)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(write_ct_result, result, tmp_path / "out", overwrite=overwrite) for result in results]
    errors = [str(future.exception()) for future in futures if future.exception()]
    assert ["--overwrite" in error for error in errors] == ([] if overwrite else [True])
    written = read_result(tmp_path / "out")
    assert written.levels[0].name == written_tops[-1]
    assert phantoms.compute_label_agreement(written.labels, phantom_results[written_tops[-1]].labels) == 1


@pytest.mark.parametrize("name", ["measurements.csv", "preview.png", "result.json"])
def test_write_with_a_locked_file_changes_nothing(fake_ct_command, tmp_path, name):
    output = tmp_path / "out"
    run_command(*fake_ct_command, "-o", output)
    paint_labels(output)
    original_files = read_files(output)
    with hold_files_open(output / name), pytest.raises(SpineMapError, match=f"{name}.*open"):
        accept_result(output)
    assert read_files(output) == original_files
    accept_result(output)
    assert read_result(output).reviewed


def test_interrupt_during_commit_restores_the_previous_result(fake_ct_command, tmp_path, monkeypatch):
    def interrupt_replace(source, target, real_replace=Path.replace):
        if source.name == "preview.png" and target.parent == output:
            raise KeyboardInterrupt
        return real_replace(source, target)

    output = tmp_path / "out"
    run_command(*fake_ct_command, "-o", output)
    original_files = read_files(output)
    monkeypatch.setattr(Path, "replace", interrupt_replace)
    assert run_command(*fake_ct_command, "-o", output, "--top", "T1", "--overwrite") == 130
    assert read_files(output) == original_files


def test_failed_export_leaves_the_result_and_no_partial_files(fake_ct_command, tmp_path, monkeypatch, capsys):
    def write_partial_mesh(labels, structures, paths):
        next(iter(paths.values())).write_text("partial")
        raise OSError("No space left on device")

    monkeypatch.setattr(meshes, "write_meshes", write_partial_mesh)
    assert run_command(*fake_ct_command, "-o", tmp_path / "out", "--export", "stl") == 1
    assert re.search(f"stl.*No space left on device.*{re.escape(str(tmp_path))}", capsys.readouterr().err)
    assert len(read_result(tmp_path / "out").levels) == 4
    assert not list(tmp_path.rglob("*.stl"))


def exceed_itk_memory(*_):
    sitk.Image([2**20] * 3, sitk.sitkUInt8)


def exceed_onnxruntime_memory(*_):
    from onnx import TensorProto, helper

    size = helper.make_node("Cast", ["input"], ["size"], to=TensorProto.INT64)
    fill = helper.make_node("ConstantOfShape", ["size"], ["output"])
    input_and_output = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("input", "output")]
    graph = helper.make_graph([size, fill], "huge", *input_and_output)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    OnnxNetwork(model.SerializeToString())([2**19] * 3)


@pytest.mark.parametrize("exceed_memory", [exceed_itk_memory, exceed_onnxruntime_memory])
@pytest.mark.parametrize(
    ("owner", "attribute"), [(Image, "open"), (Model, Model.read_verified_onnx.__name__)], ids=["read", "load"]
)
def test_memory_error_in_any_library_gives_one_message(tmp_path, monkeypatch, capsys, owner, attribute, exceed_memory):
    pytest.importorskip("onnx")
    monkeypatch.setattr(owner, attribute, lambda *_, **__: exceed_memory())
    assert run_command("xray", CERVICAL_XRAY_PATH, "-o", tmp_path / "out", "--quiet") == 1
    assert capsys.readouterr().err == f"spinemap: {OUT_OF_MEMORY_MESSAGE}\n"
    assert not (tmp_path / "out").exists()


def test_console_escapes_characters_outside_its_encoding(fake_ct_command, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp437", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    assert run_command(*fake_ct_command, "-o", tmp_path / "脊椎") == 0
    assert rb"\u810a\u690e" in console.buffer.getvalue()
    assert json.loads((tmp_path / "脊椎/result.json").read_text())["kind"] == "ct"


def test_result_round_trips_through_a_latin_1_directory_name(tmp_path):
    mask_path, output = tmp_path / "mask.nrrd", tmp_path / "M\udcfcller"
    sitk.WriteImage(sitk.Shrink(phantoms.build_column_mask(), (2, 2, 2)), mask_path)
    command = [sys.executable, "-m", "spinemap", "ct", "--mask", mask_path, "--keep-labels"]
    command += ["-o", output, "--export", "stl"]
    subprocess.run(command, check=True, capture_output=True)  # a subprocess, because ITK could abort
    assert len(read_result(output).levels) == len(list(output.glob("vertebra_*.stl"))) == 4
