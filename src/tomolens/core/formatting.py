"""Display text for views, sizes and results, shared by the viewer and the reports."""

import numpy as np

from tomolens.core.finding import Finding
from tomolens.core.lesion import Lesion
from tomolens.core.measurement import measure_axes
from tomolens.core.spacing import PixelSpacing
from tomolens.core.stack import Stack

RESEARCH_USE_NOTICE = "Research use only. Not for diagnosis."
UNRECOGNIZED_RESULT = "no verdict: check box"
UNCORRECTED_NOTE = (
    "An uncorrected length is measured at the detector, because the header gives no magnification. "
    "The true length is smaller."
)

_UNIT_SPACING = PixelSpacing(1.0, 1.0)


def format_result(finding: Finding) -> str:
    """Return text such as "malignant 0.83", or an empty string if there is no result yet."""
    if finding.score and not finding.score.is_lesion_recognized:
        return UNRECOGNIZED_RESULT
    if finding.score:
        return f"{finding.verdict} {finding.score.malignancy:.2f}"
    return finding.verdict or ("not scored" if finding.problem else "")


def format_view(stack: Stack) -> str:
    info = stack.info
    if info.view:
        return info.view.upper()
    if info.side:
        return f"{info.side.upper()}, view unknown"
    return f"{info.projection.upper()}, side unknown" if info.projection else "View unknown"


def format_slice(stack: Stack, index: int) -> str:
    """Format the zero-based `index` as the one-based slice number that readers use."""
    return f"Slice {index + 1} of {len(stack)}"


def format_lesion_size(stack: Stack, lesion: Lesion) -> str:
    """Format the outline's long and short axes, or else the box's sides, with a label that says which."""
    spacing = stack.get_pixel_spacing(lesion.slice)
    scale = spacing or _UNIT_SPACING
    if axes := measure_axes(lesion, scale):
        return f"outline {_format_lengths([axes.long, axes.short], spacing)}"
    sides = sorted([lesion.height * scale.row_mm, lesion.width * scale.column_mm], reverse=True)
    return f"box {_format_lengths(sides, spacing)}"


def format_length(stack: Stack, endpoints: np.ndarray, slice_index: int) -> str:
    """Format the distance between two stored (row, column) points on one slice."""
    spacing = stack.get_pixel_spacing(slice_index)
    offset = (endpoints[1] - endpoints[0]) * (spacing or _UNIT_SPACING)[:2]
    return _format_lengths([np.hypot(*offset)], spacing)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_lengths(lengths: list[float], spacing: PixelSpacing | None) -> str:
    numbers = " \N{MULTIPLICATION SIGN} ".join(f"{length:.{1 if spacing else 0}f}" for length in lengths)
    if not spacing:
        return f"{numbers} px"
    return f"{numbers} mm (uncorrected)" if spacing.uncorrected else f"{numbers} mm"
