"""The GUI's model, which runs in a worker process because even importing torch would block the GUI."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tomolens.core.errors import ModelError
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.score import Aggregate, Score
from tomolens.core.stack import Stack
from tomolens.models import loading
from tomolens.models.card import ModelCard
from tomolens.models.interfaces import LesionModel
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess

Result = TypeVar("Result")

_model: LesionModel  # assigned in the worker process only


def load_model_in_subprocess(
    directory: Path | None, progress: ProgressCallback = ignore_progress, device: str | None = None
) -> LesionModel:
    """Load and warm up a model in a worker process, which exits when the model is garbage-collected."""
    return SubprocessModel(directory and directory.absolute(), progress, device)


class SubprocessModel:
    """A `LesionModel` in a worker process. If the process exits, the next call restarts it."""

    def __init__(self, directory: Path | None, progress: ProgressCallback, device: str | None) -> None:
        self._directory, self._device = directory, device
        self._worker, self.card = self._start_worker(progress)
        self.identity = self.card.identity

    def quality(self, stack: Stack, index: int, progress: ProgressCallback = ignore_progress) -> float:
        return self._call_worker(_score_quality, progress, stack, index)

    def classify(
        self,
        stack: Stack,
        lesion: Lesion,
        aggregate: Aggregate | None = None,
        progress: ProgressCallback = ignore_progress,
        partner: tuple[Stack, Lesion] | None = None,
    ) -> Score:
        return self._call_worker(_classify_lesion, progress, stack, lesion, aggregate, partner)

    def score_crops(
        self, stack: Stack, index: int, crops: np.ndarray, progress: ProgressCallback = ignore_progress
    ) -> np.ndarray:
        return self._call_worker(_score_crops, progress, stack, index, crops)

    def extract_crops(self, stack: Stack, lesion: Lesion) -> np.ndarray:
        return self._call_worker(_extract_crops, ignore_progress, stack, lesion)

    def detect_on_slice(self, stack: Stack, index: int) -> list[tuple[Lesion, float]]:
        return self._call_worker(_detect_on_slice, ignore_progress, stack, index)

    def propose_box(self, stack: Stack, index: int, row: float, column: float) -> Lesion | None:
        return self._call_worker(_propose_box, ignore_progress, stack, index, row, column)

    def _start_worker(self, progress: ProgressCallback) -> tuple[WorkerProcess, ModelCard]:
        worker = WorkerProcess()
        try:
            card, self.device_name, self.device_notes = worker.call(
                _run_in_worker, _load_model, self._directory, self._device, progress=progress
            )
        except BaseException:
            worker.close()
            raise
        return worker, card

    def _call_worker(self, function: Callable[..., Result], progress: ProgressCallback, *args: Any) -> Result:
        if not self._worker.is_alive:
            worker, card = self._start_worker(progress)
            if card.identity != self.identity:
                raise ModelError(
                    f"The model has changed from {self.identity} to {card.identity}. Select it again."
                )
            self._worker = worker
        result, self.device_name, self.device_notes = self._worker.call(
            _run_in_worker, function, *args, progress=progress
        )
        return result


def _run_in_worker(
    function: Callable[..., Any], *args: Any, progress: ProgressCallback
) -> tuple[Any, str, Sequence[str]]:
    """Return the result with the device's state, because any call can fall back to another device."""
    return function(progress, *args), _model.device_name, _model.device_notes


def _load_model(progress: ProgressCallback, directory: Path | None, device: str | None) -> ModelCard:
    global _model
    _model = model = loading.load_model(directory, device=device, progress=progress)
    progress("Loading the model", 0, 0)
    model.warm_up()
    return model.card


def _score_quality(progress: ProgressCallback, stack: Stack, index: int) -> float:
    return _model.quality(stack, index, progress)


def _classify_lesion(
    progress: ProgressCallback,
    stack: Stack,
    lesion: Lesion,
    aggregate: Aggregate | None,
    partner: tuple[Stack, Lesion] | None,
) -> Score:
    return _model.classify(stack, lesion, aggregate, progress, partner)


def _score_crops(progress: ProgressCallback, stack: Stack, index: int, crops: np.ndarray) -> np.ndarray:
    return _model.score_crops(stack, index, crops, progress)


def _extract_crops(_: ProgressCallback, stack: Stack, lesion: Lesion) -> np.ndarray:
    return _model.extract_crops(stack, lesion)


def _detect_on_slice(_: ProgressCallback, stack: Stack, index: int) -> list[tuple[Lesion, float]]:
    return _model.detect_on_slice(stack, index)


def _propose_box(_: ProgressCallback, stack: Stack, index: int, row: float, column: float) -> Lesion | None:
    return _model.propose_box(stack, index, row, column)
