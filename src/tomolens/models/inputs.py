"""Network inputs for a slice and a lesion, shared by training and inference."""

import numpy as np

from tomolens.core.errors import LesionError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.crops import CropSettings, extract_lesion_crop
from tomolens.imaging.patches import convert_to_uint8, extract_breast_patches
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.settings import QualitySettings


def require_scorable(stack: Stack) -> None:
    if stack.info.refusal_message:
        raise LesionError(stack.info.refusal_message)


def clip_scorable_lesion(stack: Stack, lesion: Lesion) -> Lesion:
    """Clip `lesion` to the image. Raises `LesionError` if the image must not be scored."""
    require_scorable(stack)
    return lesion.clip_to_shape(stack.shape)


def extract_quality_patches(slice_image: SliceImage, settings: QualitySettings) -> np.ndarray:
    return convert_to_uint8(extract_breast_patches(slice_image, settings.patches, settings.patch_px))


def extract_lesion_crops(
    stack: Stack, slice_image: SliceImage, lesion: Lesion, settings: CropSettings, neighbours: int
) -> np.ndarray:
    """Return float16 (2 * neighbours + 1, size, size) crops. `slice_image` is the lesion's slice."""
    indices = np.clip(lesion.slice + np.arange(-neighbours, neighbours + 1), 0, len(stack) - 1).tolist()
    crops = {
        index: extract_lesion_crop(
            slice_image if index == lesion.slice else SliceImage.from_stack(stack, index), lesion, settings
        )
        for index in set(indices)
    }
    return np.stack([crops[index] for index in indices]).astype(np.float16)
