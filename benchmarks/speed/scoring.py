"""Scoring from Python.

The baseline of quality is ConvNeXt on 25 patches of 224 pixels. That of a click adds the paper's six networks
on one crop. Both run in plain float32 torch on the default device, with random weights, which take as long
as trained ones. The rows use the bundled model on the same device, on slices that are already decoded.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from fixtures import BenchmarkContext
from measurement import Measurement, measure_median_seconds, measure_seconds

import tomolens
from tomolens.workflows.inference.occlusion_map import compute_occlusion_map

PAPER_NETWORKS = ("resnet50", "efficientnet_b0", "ghostnet_100", "coatnet_nano_rw_224", "densenet121")


def measure_torch_baselines() -> dict[str, float]:
    """Return the baseline durations in seconds, with the keys "quality" and "click"."""
    import torch

    from tomolens.models.backends.device import select_device
    from tomolens.models.backends.vision_imports import timm, torchvision

    torch_device = select_device().torch
    quality = timm.create_model("convnext_tiny").eval().to(torch_device)
    members = [torchvision.models.alexnet(), *map(timm.create_model, PAPER_NETWORKS)]
    members = [member.eval().to(torch_device) for member in members]
    patches, crop = torch.rand(25, 3, 224, 224), torch.rand(1, 3, 224, 224)
    functions = (
        lambda: quality(patches.to(torch_device)).cpu(),
        lambda: [member(crop.to(torch_device)).cpu() for member in members],
    )
    with torch.no_grad():
        for function in functions:
            function()  # the first pass builds kernels
        patches_time, members_time = (measure_median_seconds([function] * 3) for function in functions)
    return {"quality": patches_time, "click": patches_time + members_time}


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    model = tomolens.load_model(context.model)  # any download completes before timing starts
    baselines = measure_torch_baselines()
    model.warm_up()
    new_process = [sys.executable, "-c", f"import tomolens; tomolens.load_model({context.model!r}).warm_up()"]
    loading_seconds = measure_seconds(partial(subprocess.run, new_process, check=True))
    yield Measurement(
        f"Start, load and warm up the model on {model.device_name}", "", "Python", loading_seconds
    )

    for volume in (context.full_size, context.small):
        create_row, stack = partial(Measurement, size=volume.name, interface="Python"), volume.open_stack()
        clicked_slices = [lesion.slice for lesions in volume.clicks.values() for lesion in lesions]
        for index in (*volume.unclicked_slices, *clicked_slices):
            stack.display(index)
        quality = measure_median_seconds(
            partial(model.quality, stack, index) for index in volume.unclicked_slices
        )
        yield create_row("Quality of a slice", value=quality, baseline=baselines["quality"])
        for operation, lesions in volume.clicks.items():
            click = measure_median_seconds(partial(model.classify, stack, lesion) for lesion in lesions)
            yield create_row(operation, value=click, baseline=baselines["click"])
        yield create_row(
            "Heat map", value=measure_seconds(partial(compute_occlusion_map, model, stack, lesions[0]))
        )
