"""A cache of each slice's detections, so that a repeated or resumed search does not run the network again."""

from cachetools import LRUCache

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.models.interfaces import LesionDetector

_MAX_CACHED_IMAGES = 16

_Detections = list[tuple[Lesion, float]]


class CachingDetector:
    """A `LesionDetector` for one thread. A change of an image's metadata invalidates its detections."""

    def __init__(self, detector: LesionDetector) -> None:
        self._detector = detector
        self._cache: LRUCache[str, tuple[StackInfo, dict[int, _Detections]]] = LRUCache(_MAX_CACHED_IMAGES)

    def detect_on_slice(self, stack: Stack, index: int) -> _Detections:
        entry = self._cache.get(stack.fingerprint)
        if entry is None or entry[0] != stack.info:
            entry = self._cache[stack.fingerprint] = stack.info, {}
        detections_by_slice = entry[1]
        if index not in detections_by_slice:
            detections_by_slice[index] = self._detector.detect_on_slice(stack, index)
        return detections_by_slice[index]

    def propose_box(self, stack: Stack, index: int, row: float, column: float) -> Lesion | None:
        return self._detector.propose_box(stack, index, row, column)
