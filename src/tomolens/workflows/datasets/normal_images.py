"""Reading of a table of normal images, whose rows name a file and a patient but no box."""

from pathlib import Path

from tomolens.core.errors import TableError
from tomolens.core.progress import ProgressCallback
from tomolens.core.stack import Stack
from tomolens.io.tables.columns import BOX_COLUMNS, match_standard_columns
from tomolens.io.tables.lesion_table import LesionRecord, LesionTable
from tomolens.io.tables.metadata_overrides import MetadataOverrides
from tomolens.io.tables.numbers import get_cell_text
from tomolens.io.tables.sheet import read_sheet
from tomolens.workflows.datasets.image_collection import ImageCollection, MissingImageError
from tomolens.workflows.datasets.row_resolution import resolve_stacks
from tomolens.workflows.datasets.source import CohortSource
from tomolens.workflows.rows import Row

_BOX_COLUMNS = (*BOX_COLUMNS, "xmax", "ymax")
_BOX_PROBLEM = "The row has a box, so its image is not normal. Move the row to a lesion table."


def read_normal_rows(path: Path, data: CohortSource, progress: ProgressCallback) -> list[Row]:
    """Resolve each row to its image. A row has a `stack` or a `problem`, and never a `finding`."""
    table = _read_normal_table(path, data.mapping.columns if data.mapping else {})
    images, defaults = ImageCollection(data.images, progress), MetadataOverrides(None, data.image_type)
    rows = []
    for record, result in zip(
        table.records, resolve_stacks(table, images, None, defaults, progress), strict=True
    ):
        line, cells = record.line_number, record.cells
        if isinstance(result, Stack):
            patient_id = get_cell_text(cells, "patient_id") or result.info.patient_id
            rows.append(Row(line, cells, result, patient_id=patient_id))
        else:
            rows.append(Row(line, cells, problem=str(result), absent=isinstance(result, MissingImageError)))
    return rows


def _read_normal_table(path: Path, mapped_columns: dict[str, str]) -> LesionTable:
    sheet = read_sheet(path, lambda header: len(match_standard_columns(header, mapped_columns)))
    # The mapping was written for the lesion tables, so this table may use the standard names instead.
    columns = match_standard_columns(sheet.columns, {}) | match_standard_columns(
        sheet.columns, mapped_columns
    )
    if "file" not in columns:
        raise TableError(f"The table of normal images {path.name} has no column file. Add it.")
    names, records = {column: name for name, column in columns.items()}, []
    for row in sheet.rows:
        cells = {names.get(column, column): cell for column, cell in row.cells.items()}
        problem = row.problem or _BOX_PROBLEM * any(get_cell_text(cells, name) for name in _BOX_COLUMNS)
        records.append(LesionRecord(row.line_number, cells, problem, [], None, "", False))
    return LesionTable(path, records, False, False, None, {}, [], set())
