"""A synthetic breast phantom for the demo and the tests. It is not suitable for evaluating a model."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import fft

from tomolens.core.lesion import Lesion

_SLICES_PER_TEXTURE = 6
_SPICULE_COUNT = 17


@dataclass(frozen=True)
class Phantom:
    """A 10-bit (slices, rows, columns) `volume` for the window 512/512, with air at 0, and two masses."""

    volume: np.ndarray
    smooth: Lesion
    spiculated: Lesion


def generate_phantom(
    shape: tuple[int, int, int] = (24, 1228, 944), *, side: Literal["l", "r"] = "l", seed: int = 0
) -> Phantom:
    """Generate a craniocaudal view with a smooth and a spiculated mass, both on the middle slice."""
    slice_count, row_count, column_count = shape
    rng = np.random.default_rng(seed)
    row, column = (axis.astype(np.float32) + 0.5 for axis in np.ogrid[:row_count, :column_count])
    depth_in_breast = 1 - np.hypot((row / row_count - 0.5) / 0.45, column / column_count / 0.82)
    gland_density = np.clip(depth_in_breast * 3, 0, 1)
    background = (
        0.2 + 0.06 * gland_density + 0.25 * np.exp(-((depth_in_breast / 0.012) ** 2))
    )  # includes the skin
    textures = [
        _generate_texture(rng, row_count, column_count) for _ in range(slice_count // _SLICES_PER_TEXTURE + 2)
    ]

    radius, middle_index = 0.042 * min(row_count, column_count), slice_count // 2
    smooth = _build_box(middle_index, 0.34 * row_count, 0.4 * column_count, 1.3 * radius)
    spiculated = _build_box(middle_index, 0.64 * row_count, 0.34 * column_count, 1.9 * radius)
    masses = _render_smooth_mass(*_convert_to_polar(row, column, smooth), radius) + _render_spiculated_mass(
        *_convert_to_polar(row, column, spiculated), radius, rng
    )

    volume = np.zeros(shape, dtype=np.uint16)
    for index in range(slice_count):
        block, step = divmod(index, _SLICES_PER_TEXTURE)
        angle = np.float32(np.pi / 2 * step / _SLICES_PER_TEXTURE)
        texture = np.cos(angle) * textures[block] + np.sin(angle) * textures[block + 1]
        in_focus = np.float32(np.exp(-(((index - middle_index) / max(slice_count / 6, 1.5)) ** 2)))
        intensity = background + (0.025 + 0.02 * gland_density) * texture + 0.3 * in_focus * masses
        intensity += 0.012 * rng.standard_normal((row_count, column_count), dtype=np.float32)
        volume[index] = np.where(depth_in_breast > 0, np.clip(256 + 512 * intensity, 270, 1023), 0)
    if side == "l":
        return Phantom(volume, smooth, spiculated)
    mirrored = (replace(box, x=column_count - box.x - box.width) for box in (smooth, spiculated))
    return Phantom(np.ascontiguousarray(volume[..., ::-1]), *mirrored)


def _generate_texture(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return noise with a power-law spectrum, like that of breast tissue."""
    frequency = np.hypot(fft.fftfreq(row_count)[:, None], fft.rfftfreq(column_count)).astype(np.float32)
    spectrum = fft.rfft2(rng.standard_normal((row_count, column_count), dtype=np.float32))
    texture = fft.irfft2(spectrum / (frequency + 0.012) ** 1.5, (row_count, column_count))
    return (texture - texture.mean()) / texture.std()


def _build_box(index: int, row: float, column: float, half_side: float) -> Lesion:
    return Lesion(
        index,
        round(column - half_side),
        round(row - half_side),
        round(2 * half_side),
        round(2 * half_side),
        "mass",
    )


def _convert_to_polar(row: np.ndarray, column: np.ndarray, box: Lesion) -> tuple[np.ndarray, np.ndarray]:
    row_offset, column_offset = row - (box.y + box.height / 2), column - (box.x + box.width / 2)
    return np.hypot(row_offset, column_offset), np.arctan2(row_offset, column_offset)


def _render_smooth_mass(distance: np.ndarray, angle: np.ndarray, radius: float) -> np.ndarray:
    edge = radius * (1 + 0.1 * np.cos(2 * angle - 0.6))
    return 0.5 - 0.5 * np.tanh((distance - edge) / (0.06 * radius))


def _render_spiculated_mass(
    distance: np.ndarray, angle: np.ndarray, radius: float, rng: np.random.Generator
) -> np.ndarray:
    edge = radius * (0.8 + 0.12 * np.sin(3 * angle) + 0.08 * np.cos(5 * angle + 1))
    mass = 0.5 - 0.5 * np.tanh((distance - edge) / (0.25 * radius))
    is_near = distance < 3.5 * radius
    distance, angle = distance[is_near], angle[is_near]
    for spicule_index in range(_SPICULE_COUNT):
        direction = 2 * np.pi * (spicule_index + rng.uniform(-0.4, 0.4)) / _SPICULE_COUNT
        taper = np.clip(1 - distance / (radius * rng.uniform(1.9, 3.2)), 0, 1)
        off_axis = distance * np.sin((angle - direction) / 2) * 2
        spicule = np.sqrt(taper) * np.exp(-((off_axis / (radius * (0.025 + 0.1 * taper))) ** 2))
        mass[is_near] = np.maximum(mass[is_near], 0.8 * spicule)
    return mass
