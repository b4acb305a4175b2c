"""Removal of the pixels outside the breast, where burned-in annotations can identify the patient."""

import math

import numpy as np
from scipy import ndimage

from tomolens.core.frame_source import FrameSource
from tomolens.core.greyscale import Greyscale
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.outlines import get_outline_extent, rasterize_box
from tomolens.imaging.slice_image import SliceImage

_MAX_SAMPLED_SIDE_PX = 768
_MAX_STROKE_FRACTION = 1 / 40  # of the image's longer side


def redact_annotations(stack: Stack, *, if_undeclared: bool = False, lesion: Lesion | None = None) -> Stack:
    """Return the stack to export pixels from: black outside the breast if it has burned-in annotations.

    With `if_undeclared`, an image is also redacted unless its header states Burned In Annotation = NO.
    That precaution spares the box of `lesion`, since the breast mask can miss tissue in a cropped image.
    Frames are redacted when they are read, and `stack` itself is not modified.
    """
    declared = stack.info.burned_in_annotation
    if isinstance(stack.source, _RedactedSource) or not (if_undeclared if declared is None else declared):
        return stack
    return Stack(
        _RedactedSource(stack, None if declared else lesion), stack.info, lambda _: stack.orientation
    )


class _RedactedSource(FrameSource):
    def __init__(self, stack: Stack, spared_lesion: Lesion | None) -> None:
        self._stack, self._spared_lesion = stack, spared_lesion
        self.shape, self.dtype = stack.shape, stack.dtype

    def read_frame(self, index: int) -> np.ndarray:
        frame = self._stack[index]
        stride = math.ceil(max(frame.shape) / _MAX_SAMPLED_SIDE_PX)
        sampled = frame[::stride, ::stride]
        windowed = self.get_greyscale(index).render(sampled)
        # The opening erases strokes, so that text which touches the skin is not segmented as breast.
        kernel_px = math.ceil(max(windowed.shape) * _MAX_STROKE_FRACTION) | 1
        without_text = SliceImage(ndimage.grey_opening(windowed, size=kernel_px, mode="nearest"))
        rows, columns = ((np.arange(side) + 0.5) / stride for side in frame.shape)
        visible = without_text.sample_breast_mask(rows, columns)
        if self._spared_lesion and self._spared_lesion.slice == index:
            box = rasterize_box(self._spared_lesion.clip_to_shape(self.shape))
            visible[get_outline_extent(box)[1:]] = True
        return np.where(visible, frame, sampled.flat[windowed.argmin()])

    def get_greyscale(self, index: int) -> Greyscale:
        return self._stack.get_greyscale(index)

    def compute_fingerprint(self) -> str:
        return f"{self._stack.fingerprint}-redacted"
