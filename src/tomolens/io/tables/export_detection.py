"""Detection of tables that TomoLens wrote, which are in stored pixels regardless of their column names."""

import re
from collections.abc import Mapping

from tomolens.io.tables.columns import (
    BOX_COLUMNS,
    index_columns,
    match_standard_columns,
    normalize_column_name,
)
from tomolens.io.tables.sheet import Sheet

_SAMPLED_ROW_COUNT = 1000
_SLICE_REFERENCE = re.compile(r"\s*\d+of\d+:s[0-9a-f]{8}-", re.IGNORECASE)


def find_slice_id_column(sheet: Sheet) -> str | None:
    """Return the column whose values are slice references."""
    for name in sheet.columns:
        rows = sheet.rows if normalize_column_name(name) == "sliceid" else sheet.rows[:_SAMPLED_ROW_COUNT]
        if any(_SLICE_REFERENCE.match(row.cells[name]) for row in rows):
            return name
    return None


def has_column_with_values(sheet: Sheet, values: set[str]) -> bool:
    """Return whether the non-empty cells of some column are a non-empty subset of `values`."""
    rows = sheet.rows[:_SAMPLED_ROW_COUNT]
    columns = ({row.cells[name].strip().lower() for row in rows} - {""} for name in sheet.columns)
    return any(cells and cells <= values for cells in columns)


def has_export_header(sheet: Sheet, mapped: Mapping[str, str]) -> bool:
    """Return whether a table without slice references has the score columns of every exported table."""
    score_count = len(index_columns(sheet.columns).keys() & {"malignancy", "verdict", "fusion", "cistm"})
    has_files = "file" in match_standard_columns(sheet.columns, mapped)
    return score_count >= 3 and (has_files or has_export_order(sheet, mapped))


def has_export_order(sheet: Sheet, mapped: Mapping[str, str]) -> bool:
    """Return whether the slice and box are in the second to sixth columns, which renaming does not change."""
    matches = match_standard_columns(sheet.columns, mapped)
    return [matches.get(name) for name in ("slice", *BOX_COLUMNS)] == sheet.columns[1:6]
