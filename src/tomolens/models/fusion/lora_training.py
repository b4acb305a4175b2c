"""Fine-tuning a pretrained backbone on lesions with LoRA adapters, before it is frozen."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.lora import LoraAdapters
from tomolens.models.backends.training_loop import EpochCallback, Schedule, train_module
from tomolens.models.fusion.augmentation import augment_crops
from tomolens.models.settings import TuningSettings

_MIN_LESIONS_PER_TERM = 20
_TRANSFORMER_RATE_FACTOR = 0.25  # DINOv2 collapses at the learning rate that suits a convolutional network


def train_adapters(
    backbone: Backbone,
    wide_crops: np.ndarray,
    targets: np.ndarray,
    size_px: int,
    settings: TuningSettings,
    seed: int,
    *,
    checkpoint_path: Path | None = None,
    on_epoch: EpochCallback | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, np.ndarray]:
    """Train and return adapters for `backbone`, which must not be used afterwards.

    Parameters
    ----------
    wide_crops
        (lesions, side, side), cut with the augmentation's margin.
    targets
        The result of `build_tuning_targets`.
    """
    torch.manual_seed(seed)
    device, register = backbone.device.torch, backbone.device.register_module
    adapters = register(LoraAdapters(register(backbone.network), settings.rank, settings.fixed_share))
    output = nn.Linear(backbone.feature_count, targets.shape[1])
    nn.init.zeros_(output.weight)
    head = nn.Sequential(
        nn.LayerNorm(backbone.feature_count, elementwise_affine=False), nn.Dropout(settings.dropout), output
    )
    target_tensor = torch.tensor(np.nan_to_num(targets), dtype=torch.float32, device=device)
    weights = torch.tensor(np.isfinite(targets), dtype=torch.float32, device=device)
    weights[:, 1:] *= settings.extra_weight / max(targets.shape[1] - 1, 1)

    def compute_loss(batch: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        crops = augment_crops(torch.from_numpy(wide_crops[batch]).to(device), size_px, settings)
        losses = binary_cross_entropy_with_logits(
            head(backbone(crops)), target_tensor[batch], weights[batch], reduction="sum"
        )
        return losses / len(batch)

    rate = settings.learning_rate * (_TRANSFORMER_RATE_FACTOR if backbone.is_plain_transformer else 1)
    # The backbone stays in evaluation mode, because its batch statistics are not stored.
    with adapters.attach_to(backbone.network):
        train_module(
            nn.ModuleList([adapters, head]),
            np.arange(len(targets)),
            compute_loss,
            Schedule(settings.epochs, settings.batch, rate, seed, cosine_decay=True),
            backbone.device,
            checkpoint_path=checkpoint_path,
            on_epoch=on_epoch,
            progress=progress,
        )
    return adapters.to_arrays()


def build_tuning_targets(
    malignant: np.ndarray, cells: Sequence[Mapping[str, str]], columns: Sequence[str]
) -> np.ndarray:
    """Return (lesions, targets): malignancy, then an indicator for each frequent term of each column.

    A target is NaN where the cell is empty.
    """
    targets = [malignant.astype(float)]
    for column in columns:
        term_sets = [set(re.findall(r"\w+", row.get(column, "").casefold())) for row in cells]
        counts = Counter(term for terms in term_sets for term in terms)
        frequent_terms = sorted(term for term, count in counts.items() if count >= _MIN_LESIONS_PER_TERM)
        targets += [
            np.array([term in terms if terms else np.nan for terms in term_sets], float)
            for term in frequent_terms
        ]
    return np.column_stack(targets)
