"""Projections of many collections onto one mode, and the distances between them.

A projection is zero outside its lesion, and most lesions span a third of the canvas. Lesions of similar size
are therefore grouped in blocks of minimal width, and two blocks are multiplied over the narrower width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tomolens.models.cistm.modes import get_centred_slice


class ProjectionBlock(NamedTuple):
    """The (collections, slices, side) `values` of the collections at `indices`."""

    indices: np.ndarray
    values: Tensor


Projections = Sequence[ProjectionBlock]
"""The narrowest block comes first."""


def crop_or_pad(values: Tensor, side: int) -> Tensor:
    """Centre-crop or zero-pad the last axis of `values` to length `side`."""
    if side <= values.shape[-1]:
        return values[..., get_centred_slice(side, values.shape[-1])]
    span = get_centred_slice(values.shape[-1], side)
    return functional.pad(values, (span.start, side - span.stop))


def select_projections(projections: Projections, indices: np.ndarray) -> Projections:
    """Return a copy of the projections of the collections at `indices`."""
    selections = [(block, np.flatnonzero(np.isin(block.indices, indices))) for block in projections]
    return [
        ProjectionBlock(
            block.indices[rows], block.values.index_select(0, torch.tensor(rows, device=block.values.device))
        )
        for block, rows in selections
        if len(rows)
    ]


class ProjectionSet:
    """The projections at `indices` as points, scaled to unit total variance.

    Attributes
    ----------
    indices
        The collection of each point, in block order.
    variance
        The total variance before scaling.
    distances
        Pairwise squared distances.
    """

    def __init__(self, projections: Projections, indices: np.ndarray) -> None:
        blocks = select_projections(projections, indices)
        self.indices = np.concatenate([block.indices for block in blocks])
        self._blocks = [block.values for block in blocks]
        # Subtracting the mean where all blocks overlap keeps the distances precise in float32.
        overlaps = [crop_or_pad(block, self._blocks[0].shape[-1]) for block in self._blocks]
        mean = torch.stack([overlap.sum(dim=0) for overlap in overlaps]).sum(dim=0) / len(indices)
        for overlap in overlaps:
            overlap.sub_(mean)
        max_magnitude = max(float(max(block.amax(), -block.amin())) for block in self._blocks) or 1
        for block in self._blocks:
            block.div_(max_magnitude)
        products = self._compute_gram_matrix()
        squared_norms = products.diagonal().clone()
        distances = products.mul_(-2).add_(squared_norms).add_(squared_norms[:, None]).clamp_(min=0)
        variance = float(distances.mean()) / 2 or 1
        self.distances, self.variance = distances.div_(variance), variance * max_magnitude**2

    def compute_weighted_sum(self, coefficients: np.ndarray, side: int) -> np.ndarray:
        """Return the (slices, side) weighted sum of the points, up to scale. `coefficients` sum to zero."""
        parts = self.distances.new_tensor(coefficients).split([len(block) for block in self._blocks])
        sums = [torch.tensordot(part, block, 1) for part, block in zip(parts, self._blocks, strict=True)]
        return torch.stack([crop_or_pad(block_sum, side) for block_sum in sums]).sum(dim=0).cpu().numpy()

    def _compute_gram_matrix(self) -> Tensor:
        products = self._blocks[0].new_empty(len(self.indices), len(self.indices))
        ends = np.cumsum([len(block) for block in self._blocks]).tolist()
        spans = [slice(end - len(block), end) for end, block in zip(ends, self._blocks, strict=True)]
        for first, (rows, narrow) in enumerate(zip(spans, self._blocks, strict=True)):
            for columns, wide in zip(spans[first:], self._blocks[first:], strict=True):
                product = narrow.flatten(1) @ crop_or_pad(wide, narrow.shape[-1]).flatten(1).T
                products[rows, columns], products[columns, rows] = product, product.T
        return products
