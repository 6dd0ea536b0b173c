"""A summary value is reported only if its inputs support it; otherwise it is withheld with a code."""

from dataclasses import replace

import pytest
from support.cohorts import find_counts
from support.phantoms import read_table_rows

from spinemap import Code, Level
from spinemap.cohort.case import CaseState
from spinemap.cohort.directory import CohortDirectory
from spinemap.cohort.reports.case_summary import summarize_case
from spinemap.cohort.reports.tables import compute_case_summary, parse_withheld_codes
from spinemap.cohort.reports.writer import write_cohort_reports
from spinemap.cohort.settings import CaseSettings
from spinemap.core.measurements import CoronalCurve, Estimate, Measurements, Side, get_withheld_findings
from spinemap.core.types import Modality
from spinemap.ct.measure.density import check_attenuation_outliers
from spinemap.ct.storage.schema import ct_result_to_json
from spinemap.io.atomic_output import write_json
from spinemap.spine.listhesis import compute_meyerding_grade

UNENHANCED_120_KVP = {"kvp": 120, "contrast": "no"}
FRACTURE_COLUMNS = "worst_genant_grade", "fractures", "fractures_grade_2_or_3"
NO_SLIP = -0.02, 0.1  # the listhesis and its uncertainty, in widths


def build_ct_measurements(name, values_by_level, overall=UNENHANCED_120_KVP):
    by_level = {
        Level[level]: {name: value.create_finding() if isinstance(value, Code) else Estimate(value, 5)}
        for level, value in values_by_level.items()
    }
    warnings = check_attenuation_outliers(by_level) if name == "trabecular_hu" else ()
    return Measurements(Modality.CT, by_level, overall, tuple(warnings))


def build_lateral_measurements(slips_by_level):
    by_level = {
        Level[level]: dict.fromkeys(("slip_widths", "meyerding_grade"), slip.create_finding())
        if isinstance(slip, Code)
        else {"slip_widths": Estimate(*slip), "meyerding_grade": compute_meyerding_grade(Estimate(*slip))}
        for level, slip in slips_by_level.items()
    }
    return Measurements(Modality.XRAY, by_level)


def get_outcome(measurements, name):
    """Return the summary value `name`, or the code that withholds it."""
    finding = get_withheld_findings(summarize_case(measurements).values).get(name)
    value = compute_case_summary(measurements)[name]
    assert (value is None) == (finding is not None)
    return finding.code if finding else value


@pytest.mark.parametrize(
    ("hu_by_level", "expected"),
    [
        ({"T11": 95, "T12": 90, "L1": 88, "L2": 85}, "L1"),
        ({"T11": 95, "T12": 90, "L1": 279, "L2": 85}, "T12"),
        ({"T11": 195, "T12": 190, "L1": 40, "L2": 185}, "T12"),
        ({"T10": 99, "T11": 95, "T12": 260, "L1": 279, "L2": 85, "L3": 80}, "L2"),
        ({"T12": 90, "L1": 279}, Code.NO_DENSITY_LEVEL),
        ({"T5": 120, "T6": 118}, Code.NO_DENSITY_LEVEL),
        ({"T12": Code.NO_SCAN, "L1": Code.NO_SCAN, "L2": Code.BODY_CUT}, Code.NO_SCAN),
    ],
)
def test_attenuation_comes_from_the_first_valid_level(hu_by_level, expected):
    measurements = build_ct_measurements("trabecular_hu", hu_by_level)
    assert get_outcome(measurements, "density_level") == expected
    assert get_outcome(measurements, "trabecular_hu") == hu_by_level.get(expected, expected)


@pytest.mark.parametrize(
    ("level", "hu", "acquisition", "expected"),
    [
        ("L1", 110, {}, "yes"),
        ("T12", 111, {}, "no"),
        ("T10", 100, {}, Code.THRESHOLD_NEEDS_LEVEL),
        ("L4", 100, {}, Code.THRESHOLD_NEEDS_LEVEL),
        ("L1", 130, {"kvp": 80}, Code.THRESHOLD_NEEDS_120_KVP),
        ("L1", 100, {"kvp": Code.NOT_STATED.create_finding()}, Code.THRESHOLD_NEEDS_120_KVP),
        ("L1", 120, {"contrast": "yes"}, Code.THRESHOLD_NEEDS_UNENHANCED),
        ("L1", 120, {"contrast": "unknown"}, Code.THRESHOLD_NEEDS_UNENHANCED),
    ],
)
def test_110_hu_threshold_requires_level_tube_voltage_and_no_contrast(level, hu, acquisition, expected):
    measurements = build_ct_measurements("trabecular_hu", {level: hu}, UNENHANCED_120_KVP | acquisition)
    assert get_outcome(measurements, "low_attenuation") == expected


