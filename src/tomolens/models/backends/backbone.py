"""The torch implementation of `FeatureExtractor`, for any timm network and for AlexNet."""

import copy
from contextlib import nullcontext

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.nn import functional

from tomolens.models.backends.construction import create_network
from tomolens.models.backends.cuda_graphs import InferenceGraph, TrainingGraph, should_capture_graph
from tomolens.models.backends.device import Device
from tomolens.models.backends.lora import merge_adapters
from tomolens.models.backends.precision import CpuTrainingPrecision, create_half_precision_copy
from tomolens.models.backends.pretrained import ALEXNET, PretrainedWeights, fetch_pretrained_weights

_ALEXNET_FEATURE_COUNT = 4096
_ALEXNET_MIN_PX = 64
_CPU_BATCH_PIXELS = 2**18  # larger batches exceed the CPU cache and run slower
_GPU_BATCH_PIXELS = 2**22
_MAX_CUDA_GRAPHS = 4
_GREY_MEAN, _GREY_DEVIATION = 0.449, 0.226  # ImageNet's
_MIN_HALF_PRECISION_PARAMETERS = 5_000_000  # smaller networks gain little speed and lose the most accuracy


class Backbone(nn.Module):
    """Maps (..., rows, columns) images to (..., feature_count) features on its device.

    Float images must be standardized. Uint8 images keep their brightness, which TomoQA evaluates.

    Attributes
    ----------
    checksum
        The checksum of the pretrained weights file, or None if all weights must be saved with the model.
    adapters
        The LoRA adapters that were merged into the pretrained weights.
    """

    def __init__(self, name: str, device: Device, weights: PretrainedWeights | None = None) -> None:
        super().__init__()
        self.name, self.device = name, device
        self.is_plain_transformer = name.startswith(("vit_", "deit"))
        self.checksum = weights.checksum if weights else None
        self.adapters: dict[str, np.ndarray] = {}
        has_dynamic_size = self.is_plain_transformer and "relpos" not in name
        size_options = {"dynamic_img_size": True, "dynamic_img_pad": True} if has_dynamic_size else {}
        self.network = create_network(name, weights, **size_options)
        self.feature_count: int = getattr(self.network, "head_hidden_size", _ALEXNET_FEATURE_COUNT)
        config = getattr(self.network, "pretrained_cfg", {})
        is_fixed = config.get("fixed_input_size") and not size_options
        self._fixed_size = tuple(config["input_size"][1:]) if is_fixed else None
        self._is_frozen = self._is_small = False
        self._half_copies: dict[torch.dtype, nn.Module] = {}
        self._cuda_graphs: LRUCache[tuple, InferenceGraph] = LRUCache(_MAX_CUDA_GRAPHS)
        self.eval()

    @classmethod
    def from_pretrained(cls, name: str, device: Device) -> "Backbone":
        return cls(name, device, fetch_pretrained_weights(name))

    def copy_to(self, device: Device) -> "Backbone":
        """Return a copy that may be trained or adapted."""
        memo = {
            id(self.device): device,
            id(self._half_copies): {},
            id(self._cuda_graphs): LRUCache(_MAX_CUDA_GRAPHS),
        }
        clone = copy.deepcopy(self, memo)
        clone._is_frozen = clone._is_small = False
        return clone

    def merge_adapters(self, adapters: dict[str, np.ndarray]) -> None:
        merge_adapters(self.network, adapters)
        if self.adapters:  # only one set can be stored with the pretrained weights
            self.checksum = None
        self.adapters = adapters

    def freeze(self) -> "Backbone":
        """Mark the weights as final, which enables CUDA graphs and a more accurate half-precision copy."""
        self._is_frozen = True
        self._cuda_graphs.clear()
        self._is_small = (
            sum(weights.numel() for weights in self.parameters()) < _MIN_HALF_PRECISION_PARAMETERS
        )
        return self

    def forward(self, images: Tensor) -> Tensor:
        batch = images.reshape(-1, 1, *images.shape[-2:]).to(self.device.torch).float()
        if images.dtype == torch.uint8:
            batch = (batch / 255 - _GREY_MEAN) / _GREY_DEVIATION
        if self.name == ALEXNET and min(batch.shape[-2:]) < _ALEXNET_MIN_PX:
            batch = functional.interpolate(batch, _ALEXNET_MIN_PX, mode="bilinear")
        if self._fixed_size and batch.shape[-2:] != self._fixed_size:
            batch = functional.interpolate(batch, self._fixed_size, mode="bilinear")
        features = self._run_network(
            batch.expand(-1, 3, -1, -1).contiguous(memory_format=self.device.memory_format)
        )
        return features.float().reshape(*images.shape[:-2], self.feature_count)

    @torch.no_grad()
    def forward_inference(self, images: Tensor) -> Tensor:
        """Run `forward` in batches and without gradients."""
        flat_images = images.flatten(0, -3)
        batch_pixels = _CPU_BATCH_PIXELS if self.device.torch.type == "cpu" else _GPU_BATCH_PIXELS
        batches = flat_images.tensor_split(
            self.device.plan_batch_count(len(flat_images), max(1, batch_pixels // flat_images[0].numel()))
        )
        features = torch.cat(
            [self._run_with_cuda_graph(batch) if self._is_frozen else self(batch) for batch in batches]
        )
        return features.reshape(*images.shape[:-2], self.feature_count)

    def extract_features(self, images: np.ndarray) -> np.ndarray:
        return self.forward_inference(torch.from_numpy(np.ascontiguousarray(images))).cpu().numpy()

    def forward_training(self, images: Tensor) -> Tensor:
        """Run `forward` for a step that trains all weights and whose loss depends on this call only."""
        return self._run_with_cuda_graph(images, is_training=True) if self.training else self(images)

    def _run_with_cuda_graph(self, images: Tensor, *, is_training: bool = False) -> Tensor:
        if not self.device.allows_cuda_graphs:
            self._cuda_graphs.clear()
        elif should_capture_graph(self.name, images):
            if (key := (images.shape, images.dtype, is_training)) not in self._cuda_graphs:
                images = images.to(self.device.torch)
                self._cuda_graphs[key] = (
                    TrainingGraph(self, images, self.device.register_module(self.network))
                    if is_training
                    else InferenceGraph(self, images)
                )
            return self._cuda_graphs[key](images)
        return self(images)

    def _run_network(self, batch: Tensor) -> Tensor:
        device, half_dtype = self.device, self.device.half_dtype
        if not half_dtype or self._is_small:
            return device.register_module(self.network)(batch)
        if self._is_frozen and half_dtype not in self._half_copies:
            self._half_copies = {half_dtype: create_half_precision_copy(self.network, half_dtype)}
        network = device.register_module(self._half_copies[half_dtype] if self._is_frozen else self.network)
        is_cpu_training = torch.is_grad_enabled() and batch.is_cpu
        with device.autocast(), CpuTrainingPrecision() if is_cpu_training else nullcontext():
            return network(batch)
