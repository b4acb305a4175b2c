"""Evaluate one change to the bundled model's recipe, using only its fine-tuning patients.

    python research/experiment.py DATA OUT NAME [SETTING=JSON ...]

Two thirds of those patients fine-tune one backbone and fit a logistic head; the rest are scored. The test
patients of the model card are excluded. The scores are written to OUT/NAME.csv, for paired comparisons.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from public_tables import prepare_public_tables
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tomolens.core.progress import ignore_progress
from tomolens.imaging.crops import extract_lesion_crop
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import select_device
from tomolens.models.backends.lora import merge_adapters
from tomolens.models.fusion.augmentation import AUGMENTATION_MARGIN
from tomolens.models.fusion.lora_training import build_tuning_targets, train_adapters
from tomolens.models.fusion.network import stack_flips
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.training.job import TrainingData
from tomolens.workflows.training.settings import TrainingSettings
from tomolens.workflows.training.splits import PatientSplitter

BASELINE = {
    "fusion.backbones": ["convnext"],
    "crop.size_px": 128,
    "crop.context": 1.8,
    "tuning.share": 0.8,
    "tuning.rank": 8,
    "tuning.fixed_share": 0,
    "tuning.epochs": 8,
    "tuning.learning_rate": 0.001,
    "tuning.jitter": 0.15,
    "tuning.scanner": 0,
    "tuning.extra_targets": [],
}


def main(data_directory: str, output_directory: str, name: str, *assignments: str) -> None:
    changes = {key: json.loads(value) for key, _, value in (text.partition("=") for text in assignments)}
    frozen = changes.pop("frozen", False)
    settings = TrainingSettings().changed(BASELINE | changes)
    with tempfile.TemporaryDirectory() as temporary_directory:
        cohort = load_cohort(
            TrainingData(tables=prepare_public_tables(Path(data_directory), Path(temporary_directory))),
            ignore_progress,
        )
    # The split does not depend on the experiment's seed.
    splitter = PatientSplitter(
        cohort.lesions, np.zeros(len(cohort.lesions), bool), TrainingSettings().changed(BASELINE)
    )
    tuning_indices = splitter.reserve_tuning_lesions()
    cohort.lesions, patients = (
        [cohort.lesions[index] for index in tuning_indices],
        splitter.patients[tuning_indices],
    )
    cohort.extract_samples(
        lambda sample, slice_image: [
            extract_lesion_crop(slice_image, sample.lesion, settings.crop, margin)
            for margin in (1, AUGMENTATION_MARGIN)
        ],
        ignore_progress,
    )
    crops, wide_crops = (np.stack(column).astype(np.float16) for column in zip(*cohort.samples, strict=True))
    labels = np.array([sample.malignant for sample in cohort.lesions])
    train_indices, test_indices = next(
        StratifiedGroupKFold(3, shuffle=True, random_state=0).split(labels, labels, patients)
    )

    start_time, device = time.process_time(), select_device()
    backbone, tuned = (Backbone.from_pretrained(settings.fusion.backbones[0], device) for _ in range(2))
    if not frozen:
        cells = [cohort.lesions[index].row.cells for index in train_indices]
        targets = build_tuning_targets(labels[train_indices], cells, settings.tuning.extra_targets)
        adapters = train_adapters(
            tuned, wide_crops[train_indices], targets, settings.crop.size_px, settings.tuning, settings.seed
        )
        merge_adapters(backbone.network, adapters)
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.002, max_iter=1000))
    head.fit(backbone.freeze().extract_features(crops[train_indices]), labels[train_indices])
    logits = head.decision_function(backbone.extract_features(stack_flips(crops[test_indices])).mean(axis=1))
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    scores = {
        "patient": patients[test_indices],
        "label": labels[test_indices],
        "logit": logits,
        "change": " ".join(assignments),
    }
    pd.DataFrame(scores).to_csv(Path(output_directory, f"{name}.csv"), index=False)
    auc, seconds = roc_auc_score(labels[test_indices], logits), time.process_time() - start_time
    print(f"{name}: AUC {auc:.3f} on {len(test_indices)} lesions, {seconds:.0f} s of CPU time")


if __name__ == "__main__":
    main(*sys.argv[1:])
