"""The tasks of a training plan in dependency order, and the assembly of their results."""

from tomolens.models.cistm.component import CistmComponent
from tomolens.models.storage import (
    CISTM_PREFIX,
    OOD_DETECTOR_PREFIX,
    QUALITY_PREFIX,
    NamedArrays,
    get_member_prefix,
    unpack_arrays,
)
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.plan import TrainingPlan
from tomolens.workflows.training.results import FoldScores
from tomolens.workflows.training.splits import Fold
from tomolens.workflows.training.stages import quality
from tomolens.workflows.training.stages.cistm import create_cistm_task
from tomolens.workflows.training.stages.fusion import create_encoding_task, create_member_task
from tomolens.workflows.training.stages.lora import create_lora_task
from tomolens.workflows.training.tasks import TrainingTask, decode_text

_TRAINING_MODES = {True: "frozen", False: "trained end to end"}


def build_task_stages(plan: TrainingPlan) -> list[list[TrainingTask]]:
    """Return all tasks in stages. A task depends only on earlier stages, so a stage can run in parallel."""
    members = plan.resolved.member_names
    lora_tasks = [create_lora_task(name) for name in members if len(plan.tuning_indices)]
    quality_tasks = dict.fromkeys(
        quality.create_quality_task(plan, fold) for fold in plan.folds if plan.settings.with_quality
    )
    encoding_tasks = [create_encoding_task(name) for name in members if plan.settings.fusion.frozen]
    # Grouped by backbone, because the context caches the state of one backbone at a time.
    scoring_tasks = sorted(
        (task for fold in plan.folds for task in _create_scoring_tasks(plan, fold).values()),
        key=lambda task: (*members, "").index(task.backbone),
    )
    first_stage = [*lora_tasks, *quality.create_patch_encoding_tasks(plan)]
    return [first_stage, [*quality_tasks, *encoding_tasks], scoring_tasks]


def _create_scoring_tasks(plan: TrainingPlan, fold: Fold) -> dict[str, TrainingTask]:
    """Return the tasks that score a fold's lesions, keyed by their column in predictions.csv."""
    settings, tasks = plan.settings, {}
    for name in plan.resolved.member_names:
        tasks[f"member:{name}"] = create_member_task(name, fold)
        if settings.validation.without_quality and settings.fusion.mode != "none" and len(fold.test):
            tasks[f"baseline:{name}"] = create_member_task(name, fold, is_baseline=True)
    if settings.with_cistm:
        tasks["cistm"] = create_cistm_task(fold)
        for variant in (1, 2, 3) if settings.validation.kstm and len(fold.test) else ():
            tasks[f"kstm{variant}"] = create_cistm_task(fold, variant)
    return tasks


class TrainedComponents:
    """Every fold's scores and the saved fold's weights, loaded from the checkpoints of all tasks."""

    def __init__(self, context: TrainingContext) -> None:
        plan, settings = context.plan, context.settings
        self.fold_scores = [_load_fold_scores(context, fold) for fold in plan.folds]
        saved = self.fold_scores[-1]
        devices = {
            decode_text(result["device"]) for fold in self.fold_scores for result in fold.results.values()
        }
        self.report_metadata = {"Device": "; ".join(sorted(devices))}
        self.weights: dict[str, NamedArrays] = {}
        self.member_checksums: list[str | None] = []
        self.quality_checksum, self.quality_predictions = None, None
        if saved.ood_detector:
            self.weights[QUALITY_PREFIX] = unpack_arrays(saved.quality, "weights")
            self.weights[OOD_DETECTOR_PREFIX] = saved.ood_detector.arrays
            self.quality_checksum = decode_text(saved.quality["checksum"]) or None
            quality_results = [fold.quality for fold in self.fold_scores]
            self.quality_predictions = quality.collect_quality_predictions(quality_results)
            self.report_metadata["TomoQA"] = (
                f"{settings.quality.backbone}, {_TRAINING_MODES[settings.quality.frozen]}; "
                f"{settings.quality.patches} patches of {settings.quality.patch_px} px"
            )
        for name in plan.resolved.member_names:
            self.weights[get_member_prefix(name)] = unpack_arrays(saved.results[f"member:{name}"], "weights")
            self.member_checksums.append(decode_text(saved.results[f"member:{name}"]["checksum"]) or None)
        if settings.with_fusion:
            fusion, crop = settings.fusion, settings.crop
            self.report_metadata["Fusion"] = (
                f"{fusion.aggregate} of {', '.join(fusion.backbones)}; {_TRAINING_MODES[fusion.frozen]}; "
                f"fusion mode {fusion.mode}; {fusion.epochs} epochs at learning rate "
                f"{fusion.learning_rate:g}; {crop.size_px} px crops that span {crop.context:g} times the box"
            )
        if settings.with_cistm:
            arrays = self.weights[CISTM_PREFIX] = unpack_arrays(saved.results["cistm"], "weights")
            self.report_metadata["CISTM"] = CistmComponent.from_arrays(
                arrays, settings.cistm
            ).format_summary()
        if settings.with_fusion and settings.with_cistm:
            *fold_weights, weight = (f"{fold.calibration.fusion_weight:.0%}" for fold in self.fold_scores)
            self.report_metadata["Headline"] = (
                f"the ensemble and CISTM, weighted on validation data and calibrated. Ensemble weight: "
                f"{weight} in the saved model"
                + f", and {', '.join(fold_weights)} in the folds"
                * bool(fold_weights)
            )


def _load_fold_scores(context: TrainingContext, fold: Fold) -> FoldScores:
    plan = context.plan
    results = {
        column: task.load_result(context) for column, task in _create_scoring_tasks(plan, fold).items()
    }
    quality_task = quality.create_quality_task(plan, fold)
    return FoldScores(
        plan, fold, quality_task.load_result(context) if plan.settings.with_quality else {}, results
    )
