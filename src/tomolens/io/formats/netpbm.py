"""PGM and PPM files. Pillow is not used because it rescales the samples unless maxval is 255 or 65535."""

import math
import re
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tomolens.io.files import TRUNCATED, CorruptDataError

SIGNATURES = (b"P2", b"P3", b"P5", b"P6")
_MAX_HEADER_BYTES = 64 * 1024
_COMMENT = rb"#[^\r\n]*+"
_HEADER = re.compile(rb"P([2356])" + (rb"(?:\s|%b)++(\d{1,9})" % _COMMENT) * 3 + rb"(?:%b)?\s" % _COMMENT)


@dataclass(frozen=True)
class NetpbmHeader:
    """`shape` is (rows, columns, channels)."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    is_ascii: bool


def read_header(stream: BinaryIO) -> NetpbmHeader:
    """Parse the header and position `stream` at the first sample."""
    match = _HEADER.match(stream.read(_MAX_HEADER_BYTES))
    if not match:
        raise CorruptDataError("its Netpbm header is invalid")
    variant, column_count, row_count, max_value = map(int, match.groups())
    if not 0 < max_value < 2**16:
        raise CorruptDataError(f"its maxval is {max_value}, outside the range 1 to 65535")
    stream.seek(match.end())
    shape = (row_count, column_count, 3 if variant in (3, 6) else 1)
    return NetpbmHeader(shape, np.min_scalar_type(max_value), is_ascii=variant in (2, 3))


def read_pixels(stream: BinaryIO) -> np.ndarray:
    """Return the stored samples as (rows, columns, channels)."""
    header = read_header(stream)
    sample_count = math.prod(header.shape)
    if header.is_ascii:
        samples = np.fromstring(re.sub(_COMMENT, b"", stream.read()), header.dtype, sep=" ")[:sample_count]
    else:
        data = stream.read(sample_count * header.dtype.itemsize)
        samples = np.frombuffer(data, header.dtype.newbyteorder(">"), len(data) // header.dtype.itemsize)
    if len(samples) < sample_count:
        raise CorruptDataError(TRUNCATED)
    return samples.reshape(header.shape).astype(header.dtype)
