"""Training of TomoQA for each fold, on that fold's training patients only."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import mse_loss

from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.imaging.distortions import DISTORTIONS
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.training_loop import Schedule, train_module
from tomolens.models.quality.network import TomoQA
from tomolens.models.quality.synthetic import CLEAN, create_synthetic_sample, sample_distortions
from tomolens.models.storage import NamedArrays, pack_arrays, unpack_arrays
from tomolens.workflows.training.context import TrainingContext, map_chunks
from tomolens.workflows.training.plan import TrainingPlan
from tomolens.workflows.training.splits import Fold
from tomolens.workflows.training.tasks import TaskKind, TaskReporter, TrainingTask, encode_text

PATCHES_PER_SAMPLE = 4  # for a frozen backbone; end-to-end training uses single patches, as in the paper
_DISTORTION_KINDS = (CLEAN, *DISTORTIONS)  # checkpoints store indices into this tuple


def create_patch_encoding_tasks(plan: TrainingPlan) -> list[TrainingTask]:
    """Return the prerequisites of the quality tasks: a frozen backbone encodes every patch once."""
    return [_PATCH_ENCODING_TASK] if plan.resolved.trains_quality and plan.settings.quality.frozen else []


def create_quality_task(plan: TrainingPlan, fold: Fold) -> TrainingTask:
    """Its result has each lesion's slice `scores` and `features`, and the saved `weights` and `checksum`.

    A reused TomoQA has one task for all folds.
    """
    if not plan.resolved.trains_quality:
        return TrainingTask(
            TaskKind.QUALITY, "Scoring_the_slices_quality", "Scoring slice quality", _reuse_tomoqa
        )
    function = partial(_train_tomoqa, fold)
    return TrainingTask(TaskKind.QUALITY, f"TomoQA_{fold.id}", f"TomoQA, {fold.label}", function)


def collect_quality_predictions(results: list[NamedArrays]) -> pd.DataFrame | None:
    """Return the predictions for the synthetic samples of test patients, from the quality tasks' results."""
    table = pd.concat(pd.DataFrame(unpack_arrays(result, "tested")) for result in results)
    return table.assign(kind=np.take(_DISTORTION_KINDS, table["kind"])) if len(table) else None


class _QualityState:
    """The data that the quality tasks of all folds share."""

    def __init__(self, context: TrainingContext) -> None:
        settings, self._context = context.settings.quality, context
        self.frozen_backbone = (
            context.create_backbone(settings.backbone).freeze() if settings.frozen else None
        )
        self._dataset: tuple[NamedArrays, np.ndarray] | None = None

    def get_dataset(self, progress: ProgressCallback) -> tuple[NamedArrays, np.ndarray]:
        """Return the result of `_build_dataset`, with features in place of patches for a frozen backbone."""
        if not self._dataset and self.frozen_backbone:
            result = _PATCH_ENCODING_TASK.load_result(self._context)
            self._dataset = unpack_arrays(result, "samples"), result["encoded"]
        self._dataset = self._dataset or _build_dataset(self._context, progress)
        return self._dataset


