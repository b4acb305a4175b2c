"""A training task: one checkpointed step of a run, executed locally or on a cluster worker."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path

import numpy as np

from tomolens.models.backends.training_loop import EpochCallback
from tomolens.models.storage import NamedArrays
from tomolens.workflows.execution.tasks import EventCallback, Task
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.events import EpochEvent


class TaskKind(Enum):
    LORA = auto()
    PATCH_ENCODING = auto()
    CROP_ENCODING = auto()
    QUALITY = auto()
    MEMBER = auto()
    CISTM = auto()


@dataclass(frozen=True)
class TaskReporter:
    """Emits a running task's completed fraction and epochs. The task resumes from `state_path`."""

    state_path: Path
    emit_event: EventCallback

    def report_progress(self, _: str, done: int, total: int) -> None:
        self.emit_event(done / max(total, 1))

    def check_cancelled(self, *_: object) -> None:
        """A progress callback for auxiliary work: it allows cancellation and advances no progress bar."""
        self.emit_event(0.0)

    def create_epoch_callback(self, network_label: str, fold_label: str) -> EpochCallback:
        return lambda *values: self.emit_event(EpochEvent(network_label, fold_label, *values))


@dataclass(frozen=True)
class TrainingTask(Task[TrainingContext, None]):
    """Stores the result of `function` as a checkpoint, which later tasks load.

    `id` names the checkpoint file, so changing it makes unfinished runs repeat the task. `label` is for
    display only. `kind` and `backbone` (of an ensemble member) select the task's time estimate.
    """

    kind: TaskKind
    id: str
    label: str
    function: Callable[[TrainingContext, TaskReporter], NamedArrays]
    backbone: str = ""

    def run(self, shared: TrainingContext, emit_event: EventCallback) -> None:
        def compute_result(state_path: Path) -> NamedArrays:
            emit_event(0.0)
            operation = partial(self.function, shared, TaskReporter(state_path, emit_event))
            return shared.device.run_with_fallback(operation) | {"device": encode_text(shared.device.name)}

        shared.run_directory.ensure_checkpoint(self.id, compute_result)

    def load_result(self, context: TrainingContext) -> NamedArrays:
        return context.run_directory.load_checkpoint(self.id)


def encode_text(text: str | None) -> np.ndarray:
    """Return `text` as UTF-8 bytes, because a checkpoint stores only arrays."""
    return np.frombuffer((text or "").encode(), np.uint8)


def decode_text(array: np.ndarray) -> str:
    return array.tobytes().decode()
