"""Size-limited parsing of delimited text and .xlsx workbooks into rows of strings."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tomolens.core.errors import TableError

_Unit = Literal["bytes", "rows", "columns", "cells"]

LIMITS: dict[_Unit, int] = {"bytes": 256 * 1024**2, "rows": 200_000, "columns": 500, "cells": 10_000_000}
MAX_HEADER_ROWS = 50
END_SENTINEL = "end-of-table-5c1f"
"""Appended to delimited text. An unclosed quotation mark makes it part of the last cell."""

# A spreadsheet may save its whole grid, including empty cells. Larger input is rejected before parsing.
_GRID_ROW_COUNT, _GRID_COLUMN_COUNT = 2**20, 2**14
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

RawRow = tuple[int, list[str]]
"""The line number, from 1, and the cells of a non-empty row."""


class RowSource(NamedTuple):
    """One worksheet, or delimited text split at one candidate delimiter, which has no `title`."""

    rows: Iterator[RawRow]
    title: str = ""
    delimiter: str = ","
    is_terminated: bool = True  # False for text without a final line break


def read_row_sources(path: Path) -> list[RowSource]:
    try:
        enforce_limit(path, "bytes", path.stat().st_size > LIMITS["bytes"])
        data = path.read_bytes()
    except OSError as error:
        raise TableError(f"The table {path} cannot be read: {error.strerror}.") from error
    return _read_worksheets(path, data) if data.startswith(b"PK\x03\x04") else _read_text(path, data)


def enforce_limit(path: Path, unit: _Unit, is_exceeded: bool) -> None:
    if is_exceeded:
        limit = f"{LIMITS[unit] // 1024**2} MB" if unit == "bytes" else f"{LIMITS[unit]:,} {unit}"
        raise TableError(f"The table {path.name} exceeds the limit of {limit}. Split it.")


def collect_rows(path: Path, rows: Iterable[RawRow], header_row_count: int) -> list[RawRow]:
    """Return `rows` as a list, or raise `TableError` as soon as they exceed a limit."""
    collected, cell_count, character_count = [], 0, 0
    for row in rows:
        collected.append(row)
        cell_count += len(row[1])
        character_count += sum(map(len, row[1]))  # a workbook can reference one long string many times
        enforce_limit(path, "bytes", character_count > LIMITS["bytes"])
        enforce_limit(path, "rows", len(collected) > LIMITS["rows"] + header_row_count)
        enforce_limit(path, "cells", cell_count > LIMITS["cells"])
    return collected


def _read_text(path: Path, data: bytes) -> list[RowSource]:
    from charset_normalizer import from_bytes

    # Letter frequencies are not analysed: on a table, they can identify even valid UTF-8 as Korean.
    if (decoded := from_bytes(data, steps=1, chunk_size=1, cp_isolation=_ENCODINGS).best()) is None:
        raise TableError(f"{path.name} is not a table in a known encoding. Save it as UTF-8 CSV or as .xlsx.")
    text = str(decoded)
    enforce_limit(path, "rows", max(text.count("\n"), text.count("\r")) > 2 * _GRID_ROW_COUNT)
    lines = [*_LINE.findall(text), END_SENTINEL]
    for line in (line for line in lines if len(line) > _GRID_COLUMN_COUNT):
        enforce_limit(path, "columns", max(map(line.count, _DELIMITERS)) > _GRID_COLUMN_COUNT)
    csv.field_size_limit(LIMITS["bytes"])  # an encoded outline can exceed the default
    is_terminated = bool({*data[-4:]} & {*b"\r\n"})
    return [RowSource(_iter_text_rows(lines, mark), "", mark, is_terminated) for mark in _DELIMITERS]


def _iter_text_rows(lines: list[str], delimiter: str) -> Iterator[RawRow]:
    reader, line_number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if cells != [END_SENTINEL] and any(map(str.strip, cells)):
            yield line_number, cells
        line_number = reader.line_num + 1


def _read_worksheets(path: Path, data: bytes) -> list[RowSource]:
    import openpyxl

    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        enforce_limit(path, "bytes", sum(member.file_size for member in members) > LIMITS["bytes"])
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of unsupported styles and extensions
            workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return [
                RowSource(
                    iter(collect_rows(path, _iter_sheet_rows(path, sheet), MAX_HEADER_ROWS)), sheet.title
                )
                for sheet in sheets
            ]
    except TableError:
        raise
    except Exception as error:  # openpyxl propagates any exception of its zip and XML parsers
        raise TableError(f"{path.name} is corrupt or not an .xlsx file. Save it as CSV or .xlsx.") from error


def _iter_sheet_rows(path: Path, sheet: Any) -> Iterator[RawRow]:
    sheet.reset_dimensions()  # some programs record dimensions that would truncate the sheet
    cell_count = 0
    for line_number, row in enumerate(sheet.iter_rows(), start=1):
        cell_count += len(row)
        enforce_limit(path, "cells", line_number > _GRID_ROW_COUNT or cell_count > 2 * LIMITS["cells"])
        cells = [_format_worksheet_cell(cell) for cell in row[: LIMITS["columns"] + 1]]
        if any(map(str.strip, cells)):
            yield line_number, cells


def _format_worksheet_cell(cell: Any) -> str:
    if cell.value is None:
        return ""
    text = str(cell.value)
    if cell.is_date:
        return text.removesuffix(" 00:00:00")
    if cell.data_type == "n":
        text = text.removesuffix(".0")
        if set(cell.number_format) == {"0"}:  # an ID displayed with leading zeros
            return text.zfill(len(cell.number_format))
    return text.replace("_x000D_", "\r")  # Excel's escape for a carriage return
