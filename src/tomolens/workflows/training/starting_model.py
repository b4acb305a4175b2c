"""The settings and the calibration that a run inherits from the model named by `start_from`."""

from collections.abc import Collection
from functools import reduce
from typing import Any

from tomolens.core.errors import TrainingError
from tomolens.models.calibration import Calibration
from tomolens.models.card import ModelCard
from tomolens.models.directory import read_card
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.run_directory import RunDirectory
from tomolens.workflows.training.settings import TrainingSettings

_INHERITED_FUSION_FIELDS = ("backbones", "mode", "aggregate", "quality_weight", "neighbours")
_INHERITED_DETECTION_FIELDS = ("backbone", "image_px")
_INHERITED_CISTM_FIELDS = ("slices", "canvas", "fill_canvas", "spacing_mm", "outline", "paired_views")


def get_inherited_settings(source: ModelCard, settings: TrainingSettings) -> dict[str, Any]:
    """Return the architecture and preprocessing of `source`, as changes for `TrainingSettings.changed`."""
    if settings.task == "detection":
        names = _INHERITED_DETECTION_FIELDS
        detector = source.detector
        return {f"detection.{name}": getattr(detector.settings, name) for name in names} if detector else {}
    if not (source.fusion and settings.with_fusion):
        raise TrainingError(
            f"start_from fine-tunes a fusion ensemble, but {'this run' if source.fusion else source.identity}"
            " has none. To reuse only TomoQA, use quality_from."
        )
    inherited = {f"crop.{name}": value for name, value in source.crop}
    inherited |= {f"fusion.{name}": getattr(source.fusion, name) for name in _INHERITED_FUSION_FIELDS}
    if source.fusion.mode != "none":
        inherited["with_quality"] = True
    if source.quality and settings.with_quality and not settings.quality_from:
        inherited |= {f"quality.{name}": value for name, value in source.quality}
    if not source.cistm:
        inherited["with_cistm"] = False
    elif settings.with_cistm:
        inherited |= {f"cistm.{name}": getattr(source.cistm, name) for name in _INHERITED_CISTM_FIELDS}
    return inherited


def find_conflicts(source: ModelCard, settings: TrainingSettings) -> dict[str, str]:
    """Return, for each setting whose value differs from that of `source`, a phrase with both values."""
    conflicts = {}
    for name, inherited_value in get_inherited_settings(source, settings).items():
        value: Any = reduce(getattr, name.split("."), settings)
        if value != inherited_value:
            conflicts[name] = f"{name} is {_format_value(inherited_value)}, not {_format_value(value)}"
    return conflicts


def require_no_conflict(settings: TrainingSettings, explicit_names: Collection[str]) -> None:
    """Raise `TrainingError` if a setting in `explicit_names` contradicts the starting model."""
    if not settings.start_from:
        return
    source = read_card(settings.start_from)
    if phrases := [text for name, text in find_conflicts(source, settings).items() if name in explicit_names]:
        raise TrainingError(
            f"In the starting model {source.identity}, {'; '.join(phrases)}. "
            "Remove the conflicting flags, or train without --start-from."
        )


def inherit_settings(job: Job, *, overwrite: bool = False) -> tuple[Job, list[str]]:
    """Return `job` with its starting model's architecture and preprocessing, and a warning of any change.

    An unfinished run keeps the settings that its checkpoints were written under, unless `overwrite`.
    """
    if not job.settings.start_from:
        return job, []
    source = read_card(job.settings.start_from)
    if not (conflicts := "; ".join(find_conflicts(source, job.settings).values())):
        return job, []
    if not overwrite and RunDirectory.is_unfinished_run_of(job):
        return job, [
            f"This run resumes with its saved settings, although in the starting model {conflicts}. "
            "Pass --overwrite to restart it with the starting model's settings."
        ]
    settings = job.settings.changed(get_inherited_settings(source, job.settings))
    warning = f"The run inherits the settings of the starting model {source.identity}: {conflicts}."
    return job.model_copy(update={"settings": settings}), [warning]


def describe_model(card: ModelCard) -> str:
    """Return the identity and the licence of a model that a run builds on."""
    return f"{card.identity}; licence: {card.licence or 'none stated'}"


def add_inherited_calibration(
    fitted: Calibration, source: Calibration, *, keep_thresholds: bool
) -> Calibration:
    """Return `fitted` plus the Platt parameters of `source` for the image types that the run's data lacks.

    A threshold states an error rate, so it is dropped unless `keep_thresholds` and the rate is the same.
    """
    removed_thresholds: dict[str, None] = {}
    if not keep_thresholds or source.sensitivity < fitted.sensitivity:
        removed_thresholds["benign_below"] = None
    if not keep_thresholds or source.specificity < fitted.specificity:
        removed_thresholds["malignant_from"] = None
    inherited = {name: platt.model_copy(update=removed_thresholds) for name, platt in source.lines.items()}
    return fitted.model_copy(update={"lines": inherited | fitted.lines})


def _format_value(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
