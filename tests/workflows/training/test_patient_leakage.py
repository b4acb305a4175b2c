"""No patient is in both the training and the test set, and nothing is selected on test patients."""

from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from pydicom import uid

import tomolens
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    FUSION_ONLY,
    HOLD_OUT,
    TEST_BACKBONE,
    TUNED,
    create_job,
    read_run_metrics,
    read_run_outputs,
    read_run_predictions,
    train_and_read_predictions,
    write_cohort_table,
)
from support.dicom_files import build_tomosynthesis, write_dicom
from tomolens.core.errors import TrainingError
from tomolens.core.progress import ignore_progress
from tomolens.io.tables.mapping import PathologySheet, TableMapping
from tomolens.models.directory import read_card
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.evaluate import evaluate
from tomolens.workflows.inference.batch import InferenceOptions
from tomolens.workflows.training.job import TrainingData
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

SPLIT_COLUMN = {"validation.split_column": "split"}
OPPOSITE = {"benign": "malignant", "malignant": "benign"}


def find_training_patient_ids(output_directory, rows):
    return read_card(output_directory).find_training_patients(set(rows["patient_id"]))


@pytest.mark.parametrize(
    "changes", [{}, END_TO_END, TUNED | {"tuning.share": 0.5}], ids=["frozen", "end to end", "tuned"]
)
def test_saved_model_is_independent_of_test_patients(rows, unseen_patient_rows, tmp_path, changes):
    """Giving each test row a mass of the other class leaves every weight and threshold as it was."""
    rows["split"] = ["train"] * 20 + ["test"] * 4
    swapped = rows.copy()
    location_columns = ["file", "x", "y", "width", "height"]
    swapped.loc[20:, location_columns] = unseen_patient_rows[location_columns][1:5].set_axis(range(20, 24))
    first, second = (
        train_and_read_predictions(table, tmp_path / name, SPLIT_COLUMN | changes)
        for name, table in (("a", rows), ("b", swapped))
    )
    assert list(first["row"]) == list(second["row"]) == [20, 21, 22, 23]
    assert not first["fusion"].equals(second["fusion"])
    assert read_run_outputs(tmp_path / "a")[1] == read_run_outputs(tmp_path / "b")[1]
    assert read_card(tmp_path / "a").calibration == read_card(tmp_path / "b").calibration
    assert find_training_patient_ids(tmp_path / "a", rows) == set(rows["patient_id"][:20])


def test_fold_predictions_are_independent_of_own_labels(rows, tmp_path):
    rows["split"] = ["A", "A", "B", "B"] * 6
    swapped = rows.assign(label=rows["label"].where(rows["split"] == "B", rows["label"].map(OPPOSITE)))
    first, second = (
        train_and_read_predictions(table, tmp_path / name, SPLIT_COLUMN)
        .drop(columns=["label", "model", "source_table"])
        .groupby("split")
        for name, table in (("a", rows), ("b", swapped))
    )
    pd.testing.assert_frame_equal(first.get_group("A"), second.get_group("A"), check_exact=True)
    assert not first.get_group("B")["malignancy"].equals(second.get_group("B")["malignancy"])


def test_rows_of_patient_share_fold_in_every_repeat(cohort_rows, tmp_path):
    rows = cohort_rows[:48].assign(patient_id=[f"p{index}" for index in range(24)] * 2)
    rows.loc[24:, "patient_id"] = rows["patient_id"].str.upper()
    predictions = train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY | {"validation.repeats": 2})
    folds = predictions.pivot(index="row", columns="repeat", values="fold").to_numpy()
    assert folds.shape == (48, 2)
    assert (folds[:24] == folds[24:]).all()
    assert 0 < (folds[:, 0] == folds[:, 1]).mean() < 1


EXPORTS = {
    "copy.png": lambda image: image,
    "other-format.tif": lambda image: image,
    "lossy.jpg": lambda image: image,
    "mirrored.png": ImageOps.mirror,
    "rewindowed.png": lambda image: image.point(lambda grey: 255 * (grey / 255) ** 0.8),
    "enlarged.png": lambda image: ImageOps.scale(image, 2),
}


def test_duplicate_image_under_two_ids_is_one_patient_in_any_export(rows, tmp_path):
    duplicate_rows = rows.assign(patient_id=[f"Twin-{index}" for index in range(24)])
    for index, (name, export) in zip(range(24), cycle(EXPORTS.items())):
        with Image.open(rows["file"][index]) as image:
            export(image).save(path := tmp_path / f"{index}-{name}", quality=90)
        duplicate_rows.loc[index, "file"] = str(path)
    duplicate_rows.loc[3::6, "x"] = 200 - duplicate_rows["x"] - duplicate_rows["width"]
    duplicate_rows.loc[5::6, ["x", "y"]] *= 2
    # Reversed, so that round-robin assignment cannot pair them by chance.
    predictions = train_and_read_predictions(
        pd.concat([rows, duplicate_rows[::-1]]), tmp_path / "run", CISTM_ONLY
    )
    assert list(predictions["fold"][:24]) == list(predictions["fold"][:23:-1])
    assert list(predictions["same_patient_as"][:23:-1]) == list(rows["patient_id"])
    assert (
        read_run_metrics(tmp_path / "run")["patients"] == read_card(tmp_path / "run").about["patients"] == 24
    )


