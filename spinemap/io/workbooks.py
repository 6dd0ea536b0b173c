"""Reading of the visible sheets of a workbook as text."""

import io
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, iterparse
from zipfile import BadZipFile, ZipFile, is_zipfile

from spinemap.core.errors import SpineMapError

# Calamine allocates 32 bytes for each cell between the first and the last value, and aborts the process on failure.
MAX_EMPTY_CELL_COUNT = 1_000_000
MIN_FILLED_FRACTION = 0.05  # a sheet that is at least this full may exceed MAX_EMPTY_CELL_COUNT
MAX_CELL_COUNT = 20_000_000
MAX_UNCOMPRESSED_BYTES = 1_000_000_000
_ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE_ATTRIBUTE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_XLSB_ROW_RECORD_TYPE = 0
_XLSB_VALUE_RECORD_TYPES = range(2, 12)

CellTable = list[list[str]]
_CellRange = tuple[tuple[int, int], tuple[int, int]]  # the zero-based (row, column) of the first and the last cell


@dataclass
class _SheetLayout:
    """The extent of the values of a sheet, and its merged ranges if calamine cannot read them."""

    row_count: int = 0
    column_count: int = 0
    value_count: int = 0
    merged_ranges: list[_CellRange] = field(default_factory=list)

    def add_values(self, last_row_number: int, last_column_number: int, value_count: int = 1) -> None:
        """Extend the layout by `value_count` values that end at the given one-based position."""
        self.row_count = max(self.row_count, last_row_number)
        self.column_count = max(self.column_count, last_column_number)
        self.value_count += value_count

    def validate_size(self, path: Path) -> None:
        """Raise `SpineMapError` if the sheet, which is in the workbook at `path`, needs too much memory."""
        cell_count = self.row_count * self.column_count
        if cell_count > min(MAX_CELL_COUNT, max(MAX_EMPTY_CELL_COUNT, self.value_count / MIN_FILLED_FRACTION)):
            raise SpineMapError(
                f"A sheet of {path} is too large: it has values as far as row {self.row_count:,} and column "
                f"{self.column_count:,}. Delete the cells outside the table, or copy the table to a new workbook."
            )


