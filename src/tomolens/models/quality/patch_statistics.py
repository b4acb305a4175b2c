"""Brightness and sharpness statistics, which TomoQA needs and a frozen backbone is largely invariant to."""

import numpy as np

_LAGS_PX = (1, 2, 4, 8, 16)
_PERCENTILES = (0.5, 5, 25, 50, 75, 95, 99.5)
STATISTIC_COUNT = 2 * (3 + 2 * len(_LAGS_PX)) + len(_PERCENTILES)


def compute_patch_statistics(patches: np.ndarray) -> np.ndarray:
    """Return the statistics of each uint8 (..., patches, rows, columns) patch, then those of its slice."""
    values = patches.astype(np.int16)
    measures = [
        values.mean((-2, -1), np.float32),
        values.std((-2, -1), np.float32),
        _compute_mean_difference(values, 1, -1, power=2) ** 0.5,
    ]
    measures += [_compute_mean_difference(values, lag, axis) for lag in _LAGS_PX for axis in (-2, -1)]
    per_patch = np.log1p(np.stack(measures, axis=-1))
    sample = patches[..., ::2, ::2].reshape(*patches.shape[:-3], -1)
    levels = np.log1p(np.moveaxis(np.percentile(sample, _PERCENTILES, axis=-1), 0, -1))
    per_slice = np.concatenate([per_patch.mean(axis=-2), levels], axis=-1)[..., None, :]
    return np.concatenate(
        [per_patch, np.broadcast_to(per_slice, (*per_patch.shape[:-1], per_slice.shape[-1]))],
        axis=-1,
        dtype=np.float32,
    )


def _compute_mean_difference(values: np.ndarray, lag: int, axis: int, power: int = 1) -> np.ndarray:
    transposed = np.moveaxis(values, axis, -1)
    differences = np.abs(transposed[..., lag:] - transposed[..., :-lag])
    return (differences if power == 1 else differences.astype(np.float32) ** power).mean((-2, -1), np.float32)