@pytest.mark.parametrize(
    ("grades", "expected"),
    [
        ({"T11": Code.BODY_CUT, "T12": 0, "L1": 0, "L2": 0, "L3": Code.BODY_CUT}, [0, 0, 0]),
        ({"T11": 0, "T12": Code.VOXELS_TOO_LARGE, "L1": 0, "L2": 0}, [Code.LEVELS_NOT_GRADED] * 3),
        ({"T11": 0, "T12": 0, "L1": 0, "L2": Code.NO_BODY}, [Code.LEVELS_NOT_GRADED] * 3),
        ({"T9": 0, "T10": 0, "T12": 0, "L1": 0}, [Code.LEVELS_NOT_GRADED] * 3),
        ({"T11": 1, "T12": Code.NO_BODY, "L1": 0, "L2": 0}, [1, 1, Code.LEVELS_NOT_GRADED]),
        ({"C7": Code.NOT_GRADED_IN_NECK, "T1": 0, "T2": Code.BODY_CUT}, [Code.TOO_FEW_BODIES] * 3),
        ({"C6": Code.NOT_GRADED_IN_NECK, "C7": Code.NOT_GRADED_IN_NECK}, [Code.NOT_GRADED_IN_NECK] * 3),
        ({"L1": Code.NO_SPACING, "L2": Code.NO_SPACING}, [Code.NO_SPACING] * 3),
    ],
)
def test_absence_of_fractures_requires_every_body_to_be_graded(grades, expected):
    measurements = build_ct_measurements("genant_grade", grades)
    assert [get_outcome(measurements, name) for name in FRACTURE_COLUMNS] == expected


@pytest.mark.parametrize(
    ("slips", "expected"),
    [
        ({"L4": NO_SLIP, "L5": NO_SLIP, "S1": Code.NO_LOWER_ENDPLATE}, 0),
        ({"C6": NO_SLIP, "C7": Code.BELOW_NOT_SEEN}, 0),
        ({"L4": NO_SLIP, "L5": Code.BELOW_NOT_SEEN}, Code.LISTHESIS_NOT_MEASURED),
        ({"C5": NO_SLIP, "C6": Code.BELOW_NOT_SEEN}, Code.LISTHESIS_NOT_MEASURED),
        ({"T7": NO_SLIP, "T8": Code.BELOW_NOT_SEEN, "T10": NO_SLIP}, Code.LISTHESIS_NOT_MEASURED),
        ({"L4": (0.06, 0.12), "L5": NO_SLIP, "S1": Code.NO_LOWER_ENDPLATE}, Code.LISTHESIS_UNCERTAIN),
        ({"L4": NO_SLIP, "L5": (0.0, 0.3), "S1": Code.NO_LOWER_ENDPLATE}, Code.LISTHESIS_UNCERTAIN),
        ({"L4": (0.3, 0.1), "L5": Code.BELOW_NOT_SEEN}, 2),
    ],
)
def test_meyerding_grade_0_requires_every_level_to_be_measured_and_certain(slips, expected):
    assert get_outcome(build_lateral_measurements(slips), "worst_meyerding_grade") == expected


@pytest.mark.parametrize(("upper_level", "expected"), [(Level.T5, [Code.CURVE_CUT]), (Level.T6, [])])
def test_curve_that_ends_at_the_last_measured_level_has_a_warning(upper_level, expected):
    by_level = {Level[f"T{number}"]: {"tilt_deg": 0.0} for number in range(5, 13)}
    curve = CoronalCurve(Estimate(25, 4), upper_level, Level.T11, Level.T8, Side.RIGHT)
    summary = summarize_case(Measurements(Modality.XRAY, by_level, curves=(curve,)))
    assert [warning.code for warning in summary.warnings] == expected


