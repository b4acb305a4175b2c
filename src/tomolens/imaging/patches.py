"""TomoQA's input patches: seeded, on the breast, and independent of the storage orientation."""

from functools import cache

import numpy as np

from tomolens.core.errors import NoTissueError
from tomolens.core.orientation import Orientation
from tomolens.imaging.slice_image import SliceImage

_CANDIDATE_COUNT = 8192


def extract_breast_patches(
    slice_image: SliceImage, count: int, size_px: int, margin_px: int = 0
) -> np.ndarray:
    """Return (count, side, side) float32 patches with side `size_px + 2 * margin_px`.

    The margin does not affect the patch positions.
    """
    slice_image = slice_image.displayed
    if not slice_image.coarse_breast_mask.any():
        raise NoTissueError("The slice contains no tissue. Choose another slice.")
    flips = _find_canonical_flips(slice_image.coarse_breast_mask)
    breast_mask, shape = flips.orient_array(slice_image.coarse_breast_mask), np.array(slice_image.shape)
    corners = (_get_candidate_positions() * np.maximum(shape - size_px, 0)).astype(int)

    probes = corners[:, None] + size_px * np.array([[0.5, 0.5], [0, 0], [0, 1], [1, 0], [1, 1]])
    mask_indices = np.minimum(probes * breast_mask.shape // shape, np.array(breast_mask.shape) - 1).astype(
        int
    )
    tissue_counts = breast_mask[mask_indices[..., 0], mask_indices[..., 1]].sum(axis=1)
    # Candidates keep their order, so a small change in the mask changes few patches.
    selected_corners = corners[np.argsort(-tissue_counts, kind="stable")[:count]]

    offsets = np.arange(-margin_px, size_px + margin_px)
    rows, columns = (
        _reflect_indices(selected_corners[:, axis, None] + offsets, shape[axis]) for axis in (0, 1)
    )
    rows = shape[0] - 1 - rows if flips.flip_rows else rows
    columns = shape[1] - 1 - columns if flips.flip_columns else columns
    return slice_image.read_region(rows[:, :, None], columns[:, None, :])


def convert_to_uint8(patches: np.ndarray) -> np.ndarray:
    """Quantize values in [0, 1] to the 8 bits that TomoQA receives in training and in inference."""
    return np.rint(patches * 255).astype(np.uint8)


@cache
def _get_candidate_positions() -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, and a slice's score must be too.
    return np.random.RandomState(0).random_sample((_CANDIDATE_COUNT, 2))


def _find_canonical_flips(breast_mask: np.ndarray) -> Orientation:
    """Return the flips that move the breast's centroid towards the first row and column."""
    row, column = np.argwhere(breast_mask).mean(axis=0) + 0.5
    return Orientation(False, bool(row > breast_mask.shape[0] / 2), bool(column > breast_mask.shape[1] / 2))


def _reflect_indices(indices: np.ndarray, size: int) -> np.ndarray:
    folded = indices % (2 * size)
    return np.minimum(folded, 2 * size - 1 - folded)
