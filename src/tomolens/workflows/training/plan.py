"""The plan of a run: its effective settings and patient splits, fixed before any network is trained."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from tomolens.core.errors import TrainingError
from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE
from tomolens.models.card import ModelCard
from tomolens.models.directory import find_model_file, read_card, resolve_model_directory
from tomolens.models.loading import get_backbone_filename
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.datasets.patient_identity import find_seen_patients
from tomolens.workflows.rows import Row
from tomolens.workflows.training.settings import TrainingSettings
from tomolens.workflows.training.splits import Fold, PatientSplitter
from tomolens.workflows.training.starting_model import find_conflicts

_MIN_DBT_PATIENTS = 10
_MIN_TUNING_FRACTION = 0.3


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings as the data and the source models require them, with a warning for each change."""

    settings: TrainingSettings
    starting_model: ModelCard | None  # the source of the ensemble members
    quality_source: ModelCard | None  # the source of TomoQA
    warnings: tuple[str, ...]
    inherited_types: tuple[str, ...] = ()  # image types that `starting_model` calibrates and the data lacks

    @property
    def source_models(self) -> list[ModelCard]:
        cards = filter(None, (self.starting_model, self.quality_source))
        return list({card.identity: card for card in cards}.values())

    @property
    def member_names(self) -> tuple[str, ...]:
        return self.settings.fusion.backbones if self.settings.with_fusion else ()

    @property
    def trains_quality(self) -> bool:
        return self.settings.with_quality and not self.quality_source

    @property
    def inherited_fusion_weight(self) -> float | None:
        """The starting model's weight of the ensemble against CISTM; None if the run fits its own."""
        if self.starting_model and self.starting_model.cistm and self.settings.with_cistm:
            return self.starting_model.calibration.fusion_weight
        return None

    @property
    def tunes_heads_only(self) -> bool:
        """Whether the run only fine-tunes the starting model's heads, and refits no other component."""
        return bool(
            self.starting_model
            and self.starting_model.calibration.fusion_weight == 1
            and len(self.source_models) == 1
            and self.settings.fusion.frozen
            and not self.settings.tuning.share
            and not find_conflicts(self.starting_model, self.settings)
        )

    @property
    def backbones(self) -> dict[str, bool]:
        """For each backbone that the run builds, whether it needs that backbone's public weights."""
        is_pretrained, source = not self.settings.random_start, self.starting_model
        inherited = source.fusion.backbones if source and source.fusion else ()
        needs_weights = {name: is_pretrained and name not in inherited for name in self.member_names}
        if self.trains_quality:
            needs_weights[self.settings.quality.backbone] = is_pretrained
        return needs_weights | {name: True for card in self.source_models for name in card.public_backbones}

    def find_source_model(self, backbone_name: str) -> tuple[Path, ModelCard] | None:
        """Return the directory and card of a source model that uses this backbone's public weights."""
        directories = self.settings.start_from, self.settings.quality_from
        for directory, card in zip(directories, (self.starting_model, self.quality_source), strict=True):
            if directory and card and backbone_name in card.public_backbones:
                return resolve_model_directory(directory), card
        return None

    def list_hub_backbones(self) -> list[str]:
        """Return the backbones whose public weights the run needs and no exported source model contains."""
        sources = {
            name: self.find_source_model(name) for name, is_public in self.backbones.items() if is_public
        }
        return [
            name
            for name, source in sources.items()
            if not (source and find_model_file(source[0], get_backbone_filename(name)))
        ]


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """The resolved settings, and the role of each lesion. All indices refer to `lesions`."""

    resolved: ResolvedSettings
    lesions: Sequence[LabelledLesion]
    patients: np.ndarray  # each lesion's patient number
    folds: list[Fold]
    tuning_indices: np.ndarray  # train the LoRA adapters, and are in every fold's training set
    distortion_indices: np.ndarray  # their slices form TomoQA's synthetic dataset
    digest: str  # changes with any input that would change the run's results
    warnings: tuple[str, ...]

    @property
    def settings(self) -> TrainingSettings:
        return self.resolved.settings

    @property
    def labels(self) -> np.ndarray:
        return np.array([sample.malignant for sample in self.lesions])

    def remove_identifiers(self) -> Self:
        """Return a copy for a worker: patients are numbers, and rows hold only the tuning targets."""
        target_columns = self.settings.tuning.extra_targets if len(self.tuning_indices) else ()
        lesions = []
        for sample in self.lesions:
            cells = {name: sample.row.cells[name] for name in target_columns if name in sample.row.cells}
            values = sample.stack, sample.lesion, sample.malignant, sample.second_view
            lesions.append(LabelledLesion(Row(sample.row.line, cells), Path(), *values))
        starting_model, quality_source = (
            card and card.model_copy(update={"patients": ()})
            for card in (self.resolved.starting_model, self.resolved.quality_source)
        )
        resolved = replace(
            self.resolved, starting_model=starting_model, quality_source=quality_source, warnings=()
        )
        return replace(self, resolved=resolved, lesions=lesions, warnings=())

    def is_saved_fold(self, fold: Fold) -> bool:
        """Return whether the saved model consists of the components trained on `fold`."""
        return fold.id == self.folds[-1].id


