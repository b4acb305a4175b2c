"""Contraction of collections of any order and size, on any device, without padding them.

Each collection is centred on a canvas of zeros. Zeros add nothing to a contraction, so contracting its own
pixels with the matching range of the weights gives exactly the padded result.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tomolens.models.cistm.modes import Mode, Weights, get_centred_slice
from tomolens.models.cistm.projections import ProjectionBlock, Projections

_CHUNK_PIXELS = 2**19  # the float32 copy of a chunk fits in the CPU cache
_COLLECTIONS_PER_BLOCK = 128
_PORTABLE_DTYPES = (torch.uint8, torch.int16, torch.float16)


class _TrimmedCollection(NamedTuple):
    """A collection without its leading and trailing zero slices; `first` is the index of `pixels[0]`."""

    first: int
    pixels: Tensor


@dataclass(frozen=True)
class CollectionBatch:
    """Arrays of shape (slices, ...) with equal slice counts, neither copied nor converted."""

    _collections: Sequence[_TrimmedCollection]
    slice_count: int
    _flips: tuple[int, ...] = ()

    @classmethod
    def from_arrays(cls, collections: Iterable[Any]) -> Self:
        """Raises ValueError unless all are finite and real, with equal numbers of slices and axes."""
        arrays = [np.asarray(collection) for collection in collections]
        if not arrays:
            raise ValueError("X is empty. Pass at least one collection.")
        for number, array in enumerate(arrays):
            if array.ndim < 3 or not array.size:
                raise ValueError(
                    f"Collection {number} has shape {array.shape}, not (slices, height, width); "
                    "a single image is image[None]."
                )
            if (len(array), array.ndim) != (len(arrays[0]), arrays[0].ndim):
                raise ValueError(
                    f"Collection {number} has shape {array.shape} and the first {arrays[0].shape}: "
                    "all need the same number of slices and of axes."
                )
            if array.dtype.kind not in "biuf":
                raise ValueError(f"Collection {number} contains {array.dtype}, not real numbers.")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(f"Collection {number} contains NaN or infinity.")
        return cls([_trim_collection(array) for array in arrays], len(arrays[0]))

    def __len__(self) -> int:
        return len(self._collections)

    @cached_property
    def _shapes(self) -> np.ndarray:
        return np.array([item.pixels.shape[1:] for item in self._collections])

    @property
    def canvas(self) -> tuple[int, ...]:
        return tuple(self._shapes.max(axis=0).tolist())

    @property
    def device(self) -> torch.device:
        return self._collections[0].pixels.device

    def to(self, device: torch.device) -> Self:
        """Return the collections on `device`, after one transfer."""
        if device == self.device:
            return self
        transferred = [
            _TrimmedCollection(
                first, (pixels if pixels.dtype in _PORTABLE_DTYPES else pixels.float()).to(device)
            )
            for first, pixels in self._collections
        ]
        return replace(self, _collections=transferred)

    def select(self, indices: Iterable[int]) -> Self:
        return replace(self, _collections=[self._collections[index] for index in indices])

    def flip(self, axes: tuple[int, ...]) -> Self:
        """Return a view with `axes` of every slice reversed."""
        return replace(self, _flips=tuple(axis + 1 for axis in axes))

    def compute_weighted_sums(self, coefficients: np.ndarray) -> np.ndarray:
        """Return float32 (sums, slices, *canvas) for (sums, collections) `coefficients`, in one pass."""
        canvas = self.canvas
        sums = self._allocate_zeros(len(coefficients), self.slice_count, *canvas)
        total = self._allocate_zeros(self.slice_count, *canvas)
        patterns, pattern_indices = np.unique(coefficients.T, axis=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            total.zero_()
            for index in np.flatnonzero(pattern_indices == number).tolist():
                for span, pixels in self._iter_chunks(index):
                    total[(span, *map(get_centred_slice, pixels.shape[1:], canvas))].add_(pixels)
            for weighted_sum, coefficient in zip(sums, pattern.tolist(), strict=True):
                weighted_sum.add_(total, alpha=coefficient)
        return sums.cpu().numpy()

    def estimate_projection_bytes(self) -> int:
        """Return the approximate maximum size of the result of `project`, per weight set."""
        return 4 * self.slice_count * int(self._shapes.sum(axis=0).max())

    def project(self, modes: Sequence[Mode], weights: Sequence[Weights], free_mode: int) -> list[Projections]:
        """Contract every mode except `modes[free_mode]`, for several sets of `weights` in one pass.

        The weights must cover at least this canvas. Returns the projections for each weight set.
        """
        stacked = {
            mode.axis: torch.from_numpy(np.stack(mode_weights, axis=1))
            .to(self.device)
            .expand(self.slice_count, -1, -1)
            for mode, mode_weights in zip(modes, zip(*weights, strict=True), strict=True)
        }
        target = modes[free_mode]
        kept_axis = target.axis or 0
        size_order = np.argsort(self._shapes[:, kept_axis], kind="stable")
        blocks = []
        for indices in np.array_split(size_order, -(-len(self) // _COLLECTIONS_PER_BLOCK)):
            shape = target.get_weight_shape(self.slice_count, self._shapes[indices[-1]].tolist())
            block = self._allocate_zeros(len(indices), shape[0], len(weights), shape[1])
            for output, index in zip(block, indices, strict=True):
                for span, pixels in self._iter_chunks(index):
                    profile = _contract_pixels(pixels, stacked, span, kept_axis)
                    if target.axis is None:
                        output[span, :, 0] = (
                            profile * _get_centred_view(stacked[kept_axis], span, profile.shape[2])
                        ).sum(dim=2)
                    elif target.per_slice:
                        _get_centred_view(output, span, profile.shape[2]).copy_(profile)
                    else:
                        weighted = profile * stacked[None][span] if None in stacked else profile
                        _get_centred_view(output, slice(1), profile.shape[2]).add_(weighted.sum(dim=0))
            blocks.append((indices, block))
        return [
            [ProjectionBlock(indices, block[:, :, set_index]) for indices, block in blocks]
            for set_index in range(len(weights))
        ]

    def _allocate_zeros(self, *shape: int) -> Tensor:
        # NumPy requests huge pages, so first access is several times faster than with `torch.zeros`.
        return torch.from_numpy(np.zeros(shape, np.float32)).to(self.device)

    def _iter_chunks(self, index: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield the slice range and float32 pixels of each chunk of a collection's non-zero slices."""
        first, pixels = self._collections[index]
        count = pixels.shape[0]
        step = _CHUNK_PIXELS // pixels.shape[1:].numel() if pixels.is_cpu else count
        for start in range(0, count, step := max(step, 1)):
            chunk = (pixels if step >= count else pixels[start : start + step]).float()
            span = slice(first + start, first + start + chunk.shape[0])
            yield span, chunk.flip(self._flips) if self._flips else chunk