def _reuse_tomoqa(context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    directory = context.settings.quality_from
    source = context.load_source_model(directory) if directory else context.starting_model
    assert source
    assert source.tomoqa
    tomoqa = TomoQA(source.tomoqa.backbone.copy_to(context.device).freeze(), context.settings.quality)
    tomoqa.head.load_state_dict(source.tomoqa.head.state_dict())
    features = map_chunks(context.stack_inputs("patches"), tomoqa.encode_patches, reporter.report_progress)
    return _predict_quality(tomoqa, features) | _pack_weights(tomoqa)


def _encode_patches(context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    report = reporter.report_progress  # distortion counts as the first third of the progress
    samples, patches = _build_dataset(context, lambda _, done, total: report("", done, 3 * total))
    backbone = context.get_cached(_QualityState).frozen_backbone
    assert backbone
    encode = TomoQA(backbone, context.settings.quality).encode_patches
    features = map_chunks(patches, encode, lambda _, done, total: report("", total + 2 * done, 3 * total))
    return {"encoded": features, **pack_arrays({"samples": samples})}


_PATCH_ENCODING_TASK = TrainingTask(
    TaskKind.PATCH_ENCODING, "Reading_patches_for_TomoQA", "Extracting features for TomoQA", _encode_patches
)


def _build_dataset(context: TrainingContext, progress: ProgressCallback) -> tuple[NamedArrays, np.ndarray]:
    """Return the synthetic samples' numeric columns, and the patches of each lesion and then each sample."""
    settings, rng = context.settings.quality, np.random.default_rng(context.set_seed("distortions"))
    rows, patches = [], [inputs.patches for inputs in context.inputs if inputs.patches is not None]
    for index in iter_with_progress(context.plan.distortion_indices, "", progress):
        source = context.plan.lesions[index]
        image = SliceImage.from_stack(source.stack, source.lesion.slice)
        for kind, level in sample_distortions(settings, rng):
            sample, fidelity = create_synthetic_sample(image, kind, level, settings, int(rng.integers(2**31)))
            rows.append((context.plan.patients[index], _DISTORTION_KINDS.index(kind), fidelity.label))
            patches.append(sample)
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(("patient_id", "kind", "label"), columns, strict=True)), np.stack(patches)


def _train_tomoqa(fold: Fold, context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    settings, patients = context.settings.quality, context.plan.patients
    state = context.get_cached(_QualityState)
    samples, inputs = state.get_dataset(reporter.check_cancelled)
    lesion_inputs, sample_inputs = np.split(inputs, [len(patients)])
    backbone = state.frozen_backbone or context.create_backbone(settings.backbone)
    seed = context.set_seed("TomoQA", fold.id)
    tomoqa = TomoQA(backbone, settings)
    labels = torch.tensor(samples["label"], dtype=torch.float32, device=context.device.torch)
    is_excluded = np.isin(_DISTORTION_KINDS, settings.leave_out)[samples["kind"]]
    train = np.flatnonzero(np.isin(samples["patient_id"], patients[fold.train]) & ~is_excluded)
    if settings.frozen:
        tomoqa.fit_standardizer(torch.from_numpy(sample_inputs[train]))
    else:
        backbone.checksum = None
        train = np.repeat(train, settings.patches)
    module, patch_count = (tomoqa.head, PATCHES_PER_SAMPLE) if settings.frozen else (tomoqa, 1)

    def compute_loss(batch: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        patch_indices = rng.integers(settings.patches, size=(len(batch), patch_count))
        return mse_loss(module(torch.from_numpy(sample_inputs[batch[:, None], patch_indices])), labels[batch])

    cosine_decay = settings.recipe != "paper"
    train_module(
        module,
        train,
        compute_loss,
        Schedule(settings.epochs, settings.batch, settings.learning_rate, seed, cosine_decay=cosine_decay),
        context.device,
        checkpoint_path=None if settings.frozen else reporter.state_path,
        on_epoch=reporter.create_epoch_callback("TomoQA", fold.label),
        progress=reporter.report_progress,
    )
    backbone.freeze()

    def predict(rows: np.ndarray) -> NamedArrays:
        features = (
            rows if settings.frozen else map_chunks(rows, tomoqa.encode_patches, reporter.check_cancelled)
        )
        return _predict_quality(tomoqa, features)

    is_test = np.isin(samples["patient_id"], patients[fold.test])
    columns = {name: column[is_test] for name, column in samples.items()}
    columns["predicted"] = (
        predict(sample_inputs[is_test])["scores"] if is_test.any() else np.empty(0, np.float32)
    )
    weights = _pack_weights(tomoqa) if context.plan.is_saved_fold(fold) else {}
    return predict(lesion_inputs) | pack_arrays({"tested": columns}) | weights


def _pack_weights(tomoqa: TomoQA) -> NamedArrays:
    return {"checksum": encode_text(tomoqa.backbone.checksum), **pack_arrays({"weights": tomoqa.to_arrays()})}


def _predict_quality(tomoqa: TomoQA, patch_features: np.ndarray) -> NamedArrays:
    chunks = np.array_split(patch_features, 1 + len(patch_features) // 256)
    scores, features = zip(*map(tomoqa.predict_quality, chunks), strict=True)
    return {"scores": torch.cat(scores).numpy(), "features": torch.cat(features).numpy()}
