"""The in-plane pixel spacing of one frame."""

from typing import NamedTuple


class PixelSpacing(NamedTuple):
    """Millimetres between rows and between columns.

    `uncorrected` is True if the values apply to the detector plane, so that lengths are overestimated by
    an unknown geometric magnification.
    """

    row_mm: float
    column_mm: float
    uncorrected: bool = False
