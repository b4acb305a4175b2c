"""Interpreter settings that keep the window responsive.

They apply to the whole process, so only the `view` and `demo` commands, which own theirs, use them.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Each OpenGL call releases the GIL. Beside a busy thread, a frame's hundreds of them would each wait
# Python's default 5 ms to acquire it again.
_SWITCH_INTERVAL_S = 1e-4


@contextmanager
def prioritize_gui_thread() -> Iterator[None]:
    """Shorten the thread switch interval, and exclude existing objects from garbage collection."""
    previous_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()  # a full collection takes over 100 ms to traverse napari's own objects
    try:
        yield
    finally:
        sys.setswitchinterval(previous_interval_s)
        gc.unfreeze()
