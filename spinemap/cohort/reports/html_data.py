"""The columns and cases that the HTML report embeds as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spinemap.cohort.endpoints import get_endpoint_columns, get_endpoint_measures
from spinemap.cohort.manifest import PATIENT_COLUMN, VISIT_COLUMN, VISIT_COLUMNS
from spinemap.cohort.reports.data_dictionary import describe_column
from spinemap.cohort.reports.tables import has_common_reference, parse_withheld_codes
from spinemap.cohort.reports.variables import Variable
from spinemap.cohort.status import CaseEntry, CaseStatus
from spinemap.cohort.study import StudyDesign
from spinemap.cohort.summary_measures import DENSITY_COLUMN, LOW_DENSITY_COLUMN, LOW_DENSITY_HU, get_summary_measures
from spinemap.core.findings import Code
from spinemap.core.measure_definitions import MeasureScope
from spinemap.core.measure_definitions.definition import create_categorical_measure
from spinemap.core.text import format_count
from spinemap.core.types import Modality
from spinemap.io.finding_schema import JsonObject
from spinemap.io.tables import CsvRow
from spinemap.spine.alignment import MIN_CURVE_DEG

_FINDINGS_COLUMN = "findings"
_REASON_COLUMN = "review-reason"  # no covariate has this name, because column names are in snake_case
_REPORT_ONLY_MEASURES = {
    name: create_categorical_measure(name, MeasureScope.IMAGE, title, definition)
    for name, title, definition in (
        (_FINDINGS_COLUMN, "Findings", "Notable measurements. These are not a diagnosis."),
        (_REASON_COLUMN, "Reason", "Why the case needs review, failed or is excluded."),
    )
}
_UNPLOTTED_COLUMNS = "graded_vertebrae", "worst_genant_classic_grade", "lowest_grade_probability"  # unless endpoints
_CSV_ONLY_COLUMNS = {"curves", "fracture_levels", "slip_levels", "cobb_upper_level", "cobb_lower_level"}
# The filter tag of the cases in which a column is withheld, so that they are not counted as normal.
_UNKNOWN_TAGS = {
    "fractures": "fractures unknown",
    LOW_DENSITY_COLUMN: f"{LOW_DENSITY_HU} HU threshold not applied",
    "cobb_deg": "Cobb angle unknown",
    "worst_meyerding_grade": "listhesis unknown",
}


@dataclass(frozen=True)
class ReportContent:
    """What the report of a cohort shows.

    Args:
        kind: Modality of the cohort.
        design: Endpoints and covariates of the study.
        entries: Cases, in order of review priority.
        summary_rows: Rows of summary.csv.
        change_rows: Rows of changes.csv.
        covariates: Parsed covariates. The continuous ones are filtered, sorted and plotted as numbers.
    """

    kind: Modality
    design: StudyDesign
    entries: Sequence[CaseEntry]
    summary_rows: Sequence[CsvRow]
    change_rows: Sequence[CsvRow] = ()
    covariates: Sequence[Variable] = ()


def build_report_data(content: ReportContent, entries: Sequence[CaseEntry], is_deidentified: bool) -> JsonObject:
    """Return the columns of `content`, and one case for each of `entries`.

    If `is_deidentified`, cases have pseudonyms, and neither user-supplied columns nor messages are included.
    """
    rows = {row["case"]: row for row in content.summary_rows}
    changes_by_case = defaultdict(list)
    for change in content.change_rows:
        changes_by_case[change["second_case"]].append(change)
    for entry in entries:
        rows[entry.record.name] = {**rows[entry.record.name], **_build_identity_cells(entry, is_deidentified)}
    names = _select_columns(content, [rows[entry.record.name] for entry in entries], is_deidentified)
    variables = {
        variable.name: variable
        for variable in content.covariates
        if variable.categories is None and variable.name in names
    }
    cases = []
    for entry in entries:
        name = entry.record.name
        case = _build_case(entry, rows[name], changes_by_case[name], names)
        case["keys"] |= {column: variable.values.get(name) for column, variable in variables.items()}
        cases.append(case | {"message": _format_review_codes(entry) if is_deidentified else entry.message})
    measures = get_endpoint_measures(content.kind, content.design.endpoints)
    return {
        "statuses": list(CaseStatus),
        "endpoints": [measures[name].title for name in content.design.endpoints],
        "columns": [_build_column(content, name, variables.get(name)) for name in names],
        "cases": cases,
    }


def _build_identity_cells(entry: CaseEntry, is_deidentified: bool) -> CsvRow:
    """Return the name of `entry` and the reason for its status. A message may contain paths or user-supplied text."""
    if is_deidentified:
        return {"case": entry.record.pseudonym, _REASON_COLUMN: _format_review_codes(entry) if entry.is_queued else ""}
    is_finished = entry.status in (CaseStatus.DONE, CaseStatus.REVIEWED)
    return {_REASON_COLUMN: entry.record.error if is_finished else entry.message}


def _select_columns(content: ReportContent, rows: Sequence[CsvRow], is_deidentified: bool) -> list[str]:
    """Return the names of the columns in display order. Only an endpoint is shown if it is empty in all `rows`."""
    filled_names = {name for row in rows for name, value in row.items() if value not in (None, "")}
    endpoint_names = get_endpoint_columns(content.design.endpoints)
    measures = get_summary_measures(content.kind, {*filled_names, *endpoint_names})
    endpoint_names = [name for name in endpoint_names if name in measures]
    user_names = () if is_deidentified else (*content.design.covariates, *VISIT_COLUMNS)
    names = [
        *("case", "status", _REASON_COLUMN, *endpoint_names, _FINDINGS_COLUMN, *user_names),
        *("warnings", "view", "levels", *(name for name in measures if name not in _CSV_ONLY_COLUMNS)),
    ]
    shown_names = {"case", "status", _FINDINGS_COLUMN, *endpoint_names, *filled_names}
    return [name for name in dict.fromkeys(names) if name in shown_names]


def _build_case(entry: CaseEntry, row: CsvRow, change_rows: Sequence[CsvRow], names: Sequence[str]) -> JsonObject:
    """Return the cells of the columns `names`, with their annotations. `keys` replace cells in filters and sorting."""
    findings_by_tag = dict(_iter_notable_measurements(row, change_rows))
    withheld_codes = parse_withheld_codes(row)
    unknown_reasons = dict(_iter_unknown_abnormalities(withheld_codes))
    row = {**row, _FINDINGS_COLUMN: "; ".join(findings_by_tag.values()), "warnings": _format_codes(row.get("warnings"))}
    filled_names = [name for name in names if row.get(name) not in (None, "")]
    return {
        "cells": [row.get(name) for name in names],
        "keys": {"levels": " ".join([entry.level_range, *entry.levels])} if row.get("levels") else {},
        "status": entry.status,
        "tags": list(findings_by_tag),
        "quality_tags": [*unknown_reasons, *(["QC warnings"] if row["warnings"] else [])],
        "unknown": "; ".join(f"{tag} ({reason})" for tag, reason in unknown_reasons.items()),
        "uncertainties": {
            name: uncertainty
            for name in filled_names
            if isinstance(uncertainty := row.get(f"{name}_uncertainty"), int | float)
        },
        "withheld": {name: _format_codes(code) for name, code in withheld_codes.items() if name in names},
        "flagged": [name for name in filled_names if name in entry.flagged_measurements],
    }


def _build_column(content: ReportContent, name: str, continuous_covariate: Variable | None) -> JsonObject:
    design = content.design
    measure = _REPORT_ONLY_MEASURES.get(name) or describe_column(content.kind, name, design.covariates)
    is_category = name in (*design.covariates, VISIT_COLUMN)
    column = {
        "name": name,
        "title": measure.column_heading,
        "definition": measure.definition.replace("`", ""),
        "decimals": None if measure.is_categorical else measure.decimals,
        "matching": "name" if name in ("case", PATIENT_COLUMN) else "category" if is_category else "text",
        "wraps": is_category or name in (*_REPORT_ONLY_MEASURES, "warnings"),
        "plotted": not measure.is_categorical
        and measure.scope is not MeasureScope.IMAGE
        and (name not in _UNPLOTTED_COLUMNS or name in get_endpoint_columns(design.endpoints))
        and has_common_reference(name, content.summary_rows),
    }
    if continuous_covariate:
        column |= {"decimals": continuous_covariate.decimals, "wraps": False, "plotted": True}
    return column


def _format_review_codes(entry: CaseEntry) -> str:
    return _format_codes(", ".join(entry.review_codes))


def _format_codes(codes: object) -> str:
    return str(codes or "").replace("_", " ")


def _iter_unknown_abnormalities(withheld_codes: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield a filter tag and the reason for each abnormality that could not be assessed in a case."""
    for name, tag in _UNKNOWN_TAGS.items():
        if name in withheld_codes and withheld_codes[name] != str(Code.NOT_GRADED_IN_NECK):
            yield tag, _format_codes(withheld_codes[name])


