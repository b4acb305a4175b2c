"""A dry run: validation of a job, and an estimate of its cost. It writes nothing to disk."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from tomolens.core.errors import TomoLensError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.imaging.crops import convert_crop_to_uint8, extract_lesion_crop, render_thumbnail
from tomolens.imaging.slice_image import SliceImage
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.datasets.detection_cohort import AnnotatedImage, load_detection_cohort
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.evaluation.output_directory import require_writable_directory
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.run_directory import RunDirectory, RunState
from tomolens.workflows.training.starting_model import inherit_settings

_PREVIEW_CROP_PX = 96
_MIN_RECOMMENDED_PATIENTS = 30


@dataclass
class Readiness:
    """A run can start if there are no `errors` and `state` is "new" or "resumable", or with `overwrite`."""

    summary: str = ""
    label_summary: str = ""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    bad_rows: list[str] = field(default_factory=list)
    needs_patient_ids: bool = False
    downloads: list[str] = field(default_factory=list)  # the backbones whose weights are not cached
    memory_bytes: int = 0
    seconds: float = 0
    device: str = ""
    crops: list[tuple[np.ndarray, str]] = field(default_factory=list)  # each lesion's uint8 crop and label
    state: RunState = "new"

    def lines(self) -> list[str]:
        """Return the summary and the estimates as lines of text."""
        lines = [self.summary] if self.summary else []
        if self.label_summary:
            lines.append(f"Labels: {self.label_summary}.")
        if self.seconds:
            memory = f", using {self.memory_bytes / 2**30:.1f} GB of memory" if self.memory_bytes else ""
            lines.append(f"About {format_duration(self.seconds)} on {self.device}{memory}.")
        if self.downloads:
            lines.append(f"Weights to download first: {', '.join(self.downloads)}.")
        return lines + ["An unfinished run in this directory will be resumed."] * (self.state == "resumable")


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def check(job: Job, progress: ProgressCallback = ignore_progress) -> Readiness:
    """Read every lesion and time each backbone. Invalid data or settings are listed in `errors`."""
    readiness = Readiness()
    try:
        if job.settings.task == "detection":
            _populate_detection_readiness(job, readiness, progress)
        else:
            _populate_readiness(job, readiness, progress)
    except TomoLensError as error:
        readiness.errors.append(str(error))
    return readiness


def _populate_readiness(job: Job, readiness: Readiness, progress: ProgressCallback) -> None:
    require_writable_directory(job.out)
    job, inheritance_warnings = inherit_settings(job)
    preview_settings = job.settings.crop.model_copy(update={"size_px": _PREVIEW_CROP_PX})

    def extract_preview(sample: LabelledLesion, image: SliceImage) -> tuple[np.ndarray, str]:
        crop = extract_lesion_crop(image, sample.lesion, preview_settings)
        return convert_crop_to_uint8(crop), "malignant" if sample.malignant else "benign"

    start_time = time.monotonic()
    cohort = load_cohort(job.data, progress)
    cohort.detect_duplicates(progress)
    cohort.extract_samples(extract_preview, progress)
    read_seconds = time.monotonic() - start_time
    readiness.summary, readiness.label_summary = cohort.summary, cohort.label_summary
    readiness.crops, readiness.needs_patient_ids = cohort.samples, cohort.needs_patient_ids
    readiness.errors, readiness.warnings, readiness.bad_rows = (
        cohort.list_errors(),
        cohort.warnings,
        cohort.bad_rows,
    )
    if readiness.errors:
        return

    # Imported here, so that the panel can be built without torch.
    from tomolens.models.backends.device import select_device
    from tomolens.models.backends.pretrained import find_cached_weights
    from tomolens.workflows.evaluation.predictions import read_predictions
    from tomolens.workflows.training.cost import estimate_cost
    from tomolens.workflows.training.plan import create_plan, resolve_settings

    progress("Measuring throughput", 0, 1)
    if job.settings.validation.against:
        read_predictions(Path(job.settings.validation.against))
    plan = create_plan(resolve_settings(job.settings, cohort.lesions), cohort.lesions)
    device = select_device(job.settings.device)
    readiness.warnings += [*inheritance_warnings, *plan.warnings]
    readiness.downloads = [
        name for name in plan.resolved.list_hub_backbones() if not find_cached_weights(name)
    ]
    cost, run_directory = estimate_cost(plan, device), RunDirectory(job.out, plan.digest)
    readiness.seconds, readiness.memory_bytes = read_seconds + cost.total_seconds, cost.memory_bytes
    readiness.device, readiness.state = device.name, run_directory.state
    if cost.memory_bytes > (free_bytes := psutil.virtual_memory().available):
        readiness.warnings.append(
            f"Only {free_bytes / 2**30:.1f} GB of memory is free, which may not be enough."
        )
    if cohort.patient_count < _MIN_RECOMMENDED_PATIENTS:
        readiness.warnings.append(
            f"With {cohort.patient_count} patients, confidence intervals will be very wide."
        )
    run_directory.require_usable(cost.disk_bytes)


def _populate_detection_readiness(job: Job, readiness: Readiness, progress: ProgressCallback) -> None:
    require_writable_directory(job.out)
    job, inheritance_warnings = inherit_settings(job)
    preview_settings = job.settings.crop.model_copy(update={"size_px": _PREVIEW_CROP_PX})

    def extract_previews(image: AnnotatedImage) -> list[np.ndarray]:
        image.require_tissue()
        return [render_thumbnail(image.stack, lesion, preview_settings) for lesion in image.lesions]

    start_time = time.monotonic()
    cohort = load_detection_cohort(job.data, progress)
    previews = cohort.map_images(extract_previews, progress)
    read_seconds = time.monotonic() - start_time
    readiness.crops = [(crop, "lesion") for crops in previews for crop in crops]
    readiness.summary, readiness.needs_patient_ids = cohort.summary, cohort.needs_patient_ids
    readiness.errors, readiness.warnings = cohort.list_errors(), cohort.warnings
    readiness.bad_rows = cohort.bad_rows
    if readiness.errors:
        return

    # Imported here, so that the panel can be built without torch.
    from tomolens.models.backends.device import select_device
    from tomolens.models.backends.pretrained import find_cached_weights
    from tomolens.workflows.training.detection import cost, inputs
    from tomolens.workflows.training.detection.plan import create_detection_plan, require_supported_settings

    progress("Measuring throughput", 0, 1)
    settings, device = job.settings.detection, select_device(job.settings.device)
    require_supported_settings(job.settings)
    inputs.require_suitable_backbone(settings.backbone)
    plan = create_detection_plan(job.settings, cohort.images)
    readiness.warnings += [*inheritance_warnings, *plan.warnings]
    if plan.needs_published_weights and not find_cached_weights(settings.backbone):
        readiness.downloads = [settings.backbone]
    timed_images = inputs.extract_training_images(plan.images[0], settings.image_px)
    readiness.seconds = read_seconds + cost.estimate_seconds(plan, timed_images, device)
    run_directory = RunDirectory(job.out, plan.digest)
    readiness.device, readiness.state = device.name, run_directory.state
    run_directory.require_usable(cost.estimate_disk_bytes(plan))
