"""A detection run: from lesion tables and normal images to a model with a new detector, and its report."""

import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tomolens.core.progress import ProgressCallback
from tomolens.models.backends.device import Device, select_device
from tomolens.models.card import ModelCard
from tomolens.models.detection.detector import Detector
from tomolens.models.detection.manifest import DetectorManifest
from tomolens.models.detection.network import DetectorNetwork, export_arrays, restore_network
from tomolens.models.detection.sampling import TrainingImage
from tomolens.models.detection.training import fit_detector
from tomolens.models.storage import NamedArrays, read_weights, save_model_with_detector, save_patient_hashes
from tomolens.workflows.datasets.detection_cohort import load_detection_cohort
from tomolens.workflows.evaluation.detection import build_detector_manifest
from tomolens.workflows.evaluation.detection_report import require_measured_lesion, write_detection_report
from tomolens.workflows.evaluation.detection_search import SearchedImage, search_images
from tomolens.workflows.evaluation.output_directory import require_writable_directory
from tomolens.workflows.training.detection import cost
from tomolens.workflows.training.detection.inputs import (
    create_network_factory,
    extract_training_images,
    require_suitable_backbone,
)
from tomolens.workflows.training.detection.plan import (
    DetectionPlan,
    create_detection_plan,
    require_supported_settings,
)
from tomolens.workflows.training.events import EpochEvent, ProgressEvent, TrainingCallback
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.run_directory import RunDirectory
from tomolens.workflows.training.splits import Fold, describe_validation
from tomolens.workflows.training.starting_model import describe_model, inherit_settings

_NETWORK_LABEL = "Detector"
_MIN_TIMED_S = 5.0  # before this, the throughput is too noisy to give a remaining time
_THRESHOLD_NOTE = (
    "Fitted on the held-out images below, so the results at the thresholds are not independent of them. "
    "The FROC curve uses no threshold."
)


def train_detector(
    job: Job,
    *,
    overwrite: bool,
    on_event: TrainingCallback,
    on_message: Callable[[str], object],
    report_setup: ProgressCallback,
) -> dict[str, Any]:
    """Run a job whose task is detection. `tomolens.workflows.training.run.train` documents the arguments."""
    require_supported_settings(job.settings)
    device = select_device(job.settings.device)
    require_writable_directory(job.out)
    job, inheritance_warnings = inherit_settings(job, overwrite=overwrite)
    settings = job.settings.detection
    require_suitable_backbone(settings.backbone)
    cohort = load_detection_cohort(job.data, report_setup)
    cohort.require_usable()
    create_detection_plan(job.settings, cohort.images)  # rejects too few patients before the slices are read
    training_images = cohort.map_images(
        partial(extract_training_images, longer_side_px=settings.image_px), report_setup
    )
    cohort.require_usable()
    plan = create_detection_plan(job.settings, cohort.images)
    run_directory = RunDirectory(job.out, plan.digest)
    run_directory.require_available(overwrite)
    read_weights(plan.source_directory, plan.source)  # a damaged classifier is reported before training
    create_network = create_network_factory(plan, report_setup)
    run_directory.require_usable(cost.estimate_disk_bytes(plan))
    warnings = [*inheritance_warnings, *plan.warnings, *cohort.warnings]

    with run_directory.lock_for_run(job, overwrite):
        for message in (cohort.summary, *warnings, *cohort.bad_rows):
            on_message(message)
        runner = _FoldRunner(plan, training_images, create_network, run_directory, device, on_event)
        searched_images, bad_rows = [], list(cohort.bad_rows)
        for fold in plan.folds:
            runner.train_fold(fold)
            fold_images, failures = runner.test_fold(fold)
            searched_images += fold_images
            bad_rows += failures
        on_event(ProgressEvent("Writing the report", 1, 0))
        require_measured_lesion(searched_images, bad_rows)
        manifest = build_detector_manifest(settings, [image.measurement for image in searched_images])
        card = save_model_with_detector(
            run_directory.model_directory,
            _create_card(plan, job.settings.name or job.out.name, manifest),
            plan.source_directory,
            run_directory.load_checkpoint(_get_task_id(plan.folds[-1])),
        )
        save_patient_hashes(job.out, card)
        return write_detection_report(
            searched_images,
            manifest,
            job.out,
            title=f"Training of the detector of {card.name}",
            about={
                "Model": card.identity,
                "Classifier from": describe_model(plan.source),
                "Detector": f"{settings.backbone}, started from {_describe_initial_weights(plan)}; "
                f"{settings.epochs} epochs of {settings.crops_per_epoch} crops; {settings.image_px} px",
                **cohort.report_metadata,
                "Validation": f"{describe_validation(job.settings)}; seed {job.settings.seed}",
                "Thresholds": _THRESHOLD_NOTE,
                "Device": device.name,
            },
            warnings=warnings,
            bad_rows=bad_rows,
        )


