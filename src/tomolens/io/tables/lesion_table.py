"""Parsing of a lesion table into records with standard column names. No image is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tomolens.core.errors import TableError
from tomolens.io.duke import tables as duke
from tomolens.io.tables.columns import (
    BOX_COLUMNS,
    build_column_renames,
    find_column,
    index_columns,
    match_standard_columns,
)
from tomolens.io.tables.corners import convert_corner_cells, list_corner_sets, resolve_corner_columns
from tomolens.io.tables.export_detection import find_slice_id_column, has_export_header
from tomolens.io.tables.labels import classify_labels, join_pathology, select_row_class
from tomolens.io.tables.mapping import LabelClass, TableMapping
from tomolens.io.tables.napari_shapes import SHAPES_COLUMN_KEYS, convert_shapes_sheet, is_shapes_header
from tomolens.io.tables.numbers import detect_decimal_mark, get_cell_text, is_blank, parse_number
from tomolens.io.tables.sheet import Sheet, read_sheet

_COORDINATE_COLUMNS = ("slice", *BOX_COLUMNS, "xmax", "ymax", *duke.NUMERIC_COLUMNS)
_TRUNCATED_MESSAGE = "The last number of this row may be truncated. If it is complete, add a line break."


@dataclass(frozen=True)
class LesionRecord:
    line_number: int
    cells: dict[str, str]
    problem: str
    source_labels: list[str]
    label: LabelClass | None
    label_problem: str  # affects only training: a row can be scored without its pathology
    is_accepted_export: bool  # TomoLens wrote the row and reported no problem with it


@dataclass(frozen=True)
class LesionTable:
    path: Path
    records: list[LesionRecord]
    is_duke: bool  # the coordinates are in display orientation, not stored pixels
    is_napari_shapes: bool
    decimal_mark: str | None
    label_classes: dict[str, LabelClass | None]
    unmatched_messages: list[str]  # one for each row of either table that the pathology join did not match
    unmatched_pathology_lines: set[int]


def read_lesion_sheet(path: Path, mapping: TableMapping) -> Sheet:
    def find_columns(header: Sequence[str]) -> set[str]:
        names = set(match_standard_columns(header, mapping.columns))
        if "xmax" in names or list_corner_sets(header):
            names |= set(BOX_COLUMNS)
        return names | (SHAPES_COLUMN_KEYS if is_shapes_header(header) else set())

    required = {*BOX_COLUMNS, *mapping.columns}
    return read_sheet(path, lambda row: len(find_columns(row)), lambda row: required <= find_columns(row))


def has_mapped_columns(path: Path, mapping: TableMapping) -> bool:
    """Return whether the table has every column that `mapping` refers to."""
    header = read_lesion_sheet(path, mapping).columns
    required = index_columns(
        [*mapping.columns.values(), *(mapping.pathology.keys if mapping.pathology else ())]
    )
    return (
        required.keys() <= index_columns([*header, *match_standard_columns(header, mapping.columns)]).keys()
    )


def read_lesion_table(path: Path, mapping: TableMapping) -> LesionTable:
    """Parse the table, or raise `TableError`. An invalid row is returned with a `problem` instead."""
    sheet = read_lesion_sheet(path, mapping)
    if is_shapes := is_shapes_header(sheet.columns):
        sheet = convert_shapes_sheet(sheet)
    slice_id_column = find_slice_id_column(sheet)
    is_export = bool(slice_id_column) or has_export_header(sheet, mapping.columns)
    is_duke = not is_export and duke.is_duke_table(sheet, mapping.columns)
    mapped = ({"slice_id": slice_id_column} if slice_id_column else {}) | mapping.columns
    # The corner columns of an export were only copied from its source table, and may be out of date.
    if not (is_export and set(BOX_COLUMNS) <= match_standard_columns(sheet.columns, mapped).keys()):
        mapped = resolve_corner_columns(sheet.columns, mapped, path.name)
    renames = (duke.build_duke_renames if is_duke else build_column_renames)(sheet.columns, mapped, path.name)
    row_cells = [{name: row.cells[column] for column, name in renames.items()} for row in sheet.rows]
    coordinates = (cells.get(name, "") for cells in row_cells for name in _COORDINATE_COLUMNS)
    decimal_mark = detect_decimal_mark(coordinates, sheet.delimiter)
    row_labels, messages, unmatched_lines = _read_source_labels(sheet, row_cells, renames, mapping)
    classes = classify_labels((label for labels in row_labels for label in labels), mapping.labels)
    records = []
    for row, cells, labels in zip(sheet.rows, row_cells, row_labels, strict=True):
        problem = row.problem
        if row is sheet.rows[-1] and renames.get(sheet.truncated_column or "") in _COORDINATE_COLUMNS:
            problem = problem or _TRUNCATED_MESSAGE
        try:
            cells = convert_corner_cells(cells, decimal_mark) if "xmax" in mapped else cells
            for name in BOX_COLUMNS:  # rejects a row of totals or units before it is matched to an image
                parse_number(cells[name], name, decimal_mark)
            cells |= duke.derive_standard_cells(cells, decimal_mark) if is_duke else {}
        except TableError as error:
            problem = problem or str(error)
            cells = dict.fromkeys(BOX_COLUMNS, "") | cells
        if mapping.pathology:
            cells["label"] = " / ".join(labels)
        if mapping.labels or mapping.pathology:
            cells["source_label"] = cells.get("label", "")
        label, label_problem = select_row_class(labels, classes, is_joined=bool(mapping.pathology))
        is_accepted = is_export and is_blank(row.cells.get("problem", ""))
        records.append(
            LesionRecord(row.line_number, cells, problem, labels, label, label_problem, is_accepted)
        )
    return LesionTable(path, records, is_duke, is_shapes, decimal_mark, classes, messages, unmatched_lines)


def _read_source_labels(
    sheet: Sheet, row_cells: list[dict[str, str]], renames: dict[str, str], mapping: TableMapping
) -> tuple[list[list[str]], list[str], set[int]]:
    """Return each row's label values, then the `unmatched_*` fields of `LesionTable`."""
    if not (pathology := mapping.pathology):
        return [[label] if (label := get_cell_text(cells, "label")) else [] for cells in row_cells], [], set()
    columns, table_name = {name: column for column, name in renames.items()}, sheet.path.name
    key_columns = [
        columns.get(name) or find_column(sheet.columns, name, table_name) for name in pathology.keys
    ]
    keys = [tuple(row.cells[column] for column in key_columns) for row in sheet.rows]
    row_labels, unmatched = join_pathology(keys, pathology)
    messages = [
        f"Line {row.line_number} of {table_name} ({', '.join(key)}) has no pathology."
        for row, key, labels in zip(sheet.rows, keys, row_labels, strict=True)
        if not labels
    ]
    for line_number, key in unmatched.items():
        messages.append(f"Line {line_number} of {pathology.path.name} ({', '.join(key)}) matches no lesion.")
    return row_labels, messages, set(unmatched)
