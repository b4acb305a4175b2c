import pickle

import numpy as np
import pytest
import sklearn
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold, cross_val_score
from sklearn.svm import SVC
from torch.overrides import TorchFunctionMode

from tomolens import CISTM, KSTM
from tomolens.core.errors import Cancelled
from tomolens.models.backends.device import Device
from tomolens.models.cistm import estimators, solver
from tomolens.models.cistm.contraction import CollectionBatch
from tomolens.models.cistm.machine import compute_margins
from tomolens.models.cistm.modes import build_modes
from tomolens.models.cistm.projections import crop_or_pad

pytestmark = pytest.mark.slow

ESTIMATORS = [CISTM(), KSTM(1), KSTM(2), KSTM(3)]


def generate_lesions(count, seed=0, *, slices=3, sides=(5, 12), order=2, contrast=1.5):
    """Return noise collections of varying size. Every second one has a bright centre in one slice."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    collections = [rng.normal(size=(slices, *rng.integers(*sides, order))) for _ in labels]
    for collection, label in zip(collections, labels, strict=True):
        middle = (slice(side // 2 - 2, side // 2 + 2) for side in collection.shape[1:])
        collection[(slices // 2, *middle)] += contrast * label
    return collections, labels


def pad_collections(collections, canvas):
    dense = np.zeros((len(collections), len(collections[0]), *canvas))
    for target, collection in zip(dense, collections, strict=True):
        offsets = [(full - side) // 2 for full, side in zip(canvas, collection.shape[1:], strict=True)]
        target[(slice(None), *map(slice, offsets, np.add(offsets, collection.shape[1:])))] = collection
    return dense


def project_collections(collections, weights, free):
    features = np.zeros((len(collections), *weights[free].shape))
    for indices, values in CollectionBatch.from_arrays(collections).project(build_modes(2), [weights], free)[
        0
    ]:
        features[indices] = crop_or_pad(values, features.shape[-1]).numpy()
    return features


def compute_reference_features(dense, weights, free):
    """Equation 8, evaluated one tensor at a time."""
    rows = []
    for collection in dense:
        parts = []
        for slice_index, tensor in enumerate(collection):
            for mode in reversed(range(tensor.ndim)):
                if mode != free:
                    tensor = np.tensordot(tensor, weights[mode][slice_index], (mode, 0))
            parts.append(tensor)
        rows.append(np.concatenate(parts))
    return np.array(rows)


def compute_reference_margins(train, labels, test, weights, C, gamma, rounds):
    """Table 1 on dense float64 tensors, with the two scalings that keep it from diverging."""
    for free in list(range(len(weights))) * rounds:
        features = compute_reference_features(train, weights, free)
        scale = np.sqrt(features.var(axis=0).sum())
        svm = SVC(C=C, gamma=gamma, class_weight="balanced", tol=1e-5).fit(features / scale, labels)
        vector = svm.dual_coef_[0] @ features[svm.support_]
        weights[free] = (vector / np.linalg.norm(vector)).reshape(weights[free].shape)
    return svm.decision_function(compute_reference_features(test, weights, free) / scale)


@pytest.mark.parametrize(("kstm", "order"), [(None, 2), (None, 3), (1, 2), (2, 2), (3, 2), (3, 3)])
def test_solver_equals_the_dense_reference(kstm, order, monkeypatch):
    monkeypatch.setattr(
        "tomolens.models.cistm.contraction._COLLECTIONS_PER_BLOCK", 7
    )  # as many blocks as at scale
    canvas = (9, 7, 5)[:order]
    rng = np.random.default_rng(1)
    collections = [rng.normal(size=(3, *rng.integers(2, np.add(canvas, 1)))) for _ in range(40)]
    collections[0] = rng.normal(size=(3, *canvas))
    collections[1][0] = 0
    labels = np.arange(30) % 3 == 0
    data, modes = CollectionBatch.from_arrays(collections[:30]), build_modes(order, kstm)
    start = solver.initialize_randomly(data, modes, np.random.RandomState(0))
    problem = solver.Problem(np.arange(30), 2.0, 0.5, start)

    [(_, machine)] = solver.fit_machines(data, modes, labels, [problem], max_rounds=3, tolerance=0)

    dense, weights = pad_collections(collections, canvas), [vector.astype(float) for vector in start]
    if kstm:
        slices = list(dense.swapaxes(0, 1))
        one_tensor = dense if kstm == 3 else np.concatenate(slices, axis={1: 2, 2: 1}[kstm])
        dense, weights = one_tensor[:, None], [vector.reshape(1, -1) for vector in weights]
    expected = compute_reference_margins(dense[:30], labels, dense[30:], weights, 2.0, 0.5, rounds=3)
    assert expected.std() > 0.05
    assert compute_margins(CollectionBatch.from_arrays(collections[30:]), modes, [machine])[
        0
    ] == pytest.approx(expected, abs=0.001)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 7)), min_size=1, max_size=4),
    free=st.integers(0, 1),
)
def test_a_crop_contracts_like_its_padded_canvas(shapes, free):
    rng = np.random.default_rng(0)
    collections = [rng.integers(0, 1024, (2, *shape), np.uint16) for shape in shapes]
    weights = [rng.normal(size=(2, side)).astype(np.float32) for side in (9, 7)]
    features = project_collections(collections, weights, free)
    expected = compute_reference_features(pad_collections(collections, (9, 7)), weights, free)
    assert features.reshape(len(shapes), -1) == pytest.approx(expected, abs=0.01)


def test_slices_too_large_to_convert_together_contract_the_same():
    rng = np.random.default_rng(0)
    collection = rng.integers(0, 1024, (11, 251, 241), np.uint16)
    weights = [rng.random((11, side), np.float32) for side in (251, 241)]
    features = project_collections([collection], weights, 0)
    assert features.ravel() == pytest.approx(
        compute_reference_features([collection], weights, 0)[0], rel=1e-4
    )


def test_class_is_learned_from_slice_position_alone():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2
    collections = rng.normal(size=(120, 6, 10, 10))
    collections[np.arange(120), np.where(labels, 1, 4), 3:7, 3:7] += 2
    shuffled = np.array([rng.permutation(collection) for collection in collections])

    def compute_auc(samples):
        machine = CISTM().fit(samples[:60], labels[:60])
        return roc_auc_score(labels[60:], machine.decision_function(samples[60:]))

    assert compute_auc(collections) > 0.99
    assert 0.3 < compute_auc(shuffled) < 0.7


@pytest.mark.parametrize("machine", [*ESTIMATORS, CISTM(start="random", n_starts=3)], ids=repr)
def test_estimator_works_in_cross_val_score(machine):
    assert cross_val_score(machine, *generate_lesions(90), cv=3, scoring="roc_auc").mean() > 0.9


@pytest.mark.parametrize("machine", [CISTM(), KSTM(3)], ids=repr)
def test_the_shared_search_equals_grid_search_cv(machine):
    collections, labels = generate_lesions(60, contrast=0.6)
    patients, grid = np.arange(60) // 3, [0.25, 4.0]
    folds = StratifiedGroupKFold(3, shuffle=True, random_state=0)
    grid_search = GridSearchCV(machine, {"C": grid, "gamma": grid}, scoring="roc_auc", cv=folds)
    expected = grid_search.fit(collections, labels, groups=patients).cv_results_["mean_test_score"]

    result = machine.search(collections, labels, patients, grid=grid)

    assert np.ptp(expected) > 0.02
    assert result.auc.ravel() == pytest.approx(expected, abs=0.01)
    assert result.auc[grid.index(result.C), grid.index(result.gamma)] == result.auc.max()


def test_clone_and_pickle_preserve_predictions():
    collections, labels = generate_lesions(20)
    machine = KSTM(2, C=4.0, n_starts=2, random_state=7).fit(collections, labels)
    expected = machine.predict_proba(collections)
    with pytest.raises(NotFittedError):
        clone(machine).predict(collections)
    assert np.array_equal(clone(machine).fit(collections, labels).predict_proba(collections), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(machine)).predict_proba(collections), expected)


def test_labels_scores_and_probabilities_agree():
    collections, labels = generate_lesions(60)
    names = np.array(["benign", "malignant"])[labels]
    machine = CISTM().fit(collections[:40], names[:40])
    probabilities = machine.predict_proba(collections[40:])
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert list(machine.predict(collections[40:])) == list(machine.classes_[probabilities.argmax(axis=1)])
    assert machine.score(collections[40:], names[40:]) > 0.8


@pytest.mark.parametrize(
    "dtype", [np.uint8, np.int16, ">u2", np.int64, np.float16, np.float32, np.longdouble]
)
def test_any_real_dtype_gives_the_same_scores(dtype):
    collections, labels = generate_lesions(20)
    full = [np.rint(collection * 20 + 120).clip(0, 255) for collection in collections]
    typed = [collection.astype(dtype) for collection in full]
    expected = CISTM().fit(full, labels).decision_function(full)
    assert CISTM().fit(typed, labels).decision_function(typed) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("machine", ESTIMATORS, ids=repr)
def test_larger_lesions_score_as_if_training_had_their_canvas(machine):
    collections, labels = generate_lesions(30)
    test_collections = generate_lesions(4, 1, sides=(13, 22))[0] + generate_lesions(2, 2)[0]
    ragged = clone(machine).fit(collections, labels)
    dense = clone(machine).fit(pad_collections(collections, (23, 25)), labels)
    expected = dense.decision_function(pad_collections(test_collections, (23, 25)))
    assert ragged.decision_function(test_collections) == pytest.approx(expected, abs=0.02)
    assert [ragged.decision_function([collection])[0] for collection in test_collections] == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda array: array[:, ::-1].copy()[:, ::-1], id="reversed"),
        pytest.param(np.asfortranarray, id="column-major"),
        pytest.param(lambda array: np.broadcast_to(array, array.shape), id="read-only"),
        pytest.param(lambda array: array * 1e20, id="huge"),
        pytest.param(lambda array: array * 1e-25, id="tiny"),
    ],
)
def test_neither_layout_nor_gain_changes_a_score(view):
    collections, labels = generate_lesions(20)
    viewed = [view(collection) for collection in collections]
    expected = CISTM(start="random").fit(collections, labels).decision_function(collections)
    scores = CISTM(start="random").fit(viewed, labels).decision_function(viewed)
    assert scores == pytest.approx(expected, abs=0.01)


def test_a_large_offset_costs_no_precision():
    collections, labels = generate_lesions(30, sides=(8, 9))
    expected = CISTM().fit(collections, labels).decision_function(collections)
    raised = np.add(collections, 10_000)
    assert CISTM().fit(raised, labels).decision_function(raised) == pytest.approx(expected, abs=0.05)


class TensorSizeTracker(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.size = max(self.size, result.numel())
        return result


def test_uint16_input_is_not_copied_and_is_converted_in_chunks():
    collections = list(np.random.default_rng(0).integers(0, 1024, (8, 30, 200, 200), np.uint16))
    with TensorSizeTracker() as largest:
        CISTM(start="random", max_rounds=1, device="cpu").fit(collections, np.arange(8) % 2)
    assert 0 < largest.size < collections[0].size / 2
    data = CollectionBatch.from_arrays(collections[:1])
    collections[0][:] = 1
    assert (data.compute_weighted_sums(np.ones((1, 1))) == 1).all()


def test_shared_projections_give_the_same_machines_as_separate_fits(monkeypatch):
    collections, labels = generate_lesions(40)
    data, modes, indices = CollectionBatch.from_arrays(collections), build_modes(2), np.arange(40)
    [start] = solver.initialize_from_class_means(data, modes, labels == 1, [indices])
    problems = [solver.Problem(indices, C, gamma, start) for C in (16, 0.0625, 1, 8) for gamma in (0.125, 4)]
    project, weight_set_counts = CollectionBatch.project, []

    def count_projections(self, modes, weights, free):
        weight_set_counts.append(len(weights))
        return project(self, modes, weights, free)

    def solve_problems(selected_problems):
        machines = dict(
            solver.fit_machines(data, modes, labels == 1, selected_problems, max_rounds=2, tolerance=0)
        )
        return [machines[index] for index in range(len(selected_problems))]

    separate_margins = compute_margins(
        data, modes, [machine for problem in problems for machine in solve_problems([problem])]
    )
    monkeypatch.setattr(CollectionBatch, "project", count_projections)
    joint_machines = solve_problems(problems)
    assert weight_set_counts[0] == 1
    assert 1 < weight_set_counts[-1] <= len(problems) - 2
    assert compute_margins(data, modes, joint_machines) == pytest.approx(separate_margins, abs=0.001)


@pytest.mark.parametrize("machine", ESTIMATORS, ids=repr)
def test_gpu_scores_equal_cpu_scores(machine):
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("there is no GPU")
    collections, labels = generate_lesions(200)
    on_cpu, on_gpu = (
        clone(machine).set_params(device=device, mirror=True).fit(collections, labels)
        for device in ("cpu", None)
    )
    assert on_gpu.predict_proba(collections) == pytest.approx(on_cpu.predict_proba(collections), abs=0.01)


def test_gpu_out_of_memory_falls_back_to_cpu_and_logs(monkeypatch, caplog):
    def transfer(self, device):
        if device.type != "cpu":
            raise torch.OutOfMemoryError("out of memory")
        return self

    collections, labels = generate_lesions(20)
    expected = CISTM(device="cpu").fit(collections, labels).calibration_
    monkeypatch.setattr(estimators, "select_device", lambda name: Device(torch.device("mps")))
    monkeypatch.setattr(CollectionBatch, "to", transfer)
    assert CISTM().fit(collections, labels).calibration_ == expected
    assert "ran out of memory" in caplog.text


def test_convergence_is_reported():
    collections, labels = generate_lesions(40)
    capped = CISTM(start="random", max_rounds=1).fit(collections, labels)
    free = CISTM(start="random").fit(collections, labels)
    assert (capped.converged_, capped.n_iter_) == (False, 1)
    assert free.converged_
    assert 1 < free.n_iter_ < 20


def test_minority_class_has_balanced_recall():
    collections, labels = generate_lesions(600, contrast=0.9)
    imbalanced_indices = [index for index in range(400) if not labels[index] or index % 10 == 1]
    predictions = (
        CISTM()
        .fit([collections[i] for i in imbalanced_indices], labels[imbalanced_indices])
        .predict(collections[400:])
    )
    assert predictions[labels[400:] == 1].mean() > 0.65
    assert predictions[labels[400:] == 0].mean() < 0.35


def test_groups_prevent_overconfidence_from_repeated_patients():
    collections, labels = generate_lesions(60, contrast=0)
    repeated, patients = [c for c in collections for _ in range(3)], np.repeat(np.arange(60), 3)

    def compute_confidence(groups):
        machine = CISTM().fit(repeated, labels[patients], groups)
        return np.abs(machine.predict_proba(generate_lesions(50, 1, contrast=0)[0])[:, 1] - 0.5).mean()

    assert compute_confidence(patients) < 0.1 < compute_confidence(None)


def test_metadata_routing_passes_groups():
    collections, labels = generate_lesions(24)
    patients = np.arange(24) // 4
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(CISTM(), {"C": [1.0]}, cv=GroupKFold(3)).fit(
            collections, labels, groups=patients
        )
    assert search.best_estimator_.calibration_ == CISTM().fit(collections, labels, patients).calibration_
    assert search.best_estimator_.calibration_ != CISTM().fit(collections, labels).calibration_


def test_blank_collections_give_even_odds():
    blank = np.zeros((8, 2, 4, 4))
    assert CISTM().fit(blank, np.arange(8) % 2).predict_proba(blank) == pytest.approx(0.5, abs=0.01)


def test_progress_callback_can_cancel():
    def cancel(stage, done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        CISTM().search(*generate_lesions(12), progress=cancel)


@pytest.mark.parametrize(
    ("first", "pattern"),
    [
        (np.zeros((4, 4)), r"\(4, 4\)"),
        (np.zeros((3, 0, 4)), r"\(3, 0, 4\)"),
        (np.zeros((2, 4, 4)), r"\(2, 4, 4\)"),
        (np.full((3, 4, 4), np.nan), "NaN"),
        (np.zeros((3, 4, 4), complex), "complex128"),
    ],
)
def test_invalid_collections_raise(first, pattern):
    collections, labels = generate_lesions(12)
    with pytest.raises(ValueError, match=pattern):
        CISTM().fit([first, *collections[1:]], labels)


def test_invalid_labels_and_parameters_raise():
    collections, labels = generate_lesions(12)
    for machine, arguments, pattern in [
        (CISTM(), (np.zeros(12),), "classes"),
        (CISTM(), (labels[:5],), "inconsistent"),
        (CISTM(), (labels, labels), "patients"),
        (CISTM(gamma=-1), (labels,), "gamma"),
        (KSTM(4), (labels,), "variant"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            machine.fit(collections, *arguments)
    with pytest.raises(ValueError, match="4 slices"):
        CISTM().fit(collections, labels).predict(generate_lesions(2, slices=4)[0])
