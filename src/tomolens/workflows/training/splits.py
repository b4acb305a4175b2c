"""Patient-wise, stratified splits. No patient is in both the training and the test set of a fold."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomolens.core.errors import TrainingError
from tomolens.workflows.datasets.cohort_row import CohortRow
from tomolens.workflows.datasets.detection_cohort import DetectionRow
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.datasets.patient_identity import compute_patient_groups
from tomolens.workflows.training.settings import TrainingSettings

_INNER_FOLD_COUNT = 3
_INNER_HOLDOUT_FRACTION = 0.2
_MIN_PATIENTS_PER_CLASS = 3  # CISTM calibrates its probabilities on three folds
_TRAINING_VALUES = ("train", "training", "val", "valid", "validation")
_TEST_VALUE = "test"
_FOLD_ID, _REPEAT_ID, _HOLDOUT_ID, _FINAL_ID = "fold {}", "repeat {}, {}", "hold-out", "final model"


@dataclass(frozen=True, eq=False)
class Fold:
    """The lesion indices for one model."""

    id: str  # stable: seeds and checkpoint file names derive from it
    label: str  # for display only
    repeat: int
    index: int
    train: np.ndarray
    test: np.ndarray
    inner_splits: list[tuple[np.ndarray, np.ndarray]]  # (train, validation) splits of `train`

    @property
    def validation(self) -> np.ndarray:
        return np.concatenate([validation for _, validation in self.inner_splits])


def describe_validation(settings: TrainingSettings) -> str:
    validation = settings.validation
    if validation.split_column:
        scheme = "the table's own patient-wise split"
    elif validation.holdout:
        scheme = f"a patient-wise hold-out of {validation.holdout:.0%}"
    else:
        scheme = f"{validation.folds} patient-wise folds"
    return f"{scheme}, repeated {validation.repeats} times" if validation.repeats > 1 else scheme


class _StratifiedSplitter(ABC):
    """Stratifies patients by label and image type. Patients with an `is_seen` lesion are only trained on."""

    def __init__(
        self,
        lesions: Sequence[CohortRow],
        labels: Sequence[bool],
        is_seen: np.ndarray,
        settings: TrainingSettings,
    ) -> None:
        self._lesions, self._settings = lesions, settings
        self.patients = compute_patient_groups(lesions)
        self._labels = np.array(labels)
        self._is_unseen = ~np.isin(self.patients, self.patients[is_seen])
        self._is_testable = self._is_unseen.copy()
        self._image_types = np.array([sample.stack.info.image_type or "" for sample in lesions])
        type_codes = np.unique(self._image_types, return_inverse=True)[1]
        self._strata = np.zeros(self.patients.max() + 1, int)
        np.maximum.at(self._strata, self.patients, self._labels * (type_codes.max() + 1) + type_codes)

    def create_folds(self) -> list[Fold]:
        """Return the folds. The last is saved: it is the only fold, or an extra one with no test set."""
        repeat_count, definitions = self._settings.validation.repeats, []
        for repeat in range(repeat_count):
            test_sets = self._select_test_sets(np.random.default_rng([self._settings.seed, repeat]))
            for index, test in enumerate(test_sets):
                fold_id = _FOLD_ID.format(index + 1) if len(test_sets) > 1 else _HOLDOUT_ID
                label = f"fold {index + 1}" if len(test_sets) > 1 else "hold-out"
                if repeat_count > 1:
                    fold_id, label = _REPEAT_ID.format(repeat + 1, fold_id), f"repeat {repeat + 1}, {label}"
                definitions.append((fold_id, label, repeat, index, test))
        self._require_patients(np.concatenate([test for *_, test in definitions]), 1, "the test set")
        if len(definitions) > 1:
            definitions.append((_FINAL_ID, "final model", repeat_count, 0, np.empty(0, int)))
        return [self._create_fold(*definition) for definition in definitions]

    def _select_test_sets(self, rng: np.random.Generator) -> list[np.ndarray]:
        validation, testable = self._settings.validation, np.flatnonzero(self._is_testable)
        if validation.split_column:
            names = self._read_split_column()[testable]
            if test_sets := [testable[names == name] for name in np.unique(names) if name]:
                return test_sets
            raise TrainingError(
                f"The split column {validation.split_column!r} leaves no test patient. Mark some as 'test'."
            )
        if validation.holdout:
            return [self._select_holdout(testable, validation.holdout, rng)]
        self._require_patients(testable, validation.folds, f"--validation-folds {validation.folds}")
        return self._partition_patients(testable, validation.folds, rng)

    def _read_split_column(self) -> np.ndarray:
        """Return the name of the fold that tests each lesion; empty for a training-only lesion."""
        column = self._settings.validation.split_column
        rows = ({key.casefold(): cell for key, cell in sample.row.cells.items()} for sample in self._lesions)
        names = np.array([row.get(column.casefold(), "").strip().casefold() for row in rows])
        for sample, name in zip(self._lesions, names, strict=True):
            if not name:
                location = f"{sample.table.name}: line {sample.row.line}"
                raise TrainingError(
                    f"{location} has no value in the split column {column!r}. Fill in every row."
                )
        names = np.where(np.isin(names, _TRAINING_VALUES), "", names)
        names = np.where(names == "testing", _TEST_VALUE, names)
        # As a fold of its own, a misspelt "train" would put the test patients into a training set.
        if _TEST_VALUE in names and (unexpected := set(names.tolist()) - {"", _TEST_VALUE}):
            raise TrainingError(
                f"The split column {column!r} contains both {min(unexpected)!r} and 'test'. "
                "Use either 'train' and 'test', or fold names."
            )
        first_indices: dict[int, int] = {}
        for index, patient in enumerate(self.patients):
            if names[index] != names[first_index := first_indices.setdefault(patient, index)]:
                raise TrainingError(
                    f"Lines {self._lesions[first_index].row.line} and {self._lesions[index].row.line} "
                    f"belong to one patient but differ in the split column {column!r}. Give both one value."
                )
        return names

    def _rank_patients(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the rank of each lesion's patient in a random order that keeps each stratum contiguous."""
        shuffled = rng.permutation(np.unique(self.patients[indices]))
        ranks = np.zeros_like(self._strata)
        ranks[shuffled[np.argsort(self._strata[shuffled], kind="stable")]] = np.arange(len(shuffled))
        return ranks[self.patients[indices]]

    def _partition_patients(
        self, indices: np.ndarray, count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        ranks = self._rank_patients(indices, rng)
        return [indices[ranks % count == fold_index] for fold_index in range(count)]

    def _select_holdout(self, indices: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
        ranks = self._rank_patients(indices, rng)
        return indices[np.floor((ranks + 1) * fraction + 0.5) > np.floor(ranks * fraction + 0.5)]

    @abstractmethod
    def _create_fold(self, fold_id: str, label: str, repeat: int, index: int, test: np.ndarray) -> Fold:
        """Return the fold that trains on all rows except `test`."""

    @abstractmethod
    def _require_patients(self, indices: np.ndarray, minimum: int, purpose: str) -> None:
        """Raise `TrainingError` if a required label has fewer than `minimum` patients among `indices`."""


class PatientSplitter(_StratifiedSplitter):
    """The splits of a classification run, which needs both pathologies in every set."""

    def __init__(
        self, lesions: Sequence[LabelledLesion], is_seen: np.ndarray, settings: TrainingSettings
    ) -> None:
        super().__init__(lesions, [sample.malignant for sample in lesions], is_seen, settings)

    def reserve_tuning_lesions(self) -> np.ndarray:
        """Select the lesions that fine-tune the backbones, and exclude their patients from testing."""
        # DBT is scarce, so if any patients have only mammograms, all DBT is kept for calibration and testing.
        has_only_mammograms = ~np.isin(self.patients, self.patients[self._image_types != "mammogram"])
        candidates = np.flatnonzero(has_only_mammograms | ~has_only_mammograms.any())
        rng = np.random.default_rng(self._settings.seed)
        indices = self._select_holdout(candidates, self._settings.tuning.share, rng)
        self._require_patients(indices, _MIN_PATIENTS_PER_CLASS, "fine-tuning (--tuning-share)")
        self._is_testable[indices] = False
        return indices

    def release_test_lesions(self, tuning_indices: np.ndarray) -> np.ndarray:
        """Return `tuning_indices` without the split column's test lesions, which become testable again."""
        released = tuning_indices[self._read_split_column()[tuning_indices] == _TEST_VALUE]
        self._is_testable[released] = self._is_unseen[released]
        indices = np.setdiff1d(tuning_indices, released)
        self._require_patients(indices, _MIN_PATIENTS_PER_CLASS, "fine-tuning (--tuning-share)")
        return indices

    def _create_fold(self, fold_id: str, label: str, repeat: int, index: int, test: np.ndarray) -> Fold:
        rng = np.random.default_rng([self._settings.seed, repeat, index, 1])
        train = np.setdiff1d(np.arange(len(self.patients)), test)
        candidates = train[self._is_testable[train]]
        if self._settings.with_fusion and not self._settings.fusion.frozen:
            # End-to-end training is too expensive to repeat for several inner folds.
            validation_sets = [self._select_holdout(candidates, _INNER_HOLDOUT_FRACTION, rng)]
        else:
            validation_sets = self._partition_patients(candidates, _INNER_FOLD_COUNT, rng)
        self._require_patients(np.concatenate(validation_sets), 1, f"the validation set ({label})")
        inner_splits = [
            (np.setdiff1d(train, indices), indices) for indices in validation_sets if len(indices)
        ]
        for inner_train, _ in inner_splits:
            self._require_patients(inner_train, _MIN_PATIENTS_PER_CLASS, f"the training set ({label})")
        return Fold(fold_id, label, repeat, index, train, test, inner_splits)

    def _require_patients(self, indices: np.ndarray, minimum: int, purpose: str) -> None:
        for is_malignant, label in ((False, "benign"), (True, "malignant")):
            if (count := len(set(self.patients[indices][self._labels[indices] == is_malignant]))) < minimum:
                raise TrainingError(
                    f"Too few patients for {purpose}: {count} have a {label} lesion, and the minimum is "
                    f"{minimum}. Add patients or change the split."
                )


class DetectionSplitter(_StratifiedSplitter):
    """The splits of a detection run. It selects no model on validation data, so it has no inner splits."""

    def __init__(self, rows: Sequence[DetectionRow], is_seen: np.ndarray, settings: TrainingSettings) -> None:
        super().__init__(rows, [row.lesion is not None for row in rows], is_seen, settings)

    def _create_fold(self, fold_id: str, label: str, repeat: int, index: int, test: np.ndarray) -> Fold:
        train = np.setdiff1d(np.arange(len(self.patients)), test)
        self._require_patients(train, 1, f"the training set ({label})")
        return Fold(fold_id, label, repeat, index, train, test, [])

    def _require_patients(self, indices: np.ndarray, minimum: int, purpose: str) -> None:
        if (count := len(set(self.patients[indices][self._labels[indices]]))) < minimum:
            raise TrainingError(
                f"Too few patients for {purpose}: {count} have a lesion, and the minimum is {minimum}. "
                "Add patients or change the split."
            )