def _get_centred_view(padded: Tensor, span: slice, side: int) -> Tensor:
    return padded[span, :, get_centred_slice(side, padded.shape[2])]


def _contract_pixels(
    pixels: Tensor, weights: dict[int | None, Tensor], span: slice, kept_axis: int
) -> Tensor:
    """Contract `pixels` along every slice axis except `kept_axis`, to (slices, weight sets, side)."""
    product, *remaining = (
        _get_centred_view(weights[axis], span, side)
        for axis, side in enumerate(pixels.shape[1:])
        if axis != kept_axis
    )
    for vector in remaining:
        product = (product[..., None] * vector[:, :, None]).flatten(2)
    return torch.bmm(product, pixels.movedim(kept_axis + 1, -1).flatten(1, -2))


def _trim_collection(array: np.ndarray) -> _TrimmedCollection:
    # Search from both ends, which reads only two slices of most collections.
    first = next((index for index, frame in enumerate(array) if frame.any()), len(array))
    last = next((index for index in reversed(range(first, len(array))) if array[index].any()), first - 1)
    pixels = array[first : last + 1]
    dtype = np.float32 if pixels.itemsize > 8 else pixels.dtype.newbyteorder("=")
    if dtype != pixels.dtype or any(step < 0 or step % pixels.itemsize for step in pixels.strides):
        pixels = pixels.astype(dtype, order="C")  # torch cannot wrap these without a copy
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only arrays; none is written
        return _TrimmedCollection(first, torch.from_numpy(pixels))
