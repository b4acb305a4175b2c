"""Entry points that read a lesion table onto its images, and write rows as the standard lesion table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from tomolens.core.errors import TableError, TomoLensError
from tomolens.core.finding import Finding
from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType
from tomolens.io.duke.tables import mark_unmapped_box
from tomolens.io.files import get_absolute_path, is_dicom
from tomolens.io.outputs import require_non_image_path
from tomolens.io.tables.columns import SCORE_NOTES_COLUMN, sort_columns
from tomolens.io.tables.file_paths import format_file_cell, resolve_file_cell
from tomolens.io.tables.finding_cells import format_finding_cells, get_portable_cells
from tomolens.io.tables.lesion_table import LesionRecord, LesionTable, read_lesion_sheet, read_lesion_table
from tomolens.io.tables.mapping import LabelClass, TableMapping, normalize_value
from tomolens.io.tables.metadata_overrides import MetadataOverrides
from tomolens.io.tables.numbers import get_cell_text
from tomolens.io.tables.retention import SOURCE_COLUMNS
from tomolens.io.tables.sheet import write_sheet
from tomolens.io.tables.slice_references import format_slice_references
from tomolens.io.views import parse_view, require_single_image
from tomolens.utils.atomic_write import write_atomically
from tomolens.utils.thread_pool import map_parallel
from tomolens.workflows.datasets.image_collection import ImageCollection, MissingImageError
from tomolens.workflows.datasets.row_resolution import resolve_finding, resolve_stacks

_MAX_OUTLINE_BYTES = 8 * 1024**3
_MAX_LISTED_MISSING_IMAGES = 10


@dataclass(frozen=True)
class Row:
    """One table row: a `finding` in the stored pixels of `stack`, or a `problem`.

    Attributes
    ----------
    line
        The line number at which the row starts, from 1.
    cells
        The cells by standard column name. `file` is absolute.
    absent
        Whether the only problem is that the image was not supplied, as with a partial download.
    excluded
        Whether the label excludes the row from training.
    label_problem
        Why the row's label is not a usable pathology. The row can still be scored.
    """

    line: int
    cells: dict[str, str]
    stack: Stack | None = None
    finding: Finding | None = None
    problem: str = ""
    patient_id: str = ""
    absent: bool = False
    excluded: bool = False
    label_problem: str = ""


def place_rows(
    table: str | Path,
    images: Sequence[str | Path | Stack] = (),
    *,
    paths_table: str | Path | None = None,
    view: str | None = None,
    image_type: ImageType | None = None,
    mapping: TableMapping | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[Row]:
    """Resolve each row of a table to its image and finding, in the table's order.

    Parameters
    ----------
    table
        A lesion table, Duke's boxes, DBTex detector output, a napari Shapes CSV, or a TomoLens DICOM SR.
    images
        Files, directories and open stacks. If empty, the `file` column locates the images; for Duke's
        tables and an SR, the table's directory is searched.
    paths_table
        Duke's file-paths table, if it is not in the directory of `table`.
    view
        The view, if there is only one image.
    image_type
        The default for images whose rows specify none.

    Raises
    ------
    TableError
        If the table as a whole cannot be read. An invalid row has a `problem` instead.
    """
    path = get_absolute_path(table)
    if path.is_file() and is_dicom(path):
        return _read_report_rows(path, ImageCollection(images or [path.parent], progress))
    lesions = read_lesion_table(path, mapping or TableMapping())
    files = {get_cell_text(record.cells, "file") for record in lesions.records} - {""}
    collection = ImageCollection(images or ([path.parent] if lesions.is_duke and not files else []), progress)
    if view:
        require_single_image(view, len(files) or len(collection.stacks))
        view = "".join(parse_view(view))
    stacks = resolve_stacks(lesions, collection, paths_table, MetadataOverrides(view, image_type), progress)
    rows, outline_bytes = [], 0
    for record, stack in zip(
        iter_with_progress(lesions.records, "Reading boxes", progress), stacks, strict=True
    ):
        rows.append(row := _build_row(lesions, record, stack))
        if row.finding and (outline := row.finding.lesion.outline):
            outline_bytes += outline.mask.nbytes
        if outline_bytes > _MAX_OUTLINE_BYTES:
            raise TableError(f"The outlines in {path.name} exceed the limit of 8 GB. Split the table.")
    return rows


def problem_lines(rows: Iterable[Row]) -> list[str]:
    """Return a message for each row that failed to resolve or score. Many missing images share one."""
    failed = [row for row in rows if _get_problem(row)]
    if len(absent := [row for row in failed if row.absent]) <= _MAX_LISTED_MISSING_IMAGES:
        return [f"Line {row.line}: {_get_problem(row)}" for row in failed]
    summary = f"{len(absent):,} rows refer to images that were not found. The first is line {absent[0].line}:"
    return [*problem_lines(row for row in failed if not row.absent), f"{summary} {absent[0].problem}"]


def format_row_cells(row: Row, relative_to: Path | None) -> dict[str, str]:
    """Return the row's cells for a standard lesion table in the directory `relative_to`."""
    cells = format_finding_cells(row.finding) if row.finding else dict(row.cells)
    file = Path(row.cells["file"]) if row.cells.get("file") else None
    if row.cells:  # all user columns are written, so a source is kept only if the input table had one
        cells = {name: cells[name] for name in cells if name not in SOURCE_COLUMNS or name in row.cells}
    if row.stack:
        info = row.stack.info
        if not (info.series_uid and len(info.files) == len(row.stack)):
            file = info.path
        elif row.finding:  # the first file of a series may be deleted, or may cease to be the first
            file = info.files[row.finding.lesion.slice]
        cells |= MetadataOverrides.from_stack(row.stack).to_cells()
        if conflict := info.image_type_conflict:
            cells[SCORE_NOTES_COLUMN] = f"{cells.get(SCORE_NOTES_COLUMN, '')} {conflict}".lstrip()
        if row.finding:
            cells["slice_id"] = format_slice_references(row.stack, row.finding.lesion)
    if row.patient_id:
        cells["patient_id"] = row.patient_id
    return cells | {"file": format_file_cell(file, relative_to) if file else "", "problem": _get_problem(row)}


