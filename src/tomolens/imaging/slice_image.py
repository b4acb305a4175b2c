"""The windowed slice that the models read, with its breast mask."""

import math
import threading
from functools import cached_property

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from tomolens.core.errors import LesionError, NoTissueError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.breast_mask import segment_breast
from tomolens.imaging.display_orientation import get_slice_key, orient_lesion, orient_stack
from tomolens.utils.thread_pool import map_parallel

_MASK_SIDE_PX = 192  # averaging down to this size also suppresses noise in the air
_ROWS_PER_BAND = 64  # small enough to fit in the CPU cache
_MAX_CACHED_MASKS = 1024  # at most 37 kB each
_MIN_TISSUE_FRACTION = 0.1
_MIN_BOX_SIDE_PX = 4


class SliceImage:
    """Float32 (rows, columns) `pixels` in [0, 1], in stored orientation.

    The file's first window is applied, never the user's. `pixel_aspect` is a pixel's height over its width.
    """

    def __init__(self, pixels: np.ndarray, pixel_aspect: float = 1.0) -> None:
        self._values, self.shape, self.pixel_aspect = pixels, pixels.shape, pixel_aspect

    @staticmethod
    def from_stack(stack: Stack, index: int) -> "SliceImage":
        """Return slice `index` of `stack`. Only the regions that are read get windowed."""
        return _StackSliceImage(stack, stack.resolve_index(index))

    @property
    def displayed(self) -> "SliceImage":
        """This image in display orientation, which is what the models read."""
        return self

    def orient_lesion(self, lesion: Lesion) -> Lesion:
        """Convert `lesion` from this image's coordinates to those of `displayed`."""
        return lesion

    def read_region(self, rows: slice | np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        """Return `pixels[rows, columns]` without windowing the whole slice."""
        return self._values[rows, columns]

    @cached_property
    def pixels(self) -> np.ndarray:
        return self.read_region(slice(None), slice(None))

    @cached_property
    def coarse_breast_mask(self) -> np.ndarray:
        """The boolean breast mask, without air or markers, on a low-resolution grid that spans the slice."""
        return _compute_coarse_mask(self)

    def sample_breast_mask(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the breast mask on the grid `rows` by `columns`, given in the pixels of this image."""
        mask, indices, is_inside = self.coarse_breast_mask, [], []
        for points, side, mask_side in zip((rows, columns), self.shape, mask.shape, strict=True):
            indices.append(np.clip(points * mask_side / side, 0, mask_side - 1).astype(np.intp))
            is_inside.append((points >= 0) & (points < side))
        return mask[indices[0]][:, indices[1]] & is_inside[0][:, None] & is_inside[1]

    def compute_breast_mask(self) -> np.ndarray:
        """Return the boolean breast mask at full resolution."""
        rows, columns = self.shape
        return self.sample_breast_mask(np.arange(rows) + 0.5, np.arange(columns) + 0.5)

    def require_tissue(self, lesion: Lesion) -> None:
        """Raise `LesionError` if the clipped box of `lesion` is too small or contains too little tissue."""
        if min(lesion.width, lesion.height) < _MIN_BOX_SIDE_PX:
            raise LesionError(
                f"The box is too small to score ({lesion.width:g} x {lesion.height:g} pixels). "
                f"Enlarge it to at least {_MIN_BOX_SIDE_PX} pixels per side."
            )
        rows = np.arange(math.floor(lesion.y), math.ceil(lesion.y + lesion.height)) + 0.5
        columns = np.arange(math.floor(lesion.x), math.ceil(lesion.x + lesion.width)) + 0.5
        if self.sample_breast_mask(rows, columns).mean() < _MIN_TISSUE_FRACTION:
            raise NoTissueError(
                f"The box lies on air (x={lesion.x:g}, y={lesion.y:g}). Move it onto the breast."
            )


class _StackSliceImage(SliceImage):
    def __init__(self, stack: Stack, index: int) -> None:
        super().__init__(stack[index], stack.info.pixel_aspect)
        self._greyscale = stack.get_greyscale(index)
        self._stack, self._index = stack, index

    @property
    def key(self) -> tuple:
        return get_slice_key(self._stack, self._index)

    @property
    def displayed(self) -> "_StackSliceImage":
        stack = orient_stack(self._stack)
        return self if stack is self._stack else _StackSliceImage(stack, self._index)

    def orient_lesion(self, lesion: Lesion) -> Lesion:
        return orient_lesion(self._stack, lesion)

    def read_region(self, rows: slice | np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        return self._greyscale.render(super().read_region(rows, columns))

    @cached_property
    def coarse_breast_mask(self) -> np.ndarray:
        # Computed in display orientation, so that it does not depend on the storage orientation.
        return self._stack.orientation.inverse.orient_array(_get_cached_coarse_mask(self.displayed))


@cached(LRUCache(_MAX_CACHED_MASKS), key=lambda slice_image: slice_image.key, lock=threading.Lock())
def _get_cached_coarse_mask(slice_image: _StackSliceImage) -> np.ndarray:
    return _compute_coarse_mask(slice_image)


def _compute_coarse_mask(slice_image: SliceImage) -> np.ndarray:
    scale = max(1.0, max(slice_image.shape) / _MASK_SIDE_PX)
    rows, columns = (max(1, round(side / scale)) for side in slice_image.shape)

    def downsample_band(top: int) -> np.ndarray:
        band = slice_image.read_region(slice(top, top + _ROWS_PER_BAND), slice(None))
        return _downsample(band, len(band), columns)

    bands = np.concatenate(
        list(map_parallel(downsample_band, range(0, slice_image.shape[0], _ROWS_PER_BAND)))
    )
    return segment_breast(_downsample(bands, rows, columns))


def _downsample(pixels: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BOX))
