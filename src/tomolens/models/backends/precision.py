"""Mixed precision beyond autocast: the layers that stay in float32 for inference and for training."""

import copy
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tomolens.models.backends.vision_imports import timm

_MAX_WEIGHTS_CAST_PER_STEP = 2**23


@torch.no_grad()
def create_half_precision_copy(network: nn.Module, half_dtype: torch.dtype) -> nn.Module:
    """Return a CPU copy of `network` to run under autocast. It shares the unchanged parameters.

    Autocast alone would cast the weights on every pass, including those of precision-sensitive layers.
    """
    shared = {id(weights): nn.Parameter(weights.cpu().detach(), False) for weights in network.parameters()}
    network = copy.deepcopy(network, shared).cpu()
    sensitive_layers = {
        layer for name, layer in network.named_modules() if _is_precision_sensitive(name, layer)
    }
    for module in list(network.modules()):
        if type(module) is timm.models.vision_transformer.Block:
            _fold_layer_scales(module)
            _drop_key_bias(module.attn)
        elif type(module) is timm.models.densenet.DenseLayer and module.conv1 not in sensitive_layers:
            _correct_rounding_bias(module, half_dtype)
    for layer in network.modules():
        if layer in sensitive_layers:
            layer.forward = partial(_forward_in_float32, layer)
        elif type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(half_dtype)
    return network


def _is_precision_sensitive(name: str, layer: nn.Module) -> bool:
    """Convolutions that detect faint edges as differences of large values. They are cheap in float32."""
    if not isinstance(layer, nn.Conv2d):
        return False
    reads_image, is_depthwise = layer.in_channels == 3, layer.in_channels == layer.groups
    return reads_image or is_depthwise or fnmatchcase(name, "features.denseblock1.*.conv1")


def _forward_in_float32(layer: nn.Module, features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return type(layer).forward(layer, features.float())


def _fold_layer_scales(block: "timm.models.vision_transformer.Block") -> None:
    for scale, layer in (
        ("ls1", getattr(block.attn, "proj", None)),
        ("ls2", getattr(block.mlp, "fc2", None)),
    ):
        gamma = getattr(getattr(block, scale), "gamma", None)
        if gamma is not None and type(layer) is nn.Linear and layer.bias is not None:
            layer.weight.data, layer.bias.data = layer.weight * gamma[:, None], layer.bias * gamma
            setattr(block, scale, nn.Identity())


def _drop_key_bias(attention: Any) -> None:
    """Softmax is invariant to the key bias, and DINOv2's is large enough to cost precision."""
    is_plain = type(attention) is timm.models.vision_transformer.Attention
    if is_plain and type(attention.k_norm) is nn.Identity and attention.qkv.bias is not None:
        query, key, value = attention.qkv.bias.chunk(3)
        attention.qkv.bias.data = torch.cat([query, torch.zeros_like(key), value])


def _correct_rounding_bias(dense_layer: Any, half_dtype: torch.dtype) -> None:
    """After a ReLU all inputs are positive, so rounded weights shift all outputs. A bias corrects that."""
    norm, layer = dense_layer.norm1, dense_layer.conv1
    mean, deviation = norm.bias, norm.weight.abs() + 1e-12
    z_scores = mean / deviation
    mean_input = mean * torch.special.ndtr(z_scores) + deviation * (-(z_scores**2) / 2).exp() / math.sqrt(
        math.tau
    )
    rounding_error = (layer.weight - layer.weight.to(half_dtype)).sum((2, 3))
    layer.bias = nn.Parameter(rounding_error @ mean_input, False)


class CpuTrainingPrecision(TorchFunctionMode):
    """Under autocast, keeps in float32 the layers that a CPU trains faster in float32."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_slow_in_half_precision(func, args):
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(args[0].float(), *args[1:], **(kwargs or {})).to(args[0].dtype)


def _is_slow_in_half_precision(func: Callable, args: tuple) -> bool:
    if func is functional.linear and len(args) > 1:  # casting the weights takes longer than a small batch
        return args[1].requires_grad and args[1].numel() > _MAX_WEIGHTS_CAST_PER_STEP
    if (
        func is functional.conv2d and len(args) > 3
    ):  # oneDNN's fast backward pass needs a small, unit-stride kernel
        weights, stride = args[1], args[3]
        is_plain = weights.shape[-1] <= 3 and stride in (1, (1, 1))
        return weights.requires_grad and weights.shape[1] == 1 and not is_plain
    return False
