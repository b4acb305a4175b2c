"""Device handling on fake GPUs. test_gpu.py needs a real one."""

import numpy as np
import pytest
import torch
from torch import nn

import tomolens
from support.cohort import (
    END_TO_END,
    HOLD_OUT,
    TEST_BACKBONE,
    TUNED,
    create_job,
    read_run_predictions,
    train_and_read_predictions,
)
from support.fake_gpus import SMALL_GPU, MetaAsGpu, inject_convolution_failure, patch_selected_device
from tomolens.core.errors import ModelError
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import CPU, Device, select_device
from tomolens.models.backends.training_loop import Schedule, train_module
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

END_TO_END_FUSION = END_TO_END | HOLD_OUT | {"with_cistm": False, "fusion.batch": 8}


@pytest.fixture(scope="module")
def lesion():
    phantom = generate_phantom((3, 300, 240))
    return tomolens.Stack.from_array(phantom.volume), phantom.spiculated


def test_unavailable_device_error_lists_choices():
    with pytest.raises(ModelError, match=r"cuda:99.*cpu"):
        select_device("cuda:99")
    assert select_device("cpu", float32=True).name == "CPU"


@pytest.mark.parametrize(
    ("max_batch_size", "error", "torch_device", "expected_text"),
    [
        (1, torch.OutOfMemoryError, SMALL_GPU, "batch"),
        (0, torch.OutOfMemoryError, CPU, "memory"),
        (0, NotImplementedError, CPU, "operation"),
    ],
)
def test_gpu_failure_falls_back_with_same_score_and_warning(
    finished_run, lesion, monkeypatch, caplog, max_batch_size, error, torch_device, expected_text
):
    expected = tomolens.load_model(finished_run, device="cpu").classify(*lesion)
    device = patch_selected_device(monkeypatch, Device(SMALL_GPU))
    model = tomolens.load_model(finished_run)
    before = model.device_name
    with inject_convolution_failure(device, lambda size: size > max_batch_size, error):
        score = model.classify(*lesion)
    assert (score.fusion, score.quality) == pytest.approx((expected.fusion, expected.quality), abs=1e-5)
    assert device.torch == torch_device
    assert model.device_name.startswith(f"{before}, ")
    assert expected_text in device.notes[-1]
    assert caplog.messages == device.notes


def test_other_errors_and_cpu_out_of_memory_are_not_retried():
    for torch_device, error in ((SMALL_GPU, RuntimeError("wrong shape")), (CPU, torch.OutOfMemoryError())):
        device = Device(torch_device)

        def raise_error(error=error):
            raise error

        with pytest.raises(type(error)):
            device.run_with_fallback(raise_error)
        assert (device.torch, device.notes) == (torch_device, [])


def fit_linear_weights(device, max_batch_size, checkpoint_path=None):
    """Return a convolution's weights after a few epochs of fitting a linear function."""
    torch.manual_seed(0)
    inputs = torch.randn(14, 3, 1, 1)
    layer = nn.Conv2d(3, 1, 1)

    def compute_loss(batch, _):
        with device.autocast():
            outputs = layer(inputs[batch])
        return (outputs.float().flatten() - inputs[batch].sum((1, 2, 3))).square().mean() * 1e-6

    with inject_convolution_failure(device, lambda size: size > max_batch_size):
        schedule = Schedule(epochs=5, batch_size=7, learning_rate=0.1, seed=0)
        device.run_with_fallback(
            lambda: train_module(
                layer, np.arange(14), compute_loss, schedule, device, checkpoint_path=checkpoint_path
            )
        )
    return layer.weight.detach().flatten().tolist()


def test_split_batch_gives_same_weights_as_full_batch():
    small_gpu = Device(SMALL_GPU, float32=True)
    assert fit_linear_weights(small_gpu, 3) == pytest.approx(
        fit_linear_weights(Device(CPU, float32=True), 7), abs=1e-5
    )
    assert (small_gpu.torch, len(small_gpu.notes)) == (SMALL_GPU, 1)


def test_small_gradients_survive_float16(tmp_path):
    float16_device, expected = Device(CPU), fit_linear_weights(Device(CPU, float32=True), 7)
    float16_device.half_dtype = torch.float16
    assert fit_linear_weights(float16_device, 7, tmp_path / "state") == pytest.approx(expected, abs=1e-3)
    assert fit_linear_weights(Device(CPU), 7, tmp_path / "state") == pytest.approx(expected, abs=1e-3)


def test_gpu_out_of_memory_resumes_from_epoch_on_cpu(rows, tmp_path, monkeypatch):
    expected = train_and_read_predictions(rows, tmp_path / "cpu", END_TO_END_FUSION | {"device": "cpu"})
    device, epochs = patch_selected_device(monkeypatch, Device(SMALL_GPU)), []

    def handle_event(event):
        if isinstance(event, EpochEvent) and event.network_label == TEST_BACKBONE:
            epochs.append(event.epoch)

    with inject_convolution_failure(device, lambda _: 2 in epochs):
        train(
            create_job(rows, output_directory := tmp_path / "full", END_TO_END_FUSION), on_event=handle_event
        )
    assert read_run_predictions(output_directory)["fusion"].tolist() == expected["fusion"].tolist()
    assert device.torch == CPU
    assert "memory" in (output_directory / "report.html").read_text("utf-8")


def test_classification_keeps_tensors_on_gpu_and_synchronizes_once(lesion, monkeypatch, finished_run):
    device = patch_selected_device(monkeypatch, Device(torch.device("meta")))
    model = tomolens.load_model(finished_run)
    model.members |= {"another": model.members[TEST_BACKBONE]}
    with MetaAsGpu() as gpu:
        model.quality(lesion[0], lesion[1].slice)
        gpu.synchronization_count = 0
        assert len(model.classify(*lesion).members) == 2
    assert (gpu.synchronization_count, device.notes) == (1, [])


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("changes", [TUNED | {"fusion.epochs": 1}, END_TO_END], ids=["tuned", "end to end"])
def test_training_keeps_tensors_on_gpu(cohort_rows, tmp_path, monkeypatch, changes):
    device = patch_selected_device(monkeypatch, Device(torch.device("meta")))
    # Neither Adam's fused step nor its saved state exists without values.
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    monkeypatch.setattr(torch, "save", lambda state, path: None)
    with MetaAsGpu() as gpu:
        train_and_read_predictions(
            cohort_rows[:32], tmp_path / "run", changes | HOLD_OUT | {"with_cistm": False}
        )
    assert gpu.synchronization_count
    assert device.notes == []


def test_training_copy_of_frozen_backbone_leaves_original_unchanged():
    images, device = torch.randn(2, 32, 32), select_device("cpu")
    original = Backbone("resnet18", device).freeze()
    before = original.forward_inference(images)
    copy = original.copy_to(device)
    schedule = Schedule(epochs=1, batch_size=2, learning_rate=0.01, seed=0)
    train_module(copy, np.arange(2), lambda batch, _: copy(images).square().mean(), schedule, device)
    assert torch.equal(original.forward_inference(images), before)
    assert not torch.allclose(copy.freeze().forward_inference(images), before, atol=0.01)
