"""Training of one member of the fusion ensemble, for each fold."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch.nn.functional import binary_cross_entropy_with_logits

from tomolens.core.orientation import FLIPS, ROTATE_180
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.training_loop import EpochCallback, Schedule, train_module
from tomolens.models.fusion.network import EnsembleMember, encode_crops, stack_flips
from tomolens.models.settings import QUALITY_FEATURE_COUNT, FusionMode
from tomolens.models.storage import ADAPTERS_PREFIX, NamedArrays, pack_arrays, unpack_arrays
from tomolens.workflows.training.context import TrainingContext, map_chunks
from tomolens.workflows.training.splits import Fold
from tomolens.workflows.training.stages.lora import create_lora_task
from tomolens.workflows.training.stages.quality import create_quality_task
from tomolens.workflows.training.tasks import TaskKind, TaskReporter, TrainingTask, encode_text

_MIN_IMBALANCE_TO_DOUBLE = 2.5  # lesions per minority lesion; below it, doubling reverses the imbalance


def create_encoding_task(name: str) -> TrainingTask:
    """Its result has the `encoded` crops, which a frozen backbone computes once for all its member tasks."""
    label, function = f"Extracting features with {name}", partial(_encode_crops, name)
    return TrainingTask(TaskKind.CROP_ENCODING, f"Reading_crops_with_{name}", label, function, name)


def create_member_task(name: str, fold: Fold, *, is_baseline: bool = False) -> TrainingTask:
    """Its result has `validated` and `tested` scores, and the saved fold's `weights` and `checksum`.

    A baseline is the same member trained without TomoQA features.
    """
    task_id = f"{name}_without_TomoQA_{fold.id}" if is_baseline else f"{name}_{fold.id}"
    label = f"{name} without TomoQA" if is_baseline else name
    function = partial(_train_member, name, fold, is_baseline, label)
    return TrainingTask(TaskKind.MEMBER, task_id, f"{label}, {fold.label}", function, name)


class _BackboneState:
    """The data that all tasks of the backbone `name` share."""

    def __init__(self, context: TrainingContext, name: str) -> None:
        self.context, self.name = context, name
        lora_result = create_lora_task(name).load_result(context) if len(context.plan.tuning_indices) else {}
        self.adapters = unpack_arrays(lora_result, ADAPTERS_PREFIX)
        self.frozen_backbone = self.create_backbone().freeze() if context.settings.fusion.frozen else None

    @cached_property
    def crops(self) -> np.ndarray:
        """Shape (lesions, slices, size, size)."""
        return self.context.stack_inputs("crops")

    @cached_property
    def features(self) -> torch.Tensor:
        """Shape (lesions, flips, slices, width), from the frozen backbone."""
        return torch.from_numpy(create_encoding_task(self.name).load_result(self.context)["encoded"])

    def create_backbone(self) -> Backbone:
        backbone = self.context.create_member_backbone(self.name)
        if self.adapters:
            backbone.merge_adapters(self.adapters)
        return backbone


def _encode_crops(name: str, context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    state = context.get_cached(_BackboneState, name)
    assert state.frozen_backbone
    encode = partial(encode_crops, state.frozen_backbone)
    return {"encoded": map_chunks(state.crops, encode, reporter.report_progress)}


def _train_member(
    name: str, fold: Fold, is_baseline: bool, label: str, context: TrainingContext, reporter: TaskReporter
) -> NamedArrays:
    state, plan = context.get_cached(_BackboneState, name), context.plan
    quality_features = torch.zeros(len(plan.lesions), QUALITY_FEATURE_COUNT)
    if plan.settings.with_quality:
        quality_features = torch.from_numpy(create_quality_task(plan, fold).load_result(context)["features"])
    mode = "none" if is_baseline else plan.settings.fusion.mode
    trainer = _MemberTrainer(state, fold, quality_features, mode, reporter)
    train = trainer.train_head if state.frozen_backbone else trainer.train_end_to_end
    member, validation_scores = train(reporter.create_epoch_callback(label, fold.label))
    result = {"validated": validation_scores, "tested": trainer.predict(member, fold.test)}
    if plan.is_saved_fold(fold) and not is_baseline:
        result["checksum"] = encode_text(member.backbone.checksum)
        result |= pack_arrays({"weights": member.to_arrays()})
    return result


@dataclass
class _MemberTrainer:
    """Each `train_*` method returns the trained member and its scores of `fold.validation`."""

    state: _BackboneState
    fold: Fold
    quality_features: torch.Tensor
    mode: FusionMode
    reporter: TaskReporter

    def __post_init__(self) -> None:
        context = self.state.context
        self.settings, self.labels = context.settings.fusion, context.plan.labels
        # A member and its baseline share a seed, so that their comparison is paired in its batches too.
        seed = context.set_seed(self.state.name, self.fold.id)
        self.schedule = Schedule(self.settings.epochs, self.settings.batch, self.settings.learning_rate, seed)

    def train_head(self, on_epoch: EpochCallback) -> tuple[EnsembleMember, np.ndarray]:
        """Select the epoch count on the inner splits, then train for that many epochs on `fold.train`."""
        losses, scores = zip(*map(self._train_inner_split, range(len(self.fold.inner_splits))), strict=True)
        scores_by_epoch = np.concatenate(scores, axis=1)
        validation_losses = [self._compute_log_loss(row, self.fold.validation) for row in scores_by_epoch]
        for index, loss in enumerate(np.mean(losses, axis=0).tolist()):
            on_epoch(index + 1, loss, validation_losses[index])
        best_index = (
            int(np.argmin(validation_losses)) if self.settings.choose_epoch else len(scores_by_epoch) - 1
        )
        member, schedule = self._create_member(self.fold.train), replace(self.schedule, epochs=best_index + 1)
        self._fit(member, self.fold.train, schedule, progress=self._create_fit_progress(len(scores)))
        return member, scores_by_epoch[best_index]

    def train_end_to_end(self, on_epoch: EpochCallback) -> tuple[EnsembleMember, np.ndarray]:
        [(train, validation)] = self.fold.inner_splits
        member = self._create_member(train)
        self._fit(
            member,
            train,
            replace(self.schedule, keep_best=self.settings.choose_epoch),
            validate=lambda: self._compute_log_loss(
                self.predict(member, validation, flip_count=1), validation
            ),
            checkpoint_path=self.reporter.state_path,
            on_epoch=on_epoch,
            progress=self.reporter.report_progress,
        )
        member.backbone.freeze()  # so that it predicts as the saved model will
        return member, self.predict(member, validation)

    def predict(
        self, member: EnsembleMember, indices: np.ndarray, flip_count: int = len(FLIPS)
    ) -> np.ndarray:
        def predict_chunk(chunk: np.ndarray) -> np.ndarray:
            if self.state.frozen_backbone:
                features = self.state.features[chunk]
            else:
                crops = stack_flips(self.state.crops[chunk])[:, :flip_count]
                features = torch.from_numpy(member.backbone.extract_features(crops))
            return member.predict_probabilities(features, self.quality_features[chunk]).cpu().double().numpy()

        if self.state.frozen_backbone:
            return predict_chunk(indices)
        return map_chunks(indices, predict_chunk, ignore_progress)

    def _train_inner_split(self, split_index: int) -> tuple[list[float], np.ndarray]:
        """Return each epoch's training loss, and the (epochs, lesions) scores of the validation lesions."""
        train, validation = self.fold.inner_splits[split_index]
        member, losses, scores = self._create_member(train), [], []

        def record_epoch(epoch: int, loss: float, _: float | None) -> None:
            losses.append(loss)
            scores.append(self.predict(member, validation))

        progress = self._create_fit_progress(split_index)
        self._fit(member, train, self.schedule, on_epoch=record_epoch, progress=progress)
        return losses, np.array(scores)

    def _create_fit_progress(self, fit_index: int) -> ProgressCallback:
        fit_count, report = len(self.fold.inner_splits) + 1, self.reporter.report_progress
        return lambda stage, done, total: report(stage, fit_index * total + done, fit_count * total)

    def _create_member(self, indices: np.ndarray) -> EnsembleMember:
        state, starting_model = self.state, self.state.context.starting_model
        backbone = state.frozen_backbone or state.create_backbone()
        torch.manual_seed(self.schedule.seed)
        member = EnsembleMember(backbone, self.mode, self.settings.dropout)
        source = starting_model.members.get(state.name) if starting_model and not state.adapters else None
        # A head's weights are valid only for the features of the TomoQA that it was trained with.
        has_same_features = self.mode == "none" or len(state.context.plan.resolved.source_models) == 1
        if source and source.head.mode == self.mode and has_same_features:
            member.head.load_state_dict(source.head.state_dict())
        elif state.frozen_backbone:
            member.head.standardise.fit(state.features[indices])
            member.head.standardise_quality.fit(self.quality_features[indices], self.settings.quality_weight)
        if not state.frozen_backbone:
            backbone.checksum = None
        return member

    def _fit(self, member: EnsembleMember, indices: np.ndarray, schedule: Schedule, **options: Any) -> None:
        state, labels, device = self.state, self.labels, self.state.context.device
        samples = np.column_stack([indices, np.zeros_like(indices)])  # rows of (lesion index, flip index)
        minority = indices[labels[indices] == (labels[indices].mean() < 0.5)]
        if self.settings.balance == "flips" and len(indices) >= _MIN_IMBALANCE_TO_DOUBLE * len(minority):
            rotated = np.column_stack([minority, np.full_like(minority, FLIPS.index(ROTATE_180))])
            samples = np.concatenate([samples, rotated])
        is_weighted = self.settings.balance == "weights"
        targets, weights = (
            torch.tensor(values, dtype=torch.float32, device=device.torch)
            for values in (
                labels,
                self._compute_class_weights(indices) if is_weighted else np.ones(len(labels)),
            )
        )

        def compute_loss(batch: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
            lesions, flips = batch.T
            if self.settings.random_flips:
                flips = rng.integers(len(FLIPS), size=len(lesions))
            if state.frozen_backbone:
                logits = member.head(state.features[lesions, flips], self.quality_features[lesions])
            else:
                pairs = zip(lesions, flips, strict=True)
                crops = np.stack([FLIPS[flip].orient_array(state.crops[index]) for index, flip in pairs])
                logits = member(torch.from_numpy(crops), self.quality_features[lesions])
            return binary_cross_entropy_with_logits(logits, targets[lesions], weights[lesions])

        module = member.head if state.frozen_backbone else member
        train_module(module, samples, compute_loss, schedule, device, **options)

    def _compute_class_weights(self, indices: np.ndarray) -> np.ndarray:
        """Return a weight for every lesion, such that the classes have equal weight within `indices`."""
        prevalence = self.labels[indices].mean()
        return np.where(self.labels, 0.5 / prevalence, 0.5 / (1 - prevalence))

    def _compute_log_loss(self, probabilities: np.ndarray, indices: np.ndarray) -> float:
        logits = logit(np.clip(probabilities, 1e-6, 1 - 1e-6))
        losses = np.logaddexp(0, np.where(self.labels[indices], -logits, logits))
        weights = None if self.settings.balance == "none" else self._compute_class_weights(indices)[indices]
        return float(np.average(losses, weights=weights))
