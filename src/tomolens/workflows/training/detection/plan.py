"""The plan of a detection run: its source model and patient splits, fixed before any network is trained."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomolens.core.errors import TrainingError
from tomolens.models.card import ModelCard
from tomolens.models.directory import read_card, resolve_model_directory
from tomolens.workflows.datasets.detection_cohort import AnnotatedImage, DetectionRow
from tomolens.workflows.datasets.patient_identity import find_seen_patients
from tomolens.workflows.training.settings import TrainingSettings
from tomolens.workflows.training.splits import DetectionSplitter, Fold


@dataclass(frozen=True, eq=False)
class DetectionPlan:
    """The indices of `folds` refer to `images`. The last fold's detector is saved."""

    settings: TrainingSettings
    source: ModelCard  # supplies the classifier
    source_directory: Path
    inherits_detector: bool
    images: Sequence[AnnotatedImage]
    folds: list[Fold]
    digest: str  # changes with any input that would change the run's results
    warnings: tuple[str, ...]

    @property
    def needs_published_weights(self) -> bool:
        return not (self.inherits_detector or self.settings.random_start)


def require_supported_settings(settings: TrainingSettings) -> None:
    validation = settings.validation
    is_set_by_flag = {
        "--validation-repeats": validation.repeats > 1,
        "--validation-by": validation.by,
        "--validation-against": validation.against,
    }
    if flags := [flag for flag, is_set in is_set_by_flag.items() if is_set]:
        raise TrainingError(f"The task detection does not support {', '.join(flags)}.")


def create_detection_plan(settings: TrainingSettings, images: Sequence[AnnotatedImage]) -> DetectionPlan:
    """Split the patients. Raises `TrainingError` if there are too few."""
    source_directory = resolve_model_directory(settings.start_from or None)
    source, rows = read_card(source_directory), [row for image in images for row in image.rows]
    inherits_detector = bool(settings.start_from and source.detector)
    # The classifier takes no part in detection, so its patients can test a detector that starts anew.
    seen_ids = find_seen_patients([source], rows) if inherits_detector else set()
    is_seen = np.array([row.patient_id in seen_ids for row in rows])
    if all(row.patient_id in seen_ids for row in rows if row.lesion):
        raise TrainingError(
            f"The starting model {source.identity} was trained on all patients with a lesion, so the test "
            "set is empty. Add other patients, or omit --start-from."
        )
    warnings = _list_data_warnings(rows)
    if seen_ids:
        warnings.append(
            f"{len(seen_ids)} patients trained the starting model, so they are excluded from testing."
        )
    if inherits_detector and (unchecked_overlap := source.describe_unchecked_overlap()):
        warnings.append(unchecked_overlap)
    if settings.random_start and not inherits_detector:
        warnings.append("The detector starts from random weights, so the results do not reflect the method.")
    image_indices = np.repeat(np.arange(len(images)), [len(image.rows) for image in images])
    folds = [
        Fold(
            *(fold.id, fold.label, fold.repeat, fold.index),
            train=np.unique(image_indices[fold.train]),
            test=np.unique(image_indices[fold.test]),
            inner_splits=[],
        )
        for fold in DetectionSplitter(rows, is_seen, settings).create_folds()
    ]
    digest = _compute_digest(settings, source.identity if inherits_detector else "", images, folds)
    return DetectionPlan(
        settings, source, source_directory, inherits_detector, images, folds, digest, tuple(warnings)
    )


def _list_data_warnings(rows: Sequence[DetectionRow]) -> list[str]:
    warnings = []
    if unknown_count := sum(not row.stack.info.image_type for row in rows):
        warnings.append(
            f"{unknown_count} rows are on images of unknown type, so they set thresholds for neither DBT nor "
            "mammograms. Set their image type (--image-type, or All settings > Data)."
        )
    if any(row.stack.info.synthetic for row in rows):
        warnings.append("The data includes synthetic images, so the results do not apply to real images.")
    return warnings


def _compute_digest(
    settings: TrainingSettings, starting_identity: str, images: Sequence[AnnotatedImage], folds: list[Fold]
) -> str:
    """The digest names the checkpoint directory, so changing its input orphans unfinished runs."""
    included = {"task", "detection", "random_start", "seed"}
    digest = hashlib.sha256(settings.model_dump_json(include=included).encode())
    digest.update(repr((starting_identity, [fold.test.tolist() for fold in folds])).encode())
    for image in images:
        info = image.stack.info
        boxes = [(lesion.slice, lesion.corners.tolist()) for lesion in image.lesions]
        digest.update(ascii((image.stack.fingerprint, info.image_type, info.pixel_aspect, boxes)).encode())
    return digest.hexdigest()[:16]
