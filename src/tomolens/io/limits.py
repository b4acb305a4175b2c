"""Limits on image size, checked from headers before any pixel is read."""

from pathlib import Path

from tomolens.core.errors import ImageError

MAX_FRAME_PIXELS = 80_000_000  # twice the largest scanned film
MAX_FRAMES = 10_000
MAX_DECOMPRESSED_BYTES = 4 * 1024**3  # for formats that must be decompressed sequentially
MAX_HEADER_BYTES = 256 * 1024**2  # scanners keep private copies of an image there
MAX_CHANNELS = 4
MAX_PIXEL_ASPECT = 20
_SPACING_RANGE_MM = (1e-6, 1e6)


def is_valid_pixel_spacing(height: float, width: float) -> bool:
    """Return whether `height` and `width`, in mm, are plausible. Other spacings are treated as unknown."""
    shorter, longer = sorted((height, width))
    return _SPACING_RANGE_MM[0] < shorter <= longer <= min(_SPACING_RANGE_MM[1], MAX_PIXEL_ASPECT * shorter)


def check_shape(path: Path, shape: tuple[int, int, int]) -> None:
    frame_count, rows, columns = shape
    if min(shape) < 1:
        raise ImageError(
            f"{path.name} contains no pixels: it has {frame_count} frames of {columns} by {rows}."
        )
    if rows * columns > MAX_FRAME_PIXELS:
        raise ImageError(
            f"{path.name} has frames of {columns} by {rows} pixels; the limit is {MAX_FRAME_PIXELS:,} pixels."
        )
    if frame_count > MAX_FRAMES:
        raise ImageError(f"{path.name} has {frame_count:,} frames; the limit is {MAX_FRAMES:,}.")


def check_decompressed_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_DECOMPRESSED_BYTES:
        raise ImageError(
            f"{path.name} decompresses to {size_bytes:,} bytes, "
            f"which exceeds the limit of {MAX_DECOMPRESSED_BYTES // 1024**3} GiB."
        )