def test_reencoded_volume_with_new_uid_and_id_is_same_patient(volume_rows, tmp_path):
    rows = volume_rows[::2].drop(columns="link").reset_index(drop=True)
    duplicate_rows = rows.assign(patient_id=[f"Other-{index}" for index in range(16)], slice=1)
    syntaxes = cycle([uid.JPEG2000Lossless, uid.RLELossless, uid.ImplicitVRLittleEndian])
    for index, syntax in zip(range(16), syntaxes, strict=False):
        dataset = build_tomosynthesis(
            np.asarray(tomolens.read_stack(rows["file"][index])), PatientID="anonymous"
        )
        dataset.SOPInstanceUID = uid.generate_uid()
        duplicate_rows.loc[index, "file"] = str(write_dicom(dataset, tmp_path / f"{index}.dcm", syntax))
    folds = train_and_read_predictions(
        pd.concat([rows, duplicate_rows[::-1]]), tmp_path / "both", CISTM_ONLY | {"validation.folds": 4}
    )["fold"]
    assert list(folds[:16]) == list(folds[:15:-1])

    train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY | {"validation.folds": 4})
    data = TrainingData(tables=(write_cohort_table(duplicate_rows, tmp_path / "again.csv"),))
    with pytest.raises(TrainingError, match="16 of these 16"):
        evaluate(data, tmp_path / "report", scoring=InferenceOptions(tmp_path / "run"))


@pytest.mark.parametrize("collection", ["dbt-slices", "cbis-masses"])
def test_real_images_of_different_patients_are_not_duplicates(shared_data, tmp_path, collection):
    rows = pd.read_csv(shared_data / collection / "lesions.csv")[:60]
    rows["file"] = [str(shared_data / collection / path) for path in rows["file"]]
    cohort = load_cohort(
        TrainingData(tables=(write_cohort_table(rows, tmp_path / "real.csv"),)), ignore_progress
    )
    cohort.detect_duplicates(ignore_progress)
    assert len(cohort.lesions) == 60
    assert all(sample.pixel_keys and not sample.same_patient_as for sample in cohort.lesions)


def test_missing_ids_require_option_which_groups_images_and_linked_views(cohort_rows, tmp_path):
    views = cohort_rows[:48].drop(columns="patient_id").assign(link=[f"L{index}" for index in range(24)] * 2)
    rows = pd.concat([views, views[:24].assign(link="")])
    with pytest.raises(TrainingError, match="patient_id"):
        train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY)
    folds = train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY, patient_per_file=True)["fold"]
    assert list(folds[:24]) == list(folds[24:48]) == list(folds[48:])


def test_missing_ids_are_read_from_dicom(volume_rows, tmp_path):
    predictions = train_and_read_predictions(
        volume_rows.drop(columns=["patient_id", "link"]),
        tmp_path / "run",
        CISTM_ONLY | {"validation.folds": 4},
    )
    assert list(predictions["patient_id"]) == list(volume_rows["patient_id"])
    assert set(predictions.groupby("patient_id")["fold"].nunique()) == {1}


def test_holdout_is_stratified_and_excluded_from_saved_model(rows, tmp_path):
    predictions = train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY | HOLD_OUT)
    assert predictions["label"].value_counts().to_dict() == {"benign": 3, "malignant": 3}
    assert find_training_patient_ids(tmp_path / "run", rows) == set(rows["patient_id"]) - set(
        predictions["patient_id"]
    )


def test_tuning_patients_are_not_tested_and_dbt_is_kept_for_testing(cohort_rows, tmp_path):
    rows = cohort_rows[:48].assign(image_type=["mammogram"] * 32 + ["dbt"] * 16)
    predictions = train_and_read_predictions(
        rows, tmp_path / "run", FUSION_ONLY | TUNED | {"tuning.share": 0.5}
    )
    assert predictions["image_type"].value_counts().to_dict() == {"mammogram": 16, "dbt": 16}
    assert find_training_patient_ids(tmp_path / "run", rows) == set(rows["patient_id"])


@pytest.mark.parametrize("setting", ["start_from", "quality_from"])
def test_patients_of_source_model_are_never_tested(
    finished_run, rows, unseen_patient_rows, tmp_path, setting
):
    changes = {setting: str(finished_run), "with_cistm": False}
    with pytest.raises(TrainingError, match="24 patients"):
        train_and_read_predictions(rows, tmp_path / "run", changes)
    renamed = rows[:2].assign(patient_id=["New-1", "New-2"])
    predictions = train_and_read_predictions(
        pd.concat([renamed, rows[2:4], unseen_patient_rows]), tmp_path / "run", changes
    )
    assert list(predictions["patient_id"]) == list(unseen_patient_rows["patient_id"])
    assert any(warning.startswith("4 patients") for warning in read_run_metrics(tmp_path / "run")["warnings"])
    assert find_training_patient_ids(tmp_path / "run", rows) == set(rows["patient_id"])
    assert finished_run.parent.name not in (tmp_path / "run" / "model" / "model.json").read_text("utf-8")


