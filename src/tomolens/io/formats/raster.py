"""Raster image files, alone or as the slices of one stack."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from tomolens.core.frame_source import FrameSource
from tomolens.core.greyscale import Greyscale
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot, compute_digest, translate_read_errors
from tomolens.io.formats import netpbm
from tomolens.io.formats.base import ImageFormat
from tomolens.io.limits import MAX_CHANNELS, MAX_FRAME_PIXELS, MAX_FRAMES, check_shape

_UNAMBIGUOUS_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")
_PNG_BIT_DEPTH_OFFSET = 24
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])

# Without a handler, these libraries print each defect of a corrupt file in addition to the ImageError.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class RasterHeader:
    """`size` is (rows, columns), and `pages` lists the TIFF pages that are slices."""

    size: tuple[int, int]
    dtype: np.dtype
    pages: tuple[int, ...] = (0,)
    inverted: bool = False
    is_truncated: bool = False


def read_raster_header(file: FileSnapshot) -> RasterHeader:
    with translate_read_errors(file.path), file.open() as stream:
        return _READERS_BY_SIGNATURE[_read_signature(stream)][0](stream)


class RasterSource(FrameSource):
    """The pages of one file, or the single page of each of several files."""

    def __init__(self, path: Path, files: Sequence[FileSnapshot], header: RasterHeader) -> None:
        self._files = files
        self._header = header
        self._frames = [(file, page) for file in files for page in header.pages]
        self.shape = (len(self._frames), *header.size)
        self.dtype = header.dtype
        check_shape(path, self.shape)

    def read_frame(self, index: int) -> np.ndarray:
        file, page = self._frames[index]
        with translate_read_errors(file.path, (index, self.shape[0])), file.open() as stream:
            frame = convert_to_greyscale(_READERS_BY_SIGNATURE[_read_signature(stream)][1](stream, page))
            if frame.shape != self.shape[1:]:
                raise CorruptDataError("its size differs from the size in the header")
        return frame.astype(self.dtype, copy=False)

    def compute_fingerprint(self) -> str:
        return compute_digest(
            repr(self.shape), (chunk for file in self._files for chunk in file.iter_chunks())
        )

    def get_frame_key(self, index: int) -> str:
        file, page = self._frames[index]
        return f"{file.path.stem} {page}"

    def get_greyscale(self, index: int) -> Greyscale:
        return replace(super().get_greyscale(index), inverted=self._header.inverted)


class RasterFormat(ImageFormat):
    name = "PNG, JPEG, JPEG 2000, TIFF, BMP or Netpbm"
    suffixes = (".png", ".jpg", ".jpeg", ".jp2", ".j2k", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".pnm")

    def matches_content(self, path: Path) -> bool:
        # Other suffixes are excluded so that a backup such as slice1.png.bak is not read as a slice.
        if path.suffix.lower() not in ("", ".dcm"):
            return False
        with translate_read_errors(path), path.open("rb") as stream:
            return stream.read(4).startswith(_UNAMBIGUOUS_SIGNATURES)

    def open_stack(self, path: Path) -> Stack:
        file = FileSnapshot.from_path(path)
        header = read_raster_header(file)
        notes = (f"The file is truncated: pages after the first {len(header.pages)} are missing.",)
        return Stack(
            RasterSource(path, [file], header), StackInfo(path=path, notes=notes * header.is_truncated)
        )


def convert_to_greyscale(pixels: np.ndarray) -> np.ndarray:
    """Convert (rows, columns[, channels]) to luminance. Grey values stored as RGB are kept exactly."""
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] < 3 or (pixels[..., 1:3] == pixels[..., :1]).all():
        return np.ascontiguousarray(pixels[..., 0])
    luminance = np.einsum("rck,k->rc", pixels[..., :3], _LUMA_WEIGHTS)  # `@` would allocate a float64 copy
    return (luminance if pixels.dtype.kind == "f" else np.rint(luminance)).astype(pixels.dtype)


def _read_signature(stream: BinaryIO) -> bytes:
    """Return the two-byte signature. The suffix is ignored because exports are often misnamed."""
    signature = stream.read(2)
    stream.seek(0)
    if signature not in _READERS_BY_SIGNATURE:
        raise CorruptDataError(f"it is not a {RasterFormat.name} image")
    return signature


# `Image.open` is avoided because it would apply Pillow's size limit before `check_shape`.
def _read_png_header(stream: BinaryIO) -> RasterHeader:
    from PIL.PngImagePlugin import PngImageFile

    columns, rows = PngImageFile(stream).size
    stream.seek(_PNG_BIT_DEPTH_OFFSET)
    return RasterHeader((rows, columns), np.dtype(np.uint16 if stream.read(1)[0] == 16 else np.uint8))


def _read_png_frame(stream: BinaryIO, page: int) -> np.ndarray:
    return imagecodecs.png_decode(stream.read())  # Pillow would reduce 16-bit RGB to 8 bits


def _read_jpeg_header(stream: BinaryIO) -> RasterHeader:
    from PIL.JpegImagePlugin import JpegImageFile

    columns, rows = JpegImageFile(stream).size
    return RasterHeader((rows, columns), np.dtype(np.uint8))


def _read_jpeg_frame(stream: BinaryIO, page: int) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(stream)
    image.draft("L", image.size)  # decodes the luminance alone
    return np.asarray(image.convert("L"))


def _read_jpeg_2000_header(stream: BinaryIO) -> RasterHeader:
    from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

    image = Jpeg2KImageFile(stream)
    return RasterHeader(image.size[::-1], np.dtype(np.uint16 if image.mode == "I;16" else np.uint8))


def _read_jpeg_2000_frame(stream: BinaryIO, page: int) -> np.ndarray:
    from tomolens.io.dicom.codecs import decode_jpeg_2000

    header = _read_jpeg_2000_header(stream)
    stream.seek(0)
    pixels = decode_jpeg_2000(stream.read(), header.size)
    if pixels.dtype != header.dtype:
        raise CorruptDataError(
            f"there is no decoder for JPEG 2000 files with {pixels.dtype} samples in this layout"
        )
    return pixels


def _read_bmp_header(stream: BinaryIO) -> RasterHeader:
    from PIL.BmpImagePlugin import BmpImageFile

    return RasterHeader(BmpImageFile(stream).size[::-1], np.dtype(np.uint8))


def _read_bmp_frame(stream: BinaryIO, page: int) -> np.ndarray:
    from PIL.BmpImagePlugin import BmpImageFile

    return np.asarray(BmpImageFile(stream).convert("L"))


def _read_netpbm_header(stream: BinaryIO) -> RasterHeader:
    header = netpbm.read_header(stream)
    return RasterHeader(header.shape[:2], header.dtype)


def _read_netpbm_frame(stream: BinaryIO, page: int) -> np.ndarray:
    return netpbm.read_pixels(stream)


def _read_tiff_header(stream: BinaryIO) -> RasterHeader:
    import tifffile

    with tifffile.TiffFile(stream) as tiff:
        pages: list[Any] = list(islice(tiff.pages, MAX_FRAMES + 1))
        first_page = pages[0]
        if any(map(_exceeds_limits, pages)):
            raise CorruptDataError("its pages have more channels or larger tiles than the limit")
        slices = [
            index for index, page in enumerate(pages) if index == 0 or not (page.is_reduced or page.is_mask)
        ]
        if any(
            (pages[index].shape, pages[index].dtype) != (first_page.shape, first_page.dtype)
            for index in slices
        ):
            raise CorruptDataError(
                "its pages differ in size or depth, so they are not the slices of one stack"
            )
        has_unlisted_pages = (tiff.imagej_metadata or {}).get("images", 1) > len(pages)
        if has_unlisted_pages or first_page.imagedepth > 1 or first_page.dtype.kind not in "buif":
            raise CorruptDataError("its pages are not plain 2-D images")
        dtype = (
            first_page.colormap.dtype
            if first_page.photometric == tifffile.PHOTOMETRIC.PALETTE
            else first_page.dtype
        )
        return RasterHeader(
            (int(first_page.imagelength), int(first_page.imagewidth)),
            np.dtype(np.uint8 if dtype.kind == "b" else dtype),
            tuple(range(first_page.shape[0]) if _has_slices_as_planes(tiff) else slices),
            inverted=first_page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
            is_truncated=_has_next_page(tiff),
        )


def _has_next_page(tiff: Any) -> bool:
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _exceeds_limits(page: Any) -> bool:
    tile_pixels = page.tilelength * page.tilewidth * page.tiledepth
    return page.samplesperpixel > MAX_CHANNELS or tile_pixels > MAX_FRAME_PIXELS


def _read_tiff_frame(stream: BinaryIO, page_index: int) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(stream) as tiff:
        page: Any = tiff.pages[0 if _has_slices_as_planes(tiff) else page_index]
        # tifffile would fill missing strips and tiles with zeros.
        end_offsets = np.add(page.dataoffsets, page.databytecounts, dtype=float)
        if len(end_offsets) < math.prod(page.chunked) or end_offsets.max() > tiff.filehandle.size:
            raise CorruptDataError(TRUNCATED)
        if _has_slices_as_planes(tiff):
            return page.asarray()[page_index]
        pixels = page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return page.colormap.T[pixels]
        if page.dtype.kind == "b":
            return pixels * np.uint8(255)
        return np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else pixels


def _has_slices_as_planes(tiff: Any) -> bool:
    """tifffile saves an array of three or four slices as the planes of one colour page."""
    return tiff.is_shaped and tiff.pages[0].axes[0] == "S" and len(tiff.pages) == 1


_READERS_BY_SIGNATURE = {
    b"\x89P": (_read_png_header, _read_png_frame),
    b"\xff\xd8": (_read_jpeg_header, _read_jpeg_frame),
    b"II": (_read_tiff_header, _read_tiff_frame),
    b"MM": (_read_tiff_header, _read_tiff_frame),
    b"BM": (_read_bmp_header, _read_bmp_frame),
    **dict.fromkeys([b"\0\0", b"\xff\x4f"], (_read_jpeg_2000_header, _read_jpeg_2000_frame)),
    **dict.fromkeys(netpbm.SIGNATURES, (_read_netpbm_header, _read_netpbm_frame)),
}
