"""Half precision keeps every score within 0.01 of float32."""

import numpy as np
import pytest
import torch

import tomolens
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import select_device
from tomolens.workflows.rows import place_rows

pytestmark = pytest.mark.slow


def assert_close_to_float32(model, lesions):
    if not model.device.half_dtype:
        pytest.skip("this CPU has no bfloat16")
    exact = tomolens.load_model(float32=True)
    for lesion in lesions:
        half_scores, float32_scores = (
            [score.malignancy, score.fusion, score.cistm, score.quality, *score.members.values()]
            for score in (model.classify(*lesion), exact.classify(*lesion))
        )
        assert half_scores != float32_scores
        np.testing.assert_allclose(half_scores, float32_scores, atol=0.01, rtol=0)


@pytest.mark.network
def test_phantom_scores_are_close_to_float32(model):
    phantom = generate_phantom((3, 800, 620))
    stack = tomolens.Stack.from_array(phantom.volume)
    assert_close_to_float32(model, [(stack, phantom.smooth), (stack, phantom.spiculated)])


@pytest.mark.network
def test_film_mammogram_scores_are_close_to_float32(model, shared_data):
    rows = place_rows(shared_data / "cbis-masses" / "lesions.csv")[40::160]
    assert_close_to_float32(model, [(row.stack, row.finding.lesion) for row in rows])


@pytest.mark.parametrize("name", ["alexnet", "convnext_femto"])
def test_mixed_precision_gradients_are_close_to_float32(name):
    torch.manual_seed(0)
    exact, images = Backbone(name, select_device("cpu", float32=True)), torch.randn(2, 64, 64)
    mixed = exact.copy_to(select_device("cpu"))
    direction = torch.randn(exact.feature_count)
    for backbone in (exact, mixed):
        (backbone(images) @ direction).sum().backward()
    for expected, actual in zip(exact.parameters(), mixed.parameters(), strict=True):
        assert torch.cosine_similarity(expected.grad.flatten(), actual.grad.flatten(), 0, eps=0) > 0.95
