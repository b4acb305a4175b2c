import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from tomolens.workflows.evaluation.bootstrap import (
    PatientBootstrap,
    compute_patient_weights,
)
from tomolens.workflows.evaluation.comparisons import compute_mcnemar_p, compute_skill_score
from tomolens.workflows.evaluation.metrics import serialize_metrics


def compute_metrics_from_counts(tp, fp, tn, fn):
    labels = [1] * tp + [0] * fp + [0] * tn + [1] * fn
    scores = [0.9] * (tp + fp) + [0.1] * (tn + fn)
    return serialize_metrics(PatientBootstrap(labels, range(len(labels))).compute_metrics(scores))


def estimate_auc(labels, scores, patients):
    return PatientBootstrap(labels, patients).compute_metrics(scores).auc


def test_fusion_paper_median_row():
    actual = compute_metrics_from_counts(tp=19, fp=2, tn=21, fn=4)
    percentages = [round(100 * actual[name], 2) for name in ("accuracy", "precision", "sensitivity", "f1")]
    assert percentages == [86.96, 90.48, 82.61, 86.36]
    assert actual["confusion"] == {"tp": 19, "fp": 2, "tn": 21, "fn": 4}


def test_cistm_paper_confusion_matrix():
    actual = compute_metrics_from_counts(tp=59, fp=48, tn=158, fn=19)
    assert [round(actual[name], 3) for name in ("accuracy", "sensitivity", "specificity")] == [
        0.764,
        0.756,
        0.767,
    ]


def test_fusion_paper_comparisons():
    assert compute_mcnemar_p(4, 0) == pytest.approx(0.134, abs=0.001)  # 36 correct against 32, at best
    assert compute_mcnemar_p(0, 0) == compute_mcnemar_p(3, 3) == 1
    assert round(compute_skill_score(69.57, 78.26), 2) == 0.11


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(0, 5)), min_size=2, max_size=25))
def test_each_draw_is_auc_of_its_resample(rows):
    labels, scores, patients = map(np.array, zip(*rows, strict=True))
    draws = PatientBootstrap(labels, patients).compute_auc(scores)
    for draw, weights in zip(draws[:4], compute_patient_weights(patients).T.astype(int), strict=False):
        resampled_labels = np.repeat(labels, weights)
        if len(set(resampled_labels)) == 2:
            assert draw == pytest.approx(roc_auc_score(resampled_labels, np.repeat(scores, weights)))
        else:
            assert np.isnan(draw)


@pytest.mark.slow
def test_intervals_cover_true_auc_when_lesions_cluster_by_patient():
    rng, true_auc = np.random.default_rng(0), stats.norm.cdf(1 / np.sqrt(2 * 1.04))
    patients = np.repeat(np.arange(50), 3)
    labels = patients % 2
    covered_count = 0
    for _ in range(150):
        scores = labels + rng.normal(size=50)[patients] + rng.normal(0, 0.2, 150)
        low, high = np.nanpercentile(PatientBootstrap(labels, patients).compute_auc(scores)[1:], [2.5, 97.5])
        covered_count += low < true_auc < high
    assert 0.89 < covered_count / 150 < 0.99


def test_perfect_small_sample_has_wide_interval():
    auc, (low, high) = estimate_auc([0, 0, 0, 1, 1, 1], [0.1, 0.2, 0.3, 0.7, 0.8, 0.9], range(6))
    assert (auc, high) == (1, 1)
    assert low < 0.5
    assert compute_metrics_from_counts(tp=19, fp=0, tn=5, fn=1)["sensitivity_interval"] == pytest.approx(
        [0.764, 1], abs=0.001
    )


def test_single_class_has_no_auc():
    assert estimate_auc([1, 1], [0.2, 0.4], ["a", "b"]) == (None, None)
