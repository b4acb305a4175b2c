"""The columns that each derived output retains.

No column name proves that a user's column is free of identifying data, so none is copied. A derived row
records its source table and line instead, on which the user's variables can be joined.
"""

from collections.abc import Iterable, Mapping

from tomolens.io.tables.columns import OPTIONAL_SCORE_COLUMNS, SCORE_COLUMNS, STANDARD_COLUMNS

SOURCE_COLUMNS = ("source_table", "source_line")

# The other standard columns are fields of the finding or of its image.
_ANNOTATION_COLUMNS = {"patient_id", "study_id", "view", "label", "source_label", "birads", *SOURCE_COLUMNS}
_PREDICTION_COLUMNS = {*STANDARD_COLUMNS, *SCORE_COLUMNS, *OPTIONAL_SCORE_COLUMNS, "source_label"} - {"note"}


def has_user_columns(columns: Iterable[str]) -> bool:
    return not set(columns) <= {*STANDARD_COLUMNS, *_ANNOTATION_COLUMNS}


def make_source_cells(table_name: str, line_number: int) -> dict[str, str]:
    """Return the cells that refer to the row starting on `line_number` (from 1) of a table."""
    return dict(zip(SOURCE_COLUMNS, (table_name, str(line_number)), strict=True))


def select_annotation_cells(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the part of `Finding.columns` that an annotation file stores."""
    return {name: cell for name, cell in columns.items() if name in _ANNOTATION_COLUMNS}


def select_prediction_cells(cells: Mapping[str, str], table_name: str, line_number: int) -> dict[str, str]:
    """Return the part of a lesion table's row that predictions.csv stores, with the row's source."""
    selected = {name: cell for name, cell in cells.items() if name in _PREDICTION_COLUMNS}
    return selected | make_source_cells(table_name, line_number)
