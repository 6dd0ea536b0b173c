"""Overrides that a user enters in cases.csv, visits, and cohorts of masks."""

from pathlib import Path

import openpyxl
import pytest
import SimpleITK as sitk
from support import phantoms
from support.cohorts import (
    count_statuses,
    edit_cases,
    find_counts,
    find_sentence,
    get_result_mtimes,
    read_cases,
    update_json,
    write_radiographs,
)
from support.command_line import run_command
from support.file_locks import hold_files_open
from support.phantoms import read_table_rows

from spinemap import SpineMapError, read_result, run_cohort
from spinemap.cohort.case import CaseState
from spinemap.cohort.directory import CASES_DIRECTORY, CohortDirectory
from spinemap.cohort.discovery import find_cases
from spinemap.cohort.reports.writer import write_cohort_reports
from spinemap.cohort.settings import CaseSettings
from spinemap.core.types import Modality
from spinemap.io.atomic_output import write_json
from spinemap.xray.storage import xray_result_to_json

ONE_OF_EVERY_REVIEW_STATUS = {"needs review": 1, "done": 1, "reviewed": 1}


@pytest.fixture
def flagging_modality(fake_modality):
    fake_modality.needs_review = True


@pytest.fixture
def study(flagging_modality, tmp_path):
    images, output = write_radiographs(tmp_path / "in", "007.png", "=b.png", "c.png"), tmp_path / "out"
    run_cohort("xray", images, output)
    return images, output


