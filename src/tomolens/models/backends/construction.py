"""Building a backbone's network without initializing weights that are about to be loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

from tomolens.core.errors import ModelError, is_out_of_memory
from tomolens.models.backends.pretrained import ALEXNET, PretrainedWeights, require_known_backbone
from tomolens.models.backends.vision_imports import timm, torchvision

_RANDOM_INITIALIZERS = ("uniform_", "normal_", "erfinv_")  # the last is a step of timm's truncated normal
_MIN_BYTES_PER_PARAMETER = 2


class SkipInitialization(TorchFunctionMode):
    """On this thread, fills parameters with NaN instead of initializing them randomly.

    Raises ValueError as soon as there are more parameters than `stored_bytes` could contain, so that a small
    model directory that names a huge network allocates no memory.
    """

    def __init__(self, stored_bytes: int) -> None:
        super().__init__()
        self._max_parameter_count, self._sizes = stored_bytes // _MIN_BYTES_PER_PARAMETER, dict[int, int]()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if not (func.__name__.endswith(_RANDOM_INITIALIZERS) and isinstance(target, nn.Parameter)):
            return func(*args, **kwargs)
        self._sizes[id(target)] = target.numel()
        if sum(self._sizes.values()) > self._max_parameter_count:
            raise ValueError(f"the network has more than {self._max_parameter_count} parameters")
        target.data.fill_(torch.nan)
        return target


def create_network(name: str, weights: PretrainedWeights | None, **options: Any) -> nn.Module:
    """Build the network without its classifier; randomly if `weights` is None. `options` are for timm."""
    require_known_backbone(name)
    if weights is None:
        return _build_network(name, None, options)
    try:
        with SkipInitialization(weights.file.stat().st_size):
            network = _build_network(name, weights.file, options)
        # timm silently skips parameters that the file lacks.
        if not all(parameter.detach().sum().isfinite() for parameter in network.parameters()):
            raise ValueError(f"{weights.file} lacks some parameters")
    # Each timm architecture has its own checkpoint conversion, with its own exception types.
    except (SafetensorError, RuntimeError, ValueError, LookupError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"The weights of {name} are damaged. {weights.remedy}") from error
    return network


def _build_network(name: str, file: Path | None, options: dict[str, Any]) -> nn.Module:
    if name != ALEXNET:
        source = {"file": str(file), "custom_load": False} if file else None
        return timm.create_model(name, bool(file), pretrained_cfg_overlay=source, num_classes=0, **options)
    network = torchvision.models.alexnet()
    if file:
        network.load_state_dict(load_file(file))
    network.classifier[-1] = nn.Identity()
    return network
