"""Rejection of boxes whose size indicates that a table's columns or coordinates were misread."""

from tomolens.core.errors import LesionError
from tomolens.core.lesion import Lesion

MIN_INSIDE_FRACTION = 0.5
MAX_IMAGE_FRACTION = 0.8


def clip_box(lesion: Lesion, shape: tuple[int, int, int], *, allow_whole_image: bool = False) -> Lesion:
    """Return the part of `lesion` inside a stack of `shape`, or raise `LesionError` if it is implausible."""
    clipped = lesion.clip_to_shape(shape)
    _, row_count, column_count = shape
    box_text, image_text = f"{lesion.width:g} x {lesion.height:g} box", f"{column_count} x {row_count} image"
    is_image_sized = lesion.width * lesion.height >= MAX_IMAGE_FRACTION * row_count * column_count
    if is_image_sized and not (allow_whole_image and clipped == lesion):
        raise LesionError(
            f"The {box_text} is nearly the size of the {image_text}, or larger. "
            "Check that width and height are the lesion's, not the image's."
        )
    inside_fraction = clipped.width / lesion.width * clipped.height / lesion.height
    if inside_fraction < MIN_INSIDE_FRACTION:
        raise LesionError(
            f"Only {inside_fraction:.0%} of the {box_text} at x={lesion.x:g}, y={lesion.y:g} lies inside "
            f"the {image_text}. Check that the coordinates are this image's stored pixels."
        )
    return clipped
