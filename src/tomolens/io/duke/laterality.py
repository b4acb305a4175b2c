"""Duke's tables refer to a volume that is rotated so that the chest wall is on the side of its view."""

import threading
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import cached

from tomolens.core.errors import ImageError
from tomolens.core.orientation import IDENTITY_ORIENTATION, ROTATE_180, Orientation
from tomolens.core.stack import Stack
from tomolens.core.stack_info import Side

_SAMPLED_FRAME_COUNT = 5


@cached(WeakKeyDictionary(), key=lambda stack: stack.source, lock=threading.Lock())
def detect_chest_wall_side(stack: Stack) -> Side | None:
    """Return the brighter edge of the stored frames, or None if they are equal. Raises `ImageError`."""
    # The middle frame is displayed first, so it is already decoded. Others replace a corrupt or blank one.
    sampled_indices = np.linspace(0, len(stack) - 1, _SAMPLED_FRAME_COUNT).astype(int).tolist()
    for index in dict.fromkeys([len(stack) // 2, *sampled_indices]):
        with suppress(ImageError):
            left_sum, right_sum = stack[index][:, [0, -1]].sum(axis=0).tolist()
            if left_sum != right_sum:
                return "r" if right_sum > left_sum else "l"
    stack[len(stack) // 2]  # raises the cause if the volume is unreadable
    return None


def compute_duke_orientation(stack: Stack) -> Orientation:
    """Ignore the orientation attributes. Without a side or a chest wall, the frames are not rotated."""
    return (
        ROTATE_180
        if stack.info.side and detect_chest_wall_side(stack) not in (None, stack.info.side)
        else IDENTITY_ORIENTATION
    )
