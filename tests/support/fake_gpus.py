"""Two fake GPUs that need no hardware: one with little memory, and one with a separate address space."""

from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tomolens.models.backends import device as devices
from tomolens.workflows.training import context

SMALL_GPU = torch.device("cpu", 0)  # differs from the plain CPU device, so that a fallback can be detected


def patch_selected_device(monkeypatch, device):
    """Make loading and training select `device`."""
    for module in (devices, context):
        monkeypatch.setattr(module, "select_device", lambda *_, **__: device)
    return device


@contextmanager
def inject_convolution_failure(device, should_fail, error=torch.OutOfMemoryError):
    """Until `device` falls back to the CPU, convolutions raise if `should_fail(batch_size)`."""

    def check_batch_size(module, inputs):
        if isinstance(module, nn.Conv2d) and device.torch == SMALL_GPU and should_fail(len(inputs[0])):
            raise error("Injected failure.")

    with nn.modules.module.register_module_forward_pre_hook(check_batch_size):
        yield


class MetaAsGpu(TorchFunctionMode):
    """Applies CUDA's device rules to the meta device, and counts transfers to the host.

    Meta tensors have no values, so transfers return random ones.
    """

    synchronization_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        arguments = [*args, *kwargs.values()]
        arguments += [
            item for sequence in arguments if isinstance(sequence, list | tuple) for item in sequence
        ]
        tensors = [item for item in arguments if isinstance(item, Tensor)]
        if not any(item.is_meta for item in tensors):
            return func(*args, **kwargs)
        if name in ("cpu", "item") or (name == "to" and args[1:2] == ("cpu",)):
            self.synchronization_count += 1
            result = torch.rand(args[0].shape).to(args[0].dtype)
            return result.item() if name == "item" else result
        if name not in ("copy_", "to", "_has_compatible_shallow_copy_type"):
            assert all(item.is_meta or not item.ndim for item in tensors), f"{name} mixes two devices"
        return func(*args, **kwargs)
