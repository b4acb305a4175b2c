"""The events that a training run emits. Their labels are for display only."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProgressEvent:
    """The progress of the whole run, with `fraction` from 0 to 1."""

    stage: str
    fraction: float
    remaining_seconds: float | None


@dataclass(frozen=True)
class EpochEvent:
    """One point of a network's loss curve."""

    network_label: str
    fold_label: str
    epoch: int
    loss: float
    validation_loss: float | None


@dataclass(frozen=True)
class FinishedEvent:
    model_directory: Path
    report_path: Path


@dataclass(frozen=True)
class StoppedEvent:
    """The run was cancelled, and can resume from its checkpoints."""


@dataclass(frozen=True)
class FailedEvent:
    message: str


TrainingEvent = ProgressEvent | EpochEvent | FinishedEvent | StoppedEvent | FailedEvent
TrainingCallback = Callable[[ProgressEvent | EpochEvent], None]
"""Receives a run's events. It cancels the run by raising `Cancelled`."""
