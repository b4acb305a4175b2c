"""Occlusion sensitivity: the change in the ensemble's score when each region of the crop is occluded."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.imaging.crops import compute_crop_region
from tomolens.models.interfaces import LesionClassifier

_GRID_SIZE = 7


@dataclass(frozen=True, eq=False)
class OcclusionMap:
    """The contribution of each region of a lesion's crop to the ensemble's score.

    Attributes
    ----------
    values
        A (size, size) float32 array of logits in stored orientation, positive where tissue raises the score.
    box
        The region that `values` covers, which may extend beyond the image.
    """

    values: np.ndarray
    box: Lesion


def compute_occlusion_map(
    model: LesionClassifier, stack: Stack, lesion: Lesion, progress: ProgressCallback = ignore_progress
) -> OcclusionMap:
    """Raises the errors of `classify`, and `ModelError` for a model without an ensemble."""
    model.classify(stack, lesion)  # rejects a lesion that cannot be scored
    lesion = lesion.clip_to_shape(stack.shape)
    crops = model.extract_crops(stack, lesion).astype(np.float32)
    size = crops.shape[-1]
    # Blurring would create an ill-defined margin, which is itself a sign of malignancy.
    fill_value = np.median(crops)
    offsets = (np.arange(size) + 0.5) / size * _GRID_SIZE - (np.arange(_GRID_SIZE)[:, None] + 0.5)
    profiles = np.clip(1.5 - np.abs(offsets) * 1.25, 0, 1).astype(np.float32)
    masks = profiles[:, None, :, None] * profiles[None, :, None, :]

    def compute_logits(crop_variants: np.ndarray) -> np.ndarray:
        return logit(np.clip(model.score_crops(stack, lesion.slice, crop_variants), 1e-6, 1 - 1e-6))

    occluded_logits = [
        compute_logits(crops + mask_row[:, None] * (fill_value - crops))
        for mask_row in iter_with_progress(masks, "Explaining the score", progress)
    ]
    values = np.tensordot(compute_logits(crops[None]) - np.array(occluded_logits), masks, 2) / masks.sum(
        axis=(0, 1)
    )
    stored_values = np.ascontiguousarray(stack.orientation.inverse.orient_array(values), np.float32)
    top, left, height, width = compute_crop_region(lesion, model.card.crop, stack.info.pixel_aspect)
    return OcclusionMap(stored_values, Lesion(lesion.slice, left, top, width, height))