class _FoldRunner:
    """Trains and tests each fold's detector, and reports the progress of the whole run."""

    def __init__(
        self,
        plan: DetectionPlan,
        training_images: Sequence[Sequence[TrainingImage]],
        create_network: Callable[[], DetectorNetwork],
        run_directory: RunDirectory,
        device: Device,
        on_event: TrainingCallback,
    ) -> None:
        self._plan, self._training_images, self._create_network = plan, training_images, create_network
        self._run_directory, self._device, self._on_event = run_directory, device, on_event
        self._total_pixels, self._completed_pixels = cost.count_total_pixels(plan), 0.0
        self._start_time, self._skipped_pixels = time.monotonic(), 0.0

    def train_fold(self, fold: Fold) -> None:
        """Store the weights of the detector of `fold` as a checkpoint, unless it exists."""
        plan, pixel_count = self._plan, cost.count_training_pixels(self._plan)
        seed = zlib.crc32(repr((plan.settings.seed, fold.id)).encode()) >> 1

        def fit_weights(state_path: Path) -> NamedArrays:
            torch.manual_seed(seed)
            fit_detector(
                network := self._create_network(),
                [image for index in fold.train for image in self._training_images[index]],
                plan.settings.detection,
                self._device,
                seed,
                checkpoint_path=state_path,
                on_epoch=lambda *values: self._on_event(EpochEvent(_NETWORK_LABEL, fold.label, *values)),
                progress=partial(self._report_progress, f"Training the detector, {fold.label}", pixel_count),
            )
            return export_arrays(network)

        self._skipped_pixels += pixel_count * self._run_directory.has_checkpoint(_get_task_id(fold))
        self._run_directory.ensure_checkpoint(
            _get_task_id(fold), lambda path: self._device.run_with_fallback(partial(fit_weights, path))
        )
        self._completed_pixels += pixel_count

    def test_fold(self, fold: Fold) -> tuple[list[SearchedImage], list[str]]:
        settings, pixel_count = self._plan.settings.detection, cost.count_search_pixels(self._plan, fold)
        if not len(fold.test):
            return [], []
        network = restore_network(settings.backbone, self._run_directory.load_checkpoint(_get_task_id(fold)))
        results = search_images(
            Detector(network, settings, self._device),
            [self._plan.images[index] for index in fold.test],
            partial(self._report_progress, f"Testing the detector, {fold.label}", pixel_count),
            fold.index,
        )
        self._completed_pixels += pixel_count
        return results

    def _report_progress(self, stage: str, stage_pixels: float, _: str, done: int, total: int) -> None:
        done_pixels = self._completed_pixels + stage_pixels * done / max(total, 1)
        elapsed_s, timed_pixels = time.monotonic() - self._start_time, done_pixels - self._skipped_pixels
        remaining_seconds = None
        if elapsed_s > _MIN_TIMED_S and timed_pixels > 0:
            remaining_seconds = max(self._total_pixels - done_pixels, 0) * elapsed_s / timed_pixels
        self._on_event(ProgressEvent(stage, min(done_pixels / self._total_pixels, 1), remaining_seconds))


def _get_task_id(fold: Fold) -> str:
    return f"detector, {fold.id}"


def _describe_initial_weights(plan: DetectionPlan) -> str:
    if plan.inherits_detector:
        return f"the detector of {plan.source.identity}"
    return "random weights" if plan.settings.random_start else "the published weights"


def _create_card(plan: DetectionPlan, name: str, manifest: DetectorManifest) -> ModelCard:
    """Return the source model's card with the new detector. The classifier's results remain valid."""
    settings, source = plan.settings, plan.source
    images = [plan.images[index] for index in plan.folds[-1].train]

    def append_inherited(text: str, inherited: str) -> str:
        return f"{text} It builds on another model: {inherited}".strip() if inherited else text

    about = {
        "classifier_from": describe_model(source),
        "detector_started_from": _describe_initial_weights(plan),
        "detector_validation": describe_validation(settings),
        "detector_lesions": sum(len(image.lesions) for image in images),
        "detector_normal_images": sum(not image.lesions for image in images),
        "detector_patients": len({image.canonical_patient_id for image in images}),
    }
    changes = {
        "name": name,
        "licence": append_inherited(settings.licence, source.licence),
        "credit": append_inherited(settings.credit, source.credit),
        "detector": manifest,
        "random_start": source.random_start or (settings.random_start and not plan.inherits_detector),
        "synthetic_data": source.synthetic_data or any(image.stack.info.synthetic for image in images),
        "about": source.about | about,
    }
    identity_keys = {key for image in images for row in image.rows for key in row.identity_keys}
    return source.model_copy(update=changes).record_lineage(identity_keys, [source])
