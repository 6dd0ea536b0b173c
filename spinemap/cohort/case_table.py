"""Generation of cases.csv, the table of a cohort's cases that the user can edit."""

from collections.abc import Sequence
from pathlib import Path

from spinemap.cohort.correction_cells import READER_GRADE_COLUMN, format_reader_grades
from spinemap.cohort.manifest import (
    ACCEPTED_COLUMN,
    LEADING_COLUMNS,
    MASK_COLUMN,
    PSEUDONYM_COLUMN,
    SOURCE_COLUMN,
    TRAILING_COLUMNS,
    VISIT_COLUMNS,
    get_correction_columns,
)
from spinemap.cohort.settings import EXPORT_SETTING, MASK_ONLY_SETTINGS
from spinemap.cohort.status import CaseEntry, find_cases_with_same_image
from spinemap.core.types import Modality
from spinemap.io.tables import CsvRow, write_csv
from spinemap.modalities import get_modality_handler

_LEGACY_ROW_INDEX_KEY = "_row"  # release 0.2.0 stores this key among the manifest values
_HIDDEN_COLUMNS = {_LEGACY_ROW_INDEX_KEY, EXPORT_SETTING, *MASK_ONLY_SETTINGS}


def build_case_rows(entries: Sequence[CaseEntry]) -> list[CsvRow]:
    """Build one row of cases.csv for each of `entries`."""
    same_image_names = find_cases_with_same_image(entries)
    return [_build_case_row(entry, same_image_names.get(entry.record.name, [])) for entry in entries]


def write_case_table(path: Path, kind: Modality, rows: list[CsvRow]) -> None:
    """Write `rows` to `path` with the setting columns of modality `kind`, and with user-defined columns last."""
    settings = [name for name in get_modality_handler(kind).setting_parsers if name not in TRAILING_COLUMNS]
    filled_columns = [name for row in rows for name, cell in row.items() if cell and name not in _HIDDEN_COLUMNS]
    write_csv(
        path,
        rows,
        list(
            dict.fromkeys(
                [
                    *LEADING_COLUMNS,
                    *get_correction_columns(kind),
                    *settings,
                    *VISIT_COLUMNS,
                    *TRAILING_COLUMNS,
                    *filled_columns,
                ]
            )
        ),
    )


def _build_case_row(entry: CaseEntry, same_image_names: list[str]) -> CsvRow:
    case_state = entry.record
    inputs = (
        {SOURCE_COLUMN: str(case_state.source)}
        if case_state.has_scan
        else {SOURCE_COLUMN: "", MASK_COLUMN: str(case_state.source)}
    )
    return {
        **case_state.effective_values,
        **inputs,
        "case": case_state.name,
        "status": entry.status,
        "levels": entry.level_range,
        ACCEPTED_COLUMN: "yes" if entry.is_reviewed else case_state.overrides.get(ACCEPTED_COLUMN),
        READER_GRADE_COLUMN: case_state.overrides.get(READER_GRADE_COLUMN, format_reader_grades(entry.reader_grades)),
        "vertebrae": len(entry.levels) or None,
        "lowest_confidence": entry.lowest_confidence,
        "message": entry.message,
        "model": entry.model_checksum[:12],
        "same_image_as": "; ".join([*same_image_names, *case_state.duplicate_paths]),
        PSEUDONYM_COLUMN: case_state.pseudonym,
    }
