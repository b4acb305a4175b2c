"""The synthetic distortions that TomoQA is trained on and that the viewer previews.

Each function takes float32 pixels in [0, 1] of shape (..., rows, columns).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from tomolens.core.errors import TomoLensError


@dataclass(frozen=True)
class Distortion:
    """One kind of distortion, with the levels used in training and the range of valid levels."""

    label: str
    mildest_level: float
    strongest_level: float
    level_step: float
    valid_range: tuple[float, float]
    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


def _apply_blur(pixels: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    return ndimage.uniform_filter(pixels, round(size), axes=(-2, -1))


def _apply_motion_blur(pixels: np.ndarray, length: float, rng: np.random.Generator) -> np.ndarray:
    return ndimage.uniform_filter1d(pixels, round(length), axis=int(rng.choice([-2, -1])))


def _apply_gamma(pixels: np.ndarray, gamma: float, rng: np.random.Generator) -> np.ndarray:
    return pixels ** np.float32(gamma)


def _add_speckle(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    return pixels * (1 + np.float32(deviation) * rng.standard_normal(pixels.shape, dtype=np.float32))


def _add_quantum_noise(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    # Quantum noise grows with the square root of the signal; `deviation` applies at a signal of 1.
    return pixels + np.float32(deviation) * np.sqrt(pixels) * rng.standard_normal(pixels.shape, np.float32)


def _add_dead_pixels(pixels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    samples = rng.random(pixels.shape, dtype=np.float32)
    return np.where((samples < fraction) & (pixels > 0), samples < fraction / 2, pixels)


DISTORTIONS = {
    "blur": Distortion("Blur (kernel, px)", 3, 23, 2, (1, 201), _apply_blur),
    "gamma": Distortion("Gamma", 0.95, 0.55, 0.05, (0.05, 20), _apply_gamma),
    "speckle": Distortion("Speckle (deviation)", 0.02, 0.24, 0.02, (0, 2), _add_speckle),
    "motion": Distortion("Motion blur (px)", 3, 23, 2, (1, 201), _apply_motion_blur),
    "darken": Distortion("Darkening (gamma)", 1.1, 1.8, 0.1, (1, 20), _apply_gamma),
    "low-dose": Distortion("Low-dose noise (deviation)", 0.01, 0.12, 0.01, (0, 2), _add_quantum_noise),
    "pixels": Distortion("Bright and dark pixels (fraction)", 0.002, 0.03, 0.002, (0, 1), _add_dead_pixels),
}


def apply_distortion(pixels: np.ndarray, kind: str, level: float, seed: int = 0) -> np.ndarray:
    """Return distorted float32 `pixels` in [0, 1]. The same `seed` gives the same noise."""
    if kind not in DISTORTIONS:
        raise TomoLensError(f"Unknown distortion kind {kind!r}. Choose one of {', '.join(DISTORTIONS)}.")
    low, high = DISTORTIONS[kind].valid_range
    if not low <= level <= high:
        raise TomoLensError(f"The level of {kind} must be from {low:g} to {high:g}, not {level:g}.")
    return np.clip(DISTORTIONS[kind].apply(pixels, level, np.random.default_rng(seed)), 0, 1)