def write_rows(rows: Iterable[Row], out: str | Path | TextIO, base_directory: Path | None = None) -> None:
    """Write a lesion table with the score columns. For a stream, `file` is relative to `base_directory`."""
    if isinstance(out, str | Path):
        with open_output_table(Path(out)) as stream:
            return write_rows(rows, stream, Path(out).parent)
    # In parallel, because slice IDs may require decoding.
    row_cells = list(map_parallel(lambda row: format_row_cells(row, base_directory), list(rows)))
    write_sheet(out, sort_columns(name for cells in row_cells for name in cells), row_cells)


@contextmanager
def open_output_table(path: Path) -> Iterator[TextIO]:
    """Yield a stream that atomically replaces `path` on success."""
    if path.suffix.lower() in (".xlsx", ".xls"):
        raise TableError(f"Tables are written as CSV, not as {path.suffix}. Use the name {path.stem}.csv.")
    require_non_image_path(path)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as stream,
    ):
        yield stream


def read_table_columns(table: str | Path, mapping: TableMapping | None = None) -> list[str]:
    """Return the column names of a lesion table as its header spells them."""
    return read_lesion_sheet(Path(table), mapping or TableMapping()).columns


def read_label_classes(
    table: str | Path, mapping: TableMapping | None = None
) -> dict[str, LabelClass | None]:
    """Return the class, or None, of each label value in its first spelling, most frequent first."""
    lesions = read_lesion_table(Path(table), mapping or TableMapping())
    spellings: dict[str, str] = {}
    labels = (label for record in lesions.records for label in record.source_labels)
    counts = Counter(spellings.setdefault(normalize_value(label), label) for label in labels)
    return {label: lesions.label_classes[label] for label, _ in counts.most_common()}


def unmatched_pathology(table: str | Path, mapping: TableMapping) -> list[str]:
    """Return a message for each lesion without pathology, and for each pathology result without a lesion."""
    return read_lesion_table(Path(table), mapping).unmatched_messages


def _get_problem(row: Row) -> str:
    return row.problem or (row.finding.problem if row.finding else "")


def _read_report_rows(path: Path, images: ImageCollection) -> list[Row]:
    from tomolens.io.dicom.sr import is_sr, read_sr

    if not is_sr(path):
        raise TableError(f"{path.name} is a DICOM file, but not a structured report of lesions.")
    items = enumerate(read_sr(path, images.stacks), start=1)
    return [
        Row(line, {}, stack, finding, patient_id=stack.info.patient_id) for line, (stack, finding) in items
    ]


def _build_row(table: LesionTable, record: LesionRecord, result: Stack | TomoLensError) -> Row:
    cells = dict(get_portable_cells(record))
    if file := cells.get("file", "").strip():
        cells["file"] = str(resolve_file_cell(file, table.path.parent))
    stack = result if isinstance(result, Stack) else None
    patient_id = get_cell_text(cells, "patient_id") or (stack.info.patient_id if stack else "")
    row = Row(
        record.line_number,
        cells,
        stack,
        patient_id=patient_id,
        excluded=record.label == "exclude",
        label_problem=record.label_problem,
    )
    try:
        if not isinstance(result, Stack):
            raise result.with_traceback(None)
        return replace(row, finding=resolve_finding(table, record, cells, result))
    except TomoLensError as error:
        cells = mark_unmapped_box(cells) if table.is_duke else cells
        return replace(row, cells=cells, problem=str(error), absent=isinstance(error, MissingImageError))