def read_visible_sheets(path: Path) -> dict[str, CellTable]:
    """Read the visible sheets of the workbook at `path`, keyed by sheet name, without their empty columns."""
    if not find_spec("python_calamine"):
        raise SpineMapError(f"Reading {path.name} needs python-calamine. Install it, or save the table as CSV.")
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    tables = {}
    try:
        layouts = _read_layouts(path) if is_zipfile(path) else {}
        for layout in layouts.values():
            layout.validate_size(path)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        for name in (sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
            is_ods = name in layouts
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
            # Calamine loads a whole .xls file on opening it. The format limits a sheet to 65,536 x 256 cells.
            if not layouts and sheet.end:
                _SheetLayout(sheet.end[0] + 1, sheet.end[1] + 1).validate_size(path)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            tables[name] = _build_table(rows, layouts[name].merged_ranges if is_ods else sheet.merged_cell_ranges)
    except (CalamineError, BadZipFile, ParseError, ValueError, RuntimeError, struct.error, zlib.error) as error:
        raise SpineMapError(f"Cannot read {path} as a workbook: {error}") from error
    return tables


def _build_table(rows: list[list[Any]], merged_ranges: Iterable[_CellRange]) -> CellTable:
    """Convert `rows` to text, and copy the value of each of `merged_ranges` to all of its cells."""
    used_columns = [index for index, cells in enumerate(zip(*rows, strict=True)) if cells.count("") < len(cells)]
    for (first_row, first_column), (last_row, last_column) in sorted(merged_ranges):
        if first_row < len(rows) and first_column < len(rows[first_row]):
            # A title or a section heading is the only value in its row, and belongs to no other column.
            is_heading = rows[first_row].count("") == len(rows[first_row]) - 1
            end_column = first_column + 1 if is_heading else min(last_column + 1, len(rows[first_row]))
            for row in rows[first_row : last_row + 1]:
                row[first_column:end_column] = [rows[first_row][first_column]] * (end_column - first_column)
    return [[_format_cell(row[index]) for index in used_columns] if row.count("") < len(row) else [] for row in rows]


def _format_cell(cell: object) -> str:
    """Convert `cell` to text, without the decimal part of an integer: a workbook stores the case ID 17 as 17.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(getattr(cell, "value", cell))  # the value of a formula error is its text, such as #REF!


def _read_layouts(path: Path) -> dict[str, _SheetLayout]:
    """Return the sheet layouts of the zipped workbook at `path`, keyed by sheet name (.ods) or else by member name."""
    layouts: dict[str, _SheetLayout] = {}
    with ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise SpineMapError(f"{path} is too large for a table: it exceeds 1 GB when uncompressed.")
        for name in archive.namelist():
            with archive.open(name) as file:
                if name == "content.xml":
                    layouts |= dict(_iter_ods_layouts(iterparse(file)))
                elif re.fullmatch(r"(?i)xl/worksheets/[^/]+\.xml", name):
                    layouts[name] = _read_xlsx_layout(iterparse(file))
                elif re.fullmatch(r"(?i)xl/worksheets/sheet[^/]+\.bin", name):
                    layouts[name] = _read_xlsb_layout(file.read())
    return layouts


def _read_xlsx_layout(events: Iterable[tuple[str, Element]]) -> _SheetLayout:
    layout, row_number = _SheetLayout(), 0
    for row in (element for _, element in events if element.tag.endswith("}row")):
        row_number, column_number = int(row.get("r", row_number + 1)), 0
        for cell in row:
            column_number += 1
            if reference := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", "").upper()):
                row_number = int(reference[2])
                column_number = sum(
                    (ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reference[1][::-1])
                )
            if len(cell):  # a cell with only a style has no child element
                layout.add_values(row_number, column_number)
        row.clear()
    return layout


def _iter_ods_layouts(events: Iterable[tuple[str, Element]]) -> Iterator[tuple[str, _SheetLayout]]:
    def get_count(element: Element, name: str) -> int:
        return int(element.get(f"{_ODS_TABLE_NAMESPACE}number-{name}", 1))

    layout, row_index = _SheetLayout(), 0
    for _, element in events:
        if element.tag == f"{_ODS_TABLE_NAMESPACE}table":
            yield element.get(f"{_ODS_TABLE_NAMESPACE}name", ""), layout
            layout, row_index = _SheetLayout(), 0
        elif element.tag == f"{_ODS_TABLE_NAMESPACE}table-row":
            row_count, column_index = get_count(element, "rows-repeated"), 0
            for cell in element:
                column_count = get_count(cell, "columns-repeated")
                if _ODS_VALUE_TYPE_ATTRIBUTE in cell.attrib:
                    layout.add_values(row_index + row_count, column_index + column_count, column_count)
                    last_cell = (
                        row_index + get_count(cell, "rows-spanned") - 1,
                        column_index + get_count(cell, "columns-spanned") - 1,
                    )
                    if last_cell != (row_index, column_index):
                        layout.merged_ranges.append(((row_index, column_index), last_cell))
                column_index += column_count
            row_index += row_count
            element.clear()


def _read_xlsb_layout(content: bytes) -> _SheetLayout:
    """Read the records in `content`. Each starts with its type and its size, as base-128 integers ([MS-XLSB] 2.1.4)."""
    header_pattern = re.compile(rb"([\x80-\xff]?[\x00-\x7f])([\x80-\xff]{0,3}[\x00-\x7f])")
    layout, row_number, offset = _SheetLayout(), 0, 0
    while header := header_pattern.match(content, offset):
        record_type, size = (
            sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(digits)) for digits in header.groups()
        )
        if record_type == _XLSB_ROW_RECORD_TYPE:
            row_number = struct.unpack_from("<I", content, header.end())[0] + 1
        elif record_type in _XLSB_VALUE_RECORD_TYPES:
            layout.add_values(row_number, struct.unpack_from("<I", content, header.end())[0] + 1)
        offset = header.end() + size
    return layout
