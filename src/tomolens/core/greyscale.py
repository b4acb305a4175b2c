"""The DICOM greyscale pipeline: padding, rescale, window or lookup table, and inversion."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

_BAND_PIXELS = 2**16


@dataclass(frozen=True)
class Window:
    """A VOI window as DICOM PS3.3 C.11.2.1.2 defines it, in rescaled values."""

    centre: float
    width: float
    function: Literal["LINEAR", "LINEAR_EXACT", "SIGMOID"] = "LINEAR"
    name: str = ""

    @classmethod
    def from_limits(cls, low: float, high: float, name: str = "") -> "Window":
        """Return the window that maps `low` to black and `high` to white."""
        return cls((low + high) / 2, high - low, "LINEAR_EXACT", name)

    @property
    def limits(self) -> tuple[float, float]:
        """The values that a linear window maps to black and to white."""
        low = self.centre - self.width / 2
        return low, low + self.width - (self.function == "LINEAR")

    def apply(self, values: np.ndarray) -> np.ndarray:
        low, high = self.limits
        if high <= low:
            return values > low
        if self.function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (values - self.centre) / self.width)
        return np.clip((values - low) / (high - low), 0, 1)


@dataclass(frozen=True, eq=False)
class LookupTable:
    """A DICOM LUT that starts at `first_input_value`. The entries of a VOI LUT range from 0 to 1."""

    first_input_value: int
    entries: np.ndarray
    name: str = ""

    def apply(self, values: np.ndarray) -> np.ndarray:
        index = np.clip(np.rint(values) - self.first_input_value, 0, len(self.entries) - 1)
        return self.entries[index.astype(np.intp)]


VoiTransform = Window | LookupTable


@dataclass(frozen=True)
class Greyscale:
    """The display transform of one frame, as its file specifies it.

    Attributes
    ----------
    windows
        The file's windows and VOI LUTs. The first is the default.
    padding
        The lowest and highest stored value that counts as padding.
    modality_table
        A modality LUT, which replaces `slope` and `intercept`.
    inverted
        Whether low values are displayed bright.
    """

    windows: tuple[VoiTransform, ...] = ()
    slope: float = 1.0
    intercept: float = 0.0
    modality_table: LookupTable | None = None
    padding: tuple[float, float] | None = None
    inverted: bool = False

    def is_padding(self, stored: np.ndarray) -> np.ndarray:
        if self.padding is None:
            return ~np.isfinite(stored)
        return ~np.isfinite(stored) | ((stored >= self.padding[0]) & (stored <= self.padding[1]))

    def rescale(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(np.result_type(stored.dtype, np.float32))
        if self.modality_table:
            return self.modality_table.apply(values)
        with np.errstate(all="ignore"):
            return values * self.slope + self.intercept

    def render(
        self, stored: np.ndarray, window: VoiTransform | None = None, dtype: type = np.float32
    ) -> np.ndarray:
        """Apply `window`, by default the first. Return float32 in [0, 1] or uint8, with tissue bright."""
        window = window or self.windows[0]
        if stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2 and stored.dtype.isnative:
            # Rendering each possible value once is several times faster than rendering each pixel.
            table = _build_render_table(self, window, stored.dtype, dtype)
            return _apply_lookup_table(table, stored.view(f"u{stored.dtype.itemsize}"))
        return _render_values(self, window, stored, dtype)


def _render_values(
    greyscale: Greyscale, window: VoiTransform, stored: np.ndarray, output_dtype: type
) -> np.ndarray:
    padding = greyscale.is_padding(stored)
    with np.errstate(all="ignore"):  # a damaged header may hold any number
        rendered = np.nan_to_num(
            window.apply(greyscale.rescale(np.where(padding, 0, stored))).astype(np.float32)
        )
    rendered = np.where(padding, np.float32(0), 1 - rendered if greyscale.inverted else rendered)
    return (rendered * 255 + 0.5).astype(np.uint8, order="C") if output_dtype is np.uint8 else rendered


@lru_cache(maxsize=32)
def _build_render_table(
    greyscale: Greyscale, window: VoiTransform, dtype: np.dtype, output_dtype: type
) -> np.ndarray:
    all_values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    return _render_values(greyscale, window, all_values, output_dtype)


def _apply_lookup_table(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Compute `table[indices]` in half the time, in cache-sized bands and without bounds checks."""
    rendered = np.empty(indices.shape, table.dtype)
    band_height = max(1, _BAND_PIXELS * len(indices) // max(indices.size, 1))
    for top in range(0, len(indices), band_height):
        table.take(indices[top : top + band_height], out=rendered[top : top + band_height], mode="wrap")
    return rendered
