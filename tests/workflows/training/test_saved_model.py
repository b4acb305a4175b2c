"""A saved model scores as it did in training, and `evaluate` excludes its training patients."""

import numpy as np
import pandas as pd
import pytest
from safetensors import numpy as safetensors
from scipy.special import expit, logit

import tomolens
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    FUSION_ONLY,
    HOLD_OUT,
    TEST_BACKBONE,
    TUNED,
    read_run_predictions,
    snapshot_directory,
    train_and_read_predictions,
    write_cohort_table,
)
from support.dicom_files import SMALL_SHAPE
from tomolens.core.errors import ModelError, TrainingError
from tomolens.imaging.phantom import generate_phantom
from tomolens.workflows.evaluate import evaluate
from tomolens.workflows.inference.batch import InferenceOptions
from tomolens.workflows.training.job import TrainingData

pytestmark = pytest.mark.slow

PRETRAINED = {"random_start": False}
NO_CISTM = {"with_cistm": False}


def evaluate_rows(rows, model, output_directory, **options):
    data = TrainingData(tables=(write_cohort_table(rows, output_directory.with_suffix(".csv")),))
    return evaluate(data, output_directory, scoring=InferenceOptions(model), **options)


def read_weights(output_directory):
    return safetensors.load_file(output_directory / "model" / "weights.safetensors")


@pytest.mark.parametrize(
    ("changes", "on_volumes"),
    [
        pytest.param(PRETRAINED, False, id="frozen, concat"),
        pytest.param(NO_CISTM | {"fusion.mode": "sum", "fusion.balance": "flips"}, False, id="sum"),
        pytest.param(NO_CISTM | {"fusion.mode": "none"}, False, id="none"),
        pytest.param(NO_CISTM | PRETRAINED | END_TO_END | {"fusion.mode": "sum"}, False, id="end to end"),
        pytest.param(NO_CISTM | PRETRAINED | TUNED, False, id="adapters"),
        pytest.param(
            NO_CISTM | {"fusion.backbones": [TEST_BACKBONE, "test_convnext"], "fusion.aggregate": "mean"},
            False,
            id="two members",
        ),
        pytest.param(NO_CISTM | {"fusion.neighbours": 1}, True, id="neighbours"),
        pytest.param(CISTM_ONLY | {"cistm.slices": 3, "cistm.paired_views": True}, True, id="paired views"),
    ],
)
def test_loaded_model_reproduces_holdout_predictions(rows, volume_rows, tmp_path, changes, on_volumes):
    table, output_directory = volume_rows if on_volumes else rows, tmp_path / "run"
    training_predictions = train_and_read_predictions(
        table, output_directory, HOLD_OUT | changes | {"fusion.epochs": 6, "fusion.choose_epoch": False}
    )
    evaluate_rows(table, output_directory, tmp_path / "again")
    loaded = read_run_predictions(tmp_path / "again")
    assert list(loaded["file"]) == list(training_predictions["file"])
    if on_volumes:  # training scores each view separately, and inference averages the logits of linked views
        logits = logit(training_predictions["malignancy"]).groupby(training_predictions["link"])
        training_predictions["malignancy"] = expit(logits.transform("mean"))
    scores = training_predictions.filter(regex="^(malignancy|fusion|cistm|quality|member:.*)$")
    for name in scores:
        # In bfloat16 the batch size changes the last digits, but far less than the lesions differ.
        assert np.abs(loaded[name] - scores[name]).max() < 0.05 * np.ptp(scores[name]), name
    assert list(loaded["verdict"]) == list(training_predictions["verdict"])
    if changes.get("cistm.paired_views"):  # both views of a lesion are one collection
        assert set(loaded.groupby("link")["cistm"].nunique()) == {1}


