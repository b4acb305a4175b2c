"""Training and inference on a real GPU, with random weights and phantoms. Skipped without a GPU."""

import numpy as np
import pytest
import torch

import tomolens
from support.cohort import (
    END_TO_END,
    HOLD_OUT,
    TUNED,
    create_job,
    read_run_outputs,
    train_and_read_predictions,
)
from tomolens.core.errors import Cancelled
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import CPU, Device, select_device
from tomolens.models.backends.training_loop import Schedule, train_module
from tomolens.models.fusion.network import EnsembleMember
from tomolens.workflows.rows import place_rows
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.run import train
from tomolens.workflows.training.settings import PRESETS

pytestmark = pytest.mark.slow

PRESET_BACKBONES = sorted({name for preset in PRESETS.values() for name in preset.fusion.backbones})

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
requires_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=requires_cuda), pytest.param("mps", marks=requires_mps)])
def gpu(request):
    return request.param


def compute_relative_error(backbone, images):
    """Return the features' L2 error relative to float32 on the CPU."""
    expected = backbone.copy_to(select_device("cpu", float32=True)).forward_inference(images)
    actual = backbone.device.run_with_fallback(lambda: backbone.forward_inference(images).cpu())
    return float((actual - expected).norm() / expected.norm())


def test_gpu_is_selected_unless_cpu_is_requested(gpu):
    assert (select_device().torch.type, select_device("cpu").torch) == (gpu, CPU)
    assert not select_device().name.startswith("CPU")


@pytest.mark.parametrize("name", PRESETS["best"].fusion.backbones)
def test_bundled_architectures_match_cpu(gpu, name):
    torch.manual_seed(0)
    assert (
        compute_relative_error(Backbone(name, select_device(gpu)).freeze(), torch.randn(4, 160, 160)) < 0.03
    )


@pytest.mark.parametrize("changes", [TUNED, END_TO_END], ids=["tuned", "end to end"])
def test_model_trained_on_gpu_scores_equally_on_gpu_and_cpu(gpu, cohort_rows, tmp_path, changes):
    predicted = train_and_read_predictions(
        cohort_rows[:48], output_directory := tmp_path / "run", changes | HOLD_OUT | {"device": gpu}
    )
    rows = place_rows(output_directory / "predictions.csv")
    for device in (gpu, "cpu"):
        model = tomolens.load_model(output_directory, device=device)
        scores = [model.classify(row.stack, row.finding.lesion).fusion for row in rows]
        np.testing.assert_allclose(scores, predicted["fusion"], atol=0.01)


@requires_cuda
@pytest.mark.parametrize("name", PRESET_BACKBONES)
def test_cuda_graph_inference_matches_eager(name):
    backbone = Backbone(name, select_device("cuda")).freeze()
    batches = [torch.randn(count, 96, 96) for count in (4, 2, 4, 1, 3, 5, 4)]
    outputs = [backbone.forward_inference(images) for images in batches]
    with torch.no_grad():
        for images, output in zip(batches, outputs, strict=True):
            torch.testing.assert_close(output, backbone(images))


def train_member(name):
    """Return a member's weights after a few steps on CUDA, in batches of two sizes."""
    torch.manual_seed(0)
    member = EnsembleMember(Backbone(name, device := select_device("cuda")), "none")
    images, quality = torch.randn(11, 96, 96), torch.zeros(11, 768)

    def compute_loss(batch, _):
        return (
            (member(images[batch], quality[batch]) - torch.tensor(batch % 2, device="cuda")).square().mean()
        )

    device.run_with_fallback(
        lambda: train_module(member, np.arange(11), compute_loss, Schedule(2, 4, 1e-4, seed=0), device)
    )
    return member.state_dict()


@requires_cuda
@pytest.mark.parametrize("name", PRESET_BACKBONES)
def test_cuda_graph_training_matches_eager(name, monkeypatch):
    graph_weights = train_member(name)
    monkeypatch.setattr(Device, "allows_cuda_graphs", False)
    torch.testing.assert_close(graph_weights, train_member(name), rtol=0, atol=1e-6)


@requires_cuda
@pytest.mark.parametrize("changes", [TUNED, END_TO_END], ids=["tuned", "end to end"])
def test_stopped_cuda_run_resumes_to_same_result(rows, tmp_path, changes):
    changes = changes | HOLD_OUT | {"device": "cuda", "fusion.backbones": ["resnet10t"]}
    train_and_read_predictions(rows, uninterrupted := tmp_path / "uninterrupted" / "run", changes)

    def cancel_at_second_epoch(event):
        if isinstance(event, EpochEvent) and "resnet10t" in event.network_label and event.epoch == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        train(job := create_job(rows, tmp_path / "stopped" / "run", changes), on_event=cancel_at_second_epoch)
    train(job)
    assert read_run_outputs(job.out) == read_run_outputs(uninterrupted)


@requires_cuda
@pytest.mark.parametrize(("free_mb", "device_type"), [(400, "cuda"), (1, "cpu")])
def test_real_out_of_memory_falls_back(free_mb, device_type):
    backbone = Backbone("resnet50", select_device("cuda")).freeze()
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + free_mb * 2**20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert compute_relative_error(backbone, torch.randn(80, 224, 224)) < 0.03
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert backbone.device.torch.type == device_type
    assert "memory" in backbone.device.name
