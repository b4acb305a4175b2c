from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens.workflows.training.settings import PRESETS
from tomolens.workflows.training.splits import PatientSplitter


def create_lesions(patient_labels):
    stack = SimpleNamespace(info=SimpleNamespace(image_type="dbt"))
    return [
        SimpleNamespace(
            patient_id=str(patient), identity_keys={str(patient)}, malignant=malignant, stack=stack
        )
        for patient, malignant in patient_labels
    ]


@given(
    extra=st.lists(st.tuples(st.integers(0, 59), st.booleans()), max_size=30),
    seen=st.sets(st.integers(0, 59), max_size=5),
    changes=st.fixed_dictionaries(
        {
            "seed": st.integers(0, 99),
            "validation.folds": st.integers(3, 5),
            "validation.holdout": st.sampled_from([0, 0.2, 0.4]),
            "validation.repeats": st.integers(1, 3),
            "fusion.frozen": st.booleans(),
            "tuning.share": st.just(0.3),
        }
    ),
)
def test_no_split_has_patient_in_both_sets(extra, seen, changes):
    patient_labels = [*((patient, patient % 2 == 1) for patient in range(60)), *extra]
    patients = np.array([patient for patient, _ in patient_labels])
    settings = PRESETS["quick"].changed(changes)
    splitter = PatientSplitter(create_lesions(patient_labels), np.isin(patients, [*seen]), settings)
    untestable = seen | set(patients[splitter.reserve_tuning_lesions()])
    folds = splitter.create_folds()
    for fold in folds:
        assert not set(patients[fold.test]) & (set(patients[fold.train]) | untestable)
        for train, validation in fold.inner_splits:
            assert sorted([*train, *validation]) == list(fold.train)
            assert not set(patients[validation]) & (set(patients[train]) | untestable)
    if not changes["validation.holdout"]:
        test_counts = np.bincount(np.concatenate([fold.test for fold in folds]), minlength=len(patients))
        repeat_count = changes["validation.repeats"]
        assert list(test_counts) == [0 if patient in untestable else repeat_count for patient in patients]


@pytest.mark.parametrize(
    ("changes", "expected_ids"),
    [
        ({"validation.folds": 2}, ["fold 1", "fold 2", "final model"]),
        ({"validation.holdout": 0.2}, ["hold-out"]),
        (
            {"validation.holdout": 0.2, "validation.repeats": 2},
            ["repeat 1, hold-out", "repeat 2, hold-out", "final model"],
        ),
    ],
)
def test_fold_ids_are_those_that_seeded_released_runs(changes, expected_ids):
    lesions = create_lesions((patient, patient % 2 == 1) for patient in range(40))
    splitter = PatientSplitter(lesions, np.zeros(40, bool), PRESETS["quick"].changed(changes))
    assert [fold.id for fold in splitter.create_folds()] == expected_ids
