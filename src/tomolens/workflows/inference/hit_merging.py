"""Merging of the detector's hits on successive slices into one candidate per lesion."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tomolens.core.lesion import Lesion, compute_box_iou

Hit = tuple[Lesion, float]
"""A box on one slice, and its detector score."""

_MIN_MERGE_IOU = 0.2
_MIN_EXTENT_SCORE_RATIO = 0.5  # relative to the best hit
_MAX_MISS_COUNT = 1
_MAX_TAIL_SCORE_RATIO = 1.5  # relative to the lowest score after the best hit


@dataclass(frozen=True)
class Candidate:
    """A possible lesion, boxed on the slice with the highest detector `score`.

    `first_slice` and `last_slice` are the outermost searched slices that reach half of that score.
    """

    lesion: Lesion
    score: float
    first_slice: int
    last_slice: int


def is_overlapping(first: Lesion, second: Lesion) -> bool:
    """Return whether two boxes overlap enough, ignoring their slices, to show the same lesion."""
    return compute_box_iou(first, second) > _MIN_MERGE_IOU


@dataclass(eq=False)
class _Track:
    """The hits of one lesion. A final track only absorbs the lesion's out-of-focus tail."""

    lesion: Lesion
    score: float
    hits: list[Hit] = field(default_factory=list)
    miss_count: int = 0
    tail_score: float = 1.0

    @property
    def is_final(self) -> bool:
        return self.miss_count > _MAX_MISS_COUNT

    def accepts_hit(self, lesion: Lesion, score: float) -> bool:
        is_new_peak = self.is_final and score > _MAX_TAIL_SCORE_RATIO * self.tail_score
        return not is_new_peak and is_overlapping(self.lesion, lesion)

    def record_slice(self, hit: Hit | None) -> None:
        if hit and not self.is_final and hit[1] >= _MIN_EXTENT_SCORE_RATIO * self.score:
            self.hits.append(hit)
            self.miss_count, self.tail_score = 0, 1.0
            if hit[1] > self.score:
                self.lesion, self.score = hit
        else:
            self.miss_count += 1
            self.tail_score = min(self.tail_score, hit[1]) if hit else self.tail_score

    def build_candidate(self) -> Candidate:
        indices = [box.slice for box, score in self.hits if score >= _MIN_EXTENT_SCORE_RATIO * self.score]
        return Candidate(self.lesion, self.score, indices[0], indices[-1])


def merge_hits(hits_by_slice: Iterable[list[Hit]]) -> Iterator[Candidate]:
    """Yield each candidate as soon as no later slice can change it.

    `hits_by_slice` has the hits of each searched slice, in slice order. Hits on one slice are never merged.
    """
    tracks: list[_Track] = []
    for hits in hits_by_slice:
        tracks.sort(key=lambda track: -track.score)
        assigned_hits: dict[_Track, Hit] = {}
        for hit in sorted(hits, key=lambda hit: -hit[1]):
            matches = (track for track in tracks if track not in assigned_hits and track.accepts_hit(*hit))
            if not (match := next(matches, None)):
                tracks.append(match := _Track(*hit))
            assigned_hits[match] = hit
        for track in tracks:
            was_final = track.is_final
            track.record_slice(assigned_hits.get(track))
            if track.is_final and not was_final:
                yield track.build_candidate()
        tracks = [track for track in tracks if not track.is_final or track in assigned_hits]
    yield from (track.build_candidate() for track in tracks if not track.is_final)
