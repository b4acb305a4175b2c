"""A run with `start_from` or `quality_from` inherits from that model."""

import pytest
from sklearn.metrics import roc_auc_score

from support.cohort import (
    HOLD_OUT,
    TEST_BACKBONE,
    create_job,
    read_run_predictions,
    train_and_read_predictions,
    write_cohort_table,
)
from tomolens.cli.main import main
from tomolens.core.errors import Cancelled
from tomolens.models.directory import read_card
from tomolens.models.export import export_model
from tomolens.workflows.evaluate import evaluate
from tomolens.workflows.inference.batch import InferenceOptions
from tomolens.workflows.training import run as run_module
from tomolens.workflows.training.job import read_job
from tomolens.workflows.training.readiness import check
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

UNCHANGED_HEADS = {"fusion.learning_rate": 1e-12}
IMAGE_TYPES = ["dbt", "dbt", "mammogram", "mammogram"] * 6


@pytest.fixture(scope="module")
def starting_run(cohort_rows, tmp_path_factory):
    """A model whose settings differ from the tiny defaults, calibrated for both image types."""
    output_directory = tmp_path_factory.mktemp("starting") / "origin"
    changes = {"with_cistm": False, "crop.size_px": 40, "fusion.mode": "sum", "licence": "Test Licence 1.0"}
    train_and_read_predictions(
        cohort_rows[:24].assign(image_type=IMAGE_TYPES), output_directory, HOLD_OUT | changes
    )
    return output_directory


def test_unchanged_networks_have_same_auc_in_train_and_evaluate(starting_run, unseen_patient_rows, tmp_path):
    rows = unseen_patient_rows.assign(image_type=IMAGE_TYPES)
    job = create_job(
        rows, tmp_path / "run", UNCHANGED_HEADS | {"start_from": str(starting_run), "validation.folds": 4}
    )
    training_metrics = train(job)
    evaluation_metrics, _ = evaluate(
        job.data, tmp_path / "evaluation", scoring=InferenceOptions(starting_run)
    )
    evaluated = read_run_predictions(tmp_path / "evaluation")
    expected_auc = roc_auc_score(evaluated["label"] == "malignant", evaluated["malignancy"])
    assert training_metrics["auc"] == pytest.approx(expected_auc)
    assert evaluation_metrics["auc"] == pytest.approx(expected_auc)
    assert training_metrics["by_patient"]["auc"] == pytest.approx(expected_auc)


def test_settings_calibrations_and_licence_are_inherited_and_reported(
    starting_run, unseen_patient_rows, tmp_path
):
    changes = HOLD_OUT | {"start_from": str(starting_run), "fusion.backbones": ["test_convnext"]}
    metrics = train(create_job(unseen_patient_rows, output_directory := tmp_path / "run", changes))
    starting_card, card = read_card(starting_run), read_card(output_directory)
    assert (card.crop, card.quality, card.cistm) == (starting_card.crop, starting_card.quality, None)
    assert (card.fusion.backbones, card.fusion.mode) == ((TEST_BACKBONE,), "sum")
    assert card.calibration.lines["mammogram"] == starting_card.calibration.lines["mammogram"]
    assert card.calibration.lines["dbt"] != starting_card.calibration.lines["dbt"]
    assert list(card.results) == ["dbt"]
    assert read_job(output_directory).settings.crop == starting_card.crop
    assert any("crop.size_px" in warning and "test_convnext" in warning for warning in metrics["warnings"])
    for text in ((output_directory / "report.html").read_text("utf-8"), card.about["started_from"]):
        assert starting_card.identity in text
        assert "Test Licence 1.0" in text


def test_flag_that_contradicts_starting_model_is_rejected(
    starting_run, unseen_patient_rows, tmp_path, capsys
):
    table = write_cohort_table(unseen_patient_rows, tmp_path / "lesions.csv")
    arguments = [
        "--boxes",
        table,
        "--out",
        tmp_path / "run",
        "--start-from",
        starting_run,
        "--crop-size-px",
        64,
    ]
    assert main(["train", *map(str, arguments)]) == 1
    assert "crop.size_px" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_unfinished_run_keeps_settings_that_differ_from_starting_model(
    starting_run, unseen_patient_rows, tmp_path, monkeypatch
):
    job = create_job(
        unseen_patient_rows,
        tmp_path / "run",
        HOLD_OUT | {"start_from": str(starting_run), "with_cistm": False},
    )

    def cancel_after_first_checkpoint(event):
        if list(job.out.glob("checkpoints/*/*.safetensors")):
            raise Cancelled

    with monkeypatch.context() as patch:  # as the first release, which inherited no settings
        patch.setattr(run_module, "inherit_settings", lambda job, overwrite: (job, []))
        with pytest.raises(Cancelled):
            train(job, on_event=cancel_after_first_checkpoint)
    assert check(job).state == "resumable"
    metrics = train(job)
    assert read_card(job.out).crop == job.settings.crop
    assert any("crop.size_px" in warning for warning in metrics["warnings"])


def test_exported_model_supplies_backbones_offline(rows, unseen_patient_rows, tmp_path, hub):
    changes = HOLD_OUT | {"random_start": False, "with_cistm": False}
    train_and_read_predictions(rows, tmp_path / "origin", changes)
    export_model(tmp_path / "origin", tmp_path / "exported")
    hub.weights_path.unlink()
    hub.is_reachable = False
    hub.requests.clear()
    for setting in ("start_from", "quality_from"):
        job = create_job(
            unseen_patient_rows, tmp_path / setting, changes | {setting: str(tmp_path / "exported")}
        )
        assert check(job).downloads == []
        metrics = train(job)
        assert read_card(job.out).public_backbones == read_card(tmp_path / "origin").public_backbones
        assert read_card(tmp_path / "exported").describe_unchecked_overlap() in metrics["warnings"]
    assert hub.requests == []
