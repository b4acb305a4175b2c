"""CISTM as a component of a saved model: fitted from settings and stored as plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from tomolens.core.errors import ModelError, TrainingError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.cistm.collection import Collection
from tomolens.models.cistm.contraction import CollectionBatch
from tomolens.models.cistm.machine import TensorMachine, compute_margins
from tomolens.models.cistm.modes import KSTM_VARIANTS, build_modes
from tomolens.models.cistm.settings import CistmSettings


@dataclass(frozen=True)
class CistmComponent:
    """A fitted CISTM, or the KSTM of variant `kstm`, with the settings for building its collections.

    Attributes
    ----------
    calibration
        The slope and intercept that map the machines' mean margin to log-odds.
    """

    settings: CistmSettings
    kstm: int | None
    C: float
    gamma: float
    machines: Sequence[TensorMachine]
    calibration: tuple[float, float]

    @classmethod
    def fit(
        cls,
        collections: Sequence[Collection],
        labels: ArrayLike,
        groups: ArrayLike,
        settings: CistmSettings,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
        kstm: int | None = None,
        device: str | None = None,
    ) -> Self:
        """Fit to `labels`, which are true or "malignant" for a cancer. `groups` identifies the patients."""
        from tomolens.models.cistm.estimators import CISTM, KSTM  # inference needs no scikit-learn

        estimator = (CISTM() if kstm is None else KSTM(kstm)).set_params(
            C=settings.C,
            gamma=settings.gamma,
            start=settings.start,
            n_starts=settings.starts,
            max_rounds=settings.max_rounds,
            mirror=True,
            device=device,
            random_state=seed,
        )
        try:
            if settings.search:
                best = estimator.search(collections, labels, groups, progress)
                estimator.set_params(C=best.C, gamma=best.gamma)
            estimator.fit(collections, labels, groups, progress)
        except ValueError as error:
            raise TrainingError(str(error)) from error
        return cls(settings, kstm, estimator.C, estimator.gamma, estimator.machines_, estimator.calibration_)

    def predict_probabilities(self, collections: Sequence[Collection]) -> np.ndarray:
        """Return malignancy probabilities for equal class priors. They are invariant to flips."""
        if not len(collections):
            return np.empty(0)
        scores = compute_margins(
            CollectionBatch.from_arrays(collections), build_modes(2, self.kstm), self.machines, mirror=True
        )
        slope, intercept = self.calibration
        return expit(slope * scores.mean(axis=0) + intercept)

    def format_summary(self) -> str:
        """Describe the hyperparameters and whether the solver converged."""
        outcome = (
            "converged in"
            if all(machine.converged for machine in self.machines)
            else "stopped at its limit of"
        )
        rounds = max(machine.rounds for machine in self.machines)
        return f"C {self.C:g}, gamma {self.gamma:g}; {outcome} {rounds} rounds"

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that `from_arrays` needs. Their names are a stored format."""
        arrays = {
            "kstm": np.array([self.kstm or 0]),
            "parameters": np.array([self.C, self.gamma], float),
            "calibration": np.array(self.calibration),
        }
        for index, machine in enumerate(self.machines):
            arrays |= {f"{index}.weights.{mode}": vector for mode, vector in enumerate(machine.weights)}
            arrays |= {
                f"{index}.support": machine.support,
                f"{index}.coefficients": machine.coefficients,
                f"{index}.kernel": np.array([machine.gamma, machine.intercept]),
                f"{index}.solver": np.array([machine.rounds, machine.converged], np.int64),
            }
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], settings: CistmSettings) -> Self:
        """Load the result of `to_arrays`. Raises `ModelError` if an array is missing or invalid."""
        kstm = _get_validated_array(arrays, "kstm", np.int64, 1).item() or None
        if kstm and kstm not in KSTM_VARIANTS:
            raise _build_array_error("kstm")
        C, gamma = _get_validated_array(arrays, "parameters", np.float64, 2).tolist()
        slope, intercept = _get_validated_array(arrays, "calibration", np.float64, 2).tolist()
        # A paired view that is displayed transposed may have its sides swapped.
        canvas = [max(settings.canvas)] * 2
        shapes = [
            mode.get_weight_shape(settings.collection_slice_count, canvas) for mode in build_modes(2, kstm)
        ]
        machines = [_load_machine(arrays, index, shapes) for index in range(settings.starts)]
        return cls(settings, kstm, C, gamma, machines, (slope, intercept))


def _load_machine(
    arrays: Mapping[str, np.ndarray], index: int, shapes: Sequence[tuple[int, int]]
) -> TensorMachine:
    weights = tuple(
        _get_validated_array(arrays, f"{index}.weights.{mode}", np.float32, slices, range(1, side + 1))
        for mode, (slices, side) in enumerate(shapes)
    )
    support = _get_validated_array(
        arrays, f"{index}.support", np.float32, range(1, 2**31), *weights[-1].shape
    )
    coefficients = _get_validated_array(arrays, f"{index}.coefficients", np.float64, len(support))
    gamma, intercept = _get_validated_array(arrays, f"{index}.kernel", np.float64, 2).tolist()
    rounds, converged = _get_validated_array(arrays, f"{index}.solver", np.int64, 2).tolist()
    if gamma <= 0:
        raise _build_array_error(f"{index}.kernel")
    return TensorMachine(weights, support, coefficients, intercept, gamma, rounds, bool(converged))


def _get_validated_array(
    arrays: Mapping[str, np.ndarray], name: str, dtype: type, *sides: int | range
) -> np.ndarray:
    array = arrays.get(name)
    if (
        array is None
        or array.dtype != dtype
        or array.ndim != len(sides)
        or not all(
            side in allowed if isinstance(allowed, range) else side == allowed
            for side, allowed in zip(array.shape, sides, strict=True)
        )
        or not np.isfinite(array).all()
    ):
        raise _build_array_error(name)
    return array


def _build_array_error(name: str) -> ModelError:
    return ModelError(f"The model's CISTM is damaged: its array '{name}' is missing or invalid.")
