"""The effect of a distortion on a slice and on its quality score. The stack is never modified."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tomolens.core.errors import TomoLensError
from tomolens.core.stack import Stack
from tomolens.imaging.distortions import apply_distortion
from tomolens.imaging.patches import convert_to_uint8
from tomolens.imaging.redaction import redact_annotations
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.outputs import require_non_input_path, save_raster_image
from tomolens.models.interfaces import LesionClassifier
from tomolens.models.settings import QualitySettings


@dataclass(frozen=True, eq=False)
class DistortionPreview:
    """A distorted `image` in stored orientation, with its full-reference metrics and its TomoQA score."""

    image: np.ndarray
    psnr_db: float
    ssim: float
    label: float
    quality: float


def distort_slice(stack: Stack, slice_index: int, kind: str, level: float) -> np.ndarray:
    """Distort a slice in display orientation, and return it in stored orientation as float32 from 0 to 1."""
    return np.ascontiguousarray(
        stack.orientation.inverse.orient_array(apply_distortion(stack.display(slice_index), kind, level))
    )


def compute_distortion_preview(
    model: LesionClassifier, stack: Stack, slice_index: int, kind: str, level: float
) -> DistortionPreview:
    """Compute PSNR, SSIM and the quality label with the settings that `model` was trained with."""
    from tomolens.models.quality.synthetic import create_synthetic_sample  # slow to import

    image = distort_slice(stack, slice_index, kind, level)
    quality = model.quality(Stack.from_array(convert_to_uint8(stack.orientation.orient_array(image))), 0)
    _, fidelity = create_synthetic_sample(
        SliceImage.from_stack(stack, slice_index), kind, level, model.card.quality or QualitySettings()
    )
    return DistortionPreview(image, fidelity.psnr_db, fidelity.ssim, fidelity.label, quality)


def write_distorted_slice(stack: Stack, slice_index: int, kind: str, level: float, output_path: Path) -> None:
    """Save the distorted slice as an 8-bit image in display orientation."""
    if not 0 <= slice_index < len(stack):
        raise TomoLensError(f"There is no slice {slice_index}: the image has slices 0 to {len(stack) - 1}.")
    require_non_input_path(output_path, (stack.info.path, *stack.info.files))
    image = apply_distortion(redact_annotations(stack).display(slice_index), kind, level)
    save_raster_image(Image.fromarray(convert_to_uint8(image)), output_path)
