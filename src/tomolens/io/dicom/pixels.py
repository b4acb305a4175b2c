"""One frame's stored values from a DICOM file, without reading the other frames."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options, pixel_array

from tomolens.core.errors import ImageError
from tomolens.io.compressed_stream import DEFLATE_WBITS, SeekableCompressedStream
from tomolens.io.dicom import codecs
from tomolens.io.dicom.fragments import find_frame_offsets, read_frame_bytes
from tomolens.io.dicom.frame_size import has_other_frame_size
from tomolens.io.dicom.header import Header, get_number, get_text, suppress_dicom_warnings
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot
from tomolens.io.formats.raster import convert_to_greyscale
from tomolens.io.limits import MAX_CHANNELS, check_decompressed_size, check_shape

_BITS_ALLOCATED = (1, 8, 16, 32, 64)


@dataclass(frozen=True)
class PixelFormat:
    """The storage format of a file's pixels. `is_greyscale` is false for colour and one-bit images."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    bits_stored: int
    is_greyscale: bool

    @classmethod
    def from_header(cls, header: Header, file: FileSnapshot) -> Self:
        """Raises `ImageError` if the pixel format is unsupported."""
        dataset, syntax, path = header.dataset, header.syntax, file.path
        if syntax not in codecs.COMPRESSED_SYNTAXES and syntax not in uid.UncompressedTransferSyntaxes:
            if not syntax.is_valid:
                raise CorruptDataError("its header is corrupt")
            raise ImageError(
                f"{path.name} is encoded as {syntax.name}, which cannot be read: export it uncompressed."
            )
        frame_count = int(get_number(dataset, "NumberOfFrames", 1)) or 1
        shape = (frame_count, int(get_number(dataset, "Rows", 0)), int(get_number(dataset, "Columns", 0)))
        check_shape(path, shape)
        bits_allocated = int(dataset.BitsAllocated)
        kind = (
            "f" if header.has_float_pixels else "i" if get_number(dataset, "PixelRepresentation", 0) else "u"
        )
        dtype = np.dtype(f"{kind}{math.ceil(bits_allocated / 8)}")
        sample_count = int(get_number(dataset, "SamplesPerPixel", 1))
        bits_stored = int(get_number(dataset, "BitsStored", 0)) or bits_allocated
        if bits_allocated not in _BITS_ALLOCATED or not 0 < sample_count <= MAX_CHANNELS or bits_stored < 0:
            raise CorruptDataError("its header is corrupt")
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            check_decompressed_size(path, math.prod(shape) * sample_count * dtype.itemsize)
        if is_palette(dataset):
            dtype = np.dtype(np.uint16)
        is_greyscale = bits_allocated > 1 and sample_count == 1 and not is_palette(dataset)
        if (
            is_greyscale
            and syntax not in codecs.COMPRESSED_SYNTAXES
            and has_other_frame_size(file, header, shape, dtype)
        ):
            raise CorruptDataError("the length of Pixel Data contradicts Rows and Columns")
        return cls(shape, dtype, min(bits_stored, bits_allocated), is_greyscale)

    def count_stored_frames(self, header: Header, file: FileSnapshot) -> int:
        """Return the number of frames in the file, as far as its size determines it."""
        frame_count, rows, columns = self.shape
        if header.syntax in codecs.COMPRESSED_SYNTAXES:
            return frame_count
        if header.pixel_data_offset is None:
            return 0
        if not self.is_greyscale or header.syntax == uid.DeflatedExplicitVRLittleEndian:
            return frame_count
        length = min(header.pixel_data_length, file.size - header.pixel_data_offset)
        return min(frame_count, length // (rows * columns * self.dtype.itemsize))


def is_palette(dataset: Dataset) -> bool:
    return get_text(dataset, "PhotometricInterpretation") == "PALETTE COLOR"


class FrameReader:
    """Reads the frames of one file. Thread-safe."""

    def __init__(self, file: FileSnapshot, header: Header, pixel_format: PixelFormat) -> None:
        self._file, self.header, self._format = file, header, pixel_format
        self._offsets_lock = threading.Lock()
        self._frame_offsets: list[int] | None = None
        channel_count = 1 if pixel_format.is_greyscale else MAX_CHANNELS
        max_length = math.prod(pixel_format.shape) * pixel_format.dtype.itemsize * channel_count
        self._native_length = min(header.pixel_data_length, max_length)
        end = (header.pixel_data_offset or 0) + self._native_length
        self._deflated = SeekableCompressedStream(file, header.dataset_offset, DEFLATE_WBITS, end)

    def read_frame(self, index: int) -> np.ndarray:
        offset, syntax, dtype = self.header.pixel_data_offset, self.header.syntax, self._format.dtype
        if offset is None:
            raise CorruptDataError(TRUNCATED)
        if not self._format.is_greyscale:
            return self._read_non_greyscale(offset, index)
        if syntax not in codecs.COMPRESSED_SYNTAXES:
            return self._clear_unused_bits(self._read_native(offset, index))
        frame = codecs.decode_greyscale(
            syntax, self._read_codestream(offset, index), self._format.shape[1:], dtype
        )
        # A codestream has only the stored bits, whereas RLE preserves the unused ones.
        if syntax != uid.RLELossless and frame.dtype.kind == dtype.kind:
            return frame.astype(dtype, copy=False)
        return self._clear_unused_bits(frame.astype(dtype))

    def _read_native(self, offset: int, index: int) -> np.ndarray:
        shape, dtype = self._format.shape[1:], self._format.dtype
        size = math.prod(shape) * dtype.itemsize
        if self.header.syntax == uid.DeflatedExplicitVRLittleEndian:
            data = self._deflated.read(offset + index * size, size)
        else:
            data = self._file.read(offset + index * size, size)
        if len(data) < size or (index + 1) * size > self.header.pixel_data_length:
            raise CorruptDataError(TRUNCATED)
        stored_dtype = dtype.newbyteorder(">" if self.header.syntax == uid.ExplicitVRBigEndian else "<")
        return np.frombuffer(data, stored_dtype).reshape(shape).astype(dtype)

    def iter_fingerprint_bytes(self, *, sampled: bool) -> Iterator[bytes]:
        """Yield all pixel data or, if `sampled`, one JPEG frame and the content-dependent frame offsets.

        Display waits for the fingerprint, and reading an entire volume from a slow disk takes seconds.
        """
        offset, syntax, frame_count = (
            self.header.pixel_data_offset or 0,
            self.header.syntax,
            self._format.shape[0],
        )
        if (
            sampled
            and offset
            and frame_count > 1
            and syntax in codecs.COMPRESSED_SYNTAXES - {uid.RLELossless}
        ):
            with self._file.open() as stream:
                edges = [*self._get_frame_offsets(stream, offset), self._file.size]
            if len(edges) == frame_count + 1:
                yield repr([edge - offset for edge in edges]).encode()
                start, stop = edges[frame_count // 2 : frame_count // 2 + 2]
                yield self._file.read(start, max(stop - start, 0))
                return
        yield from self._file.iter_chunks(
            self.header.dataset_offset if syntax == uid.DeflatedExplicitVRLittleEndian else offset
        )

    def _read_codestream(self, offset: int, index: int) -> bytes:
        with self._file.open() as stream:
            return read_frame_bytes(stream, self._get_frame_offsets(stream, offset), index)

    def _get_frame_offsets(self, stream: BinaryIO, offset: int) -> list[int]:
        with self._offsets_lock:
            if self._frame_offsets is None:
                is_rle = self.header.syntax == uid.RLELossless
                self._frame_offsets = find_frame_offsets(
                    stream, offset, self._format.shape[0], is_single_fragment=is_rle
                )
            return self._frame_offsets

    def _clear_unused_bits(self, frame: np.ndarray) -> np.ndarray:
        """Clear the bits above Bits Stored, or extend the sign into them."""
        unused_bits = 8 * frame.itemsize - self._format.bits_stored
        if unused_bits > 0 and frame.dtype.kind != "f":
            frame <<= unused_bits
            frame >>= unused_bits
        return frame

    def _read_non_greyscale(self, offset: int, index: int) -> np.ndarray:
        """Decode a colour or one-bit frame and convert it to greyscale."""
        dataset, syntax = self.header.dataset, self.header.syntax
        if syntax in codecs.COMPRESSED_SYNTAXES - {uid.RLELossless}:
            with suppress_dicom_warnings():
                photometric = get_text(dataset, "PhotometricInterpretation").upper()
            data = self._read_codestream(offset, index)
            frame = codecs.decode_colour(syntax, data, self._format.shape[1:], photometric)
        elif syntax == uid.DeflatedExplicitVRLittleEndian:
            data = self._deflated.read(offset, self._native_length)
            with suppress_dicom_warnings():
                options = as_pixel_options(dataset, pixel_keyword="PixelData")
                frame, _ = get_decoder(uid.ExplicitVRLittleEndian).as_array(data, index=index, **options)
        else:
            with self._file.open() as stream, suppress_dicom_warnings():
                frame = pixel_array(stream, index=index)
        with suppress_dicom_warnings():
            if is_palette(dataset):
                frame = apply_color_lut(frame.reshape(self._format.shape[1:]), dataset)
        return convert_to_greyscale(frame).astype(self._format.dtype)