def test_model_with_neighbours_reads_only_those_slices(volume_rows, tmp_path):
    train_and_read_predictions(
        volume_rows[::2], tmp_path / "run", HOLD_OUT | FUSION_ONLY | {"fusion.neighbours": 1}
    )
    model, phantom = tomolens.load_model(tmp_path / "run"), generate_phantom(SMALL_SHAPE, seed=99)

    def score_with_flipped_slices(indices):
        volume = phantom.volume.copy()
        volume[indices] = volume[indices, ::-1]
        return model.classify(tomolens.Stack.from_array(volume), phantom.smooth).fusion

    assert (
        score_with_flipped_slices([]) == score_with_flipped_slices([0, 4]) != score_with_flipped_slices([1])
    )


def test_pretrained_weights_are_not_stored_and_must_match_training(rows, tmp_path, hub):
    output_directory = tmp_path / "run"
    train_and_read_predictions(rows, output_directory, HOLD_OUT | NO_CISTM | PRETRAINED | TUNED)
    assert not [name for name in read_weights(output_directory) if "/backbone." in name]
    assert all(array.any() for name, array in read_weights(output_directory).items() if name.endswith(":up"))
    assert any(name.endswith(":up") for name in read_weights(output_directory))
    hub.publish_weights(seed=1)
    with pytest.raises(ModelError, match=TEST_BACKBONE):
        tomolens.load_model(output_directory)
    hub.weights_path.unlink()
    hub.is_reachable = False
    with pytest.raises(ModelError, match=f"(?is)(?=.*download).*{TEST_BACKBONE}"):
        tomolens.load_model(output_directory)


def test_evaluate_excludes_training_patients_even_under_new_id(
    finished_run, rows, unseen_patient_rows, tmp_path
):
    new_image = unseen_patient_rows[:1].assign(patient_id=" subject-005")
    table = pd.concat(
        [rows[:2], rows[2:4].assign(patient_id=["New-1", "New-2"]), new_image, unseen_patient_rows[1:9]]
    )
    metrics, failures = evaluate_rows(table, finished_run, tmp_path / "unseen")
    assert list(read_run_predictions(tmp_path / "unseen")["patient_id"]) == list(
        unseen_patient_rows["patient_id"][1:9]
    )
    assert metrics["warnings"][0].startswith("5 of these 13")
    assert not failures

    metrics, _ = evaluate_rows(
        table, finished_run, tmp_path / "all", include_seen=True, against=tmp_path / "unseen"
    )
    assert list(read_run_predictions(tmp_path / "all")["seen_in_training"]) == ["yes"] * 5 + ["no"] * 8
    assert metrics["warnings"][0].startswith("5 of these 13")
    assert (metrics["against_other"]["lesions"], metrics["against_other"]["auc_difference"]) == (8, 0)


def test_evaluate_rejects_training_set(finished_run, rows, tmp_path):
    with pytest.raises(TrainingError, match="24 of these 24 patients"):
        evaluate_rows(rows, finished_run, tmp_path / "report")
    assert not (tmp_path / "report").exists()


def test_evaluate_reports_bad_row_and_scores_remaining_rows(finished_run, unseen_patient_rows, tmp_path):
    unseen_patient_rows.loc[24, "file"] = "gone.png"
    metrics, [failures] = evaluate_rows(unseen_patient_rows[:7], finished_run, tmp_path / "report")
    assert "gone.png" in failures
    assert metrics["lesions"] == 6


def test_evaluate_replaces_neither_run_report_nor_own_input(finished_run, unseen_patient_rows, tmp_path):
    table = write_cohort_table(unseen_patient_rows, tmp_path / "earlier" / "predictions.csv")
    other = write_cohort_table(unseen_patient_rows, tmp_path / "other.csv")
    before = snapshot_directory(finished_run) | snapshot_directory(tmp_path)
    for boxes, output_directory, against in (
        (other, finished_run, None),
        (table, table.parent, None),
        (other, table.parent, table),
    ):
        with pytest.raises(TrainingError, match=output_directory.name):
            evaluate(
                TrainingData(tables=(boxes,)),
                output_directory,
                scoring=InferenceOptions(finished_run),
                against=against,
            )
    assert snapshot_directory(finished_run) | snapshot_directory(tmp_path) == before
