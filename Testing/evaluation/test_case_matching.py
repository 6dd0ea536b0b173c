"""Readings and references are paired only with the result of their own image."""

import json
from unittest.mock import Mock

import pytest
from support.phantoms import read_table_rows

from spinemap import SpineMapError
from spinemap.cohort.case import CaseState
from spinemap.cohort.settings import CaseSettings
from spinemap.datasets.split import Sample, Split
from spinemap.datasets.xray import discover_xray_samples
from spinemap.evaluation.case_matching import (
    find_result_directories,
    match_results_to_references,
)
from spinemap.evaluation.reader_agreement import compute_agreement
from spinemap.evaluation.reading_cases import match_cases_to_directories
from spinemap.xray.storage import xray_result_to_json


@pytest.fixture
def write_case(tmp_path, xray_result):
    """Return a function that writes a case of the cohort `tmp_path`."""

    def write_files(name, source, is_failed=False, **manifest_values):
        directory = tmp_path / "cases" / name
        CaseState(directory, tmp_path / source, CaseSettings(), "", manifest_values=manifest_values).write_file()
        if not is_failed:
            (directory / "result.json").write_text(json.dumps(xray_result_to_json(xray_result) | {"reviewed": True}))
        return directory

    return write_files


def match_references(cohort_directory, references, held_out=False):
    result_directories = find_result_directories(cohort_directory, "result.json")
    return match_results_to_references(cohort_directory, result_directories, references, held_out)[0]


@pytest.mark.parametrize("case", ["siteA/p01.jpg", "D:\\study\\SiteA\\p01.jpg", "siteA_p01", "siteC/p01.jpg"])
def test_reading_of_failed_case_is_missing(tmp_path, write_case, monkeypatch, case):
    monkeypatch.setattr("spinemap.evaluation.agreement.plot_agreement", lambda _: Mock())
    write_case("siteA_p01", "siteA/p01.jpg", is_failed=True)
    write_case("siteB_p01", "siteB/p01.jpg")
    write_case("siteB_p02", "siteB/p02.jpg")
    (tmp_path / "readings.csv").write_text(f"case,lordosis_c2_c7_deg\n{case},10\np02.jpg,20\n")
    compute_agreement(tmp_path, tmp_path / "readings.csv", tmp_path / "out")
    pairs = [(row["case"], row["missing_because"]) for row in read_table_rows(tmp_path / "out/pairs.csv")]
    assert pairs == [(case, "no result"), ("siteB_p02", "")]


@pytest.mark.parametrize("case", ["p01", "p01.jpg"])
def test_filename_of_two_cases_is_rejected(write_case, case):
    directories = {f"{site}_p01": write_case(f"{site}_p01", f"{site}/p01.jpg", site == "a") for site in "ab"}
    with pytest.raises(SpineMapError, match="a_p01, b_p01"):
        match_cases_to_directories([case], directories)


def test_path_matches_only_the_source_in_that_directory(write_case):
    directories = {"p01": write_case("p01", "siteB/p01.jpg"), "x7": write_case("x7", "siteB/p02.jpg")}
    matches = match_cases_to_directories(["siteA/p01.jpg", "E:/copy/siteB/p01.jpg", "siteB/p02.jpg"], directories)
    assert matches == {"E:/copy/siteB/p01.jpg": directories["p01"], "siteB/p02.jpg": directories["x7"]}


def test_references_with_equal_names_are_matched_by_image(tmp_path, write_case):
    write_case("siteA_p01", "siteA/p01.jpg", is_failed=True)
    write_case("siteB_p01", "siteB/p01.jpg")
    references = [Sample(name="p01", patient=site, image_path=tmp_path / f"site{site}/p01.jpg") for site in "AB"]
    cases = match_references(tmp_path, references)
    assert {case.reference.patient: case.result_directory for case in cases} == {
        "A": None,
        "B": tmp_path / "cases/siteB_p01",
    }


@pytest.mark.parametrize("is_failed", [False, True])
def test_reference_of_two_cases_is_rejected(tmp_path, write_case, is_failed):
    write_case("siteA_p01", "siteA/p01.jpg", is_failed)
    write_case("siteB_p01", "siteB/p01.jpg")
    with pytest.raises(SpineMapError, match="siteA_p01, siteB_p01"):
        match_references(tmp_path, [Sample(name="p01", patient="p01")])


def test_patient_column_of_results_groups_the_references(tmp_path, write_case):
    references = []
    for name, patient, split in (("x1", "Ann", Split.TRAIN), ("x2", "ANN", Split.TEST), ("x3", "Bo", Split.TEST)):
        write_case(name, f"{name}.jpg", patient=patient)
        references.append(Sample(name=name, patient=name, split=split))
    assert [case.reference.patient for case in match_references(tmp_path, references)] == ["ann", "ann", "bo"]
    assert [case.name for case in match_references(tmp_path, references, held_out=True)] == ["x3"]


def test_patient_column_of_reviewed_cohort_groups_the_samples(tmp_path, write_case):
    for name, patient in (("x1_a", "Ann"), ("x1_b", "Bo"), ("x2", "ANN")):
        write_case(name, f"{name}.jpg", patient=patient)
    assert [sample.patient for sample in discover_xray_samples(tmp_path)] == ["ann", "bo", "ann"]


def test_excluded_case_is_neither_paired_nor_missing(tmp_path, write_case):
    write_case("p01", "p01.jpg")
    write_case("p02", "p02.jpg", excluded="metal")
    write_case("p03", "p03.jpg", is_failed=True, excluded="wrong view")
    (tmp_path / "readings.csv").write_text("case,lordosis_c2_c7_deg\np01,10\np02,20\np03,30\n")
    report = compute_agreement(str(tmp_path), str(tmp_path / "readings.csv"))
    assert ([pair.case for pair in report.pairs], report.excluded_cases) == (["p01"], ["p02", "p03"])
    assert report.cases_without_result == []
    references = [Sample(name=name, patient=name) for name in ("p01", "p02", "p03")]
    assert [case.name for case in match_references(tmp_path, references)] == ["p01"]


def test_agreement_dataframe_has_the_statistics(tmp_path, write_case, xray_result):
    pytest.importorskip("pandas")
    write_case("p01", "p01.jpg")
    (tmp_path / "readings.csv").write_text("case,lordosis_c2_c7_deg\np01,10\n")
    statistics = compute_agreement(tmp_path, tmp_path / "readings.csv").to_dataframe().set_index("statistic")
    assert statistics.loc["bias", "value"] == pytest.approx(xray_result["lordosis_c2_c7_deg"] - 10)


@pytest.mark.parametrize("name", ["cases", "labels.nii.gz", "p01.json"])
def test_agreement_with_reference_labels_points_to_evaluate(tmp_path, write_case, name):
    write_case("p01", "p01.jpg")
    with pytest.raises(SpineMapError, match="spinemap evaluate xray"):
        compute_agreement(tmp_path, tmp_path / name)
