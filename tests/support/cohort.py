"""Cohorts of phantom patients, and training runs small enough for a test."""

import json
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image

from support.dicom_files import SMALL_SHAPE, build_tomosynthesis, write_dicom
from tomolens.imaging.phantom import generate_phantom
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.settings import PRESETS

TEST_BACKBONE = "test_resnet"
TINY_SETTINGS = {
    "random_start": True,
    "crop.size_px": 32,
    "crop.context": 1.8,
    "quality.backbone": TEST_BACKBONE,
    "quality.patches": 2,
    "quality.patch_px": 32,
    "quality.slices": 8,
    "quality.copies": 1,
    "quality.epochs": 2,
    "tuning.share": 0,
    "fusion.backbones": [TEST_BACKBONE],
    "fusion.mode": "concat",
    "fusion.epochs": 3,
    "fusion.batch": 32,
    "fusion.choose_epoch": True,
    "fusion.learning_rate": 0.003,
    "with_cistm": True,
    "cistm.canvas": (16, 16),
    "cistm.max_rounds": 2,
    "validation.folds": 2,
}
HOLD_OUT = {"validation.holdout": 0.25}
END_TO_END = {"quality.frozen": False, "fusion.frozen": False}
TUNED = {"tuning.share": 0.3, "tuning.epochs": 3, "tuning.learning_rate": 0.01, "tuning.extra_targets": []}
CISTM_ONLY = {"with_quality": False, "with_fusion": False}
FUSION_ONLY = {"with_quality": False, "with_cistm": False}


@cache
def _get_phantom(seed):
    return generate_phantom(SMALL_SHAPE, seed=seed)


def _create_row(path, patient, phantom):
    lesion = phantom.spiculated if patient % 2 else phantom.smooth
    return {
        "file": str(path),
        **{name: getattr(lesion, name) for name in ("x", "y", "width", "height")},
        "patient_id": f"Subject-{patient:03}",
        "label": "malignant" if patient % 2 else "benign",
    }


def write_slice_cohort(directory, patient_numbers):
    """Write a PNG slice for each patient and return their rows. Odd-numbered patients are malignant."""
    rows = []
    for patient in patient_numbers:
        phantom, path = _get_phantom(patient), directory / f"picture-{patient}.png"
        Image.fromarray((phantom.volume[phantom.smooth.slice] // 4).astype(np.uint8)).save(path)
        rows.append(_create_row(path, patient, phantom) | {"image_type": "dbt"})
    return pd.DataFrame(rows)


def write_linked_volume_cohort(directory, patient_numbers):
    """Like `write_slice_cohort`, with a CC and an MLO volume for each patient."""
    rows = []
    for patient in patient_numbers:
        for view, phantom in (("lcc", _get_phantom(patient)), ("lmlo", _get_phantom(patient + 24))):
            dataset = build_tomosynthesis(phantom.volume, view, PatientID=f"Subject-{patient:03}")
            path = write_dicom(dataset, directory / f"volume-{patient}-{view}.dcm")
            rows.append(
                _create_row(path, patient, phantom) | {"slice": phantom.smooth.slice, "link": f"L{patient}"}
            )
    return pd.DataFrame(rows)


def write_cohort_table(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False)
    return path


def create_job(rows, output_directory, changes=None, **data):
    """Return a tiny job on `rows`, whose table is written next to `output_directory`."""
    table = write_cohort_table(rows, output_directory.with_name(f"{output_directory.name}.csv"))
    settings = PRESETS["quick"].changed(TINY_SETTINGS | (changes or {}))
    return Job(data=TrainingData(tables=(table,), **data), settings=settings, out=output_directory)


def train_and_read_predictions(rows, output_directory, changes=None, **data):
    from tomolens.workflows.training.run import train  # imports torch

    train(create_job(rows, output_directory, changes, **data))
    return read_run_predictions(output_directory)


def read_run_predictions(output_directory):
    return pd.read_csv(output_directory / "predictions.csv")


def read_run_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_bytes())


def read_run_outputs(output_directory):
    """Return the content of a run's predictions and weights files."""
    return (output_directory / "predictions.csv").read_text("utf-8"), (
        output_directory / "model" / "weights.safetensors"
    ).read_bytes()


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
