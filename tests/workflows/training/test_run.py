"""The outputs of a run, and that it learns a real signal and nothing else."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import tomolens
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    FUSION_ONLY,
    HOLD_OUT,
    TEST_BACKBONE,
    create_job,
    read_run_metrics,
    read_run_outputs,
    read_run_predictions,
    snapshot_directory,
    train_and_read_predictions,
)
from tomolens.workflows.training import splits
from tomolens.workflows.training.events import EpochEvent, ProgressEvent
from tomolens.workflows.training.job import read_job
from tomolens.workflows.training.readiness import check
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

SCORE_COLUMNS = [
    "malignancy",
    "fusion",
    "fusion_mean",
    "fusion_median",
    "cistm",
    "quality",
    f"member:{TEST_BACKBONE}",
]


def test_run_writes_model_settings_and_report(finished_run):
    assert {path.relative_to(finished_run).as_posix() for path in finished_run.rglob("[!.]*")} == {
        "model",
        "model/model.json",
        "model/weights.safetensors",
        "settings.json",
        "patient-hashes.json",
        "predictions.csv",
        "metrics.json",
        "report.html",
    }
    assert read_job(finished_run).settings.validation.kstm
    page = (finished_run / "report.html").read_text("utf-8")
    plots = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(plots) >= 6
    assert all(b"<svg" in base64.b64decode(plot) for plot in plots)


def test_each_row_is_predicted_once_with_every_score(finished_run, rows):
    predictions = read_run_predictions(finished_run)
    same = ["patient_id", "label", "x", "y", "width", "height"]
    pd.testing.assert_frame_equal(predictions[same], rows[same], check_dtype=False)
    assert [str((finished_run / path).resolve()) for path in predictions["file"]] == list(rows["file"])
    assert list(predictions["row"]) == list(range(24))
    assert set(predictions.groupby(["fold", "label"]).size()) == {6}
    scores = predictions[[*SCORE_COLUMNS, f"baseline:{TEST_BACKBONE}", "kstm1", "kstm2", "kstm3"]]
    assert ((scores >= 0) & (scores <= 1)).all(axis=None)
    assert (scores.nunique() > 12).all()
    assert set(predictions["verdict"]) <= {"benign", "indeterminate", "malignant"}


def test_metrics_match_predictions(finished_run):
    predictions, metrics = read_run_predictions(finished_run), read_run_metrics(finished_run)
    auc = roc_auc_score(predictions["label"] == "malignant", predictions["ranking_score"])
    for _, fold in predictions.groupby("fold"):  # calibration changes no order within a fold
        assert fold["ranking_score"].rank().equals(fold["malignancy"].rank())
    assert metrics["auc"] == pytest.approx(auc)
    assert tomolens.load_model(finished_run).card.results["dbt"].auc == pytest.approx(auc)
    assert set(metrics["by"]["site"]["groups"]) == {"north", "south"}
    assert set(metrics["tomoqa_effect"]["members"]) == {TEST_BACKBONE}
    assert set(metrics["cistm_against_kstm"]["methods"]) == {"cistm", "kstm1", "kstm2", "kstm3"}
    assert {"blur", "gamma", "speckle"} <= set(metrics["tomoqa"]["by_distortion"])
    assert metrics["tomoqa"]["patients"] == 8
    assert any("random weights" in warning for warning in metrics["warnings"])


def test_model_contains_no_patient_id_or_path(finished_run, rows):
    model_bytes = b"".join(snapshot_directory(finished_run / "model").values()).lower()
    for identifier in ("subject-", "picture", ".png", ".csv", finished_run.parent.name, "north"):
        assert identifier.encode() not in model_bytes
    assert tomolens.load_model(finished_run).card.find_training_patients({"Subject-003", "Subject-030"}) == {
        "Subject-003"
    }


def test_same_seed_reproduces_run_and_other_seed_does_not(finished_run, rows, tmp_path):
    for name, seed in (("same", 0), ("other", 1)):
        train_and_read_predictions(rows, tmp_path / name, {"seed": seed})
    first, same, other = map(read_run_predictions, (finished_run, tmp_path / "same", tmp_path / "other"))
    pd.testing.assert_frame_equal(
        same[["fold", *SCORE_COLUMNS]], first[["fold", *SCORE_COLUMNS]], check_exact=True
    )
    assert read_run_outputs(tmp_path / "same")[1] == read_run_outputs(finished_run)[1]
    assert not other["fold"].equals(first["fold"])


def test_baseline_equals_member_trained_without_tomoqa(finished_run, rows, tmp_path):
    fusion_only, with_baseline = (
        train_and_read_predictions(rows, tmp_path / "run", FUSION_ONLY),
        read_run_predictions(finished_run),
    )
    assert fusion_only["fusion"].equals(with_baseline[f"baseline:{TEST_BACKBONE}"])
    assert not np.allclose(fusion_only["fusion"], with_baseline["fusion"])


@pytest.mark.parametrize(("malignant_count", "is_doubled"), [(8, True), (16, False)])
def test_flip_balancing_doubles_only_rare_class(cohort_rows, tmp_path, malignant_count, is_doubled):
    rows = pd.concat([cohort_rows[0:32:2], cohort_rows[1 : 2 * malignant_count : 2]])
    balanced_scores, unbalanced_scores = (
        train_and_read_predictions(
            rows,
            tmp_path / balance,
            FUSION_ONLY | HOLD_OUT | {"fusion.balance": balance, "fusion.choose_epoch": False},
        )["fusion"]
        for balance in ("flips", "none")
    )
    assert (
        balanced_scores.mean() > unbalanced_scores.mean()
        if is_doubled
        else balanced_scores.equals(unbalanced_scores)
    )


def test_progress_is_monotonic_and_every_epoch_is_reported(rows, tmp_path):
    events = []
    train(create_job(rows, tmp_path / "run", HOLD_OUT), on_event=events.append)
    fractions = [event.fraction for event in events if isinstance(event, ProgressEvent)]
    assert fractions == sorted(fractions)
    assert fractions[0] == 0 < fractions[-1] <= 1
    epochs = [event for event in events if isinstance(event, EpochEvent)]
    assert [(event.network_label, event.epoch) for event in epochs] == [
        *(("TomoQA", index) for index in (1, 2)),
        *((TEST_BACKBONE, index) for index in (1, 2, 3)),
    ]
    assert np.isfinite([epochs[-1].loss, epochs[-1].validation_loss]).all()


def test_check_describes_run_and_writes_nothing(rows, tmp_path, hub):
    readiness = check(create_job(rows, tmp_path / "run", {"random_start": False}))
    assert (readiness.errors, readiness.state, readiness.downloads) == ([], "new", [TEST_BACKBONE])
    assert readiness.lines()[0] == "24 lesions of 24 patients: 12 benign, 12 malignant."
    assert [label for _, label in readiness.crops] == list(rows["label"])
    assert not (tmp_path / "run").exists()
    assert not hub.requests


@pytest.mark.parametrize(
    "changes",
    [
        FUSION_ONLY | {"fusion.epochs": 20, "fusion.batch": 8},
        FUSION_ONLY | END_TO_END | {"fusion.epochs": 15, "fusion.batch": 8, "validation.holdout": 0.4},
        CISTM_ONLY,
    ],
    ids=["frozen", "end to end", "CISTM"],
)
def test_smooth_and_spiculated_masses_are_separated(cohort_rows, tmp_path, changes):
    train_and_read_predictions(cohort_rows[:48], tmp_path / "run", changes | {"crop.context": 1})
    assert read_run_metrics(tmp_path / "run")["auc"] > 0.85


@pytest.mark.parametrize(("by_row", "low", "high"), [(False, 0.3, 0.7), (True, 0.75, 1)])
def test_random_labels_give_chance_auc_unless_split_by_row(
    cohort_rows, tmp_path, monkeypatch, by_row, low, high
):
    if by_row:
        monkeypatch.setattr(splits, "compute_patient_groups", lambda lesions: np.arange(len(lesions)))
    patients = cohort_rows.assign(label=np.random.default_rng(0).permutation(cohort_rows["label"]))
    changes = {"with_quality": False, "fusion.epochs": 10, "fusion.learning_rate": 0.02, "cistm.gamma": 4}
    train_and_read_predictions(pd.concat([patients] * 4), tmp_path / "run", changes)
    assert low <= read_run_metrics(tmp_path / "run")["auc"] <= high
