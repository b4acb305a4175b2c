"""The alternating solver of the CISTM paper's Table 1, for any set of modes.

As written, that table diverges. Here each mode's weights are scaled to unit length and the projected
features to unit total variance, which also gives gamma the same meaning on any data.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from sklearn import config_context
from sklearn.svm import SVC

from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.cistm.contraction import CollectionBatch
from tomolens.models.cistm.machine import TensorMachine
from tomolens.models.cistm.modes import Mode, Weights
from tomolens.models.cistm.projections import Projections, ProjectionSet, crop_or_pad, select_projections

Item = TypeVar("Item")

_MAX_BATCH_BYTES = 2**28
_POWER_ITERATION_COUNT = 8
_COEFFICIENT_TOLERANCE = 1e-6  # for unit vectors; well below the SVM's tolerance


class Problem(NamedTuple):
    """One machine to fit, on the collections at `indices`."""

    indices: np.ndarray
    C: float
    gamma: float
    initial_weights: Weights


def initialize_from_class_means(
    data: CollectionBatch, modes: Sequence[Mode], is_positive: np.ndarray, index_sets: Sequence[np.ndarray]
) -> list[Weights]:
    """For each index set, return the rank-one approximation of the difference between the class means."""
    coefficients = np.zeros((len(index_sets), len(data)))
    for row, indices in zip(coefficients, index_sets, strict=True):
        positives, negatives = indices[is_positive[indices]], indices[~is_positive[indices]]
        row[positives], row[negatives] = 1 / len(positives), -1 / len(negatives)
    return [
        _approximate_rank_one(difference, modes) for difference in data.compute_weighted_sums(coefficients)
    ]


def initialize_randomly(data: CollectionBatch, modes: Sequence[Mode], rng: np.random.RandomState) -> Weights:
    return tuple(
        _normalize_weights(rng.standard_normal(mode.get_weight_shape(data.slice_count, data.canvas)))
        for mode in modes
    )


def iter_batches(items: Iterable[Item], item_bytes: int) -> Iterator[list[Item]]:
    """Yield `items` in the largest batches that fit in `_MAX_BATCH_BYTES`."""
    remaining = iter(items)
    while batch := list(islice(remaining, max(1, _MAX_BATCH_BYTES // item_bytes))):
        yield batch


def fit_machines(
    data: CollectionBatch,
    modes: Sequence[Mode],
    is_positive: np.ndarray,
    problems: Sequence[Problem],
    *,
    max_rounds: int,
    tolerance: float,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[tuple[int, TensorMachine]]:
    """Fit `problems` in lockstep, and yield the index and machine of each as it finishes.

    All share each pass over the pixels. Problems with the same `initial_weights` object, which must have the
    same `indices`, also share projections and distances for as long as their weights are equal.
    """
    weights = {index: problem.initial_weights for index, problem in enumerate(problems)}
    for round_number in range(1, max_rounds + 1):
        previous = dict(weights)
        for free_mode in range(len(modes)):
            for group, projections in _iter_projections(data, modes, weights, free_mode):
                progress("Fitting CISTM", round_number - 1, max_rounds)
                step = _SolverStep(
                    projections, problems[group[0]].indices, is_positive, weights[group[0]], free_mode
                )
                for index, svm in step.fit_svms({index: problems[index] for index in group}):
                    weights[index] = step.compute_weights(svm)
                    converged = _compute_weight_change(weights[index], previous[index]) < tolerance
                    if free_mode == len(modes) - 1 and (converged or round_number == max_rounds):
                        gamma = problems[index].gamma
                        yield (
                            index,
                            step.build_machine(svm, weights.pop(index), gamma, round_number, converged),
                        )


def _iter_projections(
    data: CollectionBatch, modes: Sequence[Mode], weights: dict[int, Weights], free_mode: int
) -> Iterator[tuple[list[int], Projections]]:
    """Yield the indices of each group of problems with identical weights, and the group's projections."""
    groups = defaultdict(list)
    for index, problem_weights in weights.items():
        groups[id(problem_weights)].append(index)
    for batch in iter_batches(groups.values(), data.estimate_projection_bytes()):
        yield from zip(
            batch, data.project(modes, [weights[group[0]] for group in batch], free_mode), strict=True
        )


