"""Train the bundled detector, measure it by cross-validation, and add it to the bundled model.

    python research/bundle_detector.py DATA OUT

DATA contains `cbis-masses/`, `dbt-slices/` and `dbt-normal/`. OUT receives each stage's weights and
measurements, so that a stopped run resumes. `bundle.py` runs this after it has trained the classifier.
"""

import pickle
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import tomolens
from tomolens.core.patient_ids import get_patient_keys
from tomolens.models.backends.device import select_device
from tomolens.models.backends.pretrained import fetch_weights_file
from tomolens.models.detection.detector import Detector
from tomolens.models.detection.network import DetectorNetwork, build_network, export_arrays
from tomolens.models.detection.sampling import TrainingImage, build_training_image
from tomolens.models.detection.settings import DetectionSettings
from tomolens.models.detection.training import fit_detector
from tomolens.models.directory import read_card
from tomolens.models.storage import save_model_with_detector, save_patient_hashes
from tomolens.workflows.evaluation import detection

PRETRAINING = DetectionSettings(epochs=28)
FINE_TUNING = DetectionSettings(epochs=7, learning_rate=3e-4)
FOLD_COUNT = 4
FILM_HOLD_OUT, NEVER_TESTED = FOLD_COUNT, -1
RESOURCES = Path(__file__).parent.parent / "resources"


class LabelledImage(NamedTuple):
    stack: tomolens.Stack
    patient_id: str
    lesions: tuple[tomolens.Lesion, ...]
    fold: int


def load_images(data_directory: Path) -> list[LabelledImage]:
    """The DBT patients form four folds, and a tenth of the film patients is held out of every stage."""
    images = []
    for name in ("dbt-slices", "dbt-normal", "cbis-masses"):
        directory = data_directory / name
        table = pd.read_csv(next(path for path in directory.glob("*.csv") if "description" not in path.name))
        patient_ids = sorted(set(table["patient_id"]))
        for file, rows in table.groupby("file"):
            first = rows.iloc[0]
            stack = tomolens.read_stack(
                directory / file, image_type=first["image_type"], pixel_aspect=first.get("pixel_aspect")
            )
            boxes = rows[["x", "y", "width", "height"]].to_numpy().tolist() if "x" in rows else []
            fold = patient_ids.index(first["patient_id"]) % FOLD_COUNT
            if name == "cbis-masses":
                fold = NEVER_TESTED if zlib.crc32(first["patient_id"].encode()) % 10 else FILM_HOLD_OUT
            lesions = tuple(tomolens.Lesion(0, *box) for box in boxes)
            images.append(LabelledImage(stack, first["patient_id"], lesions, fold))
    return images


@cache
def prepare_image(image: LabelledImage) -> TrainingImage:
    return build_training_image(image.stack, 0, image.lesions, PRETRAINING.image_px)


def train_stage(path: Path, images: list[LabelledImage], start_path: Path | None = None) -> DetectorNetwork:
    """Return the network in `path`. If there is none, pretrain one, or fine-tune the one in `start_path`."""
    torch.manual_seed(0)
    source = path if path.exists() else start_path
    network = build_network(
        PRETRAINING.backbone, None if source else fetch_weights_file(PRETRAINING.backbone)
    )
    if source:
        network.load_state_dict(torch.load(source, map_location="cpu"))
    if not path.exists():
        fit_detector(
            network,
            list(map(prepare_image, images)),
            FINE_TUNING if start_path else PRETRAINING,
            select_device(float32=True),
            seed=0,
            checkpoint_path=path.with_suffix(".state"),
            on_epoch=lambda epoch, loss, _: print(f"{path.stem}: epoch {epoch}, loss {loss:.3f}", flush=True),
        )
        torch.save(network.state_dict(), path)
    return network


def measure_fold(
    images: list[LabelledImage], fold: int, output_directory: Path
) -> tuple[DetectorNetwork, list[detection.ImageMeasurement]]:
    """Fine-tune without `fold` and test on it. The network of `FILM_HOLD_OUT` is the one that is bundled."""
    pretrained_path = output_directory / "pretrained.pt"
    train_stage(pretrained_path, [image for image in images if image.fold == NEVER_TESTED])
    training_images = [image for image in images if image.fold not in (fold, FILM_HOLD_OUT)]
    network = train_stage(output_directory / f"fold-{fold}.pt", training_images, pretrained_path)
    if not (path := output_directory / f"fold-{fold}.pickle").exists():
        detector = Detector(network, FINE_TUNING, select_device(float32=True))
        measurements = [
            detection.measure_image(detector, stack, patient_id, lesions, detector.detect_on_slice(stack, 0))
            for stack, patient_id, lesions, image_fold in images
            if image_fold == fold
        ]
        path.write_bytes(pickle.dumps(measurements))
    return network, pickle.loads(path.read_bytes())


def print_results(measurements: list[detection.ImageMeasurement]) -> None:
    """Each patient's rejection rates use the threshold that is fitted on the other patients."""
    for image_type, images in detection.group_by_image_type(measurements).items():
        print(image_type, detection.summarize_detection(images), detection.fit_thresholds(images), sep="\n")
        rejected_lesions, rejected_normals = [], []
        for image in images:
            others = [other for other in images if other.matches.patient_id != image.matches.patient_id]
            threshold = detection.fit_thresholds(others).lesion
            rejected_lesions += [value < threshold for value in image.lesion_probabilities]
            rejected_normals += [value < threshold for value in image.normal_probabilities]
        for name, rejected in (("lesions", rejected_lesions), ("normal boxes", rejected_normals)):
            print(f"No lesion recognized in {np.sum(rejected)} of {len(rejected)} {name}")


def main(data_directory: str, output_directory: str) -> None:
    images = load_images(Path(data_directory))
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    folds = [measure_fold(images, fold, Path(output_directory)) for fold in range(FILM_HOLD_OUT + 1)]
    measurements = [image for _, fold_measurements in folds for image in fold_measurements]
    print_results(measurements)

    model_directory = RESOURCES / "model"
    card = read_card(model_directory)
    keys = set().union(
        *(get_patient_keys(image.patient_id) for image in images if image.fold != FILM_HOLD_OUT)
    )
    changes = {
        "detector": detection.build_detector_manifest(FINE_TUNING, measurements),
        "patients": (card.patients[0].with_patients(keys), *card.patients[1:]),
    }
    arrays = export_arrays(folds[FILM_HOLD_OUT][0])
    card = save_model_with_detector(model_directory, card.model_copy(update=changes), model_directory, arrays)
    save_patient_hashes(RESOURCES, card)
    print(card.identity)


if __name__ == "__main__":
    main(*sys.argv[1:])