def resolve_settings(settings: TrainingSettings, lesions: Sequence[LabelledLesion]) -> ResolvedSettings:
    starting_model = read_card(settings.start_from) if settings.start_from else None
    quality_source = read_card(settings.quality_from) if settings.quality_from else starting_model
    changes: dict[str, object] = {}
    warnings = []
    if not settings.with_quality:
        changes["fusion.mode"] = "none"
    elif quality_source and quality_source.quality:
        changes["quality"] = quality_source.quality
    elif settings.quality_from:
        raise TrainingError(
            f"The model {settings.quality_from} has no TomoQA. Change or omit --quality-from."
        )
    # At inference, a model must not read neighbouring slices if it was trained without them.
    if all(len(sample.stack) == 1 for sample in lesions):
        uses_neighbours = settings.with_fusion and settings.fusion.neighbours
        if uses_neighbours or (settings.with_cistm and settings.cistm.slices > 1):
            warnings.append("Every image is a single slice, so the model uses one slice per lesion.")
        changes |= {"fusion.neighbours": 0, "cistm.slices": 1}
    if (
        settings.with_cistm
        and settings.cistm.paired_views
        and not any(sample.second_view for sample in lesions)
    ):
        warnings.append("No lesion is linked to another view, so CISTM uses single views.")
        changes["cistm.paired_views"] = False
    if starting_model and settings.validation.without_quality:
        warnings.append(
            "Only one side of the comparison with and without TomoQA starts from a trained head, "
            "so a difference may not be due to TomoQA."
        )
    targets = settings.tuning.extra_targets if settings.with_fusion and settings.tuning.share else ()
    if missing := [name for name in targets if not any(sample.row.cells.get(name) for sample in lesions)]:
        warnings.append(f"Fine-tuning omits these target columns, which no row has: {', '.join(missing)}.")
    image_types = [sample.stack.info.image_type or UNKNOWN_IMAGE_TYPE for sample in lesions]
    if unknown_count := image_types.count(UNKNOWN_IMAGE_TYPE):
        warnings.append(
            f"{unknown_count} lesions are on images of unknown type, so they calibrate the model for neither "
            "DBT nor mammograms. Set their image type (--image-type, or All settings > Data)."
        )
    if settings.random_start:
        warnings.append("The networks start from random weights, so the results do not reflect the method.")
    if any(sample.stack.info.synthetic for sample in lesions):
        warnings.append("The data includes synthetic images, so the results do not apply to real images.")
    inherited_types = (
        tuple(sorted(set(starting_model.calibration.lines) - set(image_types))) if starting_model else ()
    )
    quality_source = quality_source if "quality" in changes else None
    resolved = ResolvedSettings(
        settings.changed(changes), starting_model, quality_source, (), inherited_types
    )
    if inherited_types:
        warnings.append(
            f"The data has no image of type {', '.join(inherited_types)}, so the starting model's "
            "calibration for that type is kept, and is not measured again."
            + " Its verdict thresholds are dropped, because this run refits more than the heads."
            * (not resolved.tunes_heads_only)
        )
    return replace(resolved, warnings=tuple(warnings))


