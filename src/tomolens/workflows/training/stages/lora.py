"""Fine-tuning of an ensemble member's LoRA adapters, once for all folds."""

from functools import partial

from tomolens.models.fusion.lora_training import build_tuning_targets, train_adapters
from tomolens.models.storage import ADAPTERS_PREFIX, NamedArrays, pack_arrays
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.tasks import TaskKind, TaskReporter, TrainingTask


def create_lora_task(name: str) -> TrainingTask:
    """Its result has the adapters of the backbone `name` under `ADAPTERS_PREFIX`."""
    return TrainingTask(
        TaskKind.LORA, f"Tuning_{name}", f"Fine-tuning {name}", partial(_train_lora, name), name
    )


def _train_lora(name: str, context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    plan, settings = context.plan, context.settings
    cells = [plan.lesions[index].row.cells for index in plan.tuning_indices]
    adapters = train_adapters(
        context.create_member_backbone(name),
        context.stack_inputs("wide_crop")[plan.tuning_indices],
        build_tuning_targets(plan.labels[plan.tuning_indices], cells, settings.tuning.extra_targets),
        settings.crop.size_px,
        settings.tuning,
        context.set_seed(name, "tuning"),
        checkpoint_path=reporter.state_path,
        on_epoch=reporter.create_epoch_callback(name, "fine-tuning"),
        progress=reporter.report_progress,
    )
    return pack_arrays({ADAPTERS_PREFIX: adapters})
