"""Low-rank adapters (LoRA), which are all that a model stores of a fine-tuned pretrained backbone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class LoraAdapters(nn.Module):
    """The trainable parameters: two low-rank matrices per dense layer, and the network's 1-D parameters.

    The first `frozen_fraction` of the layers is not trained, so no gradient passes through it.
    """

    def __init__(self, network: nn.Module, rank: int, frozen_fraction: float) -> None:
        super().__init__()
        modules = [
            (name, module) for name, module in network.named_modules() if list(module.parameters(False))
        ]
        trained = modules[int(len(modules) * frozen_fraction) :]
        self._layers = {name: module for name, module in trained if _is_dense(module)}
        self._vector_names = [
            f"{name}.{parameter_name}".lstrip(".")
            for name, module in trained
            for parameter_name, weights in module.named_parameters(recurse=False)
            if weights.ndim == 1
        ]
        self.vectors = nn.ParameterList(map(network.get_parameter, self._vector_names))
        shapes = [layer.weight.shape[:2] for layer in self._layers.values()]
        self.down = nn.ParameterList(
            torch.randn(rank, input_count) / input_count**0.5 for _, input_count in shapes
        )
        self.up = nn.ParameterList(torch.zeros(output_count, rank) for output_count, _ in shapes)

    @contextmanager
    def attach_to(self, network: nn.Module) -> Iterator[None]:
        network.requires_grad_(False)
        self.requires_grad_(True)
        # Hooks and not merged weights, so that no gradient of a full matrix is computed.
        hooks = [
            layer.register_forward_hook(partial(_add_low_rank, down, up))
            for layer, down, up in zip(self._layers.values(), self.down, self.up, strict=True)
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            network.requires_grad_(True)

    def to_arrays(self) -> dict[str, np.ndarray]:
        parameters = dict(zip(self._vector_names, self.vectors, strict=True))
        for name, down, up in zip(self._layers, self.down, self.up, strict=True):
            parameters |= {f"{name}.weight:down": down, f"{name}.weight:up": up}
        return {name: np.array(weights.detach().cpu().numpy()) for name, weights in parameters.items()}


@torch.no_grad()
def merge_adapters(network: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    """Merge the result of `to_arrays` into the weights of `network`. Raises ValueError on a mismatch."""
    weights = dict(network.named_parameters())
    try:
        for name, array in arrays.items():
            target_name, _, factor = name.partition(":")
            target = weights[target_name]
            if not factor:
                target.copy_(_convert_to_tensor(array, *target.shape))
                continue
            down, up = (arrays[f"{target_name}:{suffix}"] for suffix in ("down", "up"))
            if factor == "up":
                output_count, rank = len(target), up.shape[-1]
                delta = _convert_to_tensor(up, output_count, rank) @ _convert_to_tensor(
                    down, rank, target.numel() // output_count
                )
                target.add_(delta.reshape(target.shape).to(target))
    except (KeyError, IndexError) as error:
        raise ValueError(f"the adapters do not fit the network: {error}") from error


def _convert_to_tensor(array: np.ndarray, *shape: int) -> Tensor:
    """Check the shape and dtype, because torch would silently broadcast and cast."""
    if array.shape != shape or array.dtype != np.float32:
        raise ValueError(f"expected a float32 adapter of shape {shape}, not {array.dtype} {array.shape}")
    return torch.tensor(array)


def _is_dense(module: nn.Module) -> bool:
    if type(module) is nn.Conv2d:
        return (
            module.kernel_size == module.stride == (1, 1) and module.groups == 1 and not any(module.padding)
        )
    return type(module) is nn.Linear


def _add_low_rank(
    down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    if isinstance(layer, nn.Linear):
        return output + functional.linear(functional.linear(inputs[0], down), up)
    return output + functional.linear(functional.linear(inputs[0].movedim(1, -1), down), up).movedim(-1, 1)