def create_plan(resolved: ResolvedSettings, lesions: Sequence[LabelledLesion]) -> TrainingPlan:
    """Split the patients. Raises `TrainingError` if there are too few."""
    settings, warnings = resolved.settings, list(resolved.warnings)
    seen_ids = find_seen_patients(resolved.source_models, lesions)
    is_seen = np.array([sample.patient_id in seen_ids for sample in lesions])
    if is_seen.all():
        raise TrainingError(
            f"The source model (--start-from or --quality-from) was trained on all {len(seen_ids)} patients, "
            "so the test set is empty. Add other patients."
        )
    if seen_ids:
        warnings.append(
            f"{len(seen_ids)} patients trained the source model, so they are excluded from testing."
        )
    warnings += filter(None, (card.describe_unchecked_overlap() for card in resolved.source_models))
    splitter = PatientSplitter(lesions, is_seen, settings)
    patients, tuning_indices, distortion_indices = splitter.patients, np.empty(0, int), np.empty(0, int)
    if tuning_fraction := settings.with_fusion and settings.tuning.share:
        tuning_indices = splitter.reserve_tuning_lesions()
        if settings.validation.split_column:
            tuning_indices = splitter.release_test_lesions(tuning_indices)
        patient_count = len(set(patients[tuning_indices]))
        warnings.append(
            f"{patient_count} patients fine-tune the backbones, so they are excluded from testing."
        )
    try:
        folds = splitter.create_folds()
    except TrainingError:
        if tuning_fraction < 2 * _MIN_TUNING_FRACTION:
            raise
        settings = settings.changed({"tuning.share": tuning_fraction / 2})
        warning = f"--tuning-share {tuning_fraction:g} leaves too few patients for testing, so it is halved."
        return create_plan(
            replace(resolved, settings=settings, warnings=(*resolved.warnings, warning)), lesions
        )
    if resolved.trains_quality:
        distortion_indices = _select_distortion_indices(settings, lesions, patients)
        if labels := [fold.label for fold in folds if not np.isin(distortion_indices, fold.train).any()]:
            raise TrainingError(
                f"{labels[0].capitalize()} has no TomoQA training slices. "
                f"Increase --quality-slices (currently {settings.quality.slices})."
            )
    digest = _compute_digest(resolved, lesions, folds)
    return TrainingPlan(
        resolved, lesions, patients, folds, tuning_indices, distortion_indices, digest, tuple(warnings)
    )


def _select_distortion_indices(
    settings: TrainingSettings, lesions: Sequence[LabelledLesion], patients: np.ndarray
) -> np.ndarray:
    """Select distinct slices, round-robin over the patients; only DBT slices if enough patients have them."""
    is_dbt = np.array([sample.stack.info.image_type == "dbt" for sample in lesions])
    candidates = np.flatnonzero(is_dbt | (len(set(patients[is_dbt])) < _MIN_DBT_PATIENTS))
    shuffled = np.random.default_rng(settings.seed).permutation(candidates)
    distinct = {(lesions[index].stack.fingerprint, lesions[index].lesion.slice): index for index in shuffled}
    slice_counts, ranks = Counter[int](), {}
    for index in distinct.values():
        ranks[index] = slice_counts[patients[index]]
        slice_counts[patients[index]] += 1
    return np.array(sorted(ranks, key=ranks.__getitem__)[: settings.quality.slices])


def _compute_digest(resolved: ResolvedSettings, lesions: Sequence[LabelledLesion], folds: list[Fold]) -> str:
    """The digest names the checkpoint directory, so changing its input orphans unfinished runs."""
    # A run may resume on another device, under another name, or with a source model that has moved.
    excluded: dict = dict.fromkeys(
        ("device", "name", "licence", "credit", "start_from", "quality_from"), True
    )
    excluded |= {"validation": {"by", "against"}, "task": True, "detection": True}
    digest = hashlib.sha256(resolved.settings.model_dump_json(exclude=excluded).encode())
    digest.update(repr([card.identity for card in resolved.source_models]).encode())
    digest.update(repr([fold.test.tolist() for fold in folds]).encode())
    for sample in lesions:
        info, lesion, second_view = sample.stack.info, sample.lesion, sample.second_view
        image_key = (sample.stack.fingerprint, info.image_type, info.pixel_aspect, info.spacing_mm)
        sample_key = (*image_key, sample.patient_id, sample.malignant)
        view_key = second_view and (second_view[0].fingerprint, second_view[1].corners.tolist())
        digest.update(ascii((sample_key, lesion.slice, lesion.corners.tolist(), view_key)).encode())
        digest.update(ascii(list(map(sample.row.cells.get, resolved.settings.tuning.extra_targets))).encode())
        digest.update(lesion.outline.mask.tobytes() if lesion.outline else b"")
    return digest.hexdigest()[:16]
