"""Patient IDs that name one image, as CBIS-DDSM's DICOM files do."""

import shutil

import pandas as pd
import pytest

from support.cohort import CISTM_ONLY, create_job, read_run_predictions, write_cohort_table
from tomolens.core.errors import TrainingError
from tomolens.core.progress import ignore_progress
from tomolens.models.directory import read_card
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.datasets.patient_identity import find_seen_patients
from tomolens.workflows.evaluate import evaluate
from tomolens.workflows.inference.batch import InferenceOptions
from tomolens.workflows.training.job import TrainingData
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow


def assign_ids(rows, id_format):
    return rows.assign(patient_id=[id_format.format(index) for index in range(len(rows))])


def test_views_of_patient_share_fold_and_are_recognized_by_evaluate(cohort_rows, tmp_path):
    first_views = assign_ids(cohort_rows[:24], "Mass-Training_P_{:05}_LEFT_CC")
    second_views = assign_ids(cohort_rows[24:48], "Calc-Test_P_{:05}_RIGHT_MLO_1")
    metrics = train(create_job(pd.concat([first_views, second_views[::-1]]), tmp_path / "run", CISTM_ONLY))
    folds = read_run_predictions(tmp_path / "run")["fold"]
    assert list(folds[:24]) == list(folds[:23:-1])
    assert metrics["patients"] == metrics["by_patient"]["lesions"] == 24
    assert any("side or view" in warning for warning in metrics["warnings"])

    data = TrainingData(
        tables=(write_cohort_table(assign_ids(cohort_rows[48:52], "P_{:05}"), tmp_path / "plain.csv"),)
    )
    with pytest.raises(TrainingError, match="4 of these 4"):
        evaluate(data, tmp_path / "report", scoring=InferenceOptions(tmp_path / "run"))


def test_files_named_by_view_are_one_patient_without_ids(rows, tmp_path):
    names = ["7_LEFT_CC.png", "7_RIGHT_MLO.png", "8_LEFT_CC.png", "9.png"]
    files = [shutil.copy(source, tmp_path / name) for source, name in zip(rows["file"], names, strict=False)]
    table = write_cohort_table(
        rows[:4].drop(columns="patient_id").assign(file=files), tmp_path / "lesions.csv"
    )
    cohort = load_cohort(TrainingData(tables=(table,), patient_per_file=True), ignore_progress)
    cohort.detect_duplicates(ignore_progress)
    assert cohort.patient_count == 3


@pytest.mark.parametrize("stored_id", ["P_00001", "Mass-Training_P_00001_RIGHT_MLO"])
def test_per_image_id_matches_stored_plain_id_or_other_view(
    finished_run, unseen_patient_rows, tmp_path, stored_id
):
    rows = assign_ids(unseen_patient_rows[:3], "Mass-Training_P_{:05}_LEFT_CC")
    lesions = load_cohort(
        TrainingData(tables=(write_cohort_table(rows, tmp_path / "lesions.csv"),)), ignore_progress
    ).lesions
    card = read_card(finished_run).record_lineage({stored_id}, [])
    assert find_seen_patients([card], lesions) == {"Mass-Training_P_00001_LEFT_CC"}
