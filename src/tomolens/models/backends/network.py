"""The base class and layers that TomoQA and the ensemble members share."""

import numpy as np
import torch
from torch import Tensor, nn

from tomolens.models.backends.backbone import Backbone
from tomolens.models.storage import ADAPTERS_PREFIX, NamedArrays, pack_arrays, unpack_arrays

MAX_FEATURE_Z_SCORE = 4.0  # so that no single feature of an out-of-distribution image determines its score


class Standardizer(nn.Module):
    """Standardizes and clips frozen features. It is the identity until it is fitted."""

    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("limit", torch.tensor([1e9]))

    def fit(self, features: Tensor, weight: float = 1.0) -> None:
        rows = features.reshape(-1, len(self.mean)).float()
        deviation = rows.std(dim=0, correction=0)
        self.mean.copy_(rows.mean(dim=0))
        # Without a lower bound, a feature that is nearly constant in training would dominate on a new image.
        self.scale.copy_(weight / (deviation + 0.5 * deviation.mean() + 1e-6))
        self.limit.fill_(MAX_FEATURE_Z_SCORE * weight)

    def forward(self, features: Tensor) -> Tensor:
        return ((features.to(self.mean) - self.mean) * self.scale).clamp(-self.limit, self.limit)


class Network(nn.Module):
    """A backbone and a head. The attribute names of its modules are stored tensor names."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.eval()

    def forward(self, images: Tensor, *head_inputs: Tensor) -> Tensor:
        head = self.backbone.device.register_module(self.head)
        return head(self.backbone.forward_training(images), *head_inputs)

    def to_arrays(self) -> NamedArrays:
        """Return the weights that cannot be downloaded: the head, and the adapters or the whole backbone."""
        adapters = pack_arrays({ADAPTERS_PREFIX: self.backbone.adapters}) if self.backbone.checksum else {}
        state = self._get_stored_state()
        return adapters | {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in state.items()}

    def load_arrays(self, arrays: NamedArrays) -> None:
        """Load the result of `to_arrays`. Raises ValueError if a name, shape or dtype differs."""
        state = {name: torch.tensor(arrays[name]) for name in arrays if not name.startswith(ADAPTERS_PREFIX)}
        if _get_signatures(state) != _get_signatures(self._get_stored_state()):
            raise ValueError(f"the arrays do not match the tensors of {self.backbone.name}")
        self.load_state_dict(state, strict=False)
        if adapters := unpack_arrays(arrays, ADAPTERS_PREFIX):
            self.backbone.merge_adapters(adapters)

    def _get_stored_state(self) -> dict[str, Tensor]:
        prefix = "head." if self.backbone.checksum else ""
        return {name: tensor for name, tensor in self.state_dict().items() if name.startswith(prefix)}


def _get_signatures(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
