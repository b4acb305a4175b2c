"""Device and precision selection, and fallback when a GPU cannot complete an operation."""

import gc
import logging
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import nn

from tomolens.core.errors import ModelError

Result = TypeVar("Result")
ModuleType = TypeVar("ModuleType", bound=nn.Module)

CPU = torch.device("cpu")

_log = logging.getLogger(__name__)


class Device:
    """The device of one model or training run. It is not thread-safe.

    Attributes
    ----------
    torch
        The current torch device. It becomes the CPU if `run_with_fallback` abandons the GPU.
    half_dtype
        The dtype of the backbones' matrix products, or None for float32.
    notes
        One message per fallback. Each is also logged, and `name` includes the latest.
    """

    def __init__(self, torch_device: torch.device, *, float32: bool = False) -> None:
        self.torch, self._float32 = torch_device, float32
        self.half_dtype = None if float32 else _select_half_dtype(torch_device)
        self.notes: list[str] = []
        self._fallback_description = ""
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._max_batch_size: float = math.inf
        self._retry_batch_size = 0  # the size to retry with if the current batch runs out of memory
        self._is_running = False

    @property
    def name(self) -> str:
        precision = str(self.half_dtype or "").removeprefix("torch.")
        return ", ".join(
            filter(None, (_get_hardware_name(self.torch), precision, self._fallback_description))
        )

    @property
    def memory_format(self) -> torch.memory_format:
        # On Apple's GPU, the gradients of batch normalization are wrong for channels-last.
        return torch.contiguous_format if self.torch.type == "mps" else torch.channels_last

    @property
    def allows_cuda_graphs(self) -> bool:
        """CUDA graphs retain their memory, so they are disabled after a fallback."""
        return self.torch.type == "cuda" and not self._fallback_description

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.torch.type, self.half_dtype) if self.half_dtype else nullcontext()

    def register_module(self, module: ModuleType) -> ModuleType:
        """Move `module`, which was built on the CPU, to this device, and again after any fallback."""
        if module not in self._modules:
            try:
                self._modules.add(self._move_module(module))
            except RuntimeError:
                module.cpu()  # do not leave it split between two devices
                raise
        return module

    def plan_batch_count(self, item_count: int, max_size: int, min_size: int = 1) -> int:
        """Return the number of equal batches for `item_count` items. `min_size` overrides `max_size`."""
        batch_count = max(
            1, min(math.ceil(item_count / min(max_size, self._max_batch_size)), item_count // min_size)
        )
        halved_size = math.ceil(item_count / batch_count) // 2
        self._retry_batch_size = halved_size if min_size <= halved_size < self._max_batch_size else 0
        return batch_count

    def run_with_fallback(self, operation: Callable[[], Result]) -> Result:
        """Call `operation`. If the GPU fails, retry in smaller batches and finally on the CPU."""
        if self._is_running:  # only the outermost operation can be restarted
            return operation()
        while True:
            self._is_running, self._retry_batch_size = True, 0
            try:
                with self._enable_determinism():
                    return operation()
            except RuntimeError as error:
                is_out_of_memory = _is_gpu_out_of_memory(error)
                is_unsupported = isinstance(error, NotImplementedError) or "no kernel image" in str(error)
                if self.torch == CPU or not (is_out_of_memory or is_unsupported):
                    raise
            finally:
                self._is_running = False
            self._apply_fallback(is_out_of_memory)

    def _enable_determinism(self) -> AbstractContextManager:
        """By default, cuDNN sums in a nondeterministic order and uses TF32's 10-bit mantissa."""
        if self.torch.type != "cuda":
            return nullcontext()
        return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)

    def _apply_fallback(self, is_out_of_memory: bool) -> None:
        gc.collect()  # frees the failed attempt's tensors
        failure = "ran out of memory" if is_out_of_memory else "lacks an operation"
        cause = f"{_get_hardware_name(self.torch)} {failure}"
        if is_out_of_memory and self._retry_batch_size:
            self._max_batch_size = self._retry_batch_size
            self._fallback_description = "in smaller batches after it ran out of memory"
            self._add_note(f"{cause}, so computation continues in smaller batches.")
        else:
            self.fall_back_to_cpu(cause)
        torch.cuda.empty_cache()

    def fall_back_to_cpu(self, cause: str) -> None:
        """Move to the CPU, and report `cause` in `name`, `notes` and the log."""
        self.torch, self._max_batch_size = CPU, math.inf
        self.half_dtype = None if self._float32 else _select_half_dtype(CPU)
        for module in list(self._modules):
            self._move_module(module.cpu())
        self._fallback_description = f"since {cause}"
        self._add_note(f"{cause}, so computation continues on the CPU.")

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            _log.warning(note)

    def _move_module(self, module: ModuleType) -> ModuleType:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=self.memory_format)
        return module.to(self.torch)


def select_device(name: str | None = None, *, float32: bool = False) -> Device:
    """Return the device `name`, or by default the first available of CUDA, Apple's GPU and the CPU.

    If the installed torch has no kernels for the CUDA device, the result is the CPU, with a note.
    """
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    names = [kind for kind, is_available in availability.items() if is_available]
    names += [f"cuda:{index}" for index in range(torch.cuda.device_count() * availability["cuda"])]
    if name not in (None, "auto", *names):
        raise ModelError(f"The device {name!r} is not available. Choose auto or {' or '.join(names)}.")
    selected = torch.device(names[0] if name in (None, "auto") else name)
    if selected.type != "cuda":
        return Device(selected, float32=float32)
    candidates = [selected]
    if selected.index is None:
        candidates += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if supported := next(filter(_has_kernels, candidates), None):
        return Device(supported, float32=float32)
    major, minor = torch.cuda.get_device_capability(selected)
    device = Device(CPU, float32=float32)
    device.fall_back_to_cpu(
        f"torch {torch.__version__} has no kernels for {_get_hardware_name(selected)} "
        f"(compute capability {major}.{minor})"
    )
    return device


def _has_kernels(cuda_device: torch.device) -> bool:
    """CUDA's compatibility rules: a binary runs on later GPUs of its major version, and PTX on any later.

    The suffix `a` restricts code to one architecture, and `f` to one major version.
    """
    capability = tuple(torch.cuda.get_device_capability(cuda_device))
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor, suffix in targets:
        target = (int(major), int(minor))
        is_portable = kind == "compute" and not suffix
        is_same_family = suffix != "a" and target[0] == capability[0]
        if target == capability or (target < capability and (is_portable or is_same_family)):
            return True
    return not targets  # a ROCm build lists other names


def _get_hardware_name(torch_device: torch.device) -> str:
    if torch_device.type == "cuda":
        return torch.cuda.get_device_name(torch_device)
    return "Apple GPU" if torch_device.type == "mps" else "CPU"


def _select_half_dtype(torch_device: torch.device) -> torch.dtype | None:
    # Emulated bfloat16 is slower than float32. GPUs support it natively from compute capability 8.
    if torch_device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(torch_device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch_device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None


def _is_gpu_out_of_memory(error: RuntimeError) -> bool:
    """Whether the GPU, and not the host, is out of memory. cuBLAS and cuDNN use their own messages."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        fragment in str(error) for fragment in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    )
