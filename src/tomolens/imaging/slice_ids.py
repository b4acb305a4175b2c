"""Slice identifiers that survive lossless re-encoding, and the addition or removal of other slices.

An ID is `s<key hash>-<pixel hash>`. The hash of the decoded values decides whether two slices are the same.
The hash of the frame key (SOP Instance UID and frame number, or file name) only determines the search order,
and selects among slices with equal values. Tables and saved work store these IDs: the format is fixed.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from tomolens.core.errors import ImageError
from tomolens.core.frame_source import FrameSource
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack

_SLICE_ID = re.compile(r"s[0-9a-f]{8}-[0-9a-f]{16}")
_pixel_hashes: WeakKeyDictionary[FrameSource, dict[int, str]] = WeakKeyDictionary()


def get_slice_id(stack: Stack, index: int) -> str:
    """Return the ID of slice `index`. The first call decodes that slice, and may raise `ImageError`."""
    index = stack.resolve_index(index)
    return f"{_hash_frame_key(stack, index)}-{_hash_pixels(stack, index)}"


def is_slice_id(text: str) -> bool:
    return _SLICE_ID.fullmatch(text) is not None


def find_slice(stack: Stack, slice_id: str, previous_index: int, max_offset: int | None = None) -> int | None:
    """Return the index of the readable slice that has the pixels of `slice_id`, or None.

    Usually one slice is decoded. If the frame keys have changed, the search proceeds outward from
    `previous_index`, by at most `max_offset` slices.
    """
    pixel_hash = slice_id.partition("-")[2]
    by_distance = sorted(range(len(stack)), key=lambda index: abs(index - previous_index))
    keyed_indices = set(find_keyed_slices(stack, slice_id))
    nearby_indices = [
        index for index in by_distance if max_offset is None or abs(index - previous_index) <= max_offset
    ]
    for index in dict.fromkeys(
        [*(index for index in by_distance if index in keyed_indices), *nearby_indices]
    ):
        with suppress(ImageError):
            if _hash_pixels(stack, index) == pixel_hash:
                return index
    return None


def find_keyed_slices(stack: Stack, slice_id: str) -> list[int]:
    """Return the indices that have the frame key of `slice_id`. Their pixels are not compared."""
    key_hash = slice_id.partition("-")[0]
    return [index for index in range(len(stack)) if _hash_frame_key(stack, index) == key_hash]


def remap_lesion(lesion: Lesion, new_indices: Mapping[int, int]) -> Lesion:
    """Map the slice indices of `lesion` through `new_indices`, which must contain `lesion.slice`.

    The outline loses the slices that `new_indices` lacks, and is empty on slices that were inserted.
    """
    outline, planes = lesion.outline, {}
    if outline:
        indexed = enumerate(outline.mask, outline.first_slice)
        planes = {new_indices[index]: plane for index, plane in indexed if index in new_indices}
    if outline and any(plane.any() for plane in planes.values()):
        first_slice = min(planes)
        mask = np.zeros((max(planes) - first_slice + 1, *outline.mask.shape[1:]), bool)
        for index, plane in planes.items():
            mask[index - first_slice] = plane
        outline = replace(outline, first_slice=first_slice, mask=mask)
    else:
        outline = None
    return replace(lesion, slice=new_indices[lesion.slice], outline=outline)


def _hash_frame_key(stack: Stack, index: int) -> str:
    # The prefix keeps a spreadsheet from parsing the ID as a number or a date.
    return "s" + xxhash.xxh32_hexdigest(stack.source.get_frame_key(index).encode(errors="replace"))


def _hash_pixels(stack: Stack, index: int) -> str:
    hashes = _pixel_hashes.setdefault(stack.source, {})
    if index not in hashes:
        frame = stack[index]
        # The values are hashed in one type, because an encoder may widen 8 bits to 16 or swap the byte order.
        digest = xxhash.xxh3_64(repr(frame.shape).encode())
        digest.update(np.ascontiguousarray(frame, "<f4").data)
        hashes[index] = digest.hexdigest()
    return hashes[index]
