"""Resolution of a lesion table's records to stacks, and to findings in stored pixels."""

import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tomolens.core.errors import TableError, TomoLensError
from tomolens.core.finding import Finding
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.io.duke.laterality import detect_chest_wall_side
from tomolens.io.duke.tables import map_lesion_to_stored
from tomolens.io.tables.box_limits import clip_box
from tomolens.io.tables.finding_cells import read_finding, read_lesion
from tomolens.io.tables.lesion_table import LesionRecord, LesionTable
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.metadata_overrides import MetadataOverrides, parse_overrides
from tomolens.io.tables.napari_shapes import require_unambiguous_axes
from tomolens.io.tables.numbers import get_cell_text
from tomolens.io.tables.retention import has_user_columns, make_source_cells
from tomolens.io.tables.slice_references import read_referenced_lesion
from tomolens.utils.thread_pool import map_parallel
from tomolens.workflows.datasets.image_collection import ImageCollection
from tomolens.workflows.datasets.image_resolver import ImageResolver


def resolve_stacks(
    table: LesionTable,
    images: ImageCollection,
    paths_table: str | Path | None,
    defaults: MetadataOverrides,
    progress: ProgressCallback,
) -> list[Stack | TomoLensError]:
    """Return each record's stack, with the metadata of all rows that refer to it, or the record's error."""
    resolver = ImageResolver(table, images, paths_table, defaults.view)
    results: list[Stack | TomoLensError] = []
    overrides: dict[Stack, MetadataOverrides] = {}
    for record in iter_with_progress(table.records, "Finding images", progress):
        try:
            if record.problem:
                raise TableError(record.problem)
            row_overrides, stack = parse_overrides(record.cells), resolver.resolve_stack(record.cells)
            overrides[stack] = overrides.get(stack, row_overrides).merge(row_overrides)
            results.append(stack)
        except TomoLensError as error:
            results.append(error)
    stacks = {stack: values.with_defaults(defaults).apply_to(stack) for stack, values in overrides.items()}
    if table.is_duke:  # converting Duke's boxes decodes a frame of each volume, which is faster in parallel
        for count, _ in enumerate(map_parallel(_cache_chest_wall_side, list(stacks.values())), start=1):
            progress("Detecting chest wall sides", count, len(stacks))
    return [stacks[result] if isinstance(result, Stack) else result for result in results]


def resolve_finding(table: LesionTable, record: LesionRecord, cells: dict[str, str], stack: Stack) -> Finding:
    """Return the record's finding, or raise a `TomoLensError`. In `cells`, `file` is absolute."""
    if table.is_napari_shapes:
        require_unambiguous_axes(stack)
    if get_cell_text(cells, "slice_id"):
        lesion = read_referenced_lesion(cells, table.decimal_mark, stack)
    else:
        lesion = read_lesion(_infer_slice_from_file(cells, stack), table.decimal_mark, stack.shape)
    if table.is_duke:
        lesion = map_lesion_to_stored(lesion, stack, record.cells)
    # A reader may draw a box of any size, and its export must open again.
    finding = read_finding(record, clip_box(lesion, stack.shape, allow_whole_image=record.is_accepted_export))
    if has_user_columns(cells) and not get_cell_text(cells, "source_table"):
        source_cells = make_source_cells(table.path.name, record.line_number)
        finding = replace(finding, columns={**finding.columns, **source_cells})
    if stack.info.path:  # a deterministic ID lets a second import recognize a box that the reader has moved
        key = ascii((str(stack.info.path), record.line_number, lesion.slice, lesion.corners.tolist()))
        finding = replace(finding, id=uuid.uuid5(uuid.NAMESPACE_URL, key).hex)
    return finding


def _cache_chest_wall_side(stack: Stack) -> None:
    with suppress(TomoLensError):  # raised again, and reported, for each of the volume's rows
        detect_chest_wall_side(stack)


def _infer_slice_from_file(cells: dict[str, str], stack: Stack) -> dict[str, str]:
    """Set `slice` for a row that names one file of a series. The first file also denotes the whole series."""
    names = [file.name for file in stack.info.files]
    name, slice_text = Path(cells.get("file", "")).name, normalize_value(get_cell_text(cells, "slice"))
    if name not in names or (slice_text and name == names[0]):
        return cells
    if slice_text not in ("", "0", index := str(names.index(name))):
        raise TableError(f"{name} is slice {index} of its series, not {slice_text}. Leave the slice empty.")
    return cells | {"slice": index}
