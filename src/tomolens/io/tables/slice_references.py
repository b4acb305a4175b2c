"""The `slice_id` cell, which keeps an exported row on its tissue when the image's slices are renumbered.

The cell holds `<index>of<slice count>:<slice ID>` for the box's slice. An outline that spans several slices
adds the same for its first and last slice, separated by spaces.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tomolens.core.errors import ImageError, TableError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.slice_ids import find_keyed_slices, find_slice, get_slice_id, is_slice_id
from tomolens.io.tables.finding_cells import read_lesion
from tomolens.io.tables.numbers import get_cell_text

_REFERENCE = re.compile(r"(\d{1,6})of(\d{1,6}):(\S+)", re.ASCII)
_REMEDY = "To use the slice column regardless, empty the row's slice_id."


class _Reference(NamedTuple):
    slice_index: int
    slice_count: int
    slice_id: str


def format_slice_references(stack: Stack, lesion: Lesion) -> str:
    """Decode the lesion's slices and return its cell, which is empty if a slice cannot be read."""
    indices = [lesion.slice]
    if outline := lesion.outline:
        indices += [outline.first_slice, outline.first_slice + len(outline.mask) - 1]
    try:
        return " ".join(
            f"{index}of{len(stack)}:{get_slice_id(stack, index)}" for index in dict.fromkeys(indices)
        )
    except (ImageError, IndexError):
        return ""


def read_referenced_lesion(cells: Mapping[str, str], decimal_mark: str | None, stack: Stack) -> Lesion:
    """Return the lesion of a row with a `slice_id`, at the current indices of the referenced slices."""
    references = [_parse_reference(text) for text in get_cell_text(cells, "slice_id").lower().split()]
    box_index, slice_count, _ = references[0]
    offset, *other_offsets = {
        _find_index(stack, reference) - reference.slice_index for reference in references
    }
    if other_offsets:
        raise TableError(
            "A slice within the outline has been added or removed since the table was written. To use only "
            "the box, empty the outline and keep only the first entry of slice_id."
        )
    cells = {**cells, "slice": get_cell_text(cells, "slice") or str(box_index)}
    lesion = read_lesion(cells, decimal_mark, (slice_count, *stack.shape[1:]))
    if lesion.slice != box_index and (offset or len(stack) != slice_count):
        raise TableError(
            f"The slice was edited from {box_index} to {lesion.slice}, and the image's slices have changed "
            f"too, so the numbering is ambiguous. {_REMEDY}"
        )
    outline = lesion.outline and replace(lesion.outline, first_slice=lesion.outline.first_slice + offset)
    if outline and not 0 <= outline.first_slice <= len(stack) - len(outline.mask):
        raise TableError(f"The outline extends outside the image, whose shape is {stack.shape}.")
    return replace(lesion, slice=lesion.slice + offset, outline=outline)


def _parse_reference(text: str) -> _Reference:
    if not (match := _REFERENCE.fullmatch(text)) or not is_slice_id(match[3]):
        raise TableError(f'The slice_id "{text[:40]}" is malformed. {_REMEDY}')
    return _Reference(int(match[1]), int(match[2]), match[3])


def _find_index(stack: Stack, reference: _Reference) -> int:
    expected_index, slice_count, slice_id = reference
    # A DICOM frame with the same UID at the same index need not be decoded. A file name is weaker evidence.
    is_same_series = stack.info.series_uid and len(stack) == slice_count
    if is_same_series and find_keyed_slices(stack, slice_id) == [expected_index]:
        return expected_index
    if (index := find_slice(stack, slice_id, expected_index)) is None:
        raise TableError(
            f"No readable slice of the image has the pixels that slice {expected_index} had when the table "
            f"was written: that slice is missing or corrupt, or the image has changed. {_REMEDY}"
        )
    return index
