"""The detector's network. Boxes are (x1, y1, x2, y2) in input pixels."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tomolens.models.backends.construction import SkipInitialization
from tomolens.models.backends.pretrained import require_known_backbone
from tomolens.models.backends.vision_imports import timm

STRIDE_PX = 8
_CHANNEL_COUNT = 96
_VERIFIER_CHANNEL_COUNT = 48
_VERIFIER_GRID_SIZE = 6
_VERIFIER_CONTEXT = 1.8
_TYPICAL_HALF_SIDE_PX = 22
_INITIAL_CENTER_PROBABILITY = 0.01
_MAX_BUILT_TO_STORED_RATIO = 8


class DetectorMaps(NamedTuple):
    """Outputs at `STRIDE_PX`: (N, H, W) logits, (N, H, W, 4) boxes and (N, C, H, W) verifier features."""

    center_logits: torch.Tensor
    boxes: torch.Tensor
    features: torch.Tensor


def _build_convolution(input_count: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_count, _CHANNEL_COUNT, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(_CHANNEL_COUNT),
        nn.ReLU(inplace=True),
    )


class DetectorNetwork(nn.Module):
    """A backbone's stages at strides 8 and 16, with dense heads and a head that verifies a given box."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        fine_count, coarse_count = backbone.feature_info.channels()
        self.fine = _build_convolution(fine_count, 1)
        self.coarse = _build_convolution(coarse_count, 3)
        self.merge = _build_convolution(_CHANNEL_COUNT, 3)
        self.dense_head = nn.Conv2d(_CHANNEL_COUNT, 5, 1)
        nn.init.normal_(self.dense_head.weight, std=0.01)
        self.dense_head.bias = nn.Parameter(torch.tensor([math.log(_INITIAL_CENTER_PROBABILITY), 0, 0, 0, 0]))
        # Annotators of DBT and of mammograms leave different margins around a lesion.
        self.dbt_log_margin = nn.Parameter(torch.zeros(()))
        self.verifier_features = nn.Conv2d(_CHANNEL_COUNT, _VERIFIER_CHANNEL_COUNT, 1)
        self.verifier = nn.Sequential(
            nn.Flatten(),
            nn.Linear(_VERIFIER_CHANNEL_COUNT * _VERIFIER_GRID_SIZE**2, 128),
            nn.ReLU(),
            nn.Linear(128, 1),
        )

    def forward(self, images: torch.Tensor, is_dbt: torch.Tensor) -> DetectorMaps:
        """`images` is (N, rows, columns) with sides that are multiples of 16; `is_dbt` is (N,)."""
        fine, coarse = self.backbone(images[:, None].contiguous(memory_format=torch.channels_last))
        coarse = functional.interpolate(self.coarse(coarse), scale_factor=2, mode="bilinear")
        merged = self.merge(self.fine(fine) + coarse)
        dense = self.dense_head(merged).permute(0, 2, 3, 1)
        log_distances = dense[..., 1:] + (is_dbt * self.dbt_log_margin)[:, None, None, None]
        distances = _TYPICAL_HALF_SIDE_PX * log_distances.clamp(-3, 3).exp()
        centers = get_cell_centers(*dense.shape[1:3]).to(images.device)
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)
        return DetectorMaps(dense[..., 0], boxes, self.verifier_features(merged))

    def verify_boxes(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """(N, K) logits that each of the (N, K, 4) `boxes` fits a lesion."""
        image_count, box_count, size = *boxes.shape[:2], _VERIFIER_GRID_SIZE
        extent = boxes.new_tensor(features.shape[:1:-1]) * STRIDE_PX
        steps = ((torch.arange(size, device=boxes.device) + 0.5) / size - 0.5) * _VERIFIER_CONTEXT
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)
        centers, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        points = centers[:, :, None] + sides[:, :, None] * offsets
        sampled = functional.grid_sample(
            features, 2 * points / extent - 1, padding_mode="border", align_corners=False
        )
        return self.verifier(sampled.transpose(1, 2).flatten(0, 1)).view(image_count, box_count)


def get_cell_centers(row_count: int, column_count: int) -> torch.Tensor:
    """The (rows, columns, 2) centres (x, y) of the output cells, in input pixels."""
    indices = torch.meshgrid(torch.arange(column_count), torch.arange(row_count), indexing="xy")
    return (torch.stack(indices, -1) + 0.5) * STRIDE_PX


def build_network(backbone_name: str, weights_file: Path | None = None) -> DetectorNetwork:
    """A network whose backbone has the published weights in `weights_file`, or else random weights."""
    require_known_backbone(backbone_name)
    source = {"file": str(weights_file), "custom_load": False} if weights_file else None
    backbone = timm.create_model(
        backbone_name,
        pretrained=bool(weights_file),
        pretrained_cfg_overlay=source,
        in_chans=1,
        features_only=True,
        out_indices=(2, 3),
    )
    return DetectorNetwork(backbone).eval()


def export_arrays(network: DetectorNetwork) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def restore_network(backbone_name: str, arrays: dict[str, np.ndarray]) -> DetectorNetwork:
    """The inverse of `export_arrays`. Raises ValueError or RuntimeError if `arrays` do not fit."""
    # timm builds the backbone's last stage before it drops it, and that stage holds most of the weights.
    with SkipInitialization(_MAX_BUILT_TO_STORED_RATIO * sum(array.nbytes for array in arrays.values())):
        network = build_network(backbone_name)
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return network
