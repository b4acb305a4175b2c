"""The CSV that napari's built-in writer saves for a Shapes layer, which has one row per vertex."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tomolens.core.errors import TableError
from tomolens.core.orientation import IDENTITY_ORIENTATION
from tomolens.core.stack import Stack
from tomolens.io.tables.columns import BOX_COLUMNS, index_columns
from tomolens.io.tables.numbers import detect_decimal_mark, format_coordinate, parse_number
from tomolens.io.tables.sheet import Sheet, SheetRow

SHAPES_COLUMN_KEYS = {"index", "shapetype", "vertexindex", "axis0", "axis1"}
SHAPES_REMEDY = 'Save the Lesions layer as "TomoLens lesion table", or import the Shapes layer in the viewer.'

_MIN_VERTEX_COUNTS = {"rectangle": 4, "ellipse": 4, "polygon": 3}
_PIXEL_CENTRE_OFFSET = 0.5  # integer coordinates are pixel centres in napari, and pixel corners in a lesion


def is_shapes_header(header: Iterable[str]) -> bool:
    return index_columns(header).keys() >= SHAPES_COLUMN_KEYS


def convert_shapes_sheet(sheet: Sheet) -> Sheet:
    """Return a lesion table with the bounding box of each shape, numbered by the shape's first line."""
    columns = index_columns(sheet.columns)
    if "axis3" in columns:
        raise TableError(f"The shapes in {sheet.path.name} have more than 3 axes (slice, row, column).")
    axes = [columns[key] for key in ("axis0", "axis1", "axis2") if key in columns]
    # napari writes a decimal point, but a spreadsheet may have saved the file again.
    mark = detect_decimal_mark((row.cells[axis] for row in sheet.rows for axis in axes), sheet.delimiter)
    rows_by_shape = defaultdict(list)
    for row in sheet.rows:
        rows_by_shape[row.cells[columns["index"]].strip()].append(row)
    header, box_rows = ["slice", *BOX_COLUMNS], []
    for rows in rows_by_shape.values():
        try:
            cells = _compute_box_cells(rows, rows[0].cells[columns["shapetype"]].strip().lower(), axes, mark)
            box_rows.append(SheetRow(rows[0].line_number, cells))
        except TableError as error:
            box_rows.append(SheetRow(rows[0].line_number, dict.fromkeys(header, ""), str(error)))
    return replace(sheet, columns=header, rows=box_rows, truncated_column=None)


def require_unambiguous_axes(stack: Stack) -> None:
    """Raise unless a layer over the displayed image has the same coordinates as one over the stored image."""
    if stack.orientation != IDENTITY_ORIENTATION or stack.info.pixel_aspect != 1:
        raise TableError(
            "The image is displayed flipped, transposed or rescaled, and a napari Shapes CSV does not record "
            f"whether its coordinates are displayed or stored pixels. {SHAPES_REMEDY}"
        )


def _compute_box_cells(
    rows: list[SheetRow], shape_type: str, axes: list[str], decimal_mark: str | None
) -> dict[str, str]:
    if problem := next((row.problem for row in rows if row.problem), ""):
        raise TableError(problem)
    if shape_type not in _MIN_VERTEX_COUNTS:
        raise TableError(f'The shape-type must be rectangle, ellipse or polygon, not "{shape_type[:40]}".')
    if len(rows) < _MIN_VERTEX_COUNTS[shape_type]:
        raise TableError(f"The {shape_type} has only {len(rows)} vertices.")
    vertices = np.array(
        [[parse_number(row.cells[axis], axis, decimal_mark) for axis in axes] for row in rows]
    )
    slice_indices = {round(depth) for depth in vertices[:, 0]} if len(axes) == 3 else set()
    if len(slice_indices) > 1:
        raise TableError(f"The shape spans slices {min(slice_indices)} to {max(slice_indices)}, not one.")
    top, left = vertices[:, -2:].min(axis=0) + _PIXEL_CENTRE_OFFSET
    height, width = np.ptp(vertices[:, -2:], axis=0)
    box = dict(zip(BOX_COLUMNS, map(format_coordinate, (left, top, width, height)), strict=True))
    return {"slice": str(slice_indices.pop()) if slice_indices else "", **box}
