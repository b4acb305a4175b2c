"""Frame sources, and the bounded cache of decoded frames that all stacks share."""

import hashlib
import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from tomolens.core.greyscale import Greyscale, Window

MAX_CACHE_BYTES = 1536 * 1024**2  # allocator overhead may add 50%, and the documented limit is 3 GB


class FrameSource(ABC):
    """The frames of one stack. A source must be thread-safe and keep no file open."""

    shape: tuple[int, int, int]
    dtype: np.dtype

    @abstractmethod
    def read_frame(self, index: int) -> np.ndarray:
        """Decode one frame to its stored values, or raise `ImageError`."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Hash the encoded image. Moving its files keeps the hash; re-encoding or adding slices does not."""

    def get_frame_key(self, index: int) -> str:
        """Return the frame's identifier in its format, without reading a file. It need not be unique."""
        return str(index)

    def get_image_key(self) -> str:
        """Return an identifier that re-encoded copies share, or "". Other images may share it too."""
        return ""

    def get_greyscale(self, index: int) -> Greyscale:
        """Return a frame's display transform. By default, only uint8 has a window: its full range."""
        return Greyscale((Window.from_limits(0, 255, "Full range"),) if self.dtype == np.uint8 else ())


class ArraySource(FrameSource):
    """The frames of a 2-D or 3-D array, which may be lazy."""

    def __init__(self, array: Any) -> None:
        self._array = array if array.ndim == 3 else array[np.newaxis]
        self.shape = tuple(self._array.shape)
        self.dtype = np.dtype(array.dtype)

    def read_frame(self, index: int) -> np.ndarray:
        return np.array(self._array[index])

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.shape).encode())
        for index in range(self.shape[0]):
            digest.update(self.read_frame(index).tobytes())
        return digest.hexdigest()


class _FrameCache(LRUCache):
    max_bytes = MAX_CACHE_BYTES

    def __setitem__(self, key: Any, frame: np.ndarray) -> None:
        super().__setitem__(key, frame)
        while self.currsize > self.max_bytes:
            self.popitem()


_frame_cache = _FrameCache(MAX_CACHE_BYTES, getsizeof=lambda frame: frame.nbytes)
_cache_condition = threading.Condition()


# With a condition, a second caller waits for a frame that is being decoded instead of decoding it again.
@cached(_frame_cache, key=lambda source, index: (source, index), condition=_cache_condition)
def get_decoded_frame(source: FrameSource, index: int) -> np.ndarray:
    frame = source.read_frame(index)
    frame.flags.writeable = False
    return frame


def limit_frame_cache(max_bytes: int) -> None:
    """Reduce the cache limit below `MAX_CACHE_BYTES`, for example in a process that only scores."""
    with _cache_condition:
        _frame_cache.max_bytes = max_bytes


def is_frame_cached(source: FrameSource, index: int) -> bool:
    with _cache_condition:
        return (source, index) in _frame_cache
