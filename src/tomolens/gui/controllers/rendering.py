"""Renders slices to uint8 for display (window, slab, inversion, distortion), with one bounded cache."""

import threading
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from tomolens.core.errors import ImageError
from tomolens.core.greyscale import VoiTransform, Window
from tomolens.core.stack import Stack
from tomolens.imaging.patches import convert_to_uint8
from tomolens.utils.thread_pool import map_parallel

MAX_CACHE_BYTES = 512 * 1024**2


@dataclass(frozen=True)
class DisplaySettings:
    """The user's display settings. They never affect a model's input.

    Attributes
    ----------
    preset
        The index of one of the file's windows.
    level, width
        The center offset and the width, in multiples of the preset's width, so that they suit every view.
    slab_size
        The number of slices in the maximum intensity projection.
    distortion
        The kind and level of the previewed distortion.
    names_shown
        If false, an image that declares burned-in annotations is black outside the breast.
    """

    preset: int = 0
    level: float = 0.0
    width: float = 1.0
    inverted: bool = False
    slab_size: int = 1
    distortion: tuple[str, float] | None = None
    names_shown: bool = False

    def get_slice_range(self, stack: Stack, index: int) -> range:
        """Return the indices of the slab centered on slice `index`. A distortion preview has no slab."""
        size = 1 if self.distortion else self.slab_size
        start = index - (size - 1) // 2
        return range(max(start, 0), min(start + size, len(stack)))

    def get_window(self, stack: Stack, index: int) -> VoiTransform:
        greyscale = stack.get_greyscale(index)
        base = greyscale.windows[self.preset if self.preset < len(greyscale.windows) else 0]
        if (self.level, self.width) == (0, 1):
            return base
        level = -self.level if greyscale.inverted else self.level
        if isinstance(base, Window):
            return replace(base, centre=base.centre + level * base.width, width=base.width * self.width)
        count = len(base.entries)
        positions = np.linspace(0, count - 1, max(2, round(count * self.width)))
        start = round(base.first_input_value + count * (level + (1 - self.width) / 2))
        return replace(
            base, first_input_value=start, entries=np.interp(positions, np.arange(count), base.entries)
        )


@dataclass(frozen=True, eq=False)
class RenderedSlice:
    """`pixels` are in display orientation. An unreadable slice is black and has an `error_message`."""

    stack: Stack
    slice_index: int
    settings: DisplaySettings
    pixels: np.ndarray
    error_message: str = ""

    @property
    def slice_range(self) -> range:
        return self.settings.get_slice_range(self.stack, self.slice_index)


_cache: LRUCache = LRUCache(MAX_CACHE_BYTES, getsizeof=lambda pixels: pixels.nbytes)
_cache_condition = threading.Condition()


def is_rendered(stack: Stack, index: int, settings: DisplaySettings) -> bool:
    """Return whether `render_slice` would be a cache hit."""
    with _cache_condition:
        return (stack, index, settings) in _cache


def render_slice(stack: Stack, index: int, settings: DisplaySettings) -> RenderedSlice:
    try:
        return RenderedSlice(stack, index, settings, _render_pixels(stack, index, settings))
    except ImageError as error:
        pixels = np.zeros(stack.orientation.get_display_shape(stack.shape)[1:], np.uint8)
        return RenderedSlice(stack, index, settings, pixels, str(error))


def redact_stack(stack: Stack) -> Stack:
    """Mask `stack` outside the breast if it declares burned-in annotations."""
    if not stack.info.burned_in_annotation:
        return stack
    from tomolens.imaging.redaction import redact_annotations

    return redact_annotations(stack)


@cached(_cache, key=lambda stack, index, settings: (stack, index, settings), condition=_cache_condition)
def _render_pixels(stack: Stack, index: int, settings: DisplaySettings) -> np.ndarray:
    if settings.inverted:
        return ~_render_pixels(stack, index, replace(settings, inverted=False))
    if len(indices := settings.get_slice_range(stack, index)) > 1:
        render = partial(_render_pixels, stack, settings=replace(settings, slab_size=1))
        return reduce(np.maximum, map_parallel(render, indices))
    stack = stack if settings.names_shown else redact_stack(stack)
    if settings.distortion:
        from tomolens.workflows.inference.distortion_preview import distort_slice

        pixels = distort_slice(stack, index, *settings.distortion)
        return np.ascontiguousarray(convert_to_uint8(stack.orientation.orient_array(pixels)))
    return stack.display_uint8(index, settings.get_window(stack, index))


class LazyDisplayArray:
    """The (slices, rows, columns) data of a napari layer, rendered on access with `rendered.settings`."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, rendered: RenderedSlice) -> None:
        self.rendered = rendered
        self.last_read: np.ndarray | None = None
        self.shape = (len(rendered.stack), *rendered.pixels.shape)
        self.size = int(np.prod(self.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        slice_key, *plane_key = key if isinstance(key, tuple) else (key,)
        if slice_key is Ellipsis:
            return self[:][key]
        indices = np.arange(len(self))[slice_key]
        if indices.ndim == 0:
            return self._read_slice(int(indices))[tuple(plane_key)]
        return np.stack([self._read_slice(int(index))[tuple(plane_key)] for index in indices])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __deepcopy__(self, memo: dict) -> "LazyDisplayArray":
        return LazyDisplayArray(self.rendered)  # napari copies the data of a duplicated layer

    def _read_slice(self, index: int) -> np.ndarray:
        rendered = self.rendered
        if index != rendered.slice_index:
            rendered = render_slice(rendered.stack, index, rendered.settings)
        self.last_read = rendered.pixels
        return rendered.pixels
