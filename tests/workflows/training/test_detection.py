"""Training and evaluation of a detector, with normal images."""

import numpy as np
import pandas as pd
import pytest

import tomolens
from support import cohort
from tomolens.cli.main import main
from tomolens.core.errors import Cancelled, TableError, TrainingError
from tomolens.core.progress import ignore_progress
from tomolens.models.directory import DETECTOR_FILE, WEIGHTS_FILE, read_card
from tomolens.workflows.datasets.detection_cohort import load_detection_cohort
from tomolens.workflows.evaluation.results import read_results
from tomolens.workflows.training.detection.plan import create_detection_plan
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.job import read_job
from tomolens.workflows.training.readiness import check

NORMAL_COLUMNS = ["file", "patient_id", "image_type"]
DETECTION_SETTINGS = {
    "task": "detection",
    "detection.backbone": cohort.TEST_BACKBONE,
    "detection.image_px": 64,
    "detection.crop_px": 48,
    "detection.epochs": 2,
    "detection.crops_per_epoch": 4,
    "detection.batch": 4,
}


def create_detection_job(lesion_rows, normal_rows, output_directory, changes=None, **data):
    normal_table = cohort.write_cohort_table(normal_rows, output_directory.with_name("normals.csv"))
    return cohort.create_job(
        lesion_rows,
        output_directory,
        DETECTION_SETTINGS | (changes or {}),
        normal_tables=[normal_table],
        **data,
    )


def create_small_job(rows, output_directory, changes=None):
    """Return a job on six lesions without pathology and two normal images."""
    lesion_rows = rows[:6].drop(columns="label").assign(patient_name="Doe^Jane")
    return create_detection_job(lesion_rows, rows[6:8][NORMAL_COLUMNS], output_directory, changes)


def run_training(job, **options):
    from tomolens.workflows.training.run import train  # imports torch

    return train(job, **options)


@pytest.fixture(scope="module")
def detection_run(cohort_rows, finished_run, tmp_path_factory):
    """A run that adds a detector to `finished_run`, on patients that also trained that classifier."""
    output_directory = tmp_path_factory.mktemp("detection") / "run"
    run_training(create_small_job(cohort_rows, output_directory, {"start_from": str(finished_run)}))
    return output_directory


def test_image_with_an_invalid_row_is_skipped_with_its_other_lesions(rows, tmp_path):
    lesion_rows = pd.concat([rows[:3], rows[:1].assign(x="left"), rows[1:2].assign(width=-4)])
    job = create_detection_job(lesion_rows, rows[3:5][NORMAL_COLUMNS], tmp_path / "run")

    loaded = load_detection_cohort(job.data, ignore_progress)

    lesion_counts = {image.canonical_patient_id: len(image.lesions) for image in loaded.images}
    assert lesion_counts == {"Subject-002": 1, "Subject-003": 0, "Subject-004": 0}
    assert len(loaded.bad_rows) == 2
    with pytest.raises(TrainingError, match="--skip-bad-rows"):
        loaded.require_usable()


def test_normal_row_with_a_box_or_an_annotated_image_is_invalid(rows, tmp_path):
    normal_rows = pd.concat([rows[:1][NORMAL_COLUMNS], rows[4:5], rows[5:6][NORMAL_COLUMNS]])
    job = create_detection_job(rows[:2], normal_rows, tmp_path / "run")

    loaded = load_detection_cohort(job.data, ignore_progress)

    assert sorted(message.split(":")[1] for message in loaded.bad_rows) == [" Line 2", " Line 3"]
    assert [len(image.lesions) for image in loaded.images] == [1, 1, 0]


def test_normal_table_requires_a_file_column(rows, tmp_path):
    job = create_detection_job(rows[:2], rows[2:4][["patient_id", "image_type"]], tmp_path / "run")
    with pytest.raises(TableError, match=r"normals\.csv"):
        load_detection_cohort(job.data, ignore_progress)


def test_classification_rejects_normal_tables(rows, tmp_path):
    job = create_detection_job(
        rows[:2], rows[2:4][NORMAL_COLUMNS], tmp_path / "run", {"task": "classification"}
    )
    (error,) = check(job).errors
    assert "--normals" in error


def test_normal_and_lesion_images_of_a_patient_share_a_fold(rows, tmp_path):
    normal_rows = rows[6:12][NORMAL_COLUMNS].assign(patient_id=[f"subject_{index}" for index in range(6)])
    job = create_detection_job(rows[:6], normal_rows, tmp_path / "run", {"validation.folds": 3})

    plan = create_detection_plan(job.settings, load_detection_cohort(job.data, ignore_progress).images)

    assert sorted(np.concatenate([fold.test for fold in plan.folds])) == list(range(12))
    assert all(not set(fold.train % 6) & set(fold.test % 6) for fold in plan.folds)
    assert len(plan.folds[-1].train) == 12
    assert (plan.source.identity, plan.inherits_detector) == (read_card().identity, False)


@pytest.mark.slow
def test_run_saves_the_source_classifier_with_a_detector(detection_run, finished_run, rows):
    model, source = tomolens.load_model(detection_run), read_card(finished_run)

    assert (detection_run / "model" / WEIGHTS_FILE).read_bytes() == (
        finished_run / "model" / WEIGHTS_FILE
    ).read_bytes()
    assert model.card.calibration == source.calibration
    assert source.identity in model.card.about["classifier_from"]
    assert model.card.detector.results["dbt"].lesions == 6
    assert model.detect_on_slice(tomolens.read_stack(rows["file"][0]), 0)
    assert check(read_job(detection_run)).state == "finished"
    assert not check(read_job(detection_run)).errors


