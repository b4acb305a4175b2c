"""Device selection with a mock CUDA device."""

import pytest
import torch

from support.fake_gpus import SMALL_GPU
from tomolens.models.backends.device import CPU, Device, select_device

pytestmark = pytest.mark.slow


def mock_cuda(monkeypatch, capabilities, architectures):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Mock GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((6, 1), "sm_75 sm_80 compute_120"),
        ((12, 0), "sm_80 sm_90"),
        ((8, 0), "sm_86"),
        ((10, 3), "sm_100a compute_90a"),
    ],
)
def test_gpu_without_kernels_falls_back_to_cpu(monkeypatch, caplog, name, capability, architectures):
    mock_cuda(monkeypatch, [capability], architectures)
    device = select_device(name)
    assert device.torch == CPU
    for text in (device.name, device.notes[0], caplog.text):
        assert "Mock GPU" in text
        assert "{}.{}".format(*capability) in text


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((8, 9), "sm_86"), ((12, 0), "sm_90 compute_90"), ((9, 0), "sm_90a"), ((9, 4), "gfx942")],
)
def test_gpu_with_kernels_is_selected(monkeypatch, capability, architectures):
    mock_cuda(monkeypatch, [capability], architectures)
    device = select_device()
    assert (device.torch.type, device.notes) == ("cuda", [])


def test_supported_second_gpu_is_preferred_to_cpu(monkeypatch):
    mock_cuda(monkeypatch, [(5, 0), (8, 6)], "sm_80")
    assert select_device().torch == torch.device("cuda:1")


def test_missing_kernel_at_run_time_falls_back_to_cpu():
    device = Device(SMALL_GPU)

    def run_kernel():
        if device.torch != CPU:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return device.torch

    assert device.run_with_fallback(run_kernel) == CPU
    assert len(device.notes) == 1
