"""Tables with named columns: header detection on reading, and formula escaping on writing."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from tomolens.core.errors import TableError
from tomolens.io.tables.columns import index_columns
from tomolens.io.tables.raw_rows import (
    END_SENTINEL,
    LIMITS,
    MAX_HEADER_ROWS,
    RowSource,
    collect_rows,
    enforce_limit,
    read_row_sources,
)

# A cell that a spreadsheet would evaluate as a formula, or a parser would strip, gets a leading apostrophe.
_NEEDS_ESCAPE = re.compile(r"'*[=+\-@\s]")
_SAFE_VALUE = re.compile(r"[+-]+|[+-][0-9.,]+([eE][+-]?[0-9]+)?")  # a number or a receptor status
_STRING_FORMULA = re.compile(r'="([^"]*)"')  # used by exports to preserve an ID's leading zeros

HeaderScorer = Callable[[Sequence[str]], int]
"""Returns how many of a row's cells are column names that the caller expects."""


@dataclass(frozen=True)
class SheetRow:
    line_number: int  # from 1
    cells: dict[str, str]
    problem: str = ""


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: list[str]
    rows: list[SheetRow]
    delimiter: str
    truncated_column: str | None  # where the last row ends, if it lacks both later cells and a line break


class _Candidate(NamedTuple):
    rank: tuple[int, int]
    header: list[str]
    source: RowSource  # starts at the header
    has_rows: bool


def read_sheet(
    path: Path,
    score_header: HeaderScorer,
    is_complete_header: Callable[[Sequence[str]], bool] = lambda _: False,
) -> Sheet:
    """Read the table with the highest header score. Ties go to the widest header, then to the first.

    A non-empty worksheet that satisfies `is_complete_header` takes precedence, and two are an error.
    """
    candidates = _find_candidates(path, score_header)
    worksheets = [candidate for candidate in candidates if candidate.source.title and candidate.has_rows]
    if len(complete := [candidate for candidate in worksheets if is_complete_header(candidate.header)]) > 1:
        titles = ", ".join(candidate.source.title for candidate in complete)
        raise TableError(f"Several sheets of {path.name} match: {titles}. Hide all but one, or use CSV.")
    return _build_sheet(path, max(complete or candidates, key=lambda candidate: candidate.rank).source)


def read_sheet_with_columns(path: Path, columns: Iterable[str], *, require_unique: bool = False) -> Sheet:
    """Read the table that has most of `columns`. With `require_unique`, only one worksheet may have all."""
    keys = index_columns(columns).keys()
    return read_sheet(
        path,
        lambda header: len(keys & index_columns(header).keys()),
        lambda header: require_unique and keys <= index_columns(header).keys(),
    )


def list_all_columns(path: Path) -> list[str]:
    """Return the names in a text table's widest header, or in the headers of all visible worksheets."""
    candidates = _find_candidates(path, lambda _: 0)
    if not candidates[0].source.title:
        candidates = [max(candidates, key=lambda candidate: candidate.rank)]
    names = (name for candidate in candidates for name in candidate.header[: LIMITS["columns"]] if name)
    return list(dict.fromkeys(map(_unescape_cell, names)))


def write_sheet(stream: TextIO, columns: Sequence[str], rows: Iterable[dict[str, str]]) -> None:
    """Write CSV that `read_sheet` parses to the same text, and in which a spreadsheet runs no formula."""
    for cells in chain([columns], ([row.get(column, "") for column in columns] for row in rows)):
        # Only with CRLF as its terminator does the writer also quote a single carriage return.
        csv.writer(line := io.StringIO()).writerow(map(_escape_cell, cells))
        stream.write(line.getvalue().removesuffix("\r\n") + "\n")


def _escape_cell(cell: str) -> str:
    return f"'{cell}" if _NEEDS_ESCAPE.match(cell) and not _SAFE_VALUE.fullmatch(cell) else cell


def _unescape_cell(cell: str) -> str:
    if cell.startswith("'") and _NEEDS_ESCAPE.match(cell):
        return cell[1:]
    return match[1] if (match := _STRING_FORMULA.fullmatch(cell)) else cell


def _find_candidates(path: Path, score_header: HeaderScorer) -> list[_Candidate]:
    candidates = []
    for source in read_row_sources(path):
        first_rows = list(islice(source.rows, MAX_HEADER_ROWS + 1))
        headers = [[cell.strip() for cell in cells] for _, cells in first_rows[:MAX_HEADER_ROWS]]
        name_counts = [sum(bool(re.search(r"[^\W\d]", cell)) for cell in header) for header in headers]
        if ranks := list(zip(map(score_header, headers), name_counts, strict=True)):
            index = ranks.index(max(ranks))
            source = source._replace(rows=chain(first_rows[index:], source.rows))
            candidates.append(_Candidate(ranks[index], headers[index], source, index + 1 < len(first_rows)))
    if not candidates:
        raise TableError(f"The table {path.name} is empty.")
    return candidates


def _build_sheet(path: Path, source: RowSource) -> Sheet:
    (_, header), *body = collect_rows(path, source.rows, header_row_count=1)
    names = [_unescape_cell(name.strip()) for name in header[: LIMITS["columns"]]]
    enforce_limit(path, "columns", any(header[len(names) :]))
    enforce_limit(path, "cells", len(names) * len(body) > LIMITS["cells"])
    last_line_number, last_cells = body[-1] if body else (0, header)
    if body and last_cells[-1].endswith(END_SENTINEL):
        raise TableError(f"Line {last_line_number} of {path.name} has an unclosed quotation mark.")
    columns, rows = _build_unique_names(names, [cells for _, cells in body]), []
    for line_number, cells in body:
        if cells != header:  # concatenated tables repeat the header
            padded = cells + [""] * (len(names) - len(cells))
            by_name = {name: _unescape_cell(padded[index]) for index, name in columns.items()}
            has_extra_cells = any(map(str.strip, cells[len(header) :]))
            problem = f"The row has {len(cells)} cells but the header has {len(header)}." * has_extra_cells
            rows.append(SheetRow(line_number, by_name, problem))
    is_truncated = not source.is_terminated and len(last_cells) < len(header)
    truncated_column = columns.get(len(last_cells) - 1) if is_truncated else None
    return Sheet(path, list(columns.values()), rows, source.delimiter, truncated_column)


def _build_unique_names(names: list[str], body: list[list[str]]) -> dict[int, str]:
    """Return a unique name by column index, omitting a pandas index column and unnamed empty columns."""
    columns, name_counts = {}, Counter[str]()
    for index, name in enumerate(names):
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            values = (cells[index].strip() for cells in body if index < len(cells))
            if all(not value or (index == 0 and value.isdigit()) for value in values):
                continue
            name = f"column {index + 1}"
        name_counts[name] += 1
        columns[index] = name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"
    return columns
