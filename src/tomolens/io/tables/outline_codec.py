"""The text encoding of an outline, used in tables, structured reports and annotation files.

The format is `v1:slice:row:column:slices:rows:columns:data`: the mask's origin, its shape, and the URL-safe
base64 of a zlib stream. That stream holds the differences between consecutive bit-packed rows.
"""

import base64
import math
import re
import zlib

import numpy as np

from tomolens.core.errors import TableError
from tomolens.core.lesion import Outline

MAX_VOXELS = 2**28

_ENCODED_OUTLINE = re.compile(r"v1" + r":(\d{1,6})" * 6 + r":([\w=-]+)", re.ASCII)
_CORRUPT_MESSAGE = "The outline is corrupt or truncated. Empty its cell to use only the box."


def encode_outline(outline: Outline) -> str:
    deltas = np.diff(np.packbits(outline.mask, axis=-1).astype(np.uint8), axis=1, prepend=np.uint8(0))
    data = base64.urlsafe_b64encode(zlib.compress(deltas.tobytes())).decode()
    origin = outline.first_slice, outline.top, outline.left
    return ":".join(map(str, ("v1", *origin, *outline.mask.shape, data)))


def is_encoded_outline(text: str) -> bool:
    """Return False for the values of a user's column with the same name, such as "smooth"."""
    return bool(re.match(r"v\d+:", text))


def decode_outline(text: str, stack_shape: tuple[int, int, int]) -> Outline:
    """Return the outline in `text`. Raises `TableError` if it is corrupt or exceeds `stack_shape`."""
    if not (match := _ENCODED_OUTLINE.fullmatch(text)):
        raise TableError(_CORRUPT_MESSAGE)
    first_slice, top, left, *shape = map(int, match.groups()[:6])
    if np.any(np.add((first_slice, top, left), shape) > stack_shape):
        raise TableError(f"The outline extends outside the image, whose shape is {stack_shape}.")
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        raise TableError(f"The outline spans {math.prod(shape):,} voxels, but must span 1 to {MAX_VOXELS:,}.")
    packed_shape = *shape[:2], math.ceil(shape[2] / 8)
    try:
        decompressor = zlib.decompressobj()
        data = decompressor.decompress(base64.urlsafe_b64decode(match[7]), math.prod(packed_shape) + 1)
        packed = np.cumsum(np.frombuffer(data, np.uint8).reshape(packed_shape), axis=1, dtype=np.uint8)
    except (ValueError, zlib.error) as error:
        raise TableError(_CORRUPT_MESSAGE) from error
    if not decompressor.eof:  # the checksum is at the end of the stream
        raise TableError(_CORRUPT_MESSAGE)
    return Outline(first_slice, top, left, np.unpackbits(packed, axis=-1, count=shape[2]).view(bool))
