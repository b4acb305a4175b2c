"""TomoQA's synthetic samples: patches of a distorted slice, with a full-reference quality label."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from skimage.metrics import structural_similarity

from tomolens.imaging.distortions import DISTORTIONS, apply_distortion
from tomolens.imaging.patches import convert_to_uint8, extract_breast_patches
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.settings import QualitySettings

CLEAN = "clean"

_MARGIN_PX = 12  # half of the widest blur that is trained on
# The paper's logistic saturates above 20 dB. These constants spread its distortions over 0 to 1.
_PSNR_CENTRE_DB = 26.0
_PSNR_SCALE_DB = 5.0


@dataclass(frozen=True)
class Fidelity:
    """The similarity of a distorted slice to its original; `label` is the paper's Qs."""

    psnr_db: float
    ssim: float
    label: float


def create_synthetic_sample(
    slice_image: SliceImage, kind: str, level: float, settings: QualitySettings, seed: int = 0
) -> tuple[np.ndarray, Fidelity]:
    """Return the uint8 patches of `slice_image` under one distortion, and their label."""
    slice_image = slice_image.displayed
    margin = max(_MARGIN_PX, round(level) // 2)
    inner = np.s_[:, margin:-margin, margin:-margin]
    clean = extract_breast_patches(slice_image, settings.patches, settings.patch_px, margin)
    distorted = clean if kind == CLEAN else apply_distortion(clean, kind, level, seed)
    if settings.recipe == "paper" and kind != CLEAN:
        fidelity = compute_fidelity(
            slice_image.pixels, apply_distortion(slice_image.pixels, kind, level, seed), paper=True
        )
    else:
        fidelity = compute_fidelity(clean[inner], distorted[inner])
    return convert_to_uint8(distorted[inner]), fidelity


def compute_fidelity(clean: np.ndarray, distorted: np.ndarray, *, paper: bool = False) -> Fidelity:
    """Evaluate equations 7 to 10 over one image or a stack of patches, with values from 0 to 1."""
    squared_error = float(np.mean(np.square(clean - distorted)))
    if squared_error == 0:
        return Fidelity(np.inf, 1.0, 1.0)
    psnr = -10 * float(np.log10(squared_error))
    # Tissue spans about a third of the range, so SSIM constants for the full range would hide a blur.
    contrast = 1 if paper else max(float(np.ptp(np.percentile(clean, [1, 99]))), 0.05)
    ssim = float(
        structural_similarity(
            clean, distorted, data_range=contrast, channel_axis=0 if clean.ndim == 3 else None
        )
    )
    psnr_score = float(expit(psnr if paper else (psnr - _PSNR_CENTRE_DB) / _PSNR_SCALE_DB))
    return Fidelity(psnr, ssim, 0.5 * psnr_score + 0.5 * ssim)


def sample_distortions(settings: QualitySettings, rng: np.random.Generator) -> list[tuple[str, float]]:
    """Return random (kind, level) pairs for one slice."""
    if settings.recipe == "paper":
        single_choices = [("blur", np.arange(13, 24, 2)), ("speckle", np.linspace(0.1, 0.2, 10))]
        choices = [*single_choices, *[("gamma", np.linspace(0.65, 0.9, 10))] * 2] * settings.copies
        return [(CLEAN, 0.0), *[(kind, float(rng.choice(levels))) for kind, levels in choices]]
    samples = [(CLEAN, 0.0)]
    for kind, distortion in DISTORTIONS.items():
        count = round(abs(distortion.strongest_level - distortion.mildest_level) / distortion.level_step) + 1
        levels = np.linspace(distortion.mildest_level, distortion.strongest_level, count).round(6)
        samples += [(kind, float(level)) for level in rng.choice(levels, settings.copies)]
    return samples
