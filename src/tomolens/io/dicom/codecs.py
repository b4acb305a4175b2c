"""Decoding one compressed frame. imagecodecs releases the GIL, and none of its codecs is GPL."""

import struct
from itertools import pairwise
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid

from tomolens.io.dicom.fragments import CODESTREAM_END
from tomolens.io.files import TRUNCATED, CorruptDataError
from tomolens.io.limits import MAX_CHANNELS
from tomolens.utils.thread_pool import get_thread_limit

_JPEG_2000 = {*uid.JPEG2000TransferSyntaxes}  # HTJ2K among them
_JPEG_LS = {*uid.JPEGLSTransferSyntaxes}
COMPRESSED_SYNTAXES = {uid.RLELossless, *uid.JPEGTransferSyntaxes, *_JPEG_LS, *_JPEG_2000}

_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}
_RLE_PADDING_BYTES = 128  # one run


def decode_greyscale(syntax: str, data: bytes, size: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """Decode a frame of (rows, columns) `size`, in the integer type that its codestream declares."""
    require_codestream_size(syntax, data, size, max_channels=1)
    if syntax == uid.RLELossless:
        return _decode_rle(data, size, dtype)
    return _decode_codestream(syntax, data).reshape(size)


def decode_jpeg_2000(data: bytes, size: tuple[int, int]) -> np.ndarray:
    """Decode a JPEG 2000 file of `size` to (rows, columns[, channels])."""
    require_codestream_size(uid.JPEG2000, data, size, MAX_CHANNELS)
    return _decode_codestream(uid.JPEG2000, data)


def decode_colour(syntax: str, data: bytes, size: tuple[int, int], photometric: str) -> np.ndarray:
    """Decode a JPEG-family frame to (rows, columns, channels): RGB, or one luminance or palette channel."""
    require_codestream_size(syntax, data, size, MAX_CHANNELS)
    is_lossy_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    options = {}
    if syntax in uid.JPEGTransferSyntaxes and _read_jpeg_size(data)[2] == 3:
        # Without a JFIF or Adobe marker, libjpeg can only guess whether the components are RGB or YCbCr.
        markers = data[: data.find(b"\xff\xda")]
        has_colour_marker = b"JFIF\0" in markers or b"Adobe" in markers
        if not is_lossy_jpeg or (photometric == "RGB" and not has_colour_marker):
            options = {"colorspace": "RGB", "outcolorspace": "RGB"}  # no conversion
    frame = _decode_codestream(syntax, data, **options)
    if frame.shape[:2] != size:  # planar components
        frame = np.moveaxis(frame, 0, -1)
    frame = frame.reshape(*size, -1)
    return frame[..., :1] if photometric.startswith("YBR_FULL") and not is_lossy_jpeg else frame


def _decode_codestream(syntax: str, data: bytes, **jpeg_options: Any) -> np.ndarray:
    if data.rfind(CODESTREAM_END) < 0:
        raise CorruptDataError(TRUNCATED)  # the decoders would silently fill in the missing pixels
    if syntax in _JPEG_2000:
        return imagecodecs.jpeg2k_decode(data, numthreads=get_thread_limit())
    if syntax in _JPEG_LS:
        return imagecodecs.jpegls_decode(data)
    return imagecodecs.jpeg8_decode(data, **jpeg_options)


def require_codestream_size(syntax: str, data: bytes, size: tuple[int, int], max_channels: int) -> None:
    """Compare the codestream's size with `size` first, because a decoder allocates whatever is declared."""
    if syntax != uid.RLELossless:  # which states no size
        rows, columns, channels = (
            _read_jpeg_2000_size(data) if syntax in _JPEG_2000 else _read_jpeg_size(data)
        )
        if (rows, columns) != size or channels > max_channels:
            raise CorruptDataError(
                f"its codestream is {columns} by {rows} by {channels}, which contradicts the header"
            )


def _decode_rle(data: bytes, size: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """Each segment is one byte of every pixel, most significant first, and may be padded (PS3.5 G.2, G.3)."""
    segment_count, *starts = struct.unpack_from(f"<{1 + dtype.itemsize}L", data)
    if segment_count != dtype.itemsize:
        raise CorruptDataError("its data is corrupt")
    pixel_count = size[0] * size[1]
    planes = np.empty((pixel_count, segment_count), np.uint8)
    for index, (start, stop) in enumerate(pairwise([*starts, len(data)])):
        plane = imagecodecs.packbits_decode(data[start:stop], out=pixel_count + _RLE_PADDING_BYTES)
        planes[:, index] = np.frombuffer(plane, np.uint8, pixel_count)
    return planes.view(dtype.newbyteorder(">")).reshape(size)


def _read_jpeg_2000_size(data: bytes) -> tuple[int, int, int]:
    offset = data.index(b"\xff\x4f\xff\x51") + 8
    right, bottom, left, top, *_, channels = struct.unpack_from(">8LH", data, offset)
    return bottom - top, right - left, channels


def _read_jpeg_size(data: bytes) -> tuple[int, int, int]:
    offset = 2
    while data[offset + 1] not in _JPEG_FRAME_MARKERS:
        offset += 1 if data[offset + 1] == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    return struct.unpack_from(">2HB", data, offset + 5)