class _SolverStep:
    """Steps 3 and 4 of Table 1, on the projections of the mode `free_mode`."""

    def __init__(
        self,
        projections: Projections,
        indices: np.ndarray,
        is_positive: np.ndarray,
        weights: Weights,
        free_mode: int,
    ) -> None:
        self._projections, self._weights, self._free_mode = projections, weights, free_mode
        self._points = ProjectionSet(projections, indices)
        self._is_positive = is_positive[self._points.indices]
        self._class_weights = len(indices) / (2 * np.bincount(self._is_positive))
        self._weight_cache: list[tuple[np.ndarray, Weights]] = []

    def fit_svms(self, problems: dict[int, Problem]) -> Iterator[tuple[int, SVC]]:
        order = sorted(problems, key=lambda index: (problems[index].gamma, problems[index].C))
        for gamma, group in groupby(order, key=lambda index: problems[index].gamma):
            kernel, svm = (self._points.distances * -gamma).exp_().cpu().double().numpy(), None
            for index in group:
                if svm is None or self._has_bounded_coefficient(
                    svm
                ):  # otherwise a larger C gives the same solution
                    svm = self._fit_svm(kernel, problems[index].C)
                yield index, svm

    def compute_weights(self, svm: SVC) -> Weights:
        """Return all modes' weights after this step. SVMs with equal coefficients get the same object."""
        coefficients = np.zeros(len(self._is_positive))
        coefficients[svm.support_] = svm.dual_coef_[0]
        coefficients = _normalize_weights(coefficients)
        for cached_coefficients, weights in self._weight_cache:
            if np.abs(coefficients - cached_coefficients).max() < _COEFFICIENT_TOLERANCE:
                return weights
        leading, (old, *trailing) = self._weights[: self._free_mode], self._weights[self._free_mode :]
        weights = (
            *leading,
            _normalize_weights(self._points.compute_weighted_sum(coefficients, old.shape[1])),
            *trailing,
        )
        self._weight_cache.append((coefficients, weights))
        return weights

    def build_machine(
        self, svm: SVC, weights: Weights, gamma: float, rounds: int, converged: bool
    ) -> TensorMachine:
        order = np.argsort(svm.support_)  # block order; the SVM sorts support vectors by class
        blocks = select_projections(self._projections, self._points.indices[svm.support_])
        support = (
            torch.cat([crop_or_pad(block.values, weights[-1].shape[1]) for block in blocks]).cpu().numpy()
        )
        coefficients, intercept = svm.dual_coef_[0, order], float(svm.intercept_[0])
        return TensorMachine(
            weights, support, coefficients, intercept, gamma / self._points.variance, rounds, converged
        )

    def _fit_svm(self, kernel: np.ndarray, C: float) -> SVC:
        # The tolerance is tighter than the default, because errors accumulate over rounds.
        svm = SVC(C=C, kernel="precomputed", class_weight=dict(enumerate(self._class_weights)), tol=1e-5)
        with config_context(assume_finite=True, skip_parameter_validation=True):  # a search fits thousands
            return svm.fit(kernel, self._is_positive)

    def _has_bounded_coefficient(self, svm: SVC) -> bool:
        bounds = svm.C * self._class_weights[self._is_positive[svm.support_].astype(int)]
        return bool((np.abs(svm.dual_coef_[0]) > 0.999 * bounds).any())


def _approximate_rank_one(difference: np.ndarray, modes: Sequence[Mode]) -> Weights:
    """Use power iteration, starting from each mode's marginal of the squared difference."""

    def project_sample(data: CollectionBatch, weights: Sequence[np.ndarray], free_mode: int) -> np.ndarray:
        [[block]] = data.project(modes, [tuple(weights)], free_mode)
        return block.values[0].numpy()

    difference = difference / (np.abs(difference).max() or 1)
    ones = [
        np.ones(mode.get_weight_shape(len(difference), difference.shape[1:]), np.float32) for mode in modes
    ]
    energy, signed = (CollectionBatch.from_arrays([array]) for array in (np.square(difference), difference))
    weights = [project_sample(energy, ones, free_mode) for free_mode in range(len(modes))]
    for free_mode in list(range(len(modes))) * _POWER_ITERATION_COUNT:
        # Normalized per slice, or the iteration would concentrate all weight on the strongest slice.
        weights[free_mode] = _normalize_weights(
            project_sample(signed, weights, free_mode), axis=None if modes[free_mode].axis is None else 1
        )
    return tuple(map(_normalize_weights, weights))


def _compute_weight_change(current: Weights, previous: Weights) -> float:
    """The convergence criterion of step 5, for unit vectors."""
    return abs(sum(float(np.vdot(new, old)) - 1 for new, old in zip(current, previous, strict=True)))


def _normalize_weights(weights: np.ndarray, axis: int | None = None) -> np.ndarray:
    length = np.linalg.norm(weights.astype(float), axis=axis, keepdims=True)
    return (weights / np.where(length > 0, length, 1)).astype(np.float32)
