"""Fitting of CISTM, or of a KSTM baseline, for one fold."""

from functools import partial

import numpy as np

from tomolens.models.cistm.collection import Collection
from tomolens.models.cistm.component import CistmComponent
from tomolens.models.cistm.settings import CistmSettings
from tomolens.models.storage import NamedArrays, pack_arrays
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.splits import Fold
from tomolens.workflows.training.tasks import TaskKind, TaskReporter, TrainingTask


def create_cistm_task(fold: Fold, kstm: int | None = None) -> TrainingTask:
    """Its result has `tested` scores; for CISTM also `validated` scores and the saved fold's `weights`."""
    method = f"KSTM{kstm}" if kstm else "CISTM"
    function = partial(_fit_fold, fold, kstm)
    return TrainingTask(TaskKind.CISTM, f"{method}_{fold.id}", f"{method}, {fold.label}", function)


def _fit_fold(fold: Fold, kstm: int | None, context: TrainingContext, reporter: TaskReporter) -> NamedArrays:
    plan, seed, device = context.plan, context.set_seed("CISTM", fold.id), str(context.device.torch)

    def get_collections(indices: np.ndarray) -> list[Collection]:
        return [collection for index in indices if (collection := context.inputs[index].collection)]

    def fit_component(indices: np.ndarray, settings: CistmSettings) -> CistmComponent:
        labels, patients = plan.labels[indices], plan.patients[indices]
        return CistmComponent.fit(
            get_collections(indices), labels, patients, settings, seed, reporter.check_cancelled, kstm, device
        )

    component = fit_component(fold.train, context.settings.cistm)
    result = {"tested": component.predict_probabilities(get_collections(fold.test))}
    if kstm:
        return result
    reporter.report_progress("", 1, 2)
    selected_hyperparameters = {"search": False, "C": component.C, "gamma": component.gamma}
    fixed_settings = component.settings.model_copy(update=selected_hyperparameters)
    validation_scores = [
        fit_component(train, fixed_settings).predict_probabilities(get_collections(validation))
        for train, validation in fold.inner_splits
    ]
    weights = pack_arrays({"weights": component.to_arrays()}) if plan.is_saved_fold(fold) else {}
    return {**result, "validated": np.concatenate(validation_scores), **weights}