def test_starting_model_supplies_members_and_tomoqa(finished_run, unseen_patient_rows, tmp_path, hub):
    changes = {"start_from": str(finished_run), "random_start": False, "fusion.learning_rate": 1e-12}
    train(create_job(unseen_patient_rows, tmp_path / "run", changes | HOLD_OUT | {"with_cistm": False}))
    starting_model = tomolens.load_model(finished_run)
    for row in read_run_predictions(tmp_path / "run").to_dict("records"):
        stack = tomolens.read_stack(tmp_path / "run" / row["file"])
        score = starting_model.classify(
            stack, tomolens.Lesion(0, row["x"], row["y"], row["width"], row["height"])
        )
        assert np.allclose(
            [row["fusion"], row["quality"]], [score.members[TEST_BACKBONE], score.quality], atol=2e-3
        )
    assert not hub.requests
    assert read_card(tmp_path / "run").random_start


def load_deduplicated_cohort(*tables, **data):
    cohort = load_cohort(TrainingData(tables=tables, **data), ignore_progress)
    cohort.detect_duplicates(ignore_progress)
    return cohort


@pytest.mark.parametrize(
    ("ids", "patient_count"),
    [
        (["00024", "24", "24.0", "240"], 2),
        (["DBT-P00024", "dbt p24", "DBT_P024", "DBT-S00024"], 2),
        (["1-23", "12-3", "123", "0"], 4),
    ],
)
def test_patient_id_formats_are_normalized(rows, tmp_path, ids, patient_count):
    assert (
        load_deduplicated_cohort(
            write_cohort_table(rows[:4].assign(patient_id=ids), tmp_path / "t.csv")
        ).patient_count
        == patient_count
    )


def test_exported_slice_belongs_to_patient_of_its_volume(rows, tmp_path):
    frames = np.array([np.asarray(Image.open(path)) for path in rows["file"][:3]], np.uint16) * 4
    volume = str(write_dicom(build_tomosynthesis(frames, PatientID="Other"), tmp_path / "volume.dcm"))
    both = pd.concat([rows[:1].assign(slice=0), rows[:1].assign(slice=0, file=volume, patient_id="Other")])
    assert load_deduplicated_cohort(write_cohort_table(both, tmp_path / "t.csv")).patient_count == 1


def test_mapping_ignores_table_without_its_columns(rows, unseen_patient_rows, tmp_path):
    custom_rows = rows.drop(columns="label").rename(columns={"x": "Left", "patient_id": "MRN"})
    pathology_rows = pd.DataFrame(
        {"Case": [*rows["patient_id"], "Secret"], "Result": [*rows["label"], "benign"]}
    )
    sheet = PathologySheet(
        path=write_cohort_table(pathology_rows, tmp_path / "lab.csv"), column="Result", keys={"MRN": "Case"}
    )
    mapping = TableMapping(columns={"x": "Left", "patient_id": "MRN"}, pathology=sheet)
    cohort = load_deduplicated_cohort(
        write_cohort_table(custom_rows, tmp_path / "a.csv"),
        write_cohort_table(unseen_patient_rows, tmp_path / "b.csv"),
        mapping=mapping,
    )
    assert cohort.summary == "48 lesions of 48 patients: 24 benign, 24 malignant."
    [warning] = cohort.warnings
    assert "26" in warning
    assert "Secret" not in warning


def test_evaluation_reports_overlap_check_and_copies_no_name(finished_run, unseen_patient_rows, tmp_path):
    data = TrainingData(
        tables=(
            write_cohort_table(unseen_patient_rows.assign(**{"Patient name": "Doe"}), tmp_path / "t.csv"),
        )
    )
    metrics, _ = evaluate(data, tmp_path / "report", scoring=InferenceOptions(finished_run))
    assert any("another ID" in warning for warning in metrics["warnings"])
    assert metrics["about"]["Data"].startswith("t.csv: 24 lesions")
    assert "Doe" not in (tmp_path / "report" / "predictions.csv").read_text("utf-8")


def test_score_notes_training_patient(finished_run, rows):
    model, row = tomolens.load_model(finished_run), rows.iloc[0]
    lesion = tomolens.Lesion(0, row["x"], row["y"], row["width"], row["height"])
    for patient, is_known in ((row["patient_id"], True), ("Nobody", False)):
        notes = model.classify(tomolens.read_stack(row["file"]).with_info(patient_id=patient), lesion).notes
        assert any("this ID" in note for note in notes) == is_known
