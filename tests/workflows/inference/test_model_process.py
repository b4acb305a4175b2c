"""The model in a worker process gives the same results as the model in this process."""

import gc
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tomolens import Lesion, Stack
from tomolens.core.errors import Cancelled, ImageError, LesionError, ModelError, ProcessExitedError
from tomolens.core.frame_source import ArraySource
from tomolens.imaging.phantom import generate_phantom
from tomolens.workflows.inference.model_process import load_model_in_subprocess
from tomolens.workflows.inference.occlusion_map import compute_occlusion_map

pytestmark = [pytest.mark.network, pytest.mark.slow]


def list_child_processes():
    return {process for process in psutil.Process().children() if process.status() != psutil.STATUS_ZOMBIE}


@pytest.fixture(scope="module")
def phantom():
    return generate_phantom((5, 512, 400))


@pytest.fixture(scope="module")
def subprocess_model():
    before = list_child_processes()
    model = load_model_in_subprocess(None)
    return model, lambda: list_child_processes() - before


def test_results_match_the_in_process_model(subprocess_model, model, phantom):
    remote, _ = subprocess_model
    stack = Stack.from_array(phantom.volume)
    assert (remote.identity, remote.device_name) == (model.identity, model.device_name)
    assert remote.quality(stack, 1) == pytest.approx(model.quality(stack, 1), abs=1e-6)
    for lesion in (phantom.smooth, phantom.spiculated):
        actual, expected = remote.classify(stack, lesion, "mean"), model.classify(stack, lesion, "mean")
        assert actual.members == pytest.approx(expected.members, abs=1e-6)
        assert (actual.verdict, actual.notes, actual.model) == (
            expected.verdict,
            expected.notes,
            expected.model,
        )
    crops = remote.extract_crops(stack, phantom.smooth)
    assert np.array_equal(crops, model.extract_crops(stack, phantom.smooth))
    assert remote.score_crops(stack, 1, crops[None]) == pytest.approx(
        model.score_crops(stack, 1, crops[None]), abs=1e-6
    )


def test_cached_scores_are_not_shared_between_images(subprocess_model, model, phantom):
    remote, _ = subprocess_model
    for noise_level in (0, 40, 80):  # each stack is collected first, so the next may reuse its address
        noisy = phantom.volume[2] + np.random.default_rng(0).integers(
            0, noise_level + 1, (512, 400), np.uint16
        )
        assert remote.quality(Stack.from_array(noisy), 0) == pytest.approx(
            model.quality(Stack.from_array(noisy), 0), abs=1e-6
        )
        gc.collect()


def test_errors_and_cancellation_propagate_and_the_worker_survives(subprocess_model, phantom):
    remote, _ = subprocess_model
    stack = Stack.from_array(phantom.volume)

    class UnreadableSource(ArraySource):
        def read_frame(self, index):
            raise ImageError("This frame is truncated.")

    def raise_cancelled(*_):
        raise Cancelled

    with pytest.raises(LesionError):
        remote.classify(stack, replace(phantom.smooth, x=9000))
    with pytest.raises(ImageError, match="truncated"):
        remote.classify(Stack(UnreadableSource(phantom.volume)), Lesion(0, 10, 10, 50, 50))
    with pytest.raises(Cancelled):
        remote.classify(stack, phantom.smooth, progress=raise_cancelled)
    with pytest.raises(Cancelled):
        compute_occlusion_map(remote, stack, phantom.smooth, raise_cancelled)
    assert 0 < remote.classify(stack, phantom.smooth).malignancy < 1


def test_killed_worker_raises_once_and_is_restarted(subprocess_model, phantom):
    remote, list_workers = subprocess_model
    stack = Stack.from_array(phantom.volume)
    before = remote.classify(stack, phantom.smooth)
    [worker] = list_workers()
    with pytest.raises(ProcessExitedError, match="exit code"):
        remote.classify(stack, phantom.smooth, progress=lambda *_: worker.kill())
    assert remote.classify(stack, phantom.smooth).malignancy == pytest.approx(before.malignancy, abs=1e-6)


def test_failed_load_leaves_no_process(tmp_path):
    before = list_child_processes()
    with pytest.raises(ModelError):
        load_model_in_subprocess(tmp_path)
    _, alive = psutil.wait_procs(list_child_processes() - before, timeout=60)
    assert not alive
