"""The pixels and geometry of one volume or 2-D image."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tomolens.core.errors import ImageError
from tomolens.core.frame_source import ArraySource, FrameSource, get_decoded_frame, is_frame_cached
from tomolens.core.greyscale import Greyscale, VoiTransform, Window
from tomolens.core.orientation import IDENTITY_ORIENTATION, Orientation
from tomolens.core.spacing import PixelSpacing
from tomolens.core.stack_info import Spacing, StackInfo
from tomolens.utils.thread_pool import map_parallel

OrientationRule = Callable[["Stack"], Orientation]

_RANGE_SAMPLE_COUNT = 9


class Stack:
    """A thread-safe sequence of slices that are decoded on demand.

    `stack[30]` returns stored values, and `stack.display(30)` returns the image for display. Iteration and
    `np.asarray(stack)` decode in parallel. The first use of `orientation` or `get_greyscale` may decode.
    """

    def __init__(
        self,
        source: FrameSource,
        info: StackInfo | None = None,
        orientation_rule: OrientationRule | None = None,
    ) -> None:
        self.source = source
        self.info = info or StackInfo()
        self._orientation_rule = orientation_rule

    @classmethod
    def from_array(cls, array: Any, info: StackInfo | None = None) -> "Stack":
        """Wrap a (rows, columns) or (slices, rows, columns) array."""
        if array.ndim not in (2, 3):
            raise ImageError(f"`array` must have two or three axes, but its shape is {array.shape}.")
        return cls(ArraySource(array), info)

    def with_info(self, **changes: Any) -> "Stack":
        """Return a stack with the same cached frames, new `StackInfo` fields and a new orientation."""
        stack = Stack(self.source, replace(self.info, **changes), self._orientation_rule)
        if "fingerprint" in vars(self):  # recomputing it would read the whole file again
            stack.fingerprint = self.fingerprint
        return stack

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (slices, rows, columns) in stored orientation."""
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def spacing_mm(self) -> Spacing:
        """The (slice, row, column) spacing of the first stored slice. An unknown value is None."""
        return self.info.spacing_mm

    def get_pixel_spacing(self, index: int) -> PixelSpacing | None:
        """Return the spacing that lengths on slice `index` are measured with, or None if it is unknown.

        A pixel spacing that the user has changed applies to all slices and counts as corrected.
        """
        _, row_mm, column_mm = self.spacing_mm
        if frame_spacings := self.info.frame_spacings:
            first = frame_spacings[0]
            if (row_mm, column_mm) == (first[:2] if first else (None, None)):
                return frame_spacings[min(max(index, 0), len(frame_spacings) - 1)]
        return PixelSpacing(row_mm, column_mm) if row_mm and column_mm else None

    @cached_property
    def orientation(self) -> Orientation:
        """The mapping from stored orientation to display orientation."""
        return self._orientation_rule(self) if self._orientation_rule else IDENTITY_ORIENTATION

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the image's content, which does not depend on its path."""
        return self.source.compute_fingerprint()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        """Return a slice's stored values in stored orientation, as a read-only (rows, columns) array."""
        return get_decoded_frame(self.source, self.resolve_index(index))

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.iter_frames(range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Return all stored values in a new array. They bypass the cache, which would duplicate them."""
        if copy is False:
            raise ValueError("copy=False is not supported, because converting a Stack requires a copy.")
        volume = np.empty(self.shape, dtype or self.dtype)

        def copy_frame(index: int) -> None:
            volume[index] = self[index] if self.is_decoded(index) else self.source.read_frame(index)

        list(map_parallel(copy_frame, range(len(self))))
        return volume

    def iter_frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield `stack[index]` for each of `indices`, decoding in parallel."""
        return map_parallel(self.__getitem__, indices)

    def __repr__(self) -> str:
        return f"<Stack of {self.info.kind_description}, shape {self.shape}>"

    def resolve_index(self, index: int) -> int:
        """Return the non-negative equivalent of `index`, or raise `IndexError`."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no slice {index}: the stack has slices 0 to {len(self) - 1}.")
        return int(index) % len(self)

    def is_decoded(self, index: int) -> bool:
        """Return whether `stack[index]` is in the frame cache."""
        return is_frame_cached(self.source, self.resolve_index(index))

    def get_greyscale(self, index: int) -> Greyscale:
        """Return the slice's display transform, which has at least one window."""
        greyscale = self.source.get_greyscale(self.resolve_index(index))
        return greyscale if greyscale.windows else replace(greyscale, windows=(self._range_window,))

    def apply_window(self, index: int, window: VoiTransform | None = None) -> np.ndarray:
        """Like `display`, but in stored orientation, so that `Lesion` coordinates apply."""
        return self.get_greyscale(index).render(self[index], window)

    def display(self, index: int, window: VoiTransform | None = None) -> np.ndarray:
        """Return a float32 (rows, columns) slice in [0, 1], in display orientation.

        Tissue is bright on black. `window` defaults to the file's first window.
        """
        return self.get_greyscale(index).render(self.orientation.orient_array(self[index]), window)

    def display_uint8(self, index: int, window: VoiTransform | None = None) -> np.ndarray:
        """Return `display` rounded to uint8, which is much faster to compute."""
        return self.get_greyscale(index).render(self.orientation.orient_array(self[index]), window, np.uint8)

    @cached_property
    def _range_window(self) -> Window:
        """One window for all slices of a file that has none, so that scrolling does not flicker."""
        indices = np.unique(np.linspace(0, len(self) - 1, _RANGE_SAMPLE_COUNT).round().astype(int))
        extremes = [
            value for pair in map_parallel(self._compute_value_range, indices.tolist()) for value in pair
        ]
        return Window.from_limits(min(extremes, default=0), max(extremes, default=1), "Full range")

    def _compute_value_range(self, index: int) -> list[float]:
        with suppress(ImageError):  # a damaged frame must not prevent displaying the others
            greyscale, frame = self.source.get_greyscale(index), self[index]
            if (values := greyscale.rescale(frame[~greyscale.is_padding(frame)])).size:
                return [float(values.min()), float(values.max())]
        return []
