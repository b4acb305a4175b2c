"""The display orientation: the right breast has its chest wall on the right, and the axilla is at the top."""

from tomolens.core.orientation import IDENTITY_ORIENTATION, Orientation
from tomolens.core.stack import Stack
from tomolens.io.dicom.geometry import Directions

_AXIAL_PROJECTIONS = {"cc", "xcc", "xccl", "xccm", "fb"}
_MIN_COSINE = 0.25


def compute_display_orientation(directions: Directions, stack: Stack) -> Orientation:
    along_row, down_column = directions
    if not stack.info.side or max(abs(along_row[1]), abs(down_column[1])) < _MIN_COSINE:
        return IDENTITY_ORIENTATION
    transpose = abs(down_column[1]) > abs(along_row[1])
    if transpose:
        along_row, down_column = down_column, along_row
    # For a right breast, posterior is to the right and medial (the patient's left) is at the bottom.
    sign = 1 if stack.info.side == "r" else -1
    left, _, superior = down_column
    is_vertical = abs(superior) >= _MIN_COSINE and not (
        stack.info.projection in _AXIAL_PROJECTIONS and abs(left) >= _MIN_COSINE
    )
    return Orientation(transpose, superior > 0 if is_vertical else sign * left < 0, sign * along_row[1] < 0)
