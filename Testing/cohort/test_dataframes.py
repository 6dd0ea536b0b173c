"""The tables of a cohort as DataFrames."""

import pytest

from spinemap import SpineMapError, read_cohort
from spinemap.cohort.case import CaseState
from spinemap.cohort.directory import CohortDirectory
from spinemap.cohort.reports.writer import write_cohort_reports
from spinemap.cohort.settings import CaseSettings
from spinemap.core.types import Modality

pandas = pytest.importorskip("pandas")


def test_tables_have_numbers_booleans_and_verbatim_identifiers(phantom_results, tmp_path):
    for name, patient in ("007", "-5"), ("010", "NA"):
        directory = tmp_path / "cases" / name
        phantom_results["L1"].save(directory)
        CaseState(directory, tmp_path / name, CaseSettings(), "", manifest_values={"patient": patient}).write_file()
    cohort = CohortDirectory(tmp_path, Modality.CT)
    with cohort.lock_directory():
        write_cohort_reports(cohort)
    tables = read_cohort(tmp_path)
    assert {"cases", "summary", "measurements", "dictionary", "flow"} <= tables.keys()
    assert list(tables.summary["case"]) == list(tables["cases"]["case"]) == ["007", "010"]
    assert list(tables.summary["patient"]) == ["-5", "NA"]
    measurements = tables.measurements.set_index(["case", "level"])
    assert measurements.loc[("007", "L2"), "volume_ml"] == phantom_results["L1"]["L2"]["volume_ml"]
    assert pandas.api.types.is_bool_dtype(measurements["partial"])
    with pytest.raises(AttributeError, match="summary"):
        _ = tables.changes


def test_directory_without_a_cohort_is_rejected(tmp_path):
    with pytest.raises(SpineMapError, match="cohort"):
        read_cohort(tmp_path)