def test_tables_and_methods_report_warnings_withheld_values_and_failures(chest_result, tmp_path):
    by_level = {
        level: values | {"trabecular_hu": Estimate(90, 6)}
        for level, values in chest_result.measurements.by_level.items()
    }
    by_level[Level.L1] = by_level[Level.L1] | {"trabecular_hu": Estimate(279, 8)}
    by_level[Level.T8] = by_level[Level.T8] | {"genant_grade": Code.NO_BODY.create_finding()}
    result = replace(
        chest_result,
        review_flags=(Code.STUMP_RIBS.create_finding(Level.T12),),
        measurements=replace(
            chest_result.measurements,
            by_level=by_level,
            curves=(),
            value_warnings=tuple(check_attenuation_outliers(by_level)),
        ),
    )
    CaseState(tmp_path / "cases/a", tmp_path / "a.nii", CaseSettings(), "key").write_file()
    write_json(tmp_path / "cases/a/result.json", ct_result_to_json(result))
    CaseState(tmp_path / "cases/b", tmp_path / "b.nii", CaseSettings(), "", error="Unreadable.").write_file()
    write_cohort_reports(CohortDirectory(tmp_path, Modality.CT))

    row, failed_row = read_table_rows(tmp_path / "summary.csv")
    assert (row["status"], row["density_level"], row["fractures"]) == ("done", "T12", "")
    assert (row["trabecular_hu"], row["trabecular_hu_uncertainty"]) == ("90", "6")
    assert row["warnings"] == "stump_ribs: T12; density_unlike_neighbours: L1; levels_not_graded: T8"
    assert parse_withheld_codes(row)["fractures"] == "levels_not_graded"
    assert {name for name, cell in failed_row.items() if cell} == {"case", "status"}
    level_rows = read_table_rows(tmp_path / "measurements.csv")
    assert {row["level"]: row["warnings"] for row in level_rows if row["warnings"]} == {
        "T8": "levels_not_graded",
        "T12": "stump_ribs",
        "L1": "density_unlike_neighbours",
    }
    assert "density unlike neighbours: L1" in (tmp_path / "index.html").read_text(encoding="utf-8")
    methods = (tmp_path / "methods.txt").read_text(encoding="utf-8")
    assert (find_counts(methods, "failed"), find_counts(methods, "presence of a fracture")) == ([1], [1])


@pytest.mark.parametrize("code", [Code.LISTHESIS_INDETERMINATE, Code.LISTHESIS_UNCERTAIN])
def test_withheld_grade_of_a_measured_listhesis_is_uncertain(code):
    measurements = build_lateral_measurements({"L3": (0, 0.02), "L4": (0.06, 0.1), "L5": (0, 0.02)})
    measurements.by_level[Level.L4]["meyerding_grade"] = code.create_finding()
    assert summarize_case(measurements).warnings == (Code.LISTHESIS_UNCERTAIN.create_finding(Level.L4),)
    assert get_outcome(measurements, "worst_meyerding_grade") is Code.LISTHESIS_UNCERTAIN


def test_c1_and_c2_do_not_withhold_the_listhesis_summary():
    measurements = build_lateral_measurements({"C1": Code.NO_ENDPLATES, "C2": Code.NO_ENDPLATES, "C3": (0, 0.02)})
    assert get_outcome(measurements, "worst_meyerding_grade") == 0


@pytest.mark.parametrize(
    ("levels", "expected"),
    [(("T12", "L1", "L2", "L3"), 0), (("L2", "L3", "L4", "L5"), Code.LISTHESIS_NOT_MEASURED)],
)
def test_end_of_a_ct_scan_withholds_the_listhesis_summary_only_at_lower_lumbar_levels(levels, expected):
    grades = dict(zip(levels, (0, 0, Code.NO_BODY_BELOW, Code.BODY_CUT), strict=True))
    assert get_outcome(build_ct_measurements("meyerding_grade", grades), "worst_meyerding_grade") == expected


@pytest.mark.parametrize(
    ("is_legacy", "slip", "expected"),
    [
        (True, (0.04, 0.14), Code.LISTHESIS_UNCERTAIN),
        (True, (0.15, 0.2), Code.LISTHESIS_UNCERTAIN),
        (True, (-0.04, 0.26), 0),
        (False, (0.06, 0.3), 0),
    ],
)
def test_only_a_legacy_meyerding_grade_0_is_checked_against_its_listhesis(is_legacy, slip, expected):
    measurements = build_lateral_measurements({"L4": slip, "L5": NO_SLIP})
    for values in () if is_legacy else measurements.by_level.values():
        values["grade_probability"] = Estimate(0.9, 0.05)
    assert get_outcome(measurements, "worst_meyerding_grade") == expected


def test_summary_has_the_classic_grade_and_the_lowest_grade_probability():
    by_level = {
        level: {"genant_grade": 0, "genant_classic_grade": classic_grade, "grade_probability": probability}
        for level, classic_grade, probability in ((Level.T7, 1, 0.61), (Level.T8, 0, 0.98), (Level.T9, 0, 0.99))
    }
    summary = compute_case_summary(Measurements(Modality.CT, by_level))
    assert (summary["worst_genant_classic_grade"], summary["lowest_grade_probability"]) == (1, 0.61)


@pytest.mark.parametrize(("level", "expected"), [(Level.L1, 279), (Level.T9, 99), (Level.L2, None), (Level.L5, None)])
def test_chosen_attenuation_level_has_no_fallback(level, expected):
    hu_by_level = {"T9": 99, "T11": 95, "T12": 90, "L1": 279, "L2": Code.BODY_CUT}
    assert compute_case_summary(build_ct_measurements("trabecular_hu", hu_by_level), level)["trabecular_hu"] == expected
