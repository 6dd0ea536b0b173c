"""Stored cases survive a run with other inputs, and a temporary read error."""

import errno
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pydicom
import pytest
from support.cohorts import (
    count_statuses,
    edit_cases,
    find_counts,
    get_result_mtimes,
    read_cases,
    update_json,
    write_radiographs,
)
from support.phantoms import write_series

from spinemap import SpineMapError, run_cohort

pytestmark = pytest.mark.usefixtures("fake_modality")


@contextmanager
def fail_reads(inaccessible_path, error_number):
    """Make reading `inaccessible_path`, or any file under it, raise OSError. File modes do not restrict root."""

    def wrap_reader(read):
        def read_or_raise(path, *arguments, **keywords):
            if isinstance(path, str | Path) and Path(path).is_relative_to(inaccessible_path):
                raise OSError(error_number, os.strerror(error_number), str(path))
            return read(path, *arguments, **keywords)

        return read_or_raise

    with (
        patch.object(Path, "open", wrap_reader(Path.open)),
        patch.object(os, "scandir", wrap_reader(os.scandir)),
        patch.object(pydicom, "dcmread", wrap_reader(pydicom.dcmread)),
    ):
        yield


@pytest.fixture
def first_batch(fake_modality, tmp_path):
    images, output = write_radiographs(tmp_path / "first", "a.png"), tmp_path / "out"
    (images / "broken.png").write_text("not an image")
    run_cohort("xray", images, output)
    return images, output


@pytest.mark.parametrize("name", ["b.png", "broken.png"])
def test_second_batch_keeps_the_failed_cases_of_the_first(first_batch, tmp_path, name):
    images, output = first_batch
    write_radiographs(tmp_path, f"second/{name}")
    cohort = run_cohort("xray", tmp_path / "second", output)
    assert count_statuses(cohort) == {"done": 2, "failed": 1}
    assert find_counts((output / "methods.txt").read_text(encoding="utf-8"), "failed") == [1]
    write_radiographs(images, "broken.png")
    assert count_statuses(run_cohort("xray", images, output)) == {"done": 3}


@pytest.mark.parametrize("table_name", ["out/cases.csv", "filtered.csv"])
def test_filtered_case_table_keeps_the_failed_cases(first_batch, tmp_path, table_name):
    _, output = first_batch
    expected_rows = read_cases(output)
    (tmp_path / table_name).write_bytes(b"\n".join((output / "cases.csv").read_bytes().splitlines()[:2]))
    run_cohort("xray", tmp_path / table_name, output)
    assert read_cases(output) == expected_rows


def test_other_image_with_the_same_derived_name_inherits_no_patient(first_batch, tmp_path):
    _, output = first_batch
    edit_cases(output, {"a": {"patient": "p1"}})
    write_radiographs(tmp_path, "second/a.png")
    run_cohort("xray", tmp_path / "second", output, overwrite=True)
    assert read_cases(output)["a"]["patient"] == ""


def test_completed_download_replaces_its_failed_case(tmp_path):
    images = write_radiographs(tmp_path / "in", "a.png")
    (images / "b.png.part").write_text("incomplete")
    assert count_statuses(run_cohort("xray", images, tmp_path / "out")) == {"done": 1, "failed": 1}
    (images / "b.png.part").unlink()
    assert count_statuses(run_cohort("xray", write_radiographs(images, "b.png"), tmp_path / "out")) == {"done": 2}


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
def test_read_error_does_not_rerun_a_reviewed_case(fake_modality, tmp_path, error_number):
    images, output = write_radiographs(tmp_path / "in", "a.png"), tmp_path / "out"
    run_cohort("xray", images, output)
    case_directory = output / "cases/a"
    update_json(case_directory / "result.json", reviewed=True)
    for path in (images / "a.png", case_directory, case_directory.parent, *case_directory.iterdir()):
        (output / ".spinemap-memo.json").unlink()
        with fail_reads(path, error_number), suppress(SpineMapError):
            run_cohort("xray", images, output, overwrite=True)
        assert (len(fake_modality.calls), (output / "replaced").exists()) == (1, False), path
    cohort = run_cohort("xray", images, output)
    assert (count_statuses(cohort), cohort.message) == ({"reviewed": 1}, "")


@pytest.mark.parametrize("source_name", ["in", "list.csv"])
def test_inaccessible_slice_does_not_rerun_its_case(small, tmp_path, source_name):
    series, output = write_series(small, tmp_path / "in/p1"), tmp_path / "out"
    (tmp_path / "list.csv").write_text("path\nin/p1\n")
    statuses = count_statuses(run_cohort("ct", tmp_path / source_name, output))
    mtimes = get_result_mtimes(output)
    (output / ".spinemap-memo.json").unlink()
    with fail_reads(min(series.iterdir()), errno.EACCES):
        run_cohort("ct", tmp_path / source_name, output, overwrite=True)
    assert count_statuses(run_cohort("ct", tmp_path / source_name, output)) == statuses
    assert get_result_mtimes(output) == mtimes