def _iter_notable_measurements(row: CsvRow, change_rows: Sequence[CsvRow]) -> Iterator[tuple[str, str]]:
    """Yield a filter tag and the table text for each notable measurement of a case."""
    if isinstance(count := row.get("fractures"), int) and count:
        yield "fractures", f"{format_count(count, 'fracture')} ({row['fracture_levels']})"
    for change in change_rows:
        for change_type in ("new", "worse"):
            if levels := change.get(f"{change_type}_fracture_levels"):
                yield f"{change_type} fractures", f"{change_type} fracture at {levels}"
        if change.get("same_patient") is False:
            yield "another patient?", "vertebral shapes differ from the earlier visit"
    if row.get(LOW_DENSITY_COLUMN) == "yes":
        yield f"{LOW_DENSITY_HU} HU or less", f"{row[DENSITY_COLUMN]} HU at {row['density_level']}"
    cobb_deg = row.get("cobb_deg")
    if isinstance(cobb_deg, int | float) and cobb_deg >= MIN_CURVE_DEG:
        yield f"Cobb angle of {MIN_CURVE_DEG}° or more", f"Cobb angle of {cobb_deg:.0f}°"
    if listhesis_levels := row.get("slip_levels"):
        yield "listhesis", f"listhesis at {listhesis_levels}"
