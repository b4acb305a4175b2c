"""The training loop for TomoQA, the ensemble members and the adapters."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tomolens.core.errors import TrainingError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.backends.device import Device
from tomolens.utils.atomic_write import write_atomically

BatchLoss = Callable[[np.ndarray, np.random.Generator], Tensor]
EpochCallback = Callable[[int, float, float | None], None]
"""Called with the epoch, counted from 1, its training loss and its validation loss."""

_CHECKPOINT_PARAMETERS_PER_SAMPLE = 20_000  # keeps checkpointing a small fraction of the training time
_MIN_BATCH_SIZE = 2  # batch normalization needs at least two samples


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    keep_best: bool = False
    cosine_decay: bool = False

    def get_learning_rate(self, completed_fraction: float) -> float:
        """With `cosine_decay`, a linear warm-up over the first tenth is followed by a cosine decay."""
        factor = min(completed_fraction / 0.1, 1) * (1 + math.cos(math.pi * completed_fraction)) / 2
        return self.learning_rate * (factor if self.cosine_decay else 1)


def train_module(
    module: nn.Module,
    samples: np.ndarray,
    compute_loss: BatchLoss,
    schedule: Schedule,
    device: Device,
    *,
    validate: Callable[[], float] | None = None,
    checkpoint_path: Path | None = None,
    on_epoch: EpochCallback | None = None,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Train `module` with Adam on batches of `samples`. `compute_loss` returns a batch's mean loss.

    Each epoch has its own seed, so a run resumed from `checkpoint_path` ends with the same weights as an
    uninterrupted one. Checkpoints are less frequent for large modules with few samples.
    """
    trainer = _Trainer(module, device)
    if checkpoint_path and checkpoint_path.exists():
        trainer.load_checkpoint(checkpoint_path)
    step_count = max(1, min(math.ceil(len(samples) / schedule.batch_size), len(samples) // _MIN_BATCH_SIZE))
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    checkpoint_interval = math.ceil(
        parameter_count / _CHECKPOINT_PARAMETERS_PER_SAMPLE / max(len(samples), 1)
    )

    for epoch in range(schedule.epochs):
        if epoch == len(trainer.losses):
            rng = np.random.default_rng([schedule.seed, epoch])
            torch.manual_seed(int(rng.integers(2**31)))
            module.train()
            losses = []
            for step, batch in enumerate(np.array_split(rng.permutation(samples), step_count)):
                progress("Training", epoch * step_count + step, schedule.epochs * step_count)
                rate = schedule.get_learning_rate((epoch + (step + 0.5) / step_count) / schedule.epochs)
                losses.append(trainer.run_step(batch, compute_loss, rng, rate))
            module.eval()
            if not math.isfinite(loss := torch.stack(losses).mean().item()):
                raise TrainingError("Training diverged: the loss is not finite. Lower the learning rate.")
            trainer.record_epoch(loss, validate() if validate else None, schedule.keep_best)
            if checkpoint_path and (epoch + 1) % checkpoint_interval == 0:
                trainer.save_checkpoint(checkpoint_path)
        if on_epoch:
            on_epoch(epoch + 1, *trainer.losses[epoch])
    if trainer.best_state is not None:
        module.load_state_dict(trainer.best_state)
    module.eval().zero_grad()


class _Trainer:
    """The mutable state of training. Checkpoint keys are a stored format."""

    def __init__(self, module: nn.Module, device: Device) -> None:
        self.module, self.device = device.register_module(module), device
        self.optimiser = torch.optim.Adam(module.parameters(), fused=True)
        # Small gradients underflow in float16, though not in bfloat16.
        self.scaler = torch.amp.GradScaler(device.torch.type, enabled=device.half_dtype == torch.float16)
        self.losses: list[tuple[float, Any]] = []
        self.best_state: dict[str, Tensor] | None = None

    def run_step(
        self, batch: np.ndarray, compute_loss: BatchLoss, rng: np.random.Generator, rate: float
    ) -> Tensor:
        """Return the batch's loss. If memory is short, gradients are accumulated over micro-batches."""
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        losses = []
        micro_batch_count = self.device.plan_batch_count(len(batch), len(batch), _MIN_BATCH_SIZE)
        for micro_batch in np.array_split(batch, micro_batch_count):
            loss = compute_loss(micro_batch, rng) * (len(micro_batch) / len(batch))
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return torch.stack(losses).sum()

    def record_epoch(self, loss: float, validation_loss: float | None, keep_best: bool) -> None:
        if keep_best and all(validation_loss < previous_loss for _, previous_loss in self.losses):
            self.best_state = {name: value.clone() for name, value in self.module.state_dict().items()}
        self.losses.append((loss, validation_loss))

    def save_checkpoint(self, path: Path) -> None:
        states = {name: getattr(self, name).state_dict() for name in ("module", "optimiser", "scaler")}
        # Buffered, because torch converts a full disk's OSError into an error without the cause.
        torch.save({**states, "losses": self.losses, "best": self.best_state}, content := io.BytesIO())
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content.getbuffer())

    def load_checkpoint(self, path: Path) -> None:
        """The checkpoint may come from another device type."""
        state = torch.load(path, weights_only=True, map_location="cpu")
        self.losses, self.best_state = state["losses"], state["best"]
        self.module.load_state_dict(state["module"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        # Fused Adam assumes that its moments have the same strides as the parameters.
        for parameter, moments in self.optimiser.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
