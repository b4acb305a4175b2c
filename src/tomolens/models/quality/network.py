"""The TomoQA network: a backbone and a regression head over the patches of a slice."""

import numpy as np
import torch
from torch import Tensor, nn

from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.network import MAX_FEATURE_Z_SCORE, Network, Standardizer
from tomolens.models.quality.patch_statistics import STATISTIC_COUNT, compute_patch_statistics
from tomolens.models.settings import QUALITY_FEATURE_COUNT, QualitySettings

# At equal weights, the many backbone features outweigh the few statistics and overfit to patients.
_STATISTICS_WEIGHT, _BACKBONE_WEIGHT = 3.0, 0.1


class QualityHead(nn.Module):
    """Regresses quality on (samples, patches, feature_count) features."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.standardise = Standardizer(feature_count)
        self.hidden = nn.Sequential(nn.Linear(feature_count, QUALITY_FEATURE_COUNT), nn.GELU())
        self.output = nn.Linear(QUALITY_FEATURE_COUNT, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(self.output.bias, 0.7)

    def compute_features(self, patch_features: Tensor) -> Tensor:
        """Return the input of the last layer, averaged over the patches."""
        return self.hidden(self.standardise(patch_features)).mean(dim=-2)

    def compute_score(self, features: Tensor) -> Tensor:
        return self.output(features).squeeze(-1)

    def forward(self, patch_features: Tensor) -> Tensor:
        return self.compute_score(self.compute_features(patch_features))


class TomoQA(Network):
    """Scores a slice's quality from its 8-bit patches."""

    head: QualityHead

    def __init__(self, backbone: Backbone, settings: QualitySettings) -> None:
        statistic_count = STATISTIC_COUNT if settings.statistics and settings.frozen else 0
        super().__init__(backbone, QualityHead(backbone.feature_count + statistic_count))
        self._statistic_count = statistic_count

    def encode_patches(self, patches: np.ndarray) -> np.ndarray:
        """Return the head's input for uint8 (..., patches, rows, columns) patches."""
        features = self.backbone.extract_features(patches)
        if not self._statistic_count:
            return features
        return np.concatenate([features, compute_patch_statistics(patches)], axis=-1)

    def fit_standardizer(self, patch_features: Tensor) -> None:
        standardizer, count = self.head.standardise, self._statistic_count
        standardizer.fit(patch_features, _BACKBONE_WEIGHT if count else 1)
        if count:
            deviation = patch_features[..., -count:].flatten(0, -2).std(dim=0)
            standardizer.scale[-count:] = _STATISTICS_WEIGHT / (deviation + 1e-3)
            standardizer.limit.fill_(MAX_FEATURE_Z_SCORE * _STATISTICS_WEIGHT)

    @torch.no_grad()
    def predict_quality(self, patch_features: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the scores, from 0 to 1, and the quality features for the result of `encode_patches`."""
        head = self.backbone.device.register_module(self.head)
        features = head.compute_features(torch.from_numpy(patch_features))
        return head.compute_score(features).clamp(0, 1).cpu(), features.cpu()
