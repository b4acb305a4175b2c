"""Finding one frame in encapsulated pixel data (DICOM PS3.5 A.4).

pydicom rejects the entire file at the first corrupt item. Here every intact frame remains readable.
"""

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

from tomolens.io.files import TRUNCATED, CorruptDataError

_ITEM_TAG = b"\xfe\xff\x00\xe0"
_DELIMITER_TAG = b"\xfe\xff\xdd\xe0"
_ITEM_HEADER_BYTES = 8
_CODESTREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51")
CODESTREAM_END = b"\xff\xd9"


def find_frame_offsets(
    stream: BinaryIO, pixel_data_offset: int, frame_count: int, *, is_single_fragment: bool
) -> list[int]:
    """Return the offset of each frame's first item; fewer than `frame_count` for a truncated file."""
    table_length = _read_item_length(stream, pixel_data_offset)
    if table_length is None:
        return []
    first = pixel_data_offset + _ITEM_HEADER_BYTES + table_length
    if frame_count == 1:
        return [first]
    if table_length == 4 * frame_count:
        starts = [first + offset for offset in struct.unpack(f"<{frame_count}L", stream.read(table_length))]
        # Offset tables are sometimes wrong, in which case the items are scanned.
        is_ascending = starts[0] == first and all(a < b for a, b in pairwise(starts))
        if is_ascending and any(
            _read_item_length(stream, start) is not None for start in (starts[-1], starts[1])
        ):
            return starts
    fragments = [start for start, _ in _iter_items(stream, first)]
    if is_single_fragment or (len(fragments) == frame_count and _is_last_item(stream, fragments[-1])):
        return fragments
    return [start for start in fragments if start == first or _is_frame_start(stream, start)]


def read_frame_bytes(stream: BinaryIO, starts: list[int], index: int) -> bytes:
    """Return the codestream of frame `index`."""
    if index >= len(starts):
        raise CorruptDataError(TRUNCATED)
    size = stream.seek(0, 2)
    parts = []
    for start, length in _iter_items(stream, starts[index]):
        if start + _ITEM_HEADER_BYTES + length > size:
            raise CorruptDataError(TRUNCATED)
        parts.append(stream.read(length))
        if index + 1 < len(starts) and stream.tell() >= starts[index + 1]:
            break
    if not parts:
        raise CorruptDataError(
            TRUNCATED if starts[index] + _ITEM_HEADER_BYTES > size else "its data is corrupt"
        )
    return b"".join(parts)


def _read_item_length(stream: BinaryIO, start: int) -> int | None:
    stream.seek(start)
    header = stream.read(_ITEM_HEADER_BYTES)
    is_valid = len(header) == _ITEM_HEADER_BYTES and header.startswith(_ITEM_TAG)
    return int.from_bytes(header[4:], "little") if is_valid else None


def _iter_items(stream: BinaryIO, start: int) -> Iterator[tuple[int, int]]:
    """Yield each item's offset and length, with `stream` positioned at its value."""
    while (length := _read_item_length(stream, start)) is not None:
        yield start, length
        start += _ITEM_HEADER_BYTES + length


def _is_last_item(stream: BinaryIO, start: int) -> bool:
    stream.seek(start + _ITEM_HEADER_BYTES + (_read_item_length(stream, start) or 0))
    return stream.read(len(_DELIMITER_TAG)) == _DELIMITER_TAG


def _is_frame_start(stream: BinaryIO, start: int) -> bool:
    """Accept either marker, so that corruption of the other does not renumber the subsequent frames."""
    stream.seek(start - 3)  # a codestream of odd length is followed by one byte of padding
    context = stream.read(3 + _ITEM_HEADER_BYTES + 4)
    return CODESTREAM_END in context[:3] or context[3 + _ITEM_HEADER_BYTES :].startswith(_CODESTREAM_STARTS)
