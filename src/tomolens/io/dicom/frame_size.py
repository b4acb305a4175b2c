"""Whether uncompressed Pixel Data of an unexpected length is padded or has wrong Rows or Columns."""

import math
from collections.abc import Callable

import numpy as np
from pydicom import uid

from tomolens.io.compressed_stream import DEFLATE_WBITS, SeekableCompressedStream
from tomolens.io.dicom.header import Header
from tomolens.io.files import FileSnapshot

_MAX_SAMPLE_COUNT = 2**18
_MIN_Z_SCORE = 3


def has_other_frame_size(
    file: FileSnapshot, header: Header, shape: tuple[int, int, int], dtype: np.dtype
) -> bool:
    """Whether decoding Pixel Data as `shape` would shear or shift the frames.

    Pixels are read only if the data is too long and its length also fits another row or column count.
    """
    frame_count, row_count, column_count = shape
    pixel_count, expected_count = header.pixel_data_length // dtype.itemsize, math.prod(shape)
    if pixel_count % (row_count * column_count) <= 1:  # one byte may pad it to an even length
        return False
    fits_other_columns = pixel_count % (frame_count * row_count) == 0
    fits_other_rows = pixel_count % (frame_count * column_count) == 0
    if pixel_count < expected_count:
        return fits_other_columns or fits_other_rows
    # The header's stride and the alternative, between adjacent rows or adjacent frames.
    stride_pairs = []
    if fits_other_columns:
        stride_pairs.append((column_count, pixel_count // (frame_count * row_count)))
    if fits_other_rows and frame_count > 1:
        stride_pairs.append((row_count * column_count, pixel_count // frame_count))
    read_pixels = _create_pixel_reader(file, header, dtype)
    for strides in stride_pairs:
        z_score = _compare_strides(read_pixels, expected_count, strides)
        if z_score < -_MIN_Z_SCORE:
            return True
        if z_score < _MIN_Z_SCORE:  # undecided: padding must be constant
            excess = read_pixels(expected_count, min(pixel_count - expected_count, _MAX_SAMPLE_COUNT))
            if len(np.unique(excess)) > 1:
                return True
    return False


def _compare_strides(
    read_pixels: Callable[[int, int], np.ndarray], pixel_count: int, strides: tuple[int, int]
) -> float:
    """Return the z-score of a sign test, positive if pixels at the first stride are the more similar."""
    sample_count = max(min(pixel_count - max(strides), _MAX_SAMPLE_COUNT), 0)
    start = max(pixel_count - max(strides) - sample_count, 0) // 2
    samples = [read_pixels(start + offset, sample_count) for offset in (0, *strides)]
    length = min(map(len, samples))  # shorter in a truncated file
    first, second = (np.abs(shifted[:length] - samples[0][:length]) for shifted in samples[1:])
    signs = np.sign(second - first)
    return float(signs.sum()) / math.sqrt(int(np.count_nonzero(signs)) or 1)


def _create_pixel_reader(
    file: FileSnapshot, header: Header, dtype: np.dtype
) -> Callable[[int, int], np.ndarray]:
    offset = header.pixel_data_offset or 0
    source: FileSnapshot | SeekableCompressedStream = file
    if header.syntax == uid.DeflatedExplicitVRLittleEndian:
        source = SeekableCompressedStream(
            file, header.dataset_offset, DEFLATE_WBITS, offset + header.pixel_data_length
        )
    stored_dtype = dtype.newbyteorder(">" if header.syntax == uid.ExplicitVRBigEndian else "<")

    def read_pixels(start: int, count: int) -> np.ndarray:
        data = source.read(offset + start * dtype.itemsize, count * dtype.itemsize)
        return np.nan_to_num(np.frombuffer(data, stored_dtype, len(data) // dtype.itemsize).astype(float))

    return read_pixels
