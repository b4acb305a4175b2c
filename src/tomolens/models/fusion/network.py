"""An ensemble member: a backbone, and a head that fuses its features with TomoQA's."""

import numpy as np
import torch
from torch import Tensor, nn

from tomolens.core.orientation import FLIPS
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.network import Network, Standardizer
from tomolens.models.interfaces import FeatureExtractor
from tomolens.models.settings import QUALITY_FEATURE_COUNT, FusionMode


class FusionHead(nn.Module):
    """Maps (lesions, slices, feature_count) crop features and TomoQA's features to malignancy logits."""

    def __init__(self, feature_count: int, mode: FusionMode, dropout: float = 0.0) -> None:
        super().__init__()
        self.mode = mode
        self.standardise = Standardizer(feature_count)
        self.standardise_quality = Standardizer(QUALITY_FEATURE_COUNT)
        self.project = nn.Linear(feature_count, QUALITY_FEATURE_COUNT) if mode == "sum" else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        fused_count = feature_count * (mode != "sum") + QUALITY_FEATURE_COUNT * (mode != "none")
        self.output = nn.Linear(fused_count, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, crop_features: Tensor, quality_features: Tensor) -> Tensor:
        fused = self.project(self.standardise(crop_features).mean(dim=-2))
        if self.mode == "sum":
            fused = fused + self.standardise_quality(quality_features)
        elif self.mode == "concat":
            fused = torch.cat([fused, self.standardise_quality(quality_features)], dim=-1)
        return self.output(self.dropout(fused)).squeeze(-1)


class EnsembleMember(Network):
    head: FusionHead

    def __init__(self, backbone: Backbone, mode: FusionMode, dropout: float = 0.0) -> None:
        super().__init__(backbone, FusionHead(backbone.feature_count, mode, dropout))

    @torch.no_grad()
    def predict_probabilities(self, crop_features: Tensor, quality_features: Tensor) -> Tensor:
        """Score (lesions, flips, slices, feature_count) crop features and (lesions, 768) quality features."""
        head = self.backbone.device.register_module(self.head)
        quality_per_flip = quality_features[:, None].expand(-1, crop_features.shape[1], -1)
        return head(crop_features, quality_per_flip).mean(dim=1).sigmoid()


def stack_flips(crops: np.ndarray) -> np.ndarray:
    """Stack the four flips of (lesions, slices, rows, columns) crops on axis 1, for flip-invariant scores."""
    return np.stack([flip.orient_array(crops) for flip in FLIPS], axis=1)


def encode_crops(extractor: FeatureExtractor, crops: np.ndarray) -> np.ndarray:
    """Return the (lesions, flips, slices, feature_count) features of `stack_flips(crops)`."""
    return extractor.extract_features(stack_flips(crops))
