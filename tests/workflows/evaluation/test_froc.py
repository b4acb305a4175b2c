"""FROC by the rules of the DBTex challenge."""

import numpy as np
import pytest

from tomolens import Lesion, Stack
from tomolens.workflows.evaluation.froc import MatchedImage, compute_sensitivities, is_hit, match_marks

VOLUME = Stack.from_array(np.broadcast_to(np.uint8(0), (60, 2457, 1890)))


def make_box(x, y, side=20, slice_index=30):
    return Lesion(slice_index, x - side / 2, y - side / 2, side, side)


@pytest.mark.parametrize(
    ("lesion_side", "distance", "slice_index", "expected"),
    [
        (40, 99, 30, True),
        (40, 101, 30, False),
        (400, 282, 30, True),
        (400, 284, 30, False),
        (40, 0, 45, True),
        (40, 0, 46, False),
    ],
)
def test_hit_limits(lesion_side, distance, slice_index, expected):
    mark = make_box(800 + distance, 800, slice_index=slice_index)
    assert is_hit(VOLUME, mark, make_box(800, 800, lesion_side)) is expected


def test_second_hit_is_no_false_mark_and_one_mark_finds_one_lesion():
    lesions = [make_box(800, 800), make_box(880, 800)]
    marks = [(make_box(810, 800), 0.9), (make_box(790, 800), 0.7), (make_box(200, 200), 0.8)]

    matched = match_marks(VOLUME, "P1", lesions, marks)

    assert matched.lesion_scores.tolist() == [0.9, -np.inf]
    assert matched.false_mark_scores.tolist() == [0.8]


@pytest.mark.parametrize("seed", range(10))
def test_sensitivities_equal_a_sweep_over_thresholds(seed):
    rng, rates = np.random.default_rng(seed), (0, 0.5, 1, 4)
    images = [
        MatchedImage(
            f"P{index // 2}",
            rng.choice([-np.inf, *np.linspace(0, 1, 11)], rng.integers(1, 3)),
            rng.choice(np.linspace(0, 1, 11), rng.integers(4)),
        )
        for index in range(12)
    ]
    lesion_scores = np.concatenate([image.lesion_scores for image in images])
    false_scores = np.concatenate([image.false_mark_scores for image in images])
    expected = [
        max(
            (lesion_scores >= threshold).mean()
            for threshold in [*np.linspace(0, 1, 11), 2]
            if (false_scores >= threshold).sum() <= rate * len(images)
        )
        for rate in rates
    ]

    np.testing.assert_allclose(compute_sensitivities(images, rates)[:, 0], expected, rtol=1e-6)
