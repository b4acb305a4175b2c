"""CISTM and KSTM as scikit-learn estimators."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import (
    assert_all_finite,
    check_consistent_length,
    check_random_state,
    check_scalar,
    column_or_1d,
)
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.backends.device import select_device
from tomolens.models.calibration import fit_platt_scaling
from tomolens.models.cistm import solver
from tomolens.models.cistm.contraction import CollectionBatch
from tomolens.models.cistm.machine import TensorMachine, compute_margins
from tomolens.models.cistm.modes import KSTM_VARIANTS, Mode, Weights, build_modes

Fold = tuple[np.ndarray, np.ndarray]
Result = TypeVar("Result")

PARAMETER_GRID = tuple(2.0**power for power in range(-4, 5))
_FOLD_COUNT = 3
_MIN_SLOPE = 1e-3  # uninformative margins give 0.5, and the ranking is never inverted


class SearchResult(NamedTuple):
    """The best `C` and `gamma`, and the mean `auc` over the folds with shape (C values, gamma values)."""

    C: float
    gamma: float
    auc: np.ndarray


class CISTM(ClassifierMixin, BaseEstimator):
    """A collection input based support tensor machine with an RBF kernel, for two classes.

    A sample is one (slices, height, width) array of any real dtype, or one with more axes. All have the
    same number of slices. Each is treated as centred on a sufficiently large canvas of zeros, but is
    neither padded nor converted. The classes have equal weight, also in the probabilities.

    Parameters
    ----------
    C
        The SVM's error penalty.
    gamma
        The RBF kernel's coefficient, for features of unit total variance.
    start
        "data" initializes from the difference between the class means; "random" follows the paper.
    n_starts
        The number of machines whose margins are averaged. All but the first are initialized randomly.
    max_rounds, tol
        The solver stops when the weights change by less than `tol` in a round, or after `max_rounds`.
    mirror
        Average each score over the collection's mirror images, which makes it invariant to flips.
    device
        Where the contractions and distances are computed, in float32: "cuda", "mps" or "cpu"; by default
        the first that is available. If a GPU runs out of memory, the CPU is used.
    random_state
        Seeds the random initializations and the calibration folds.

    Attributes
    ----------
    classes_
        The two labels, sorted.
    converged_, n_iter_
        Whether every machine converged, and the largest number of rounds.
    machines_
        The fitted machines. Their support vectors are projections of training samples.
    calibration_
        The slope and intercept that map the machines' mean margin to log-odds.
    """

    __metadata_request__fit: ClassVar = {"groups": True, "progress": UNUSED}

    def __init__(
        self,
        C: float = 1.0,
        gamma: float = 1.0,
        *,
        start: str = "data",
        n_starts: int = 1,
        max_rounds: int = 20,
        tol: float = 0.01,
        mirror: bool = False,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.C = C
        self.gamma = gamma
        self.start = start
        self.n_starts = n_starts
        self.max_rounds = max_rounds
        self.tol = tol
        self.mirror = mirror
        self.device = device
        self.random_state = random_state

    def get_modes(self, order: int) -> tuple[Mode, ...]:
        """Return the arrangement of the weights for slices with `order` axes."""
        return build_modes(order)

    def fit(
        self,
        X: Iterable[Any],
        y: ArrayLike,
        groups: ArrayLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Self:
        """Fit to the collections `X`, and calibrate on three folds that do not split any of `groups`."""
        data, classes, is_positive, folds = self._validate_inputs(X, y, groups)
        machines, held_out_margins = self._run_on_device(
            data, lambda batch: self._fit_machines(batch, is_positive, folds, progress)
        )
        self.classes_, self.machines_, self.calibration_ = (
            classes,
            machines,
            _calibrate_margins(held_out_margins, is_positive),
        )
        self.n_slices_, self.order_ = data.slice_count, len(data.canvas)
        return self

    def search(
        self,
        X: Iterable[Any],
        y: ArrayLike,
        groups: ArrayLike | None = None,
        progress: ProgressCallback = ignore_progress,
        *,
        grid: Sequence[float] = PARAMETER_GRID,
    ) -> SearchResult:
        """Select C and gamma from `grid` by the AUC on three folds that do not split any of `groups`.

        Every pair is fitted fully, as by `GridSearchCV`, but the pairs of a fold share their initialization,
        their passes over the pixels and all identical steps, and none is calibrated. `self` is not modified.
        """
        data, _, is_positive, folds = self._validate_inputs(X, y, groups)
        folds = [(train, test) for train, test in folds if len(set(is_positive[test])) == 2]
        if not folds:
            raise ValueError(
                "There are too few patients to search for C and gamma: no fold has both classes."
            )
        pairs = list(product(grid, grid))
        auc = self._run_on_device(
            data, lambda batch: self._compute_mean_aucs(batch, is_positive, folds, pairs, progress)
        )
        # Ties go to the pair nearest the grid's centre, which is the least likely to be due to noise.
        best = max(range(len(pairs)), key=lambda i: (auc[i].round(9), -np.abs(np.log(pairs[i])).sum()))
        return SearchResult(*pairs[best], auc.reshape(len(grid), len(grid)))

    def decision_function(self, X: Iterable[Any]) -> np.ndarray:
        """Return the log-odds of `classes_[1]`, with shape (collections,)."""
        check_is_fitted(self, "machines_")
        data = CollectionBatch.from_arrays(X)
        if (data.slice_count, len(data.canvas)) != (self.n_slices_, self.order_):
            raise ValueError(
                f"The collections in X have {data.slice_count} slices of {len(data.canvas)} axes; "
                f"the estimator was fitted to {self.n_slices_} slices of {self.order_}."
            )
        slope, intercept = self.calibration_
        return (
            slope
            * self._run_on_device(data, lambda batch: self._compute_margins(batch, self.machines_)).mean(0)
            + intercept
        )

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """Return (collections, 2) probabilities of `classes_`, for equal class priors."""
        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: Iterable[Any]) -> np.ndarray:
        """Return the more probable class of each collection."""
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    @property
    def converged_(self) -> bool:
        return all(machine.converged for machine in self.machines_)

    @property
    def n_iter_(self) -> int:
        return max(machine.rounds for machine in self.machines_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _validate_inputs(
        self, X: Iterable[Any], y: ArrayLike, groups: ArrayLike | None
    ) -> tuple[CollectionBatch, np.ndarray, np.ndarray, list[Fold]]:
        for name in ("C", "gamma", "tol"):
            check_scalar(getattr(self, name), name, Real, min_val=0, include_boundaries="neither")
        for name in ("n_starts", "max_rounds"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        if self.start not in ("data", "random"):
            raise ValueError(f"start must be 'data' or 'random', not {self.start!r}.")
        data = CollectionBatch.from_arrays(X)
        labels = column_or_1d(y)
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        patients = np.arange(len(data)) if groups is None else column_or_1d(groups)
        check_consistent_length(range(len(data)), codes, patients)
        if len(classes) != 2:
            raise ValueError(f"y must contain two classes, not {len(classes)}.")
        return data, classes, codes == 1, _split_folds(codes == 1, patients, self.random_state)

    def _run_on_device(self, data: CollectionBatch, operation: Callable[[CollectionBatch], Result]) -> Result:
        device = select_device(self.device)
        return device.run_with_fallback(lambda: operation(data.to(device.torch)))

    def _fit_machines(
        self,
        data: CollectionBatch,
        is_positive: np.ndarray,
        folds: Sequence[Fold],
        progress: ProgressCallback,
    ) -> tuple[list[TensorMachine], np.ndarray]:
        """Return the machines fitted to all the data, and each collection's out-of-fold margin."""
        index_sets = [np.arange(len(data)), *(train for train, _ in folds)]
        problems = [
            solver.Problem(indices, self.C, self.gamma, start)
            for indices, starts in zip(
                index_sets, self._build_initial_weights(data, is_positive, index_sets), strict=True
            )
            for start in starts
        ]
        machines, held_out_margins = {}, np.zeros(len(data))
        for index, machine in self._solve_problems(data, is_positive, problems, progress):
            if index < self.n_starts:
                machines[index] = machine
            else:
                _, test = folds[index // self.n_starts - 1]
                held_out_margins[test] += (
                    self._compute_margins(data.select(test), [machine])[0] / self.n_starts
                )
        return [machines[index] for index in range(self.n_starts)], held_out_margins

    def _compute_mean_aucs(
        self,
        data: CollectionBatch,
        is_positive: np.ndarray,
        folds: Sequence[Fold],
        pairs: Sequence[tuple[float, float]],
        progress: ProgressCallback,
    ) -> np.ndarray:
        aucs, completed_count = [], 0

        def report_progress(*_: object) -> None:
            progress("Searching for C and gamma", completed_count, len(folds) * len(pairs) * self.n_starts)

        for train, test in folds:
            train_data, test_data, indices = data.select(train), data.select(test), np.arange(len(train))
            [starts] = self._build_initial_weights(train_data, is_positive[train], [indices])
            problems = [solver.Problem(indices, C, gamma, start) for start in starts for C, gamma in pairs]
            scores = np.empty((len(problems), len(test)))
            support_bytes = 4 * len(train_data) * train_data.slice_count * max(train_data.canvas)
            for batch in solver.iter_batches(
                self._solve_problems(train_data, is_positive[train], problems, report_progress), support_bytes
            ):
                scores[[index for index, _ in batch]] = self._compute_margins(
                    test_data, [machine for _, machine in batch]
                )
                completed_count += len(batch)
            averaged = scores.reshape(self.n_starts, len(pairs), -1).mean(axis=0)
            aucs.append([roc_auc_score(is_positive[test], pair_scores) for pair_scores in averaged])
        return np.mean(aucs, axis=0)

    def _build_initial_weights(
        self, data: CollectionBatch, is_positive: np.ndarray, index_sets: Sequence[np.ndarray]
    ) -> list[list[Weights]]:
        modes = self.get_modes(len(data.canvas))
        starts: list[list[Weights]] = [[] for _ in index_sets]
        if self.start == "data":
            starts = [
                [start] for start in solver.initialize_from_class_means(data, modes, is_positive, index_sets)
            ]
        for set_starts in starts:
            rng = check_random_state(self.random_state)
            set_starts.extend(
                [solver.initialize_randomly(data, modes, rng) for _ in range(self.n_starts - len(set_starts))]
            )
        return starts

    def _solve_problems(
        self,
        data: CollectionBatch,
        is_positive: np.ndarray,
        problems: Sequence[solver.Problem],
        progress: ProgressCallback,
    ) -> Iterator[tuple[int, TensorMachine]]:
        modes = self.get_modes(len(data.canvas))
        return solver.fit_machines(
            data,
            modes,
            is_positive,
            problems,
            max_rounds=self.max_rounds,
            tolerance=self.tol,
            progress=progress,
        )

    def _compute_margins(self, data: CollectionBatch, machines: Sequence[TensorMachine]) -> np.ndarray:
        return compute_margins(data, self.get_modes(len(data.canvas)), machines, mirror=self.mirror)


class KSTM(CISTM):
    """A kernelled support tensor machine, which treats a collection as one tensor.

    Parameters
    ----------
    variant
        1 concatenates the slices horizontally, 2 vertically, and 3 stacks them along a third axis.
    C, gamma, start, n_starts, max_rounds, tol, mirror, device, random_state
        As for `CISTM`, whose input, methods and attributes it shares.
    """

    def __init__(
        self,
        variant: int = 3,
        C: float = 1.0,
        gamma: float = 1.0,
        *,
        start: str = "data",
        n_starts: int = 1,
        max_rounds: int = 20,
        tol: float = 0.01,
        mirror: bool = False,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            C,
            gamma,
            start=start,
            n_starts=n_starts,
            max_rounds=max_rounds,
            tol=tol,
            mirror=mirror,
            device=device,
            random_state=random_state,
        )
        self.variant = variant

    def get_modes(self, order: int) -> tuple[Mode, ...]:
        if self.variant not in KSTM_VARIANTS:
            raise ValueError(f"variant must be 1, 2 or 3, not {self.variant!r}.")
        return build_modes(order, self.variant)


def _split_folds(is_positive: np.ndarray, patients: np.ndarray, seed: Any) -> list[Fold]:
    count = min(_FOLD_COUNT, len(set(patients[is_positive])), len(set(patients[~is_positive])))
    if count > 1:
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        folds = [
            (train, test) for train, test in splitter.split(is_positive, is_positive, patients) if len(test)
        ]
        if all(len(set(is_positive[train])) == 2 for train, _ in folds):
            return folds
    raise ValueError("There are too few patients of each class to calibrate CISTM on held-out patients.")


def _calibrate_margins(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Fit class-balanced Platt scaling, and return the slope and intercept for unstandardized `scores`."""
    weights = compute_sample_weight("balanced", is_positive)
    mean, deviation = scores.mean(), max(scores.std(), 1e-3)

    def compute_loss(logits: np.ndarray, targets: np.ndarray, _: float) -> float:
        return -np.average(targets * log_expit(logits) + (1 - targets) * log_expit(-logits), weights=weights)

    slope, intercept, _ = fit_platt_scaling(
        (scores - mean) / deviation, is_positive, compute_loss, initial_slope=1.0, min_slope=_MIN_SLOPE
    )
    return float(slope / deviation), float(intercept - slope * mean / deviation)