def read_methods(output):
    return (output / "methods.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("source_type", ["table", "directory", "copy"])
def test_overrides_are_applied_and_persist_across_runs(study, tmp_path, source_type):
    images, output = study
    source = {"table": output / "cases.csv", "directory": images, "copy": tmp_path / "mine.csv"}[source_type]
    changes = {"007": {"top": "c3", "Remark": "=très bien"}, "=b": {"accepted": "WAHR"}}
    edit_cases(output, changes, source if source_type == "copy" else None, delimiter=";")
    unedited_mtime = get_result_mtimes(output)["c"]
    assert count_statuses(run_cohort("xray", source, output)) == ONE_OF_EVERY_REVIEW_STATUS
    mtimes, rows = get_result_mtimes(output), read_cases(output)
    assert (rows["007"]["levels"], rows["007"]["remark"], mtimes["c"]) == ("C3-T1", "'=très bien", unedited_mtime)
    assert read_result(output / "cases/=b").reviewed
    assert find_counts(read_methods(output), "flagged") == [3, 1, 1, 1]  # flagged, corrected, accepted, unresolved
    for next_source in (images, output / "cases.csv"):
        assert run_cohort("xray", next_source, output, overwrite=True).message == ""
        assert (get_result_mtimes(output), read_cases(output)) == (mtimes, rows)


def test_workbook_corrects_and_accepts_and_a_later_correction_resets_the_review(study, tmp_path):
    _, output = study
    workbook, rows = openpyxl.Workbook(), read_cases(output)
    rows["c"] |= {"top": "C3", "status": "accepted"}
    for cells in [rows["c"].keys(), *(row.values() for row in rows.values())]:
        workbook.active.append(list(cells))
    workbook.save(tmp_path / "cases.xlsx")
    run_cohort("xray", tmp_path / "cases.xlsx", output)
    assert (read_cases(output)["c"]["status"], read_cases(output)["c"]["levels"]) == ("reviewed", "C3-T1")
    edit_cases(output, {"c": {"top": ""}})
    run_cohort("xray", output / "cases.csv", output)
    assert (read_cases(output)["c"]["status"], read_cases(output)["c"]["levels"]) == ("needs review", "C2-C7")


def test_invalid_overrides_are_reported_and_the_table_is_archived(study):
    images, output = study
    edit_cases(output, {"007": {"accepted": "perhaps"}, "=b": {"levels": "C3-T1"}, "c": {"top": "X9", "note": "mine"}})
    edited_table = (output / "cases.csv").read_bytes()
    cohort = run_cohort("xray", images, output)
    assert find_sentence(cohort.message, "'accepted'").endswith(": 007.")
    assert "yes" in find_sentence(cohort.message, "'accepted'")
    assert find_sentence(cohort.message, "'levels'").endswith(": =b.")
    assert "'X9'" in cohort.failed[0].message
    assert (output / "replaced/cases.csv").read_bytes() == edited_table
    edit_cases(output, {"c": {"top": "C3"}})
    assert not run_cohort("xray", images, output).failed
    assert read_cases(output)["c"]["note"] == "mine"


def test_overrides_survive_a_summary_update_a_concurrent_run_and_a_locked_table(study):
    images, output = study
    edit_cases(output, {"007": {"top": "C3"}})
    assert "apply" in write_cohort_reports(CohortDirectory(output, Modality.XRAY)).message
    assert (read_cases(output)["007"]["top"], read_cases(output)["007"]["levels"]) == ("C3", "C2-C7")

    def edit_during_run(step, fraction):
        if fraction == 1:
            edit_cases(output, {"c": {"note": "during the run"}})

    run_cohort("xray", images, output, progress=edit_during_run)
    edit_cases(output, {"=b": {"accepted": "x"}})
    with hold_files_open(output / "cases.csv"):
        run_cohort("xray", images, output)
    edit_cases(output, {"7": {"note": "in the stale table"}})
    assert count_statuses(run_cohort("xray", images, output)) == ONE_OF_EVERY_REVIEW_STATUS
    assert [row["note"] for row in read_cases(output).values()] == ["in the stale table", "", "during the run"]


@pytest.mark.usefixtures("flagging_modality")
def test_latest_of_manifest_and_override_applies_and_manual_review_requires_overwrite(tmp_path):
    write_radiographs(tmp_path, "a.png")
    manifest, output = tmp_path / "list.csv", tmp_path / "out"
    manifest.write_text("path,top,accepted,surname\na.png,C3,yes,Private\n")
    assert find_sentence(run_cohort("xray", manifest, output).message, "not accepted").endswith(": a.")
    edit_cases(output, {"a": {"top": "C4"}})
    assert run_cohort("xray", manifest, output).entries[0].levels[0] == "C4"
    manifest.write_text("path,top\na.png,C5\n")
    assert run_cohort("xray", manifest, output, overwrite=True).entries[0].levels[0] == "C5"
    assert not any(b"Private" in path.read_bytes() for path in output.rglob("*.*") if path.is_file())

    update_json(output / "cases/a/result.json", reviewed=True)
    edit_cases(output, {"a": {"top": "C3"}})
    with pytest.raises(SpineMapError, match="--overwrite"):
        run_cohort("xray", manifest, output)


def test_table_of_a_moved_released_cohort_is_a_valid_source(first_release):
    output = first_release / "cohort"
    edit_cases(output, {"slab": {"accepted": "", "remark": "retained"}})
    cohort = run_cohort("ct", output / "cases.csv", output)
    assert count_statuses(cohort) == {"needs review": 1, "failed": 1, "reviewed": 1}
    assert str(output / "replaced/cases.csv") in cohort.message
    assert (read_cases(output)["slab"]["accepted"], read_cases(output)["slab"]["remark"]) == ("yes", "retained")
    assert find_counts(read_methods(output), "prior flagging") == [1]


@pytest.mark.usefixtures("flagging_modality")
def test_visits_are_compared_in_chronological_order(tmp_path):
    write_radiographs(tmp_path, *(f"{name}.png" for name in "abcdef"))
    manifest, output = tmp_path / "list.csv", tmp_path / "out"
    visits = (
        "a.png,p1,month 12,\nb.png,P1,Baseline,\nc.png,p1,month 6,\nd.png,p2,,{}\ne.png,p2,,01/02/2020\nf.png,p3,,\n"
    )
    manifest.write_text("path,Patient ID,visit,date\n" + visits.format("13/02/2020"))
    run_cohort("xray", manifest, output)
    pairs = [(row["first_case"] + row["second_case"], row["days"]) for row in read_table_rows(output / "changes.csv")]
    assert pairs == [("bc", ""), ("ca", ""), ("ba", ""), ("ed", "12")]
    manifest.write_text("path,Patient ID,visit,date\n" + visits.format("03/02/2020"))
    assert "/02/2020'" in find_sentence(run_cohort("xray", manifest, output).message, "month")
    assert not (output / "changes.csv").exists()


def test_mask_only_case_keeps_its_labels_and_is_exported_and_accepted_later(tmp_path, capsys):
    sitk.WriteImage(phantoms.build_column_mask((17, 18, 19)), tmp_path / "p1.nrrd")
    (tmp_path / "list.csv").write_text("mask\np1.nrrd\n")
    output = tmp_path / "out"
    run_cohort("ct", tmp_path / "list.csv", output, keep_labels=True)
    (summary,) = read_table_rows(output / "summary.csv")
    assert (summary["levels"], summary["trabecular_hu"], summary["graded_vertebrae"]) == ("T10-T12", "", "3")
    edit_cases(output, {"p1": {"accepted": "yes"}})
    exports = "--export", "stl", "--export", "dicom-seg"
    assert run_command("cohort", "ct", output / "cases.csv", "-o", output, *exports, "--quiet") == 1
    assert find_counts(capsys.readouterr().err, "export") == [1]
    row = read_cases(output)["p1"]
    assert (row["status"], "dicom-seg" in row["message"], "scan" in row["message"]) == ("reviewed", True, True)
    assert (output / "cases/p1/vertebra_T11.stl").exists()
    assert find_counts(read_methods(output), "labels unchanged") == [1]


def test_masks_in_a_directory_are_paired_with_their_scans(tmp_path):
    names = "s1/ct.nii.gz s1/vertebrae.nii.gz s1/total.nii.gz s2/segmentations/vertebrae_L1.nii.gz s3/ct.nii.gz"
    names += " rawdata/sub-1/sub-1_ct.nii.gz derivatives/sub-1/sub-1_seg-vert_msk.nii.gz p4.nii p4_mask.nii"
    names += " s1/result.json s1/bodies.nii.gz s1/structures.nii.gz s1/structures.seg.nrrd s1/vertebrae.seg.nrrd"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    cases, warning = find_cases(Modality.CT, tmp_path, tmp_path / "out", keep_labels=True)
    pairs = {case.name: (case.source.name, case.settings.get("mask", "").rpartition("/")[2]) for case in cases}
    assert pairs == {
        "p4": ("p4.nii", "p4_mask.nii"),
        "rawdata_sub-1": ("sub-1_ct.nii.gz", "sub-1_seg-vert_msk.nii.gz"),
        "s1": ("ct.nii.gz", "vertebrae.nii.gz"),
        "s2": ("segmentations", ""),
    }
    assert find_counts(warning, "mask") == [1]
    (mask_only_case,), _ = find_cases(Modality.CT, tmp_path / "derivatives", tmp_path / "out")
    assert (mask_only_case.name, mask_only_case.settings) == ("sub-1", {"scan": "none"})


def test_summary_reads_every_result_once(tmp_path, xray_result, monkeypatch):
    for name in "ab":
        CaseState(
            tmp_path / CASES_DIRECTORY / name, tmp_path / f"{name}.png", CaseSettings(), name, requested_name=name
        ).write_file()
        write_json(tmp_path / CASES_DIRECTORY / name / "result.json", xray_result_to_json(xray_result))
    opened_names = []

    def record_open(path, *arguments, real_open=Path.open, **keywords):
        opened_names.append(path.name)
        return real_open(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", record_open)
    write_cohort_reports(CohortDirectory(tmp_path, Modality.XRAY))
    write_cohort_reports(CohortDirectory(tmp_path, Modality.XRAY))  # reads the cache
    assert opened_names.count("result.json") == 2
    assert len(read_table_rows(tmp_path / "measurements.csv")) == 2 * len(xray_result.levels)