@pytest.mark.slow
def test_metrics_agree_with_the_predictions_table(detection_run):
    from tomolens.workflows.evaluation.detection_report import SINGLE_SLICE_WARNING

    metrics = cohort.read_run_metrics(detection_run)
    predictions = pd.read_csv(
        detection_run / "predictions.csv", converters={"detector_score": lambda text: float(text or "nan")}
    )
    result = metrics["by_image_type"]["dbt"]
    threshold = read_card(detection_run).detector.thresholds["dbt"].candidate
    normal_files = predictions["file"][predictions["row_type"] == "normal_image"]
    reported = predictions[predictions["detector_score"] >= threshold]
    is_on_normal = reported["file"][reported["row_type"] == "false_mark"].isin(normal_files)

    assert (result["lesion_images"], result["normal_images"], len(normal_files)) == (6, 2, 2)
    assert result["false_marks_on_normal_images"]["value"] == pytest.approx(is_on_normal.sum() / 2)
    assert result["false_marks_on_lesion_images"]["value"] == pytest.approx((~is_on_normal).sum() / 6)
    assert result["sensitivity_at_threshold"]["value"] == pytest.approx(
        (reported["row_type"] == "lesion").sum() / 6
    )
    page = (detection_run / "report.html").read_text("utf-8")
    assert SINGLE_SLICE_WARNING in page
    assert "data:image/svg+xml" in page
    assert read_results(detection_run).summary == metrics["headline"]
    for path, content in cohort.snapshot_directory(detection_run).items():
        assert b"Doe^Jane" not in content
        assert b"Subject-" not in content or path.name == "predictions.csv"


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_detector(detection_run, finished_run, rows, tmp_path):
    job, events = create_small_job(rows, tmp_path / "run", {"start_from": str(finished_run)}), []

    def cancel_in_final_model(event):
        if isinstance(event, EpochEvent) and event.fold_label == "final model":
            raise Cancelled

    with pytest.raises(Cancelled):
        run_training(job, on_event=cancel_in_final_model)
    run_training(job, on_event=events.append)

    assert {event.fold_label for event in events if isinstance(event, EpochEvent)} == {"final model"}
    assert read_card(job.out).detector == read_card(detection_run).detector


@pytest.mark.slow
def test_starting_detector_is_fine_tuned_and_its_patients_are_not_tested(
    detection_run, cohort_rows, tmp_path
):
    from safetensors.numpy import load_file

    changes = {"start_from": str(detection_run), "detection.image_px": 96, "detection.learning_rate": 1e-6}
    lesion_rows = cohort_rows.iloc[[0, 1, 50, 51]]
    job = create_detection_job(lesion_rows, cohort_rows[52:53][NORMAL_COLUMNS], tmp_path / "run", changes)

    run_training(job)

    tested_ids = set(cohort.read_run_predictions(job.out)["patient_id"])
    assert tested_ids == {"Subject-050", "Subject-051", "Subject-052"}
    assert read_card(job.out).detector.settings.image_px == 64
    initial, tuned = (load_file(run / "model" / DETECTOR_FILE) for run in (detection_run, job.out))
    np.testing.assert_allclose(tuned["dense_head.weight"], initial["dense_head.weight"], atol=1e-4)


@pytest.mark.slow
def test_classification_run_keeps_the_starting_detector(detection_run, unseen_patient_rows, tmp_path):
    changes = cohort.HOLD_OUT | {"start_from": str(detection_run), "with_cistm": False}
    job = cohort.create_job(unseen_patient_rows, tmp_path / "run", changes)

    run_training(job)

    assert read_card(job.out).detector == read_card(detection_run).detector
    assert tomolens.load_model(job.out).detector


@pytest.mark.slow
def test_evaluate_command_excludes_training_patients(
    detection_run, finished_run, cohort_rows, tmp_path, capsys
):
    boxes = cohort.write_cohort_table(
        cohort_rows.iloc[[0, 50, 51]].drop(columns="label"), tmp_path / "boxes.csv"
    )
    normals = cohort.write_cohort_table(cohort_rows.iloc[[6, 52]][NORMAL_COLUMNS], tmp_path / "normals.csv")
    command = [
        "evaluate",
        "--task",
        "detection",
        "--boxes",
        boxes,
        "--normals",
        normals,
        "--out",
        tmp_path / "out",
    ]

    assert main([*map(str, command), "--model", str(finished_run)]) == 1
    assert main([*map(str, command), "--model", str(detection_run)]) == 0

    metrics = cohort.read_run_metrics(tmp_path / "out")
    result = metrics["by_image_type"]["dbt"]
    assert (result["lesions"], result["normal_images"]) == (2, 1)
    assert result["thresholds"] == read_card(detection_run).detector.thresholds["dbt"].model_dump()
    assert metrics["headline"] in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"validation.repeats": 2}, "--validation-repeats"),
        ({"validation.folds": 7}, "--validation-folds"),
        ({"detection.backbone": "test_vit"}, "test_vit"),
    ],
)
def test_unusable_setting_is_named_before_anything_is_written(rows, tmp_path, changes, expected_text):
    with pytest.raises(TrainingError, match=expected_text):
        run_training(create_small_job(rows, tmp_path / "run", changes))
    assert not (tmp_path / "run").exists()
