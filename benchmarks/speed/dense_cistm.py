"""CISTM on dense float32 tensors padded to the canvas: the baseline of `cistm.py`.

It is the same method, implemented directly but efficiently: BLAS reads each tensor in place, and the SVM is
given its kernel.
"""

import time
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.svm import SVC

from tomolens.models.cistm.estimators import PARAMETER_GRID
from tomolens.models.cistm.modes import pad_to_canvas

DecisionFunction = Callable[[np.ndarray], np.ndarray]


class DenseCistm:
    """`reading_s` is the time spent on the padded pixels, which grows with the number of lesions."""

    def __init__(self, collections: Sequence, labels: np.ndarray, canvas: tuple, round_count: int) -> None:
        self._tensors = [pad_to_canvas(array, canvas).astype(np.float32) for array in collections]
        self._labels, self._round_count, self.reading_s = labels, round_count, 0.0
        self._all_indices = np.arange(len(labels))
        splitter = StratifiedGroupKFold(3, shuffle=True, random_state=0)
        self._folds = list(splitter.split(labels, labels, self._all_indices))

    def fit(self) -> DecisionFunction:
        """Fit the three calibration machines, and then the machine for all lesions."""
        for train, test in self._folds:
            self._fit_machine(train, self._initialize_weights(train), 1.0, 1.0)(test)
        return self._fit_machine(self._all_indices, self._initialize_weights(self._all_indices), 1.0, 1.0)

    def search(self) -> np.ndarray:
        aucs = []
        for train, test in self._folds:
            initial_weights = self._initialize_weights(train)
            scores = (
                self._fit_machine(train, initial_weights, *pair)(test)
                for pair in product(PARAMETER_GRID, PARAMETER_GRID)
            )
            aucs.append([roc_auc_score(self._labels[test], pair_scores) for pair_scores in scores])
        return np.mean(aucs, axis=0).reshape(len(PARAMETER_GRID), len(PARAMETER_GRID))

    def _initialize_weights(self, indices: np.ndarray) -> list[np.ndarray]:
        start_time, labels = time.perf_counter(), self._labels[indices]
        sums = np.zeros((2, *self._tensors[0].shape), np.float32)
        for index, label in zip(indices, labels, strict=True):
            sums[label] += self._tensors[index]
        self.reading_s += time.perf_counter() - start_time
        difference = sums[1] / float(labels.sum()) - sums[0] / float((1 - labels).sum())
        weights = [np.square(difference).sum(axis=axis) for axis in (2, 1)]
        for free_mode in (0, 1) * 8:
            weights[free_mode] = _normalize(_contract_tensor(difference, weights, free_mode), axis=1)
        return [_normalize(array) for array in weights]

    def _fit_machine(
        self, indices: np.ndarray, initial_weights: list[np.ndarray], C: float, gamma: float
    ) -> DecisionFunction:
        weights = list(initial_weights)
        for free_mode in (0, 1) * self._round_count:
            features = self._compute_features(indices, weights, free_mode)
            mean, deviation = features.mean(axis=0), np.sqrt(features.var(axis=0).sum())
            points = (features - mean) / deviation
            products = points @ points.T
            lengths = products.diagonal()
            kernel = np.exp(gamma * (2 * products - lengths - lengths[:, None]))
            svm = SVC(C=C, kernel="precomputed", class_weight="balanced", tol=1e-5)
            svm.fit(kernel, self._labels[indices])
            vector = svm.dual_coef_[0].astype(np.float32) @ points[svm.support_]
            weights[free_mode] = _normalize(vector).reshape(weights[free_mode].shape)

        def compute_margins(test_indices: np.ndarray) -> np.ndarray:
            test_points = (self._compute_features(test_indices, weights, 1) - mean) / deviation
            return svm.decision_function(
                np.exp(-gamma * euclidean_distances(test_points, points, squared=True))
            )

        return compute_margins

    def _compute_features(self, indices: np.ndarray, weights: list[np.ndarray], free_mode: int) -> np.ndarray:
        start_time = time.perf_counter()
        features = np.array(
            [_contract_tensor(self._tensors[index], weights, free_mode).ravel() for index in indices]
        )
        self.reading_s += time.perf_counter() - start_time
        return features


def _contract_tensor(tensor: np.ndarray, weights: list[np.ndarray], free_mode: int) -> np.ndarray:
    return (weights[0][:, None] @ tensor)[:, 0] if free_mode else (tensor @ weights[1][..., None])[..., 0]


def _normalize(weights: np.ndarray, axis: int | None = None) -> np.ndarray:
    return weights / np.linalg.norm(weights, axis=axis, keepdims=True)
