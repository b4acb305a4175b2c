"""Each output of training and evaluation holds only the data that it needs."""

import shutil

import numpy as np
import pandas as pd
import pytest

import tomolens
from support.cohort import HOLD_OUT, TUNED, create_job, read_run_predictions, write_cohort_table
from support.dicom_files import SMALL_SHAPE, build_tomosynthesis, write_dicom
from tomolens.core.progress import ignore_progress
from tomolens.imaging.crops import CropSettings, render_thumbnail
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.directory import read_card
from tomolens.workflows.classify import classify_rows
from tomolens.workflows.evaluate import evaluate
from tomolens.workflows.evaluation.report import render_report_thumbnail
from tomolens.workflows.execution.cluster.payload import SerializedPayload
from tomolens.workflows.execution.tasks import Executor
from tomolens.workflows.inference.batch import InferenceOptions, ignore_message, open_resumable_batch
from tomolens.workflows.rows import place_rows
from tomolens.workflows.training.job import TrainingData
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

USER_COLUMNS = {"Pt Name": "Quixley", "Nachname": "Quixley", "DOB": "1961-07-23", "note": "Ask Quixley"}
IDENTIFIERS = ["quixley", "subject", "1961-07-23", "19610723", "2019-03-17", "20190317"]


class SerializingExecutor(Executor):
    """Runs each task from the bytes that a Dask worker would receive, and records those bytes."""

    def __init__(self):
        self.payload = b""

    def map(self, shared, tasks, on_event=lambda *_: None):
        shared_payload, *task_payloads = payloads = [
            SerializedPayload.from_object(content) for content in (shared, *tasks)
        ]
        self.payload += b"".join(payload.__reduce__()[1][0] for payload in payloads).lower()
        return super().map(shared_payload.content, [payload.content for payload in task_payloads], on_event)


@pytest.fixture
def identified_rows(volume_rows, tmp_path):
    rows = volume_rows[1::2].drop(columns="link").reset_index(drop=True)
    for index, row in rows.iterrows():
        header = {"PatientName": "Quixley^Ann", "PatientBirthDate": "19610723", "StudyDate": "20190317"}
        rows.loc[index, "patient_id"] = patient_id = f"Subject-9{index:03}"
        dataset = build_tomosynthesis(
            np.asarray(tomolens.read_stack(row["file"])), PatientID=patient_id, **header
        )
        rows.loc[index, "file"] = str(write_dicom(dataset, tmp_path / f"{index}.dcm"))
    return rows.assign(**USER_COLUMNS)


def find_identifiers(payload, card):
    hashes = [value for patient_hashes in card.patients for value in patient_hashes.hashes]
    assert hashes
    return [text for text in (*IDENTIFIERS, *hashes) if text.encode() in payload]


def test_training_tasks_contain_no_identifier(finished_run, identified_rows, unseen_patient_rows, tmp_path):
    rows = pd.concat([identified_rows, unseen_patient_rows[16:].assign(slice=0)]).assign(
        shape=["oval", "irregular"] * 12
    )
    changes = (
        HOLD_OUT
        | TUNED
        | {"quality_from": str(finished_run), "tuning.epochs": 1, "tuning.extra_targets": ["shape"]}
    )
    train(create_job(rows, tmp_path / "run", changes), executor=(executor := SerializingExecutor()))
    assert b"irregular" in executor.payload
    assert find_identifiers(executor.payload, read_card(finished_run)) == []


def test_scoring_tasks_contain_no_identifier(finished_run, identified_rows, tmp_path):
    rows = place_rows(write_cohort_table(identified_rows[:2], tmp_path / "lesions.csv"))
    assert rows[0].stack.info.study_date == "2019-03-17"
    with open_resumable_batch(
        "privacy", InferenceOptions(finished_run), ignore_progress, ignore_message
    ) as batch:
        batch.executor = executor = SerializingExecutor()
        assert all(row.finding.score for row in classify_rows(batch, rows))
    assert b"0.dcm" in executor.payload
    assert find_identifiers(executor.payload, read_card(finished_run)) == []


def test_worker_restores_stack_info_with_user_overrides(identified_rows, tmp_path):
    overrides = {"view": "rcc", "row_spacing_mm": 0.3, "column_spacing_mm": 0.3}
    [row] = place_rows(write_cohort_table(identified_rows[:1].assign(**overrides), tmp_path / "lesions.csv"))
    assert row.stack.spacing_mm[1:] == (0.3, 0.3)
    assert vars(SerializedPayload.from_object(row.stack).content.info) == vars(row.stack.info)


def test_predictions_contain_only_requested_user_columns_and_join_to_table(
    finished_run, unseen_patient_rows, tmp_path
):
    rows = unseen_patient_rows[:6].assign(site=list("abcdef"), age=range(50, 56), **USER_COLUMNS)
    data = TrainingData(tables=(table := write_cohort_table(rows, tmp_path / "lesions.csv"),))
    evaluate(
        data, output_directory := tmp_path / "report", scoring=InferenceOptions(finished_run), by=["site"]
    )
    predictions = read_run_predictions(output_directory)
    assert not {"age", *USER_COLUMNS} & set(predictions)
    assert not [path for path in output_directory.iterdir() if b"Quixley" in path.read_bytes()]
    assert {(output_directory / name).resolve() for name in predictions["source_table"]} == {table}
    assert (
        list(rows["site"].iloc[predictions["source_line"] - 2]) == list(predictions["site"]) == list("abcdef")
    )


def test_copied_model_confirms_no_patient_and_evaluation_warns(finished_run, rows, tmp_path):
    shutil.copytree(finished_run / "model", model_directory := tmp_path / "model")
    assert read_card(finished_run).find_training_patients(set(rows["patient_id"])) == set(rows["patient_id"])
    assert read_card(model_directory).find_training_patients(set(rows["patient_id"])) == set()
    data = TrainingData(tables=(write_cohort_table(rows[:4], tmp_path / "lesions.csv"),))
    metrics, _ = evaluate(
        data, tmp_path / "report", scoring=InferenceOptions(model_directory), include_seen=True
    )
    assert read_card(model_directory).describe_unchecked_overlap() in metrics["warnings"]
    assert set(read_run_predictions(tmp_path / "report")["seen_in_training"]) == {"unknown"}


@pytest.mark.parametrize(("view", "burned_in_annotation"), [("lcc", "YES"), ("rcc", None)])
def test_report_thumbnail_omits_burned_in_text(view, burned_in_annotation, tmp_path):
    volume = generate_phantom(SMALL_SHAPE, seed=0).volume.copy()
    height, width = volume.shape[1:]
    clean_stack = tomolens.read_stack(write_dicom(build_tomosynthesis(volume, view), tmp_path / "clean.dcm"))
    volume[:, 4:10, width - 24 : width - 4] = volume.max()
    dataset = build_tomosynthesis(volume, view, BurnedInAnnotation=burned_in_annotation)
    stack = tomolens.read_stack(write_dicom(dataset, tmp_path / "volume.dcm"))
    unannotated_stack = stack.with_info(burned_in_annotation=False)
    lesion, settings = (
        tomolens.Lesion(2, 0, 0, width, height),
        CropSettings(size_px=100, context=1, shape="box"),
    )
    clean, unredacted = (
        render_thumbnail(source, lesion, settings).astype(int) for source in (clean_stack, unannotated_stack)
    )
    text_mask = unredacted - clean > 100
    masked = render_report_thumbnail(stack, lesion, settings)
    assert text_mask.any()
    assert masked[text_mask].max() <= clean[text_mask].max() + 5
    assert masked.max() > 100
