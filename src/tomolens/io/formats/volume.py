"""The base class of volume formats, which store one contiguous array and can also hold masks.

A file's axes (i, j, k) are (column, row, slice), as in ITK, and a stack keeps that order.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomolens.core.frame_source import FrameSource
from tomolens.core.greyscale import Greyscale
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageKind, Spacing, StackInfo
from tomolens.core.voxel_grid import VoxelGrid, build_affine
from tomolens.io.compressed_stream import GZIP_WBITS, SeekableCompressedStream
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot, compute_digest, translate_read_errors
from tomolens.io.formats.base import ImageFormat
from tomolens.io.limits import check_decompressed_size, check_shape, is_valid_pixel_spacing

MM_PER_UNIT = {"meter": 1000.0, "m": 1000.0, "cm": 10.0, "micron": 0.001, "um": 0.001, "microns": 0.001}
_MIN_DETERMINANT = 1e-3


@dataclass(frozen=True)
class VolumeHeader:
    """The pixels begin `data_offset` bytes into the stream that begins at `stream_offset` in the file."""

    sizes: Sequence[int]
    dtype: np.dtype
    spacing_mm: Sequence[float]
    is_gzipped: bool
    stream_offset: int = 0
    data_offset: int = 0
    rescale: tuple[float, float] = (1, 0)


class VolumeFormat(ImageFormat):
    """Subclasses parse the header and write masks. Their exceptions are translated to `ImageError`."""

    @abstractmethod
    def read_header(self, file: FileSnapshot) -> VolumeHeader: ...

    @abstractmethod
    def read_geometry(self, file: FileSnapshot) -> tuple[np.ndarray | None, Sequence[float], int]:
        """Return the (4, 4) LPS affine as ITK reads it, if any, the spacing in mm, and the axis count."""

    @abstractmethod
    def read_description(self, file: FileSnapshot) -> str:
        """Return the free-text field in which `write_mask` stores `description`."""

    @abstractmethod
    def write_mask(self, path: Path, mask: np.ndarray, grid: VoxelGrid, description: str) -> None: ...

    def open_stack(self, path: Path) -> Stack:
        with translate_read_errors(path):
            file = FileSnapshot.from_path(path)
            header = self.read_header(file)
            source = _VolumeSource(file, header)
        _, row_mm, column_mm = spacing = _get_spacing(header.spacing_mm, source.shape[0])
        info = StackInfo(
            path=path,
            kind=ImageKind.VOLUME if source.shape[0] > 1 else ImageKind.UNKNOWN,
            spacing_mm=spacing,
            spacing_source="the volume's header" if row_mm else "",
            pixel_aspect=row_mm / column_mm if row_mm and column_mm else 1.0,
        )
        return Stack(source, info)

    def read_grid(self, path: Path) -> tuple[VoxelGrid, bool]:
        """Return the file's grid, and whether its header specifies an orientation. Raises `ImageError`."""
        with translate_read_errors(path):
            affine, spacing, dimension_count = self.read_geometry(FileSnapshot.from_path(path))
        dimension_count = min(dimension_count, 3)
        if affine is not None and is_invertible(affine):
            return VoxelGrid(affine, (True, True, True), dimension_count=dimension_count), True
        steps = [abs(step) if 0 < abs(step) < np.inf else 1.0 for step in (*spacing, 1, 1, 1)[:3]]
        return VoxelGrid(build_affine(np.diag(steps)), dimension_count=dimension_count), False


def is_invertible(affine: np.ndarray) -> bool:
    axes = affine[:3, :3]
    if not np.isfinite(affine).all():
        return False
    return bool(abs(np.linalg.det(axes)) > _MIN_DETERMINANT * np.linalg.norm(axes, axis=0).prod())


class _VolumeSource(FrameSource):
    def __init__(self, file: FileSnapshot, header: VolumeHeader) -> None:
        if len(header.sizes) < 2 or math.prod(header.sizes[3:]) != 1 or header.dtype.kind not in "uif":
            raise CorruptDataError("it is not a greyscale image with two or three axes")
        columns, rows, slices = (*map(int, header.sizes), 1)[:3]
        self.shape = (slices, rows, columns)
        self.dtype = header.dtype.newbyteorder("=")
        check_shape(file.path, self.shape)
        self._file, self._header = file, header
        self._frame_bytes = rows * columns * self.dtype.itemsize
        self._stream: FileSnapshot | SeekableCompressedStream = file
        self._offset = header.stream_offset + header.data_offset
        if header.is_gzipped:
            check_decompressed_size(file.path, size := header.data_offset + slices * self._frame_bytes)
            self._stream = SeekableCompressedStream(file, header.stream_offset, GZIP_WBITS, size)
            self._offset = header.data_offset

    def read_frame(self, index: int) -> np.ndarray:
        with translate_read_errors(self._file.path, (index, self.shape[0])):
            data = self._stream.read(self._offset + index * self._frame_bytes, self._frame_bytes)
            if len(data) < self._frame_bytes:
                raise CorruptDataError(TRUNCATED)
        return np.frombuffer(data, self._header.dtype).reshape(self.shape[1:]).astype(self.dtype, copy=False)

    def compute_fingerprint(self) -> str:
        return compute_digest(repr(self.shape), self._file.iter_chunks())

    def get_greyscale(self, index: int) -> Greyscale:
        slope, intercept = self._header.rescale
        if (slope, intercept) == (1, 0):
            return super().get_greyscale(index)
        return Greyscale(slope=slope, intercept=intercept)


def _get_spacing(steps_mm: Sequence[float], slice_count: int) -> Spacing:
    valid_steps = [step if 0 < step < math.inf else None for step in steps_mm]
    column_mm, row_mm, slice_mm = (*valid_steps, None, None, None)[:3]
    if not (row_mm and column_mm and is_valid_pixel_spacing(row_mm, column_mm)):
        return None, None, None
    # Converters write 1 mm for an unknown spacing, and no breast X-ray is that coarse.
    if math.isclose(row_mm, 1, rel_tol=1e-4) and math.isclose(column_mm, 1, rel_tol=1e-4):
        return None, None, None
    return slice_mm if slice_count > 1 else None, row_mm, column_mm
