"""The search of a volume: slice sampling, merging across slices, and slices that cannot be searched."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fake_detector import BlobDetector
from tomolens.core.errors import Cancelled, ImageError, LesionError
from tomolens.core.finding import Finding
from tomolens.core.frame_source import ArraySource
from tomolens.core.lesion import Lesion
from tomolens.core.score import Score
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageKind, RefusalCode, StackInfo
from tomolens.imaging.phantom import generate_phantom
from tomolens.workflows.inference.lesion_search import IncompleteSearchError, compute_case_score, search_stack

FRAME = generate_phantom((1, 64, 48)).volume


def build_volume(slice_count):
    return np.repeat(FRAME, slice_count, axis=0)


@dataclass(frozen=True)
class SimulatedLesion:
    """Its score is a Gaussian over the slices, and its box alternates between two positions."""

    x: int
    center: int
    score: float = 0.9
    sigma: float = 3.0

    def get_hit(self, index):
        score = self.score * math.exp(-0.5 * ((index - self.center) / self.sigma) ** 2)
        return Lesion(index, self.x + index % 2, 20, 10, 10), score


class SimulatedDetector:
    def __init__(self, *lesions, missed_indices=()):
        self.lesions, self.missed_indices, self.searched_indices = lesions, missed_indices, []

    def detect_on_slice(self, stack, index):
        self.searched_indices.append(index)
        best_hits = {}
        for box, score in sorted((lesion.get_hit(index) for lesion in self.lesions), key=lambda hit: hit[1]):
            best_hits[box] = score  # suppresses the weaker of two equal boxes
        is_missed = index in self.missed_indices
        return [hit for hit in best_hits.items() if hit[1] > 1e-4 and not is_missed]


class DamagedSource(ArraySource):
    def __init__(self, array, damaged_index):
        super().__init__(array)
        self.damaged_index = damaged_index

    def read_frame(self, index):
        if index == self.damaged_index:
            raise ImageError("The frame is corrupt.")
        return super().read_frame(index)


def list_best_hits(candidates):
    return sorted(
        ((item.lesion, item.score) for item in candidates), key=lambda hit: (hit[0].x, hit[0].slice)
    )


@pytest.mark.parametrize("seed", range(3))
def test_each_phantom_mass_gives_one_candidate_near_its_slice(seed):
    phantom = generate_phantom((24, 192, 150), seed=seed)
    candidates = list(search_stack(BlobDetector(), Stack.from_array(phantom.volume), 0.75))
    candidates.sort(key=lambda candidate: candidate.lesion.y)
    for candidate, mass in zip(candidates, (phantom.smooth, phantom.spiculated), strict=True):
        assert candidate.lesion.corners.mean(0) == pytest.approx(mass.corners.mean(0), abs=4)
        assert abs(candidate.lesion.slice - mass.slice) <= 1
        assert candidate.first_slice < mass.slice < candidate.last_slice


@given(st.data(), st.integers(1, 60), st.sampled_from([0, 0.1, 0.5]), st.sampled_from([None, 0.5, 1.0, 5.0]))
def test_each_lesion_is_reported_once_on_its_best_slice(data, slice_count, threshold, spacing_mm):
    profiles = st.tuples(st.integers(0, slice_count - 1), st.floats(0.05, 1), st.floats(2, 8))
    lesions = [
        SimulatedLesion(12 * index, *profile)
        for index, profile in enumerate(data.draw(st.lists(profiles, max_size=4)))
    ]
    stack = Stack.from_array(build_volume(slice_count), StackInfo(spacing_mm=(spacing_mm, None, None)))
    detector = SimulatedDetector(*lesions)

    candidates = list(search_stack(detector, stack, threshold))

    expected = [lesion.get_hit(lesion.center) for lesion in lesions if lesion.score >= threshold]
    assert list_best_hits(candidates) == expected
    assert all(item.first_slice <= item.lesion.slice <= item.last_slice for item in candidates)
    assert len(set(detector.searched_indices)) == len(detector.searched_indices)


@given(st.integers(0, 15), st.integers(20, 40), st.floats(0.5, 1), st.floats(0.5, 1))
def test_lesions_at_one_position_and_different_depths_stay_separate(center, distance, score, other_score):
    lesions = SimulatedLesion(5, center, score), SimulatedLesion(5, center + distance, other_score)
    candidates = search_stack(SimulatedDetector(*lesions), Stack.from_array(build_volume(60)), 0.3)
    assert [candidate.lesion.slice for candidate in candidates] == [center, center + distance]


@pytest.mark.parametrize("missed_index", range(14, 27))
def test_a_miss_on_one_slice_does_not_split_a_lesion(missed_index):
    detector = SimulatedDetector(SimulatedLesion(5, 20, sigma=5), missed_indices=[missed_index])
    (candidate,) = search_stack(detector, Stack.from_array(build_volume(40)), 0.3)
    assert abs(candidate.lesion.slice - 20) <= 1


def test_a_candidate_is_yielded_before_the_search_ends_and_most_slices_are_skipped():
    detector = SimulatedDetector(SimulatedLesion(5, 10))
    candidates = search_stack(detector, Stack.from_array(build_volume(61)), 0.5)
    assert next(candidates).lesion.slice == 10
    assert max(detector.searched_indices) < 30
    assert list(candidates) == []
    assert set(detector.searched_indices) == {*range(0, 61, 3), 7, 8, 10, 11}


def test_every_slab_is_searched():
    detector = SimulatedDetector()
    list(search_stack(detector, Stack.from_array(build_volume(20), StackInfo(kind=ImageKind.SLABS)), 0.5))
    assert detector.searched_indices == list(range(20))


@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.parametrize("index", [9, 19, 21, 22])
def test_a_damaged_or_empty_slice_raises_after_the_candidates(index, is_empty):
    volume = build_volume(30)
    volume[index] = 0
    stack = Stack(ArraySource(volume) if is_empty else DamagedSource(volume, index))
    candidates = search_stack(SimulatedDetector(SimulatedLesion(5, 10), SimulatedLesion(25, 27)), stack, 0.5)
    assert [next(candidates).lesion.slice for _ in range(2)] == [10, 27]
    with pytest.raises(IncompleteSearchError, match=f"slice {index} "):
        next(candidates)


def test_empty_end_slices_cause_a_warning_and_an_empty_volume_an_error():
    volume, messages = build_volume(20), []
    volume[[0, 1, 19]] = 0
    assert (
        list(search_stack(SimulatedDetector(), Stack.from_array(volume), 0.5, on_message=messages.append))
        == []
    )
    assert ["0 to 1, 19" in message for message in messages] == [True]
    with pytest.raises(IncompleteSearchError):
        list(search_stack(SimulatedDetector(), Stack.from_array(0 * volume), 0.5))


def test_a_refused_image_is_not_searched():
    stack = Stack.from_array(FRAME, StackInfo(refusal_code=RefusalCode.PROJECTIONS))
    with pytest.raises(LesionError, match="projections"):
        next(search_stack(SimulatedDetector(), stack, 0.5))


def test_progress_is_monotonic_and_cancels_the_search():
    stack, counts = Stack.from_array(build_volume(30)), []
    list(
        search_stack(SimulatedDetector(), stack, 0.5, lambda stage, done, total: counts.append(done / total))
    )
    assert (counts, counts[-1]) == (sorted(counts), 1)

    def cancel_search(stage, done, total):
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        list(search_stack(detector := SimulatedDetector(), stack, 0.5, cancel_search))
    assert max(detector.searched_indices) < 10


def test_case_score_is_the_highest_malignancy_of_a_recognized_lesion():
    def build_finding(malignancy, is_recognized=True):
        score = Score(malignancy, "indeterminate", {}, {}, "fake", is_lesion_recognized=is_recognized)
        return Finding(Lesion(0, 0, 0, 9, 9), score=score)

    ignored = [build_finding(0.9, is_recognized=False), Finding(Lesion(0, 0, 0, 9, 9))]
    assert compute_case_score([build_finding(0.2), build_finding(0.6), *ignored]) == 0.6
    assert compute_case_score(ignored) is None
