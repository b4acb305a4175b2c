"""CUDA graphs. For a few small images, launching kernels from Python takes longer than running them."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

ForwardFunction = Callable[[Tensor], Tensor]

# A network that synchronizes during its forward pass cannot be captured. These families do not.
_CAPTURABLE_FAMILIES = (
    "alexnet",
    "coatnet_nano",
    "convnext_",
    "densenet",
    "efficientnet_b",
    "ghostnet_",
    "resnet",
    "vit_small_patch",
)
_MAX_PIXELS = 2**19

_capture_lock = threading.Lock()  # torch allows one capture at a time


def should_capture_graph(backbone: str, images: Tensor) -> bool:
    return backbone.startswith(_CAPTURABLE_FAMILIES) and images.numel() <= _MAX_PIXELS


class InferenceGraph:
    """The graph of `forward` for images of one shape and dtype. Its weights must not be reallocated."""

    def __init__(self, forward: ForwardFunction, images: Tensor) -> None:
        self._images = images.clone()
        self._warm_up(forward)  # moves the weights to the GPU and compiles kernels, which cannot be captured
        with _capture_graph(images.device) as self._forward_graph:
            self._output = forward(self._images)

    def __call__(self, images: Tensor) -> Tensor:
        self._images.copy_(images)
        self._forward_graph.replay()
        return self._output.detach().clone()

    def _warm_up(self, forward: ForwardFunction) -> None:
        forward(self._images)


class TrainingGraph(InferenceGraph):
    """Also captures the backward pass, which replaces the gradients of `network` without accumulating."""

    def __init__(self, forward: ForwardFunction, images: Tensor, network: nn.Module) -> None:
        self._network = network
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        super().__init__(forward, images)
        self._output_gradient = torch.empty_like(self._output)
        with _capture_graph(images.device, self._forward_graph) as self._backward_graph:
            self._gradients = self._compute_gradients(self._output, self._output_gradient)
        self._output = self._output.detach()

    def __call__(self, images: Tensor) -> Tensor:
        output = super().__call__(images).requires_grad_()
        output.register_hook(self._run_backward)
        return output

    def _run_backward(self, output_gradient: Tensor) -> None:
        self._output_gradient.copy_(output_gradient)
        self._backward_graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient

    def _compute_gradients(self, output: Tensor, output_gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        gradients = torch.autograd.grad(output, self._parameters, output_gradient, allow_unused=True)
        # Fused Adam assumes that a gradient has the same strides as its parameter.
        return [
            (parameter, torch.empty_like(parameter).copy_(gradient))
            for parameter, gradient in zip(self._parameters, gradients, strict=True)
            if gradient is not None
        ]

    def _warm_up(self, forward: ForwardFunction) -> None:
        """Restores the batch statistics and the random state, so that a resumed run is identical."""
        statistics = [buffer.clone() for buffer in self._network.buffers()]
        with torch.random.fork_rng([self._images.device]):
            output = forward(self._images)
            self._compute_gradients(output, torch.zeros_like(output))
        for buffer, saved in zip(self._network.buffers(), statistics, strict=True):
            buffer.copy_(saved)


@contextmanager
def _capture_graph(
    device: torch.device, shared_graph: torch.cuda.CUDAGraph | None = None
) -> Iterator[torch.cuda.CUDAGraph]:
    graph, pool = torch.cuda.CUDAGraph(), shared_graph.pool() if shared_graph else None
    with _capture_lock, torch.cuda.device(device):
        gc.collect()  # an old graph must not be freed during a capture
        with torch.cuda.graph(graph, pool, _get_capture_stream(device), capture_error_mode="thread_local"):
            yield graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default capture stream belongs to whichever GPU was captured first."""
    return torch.cuda.Stream(device)
