"""The fusion paper's ten backbones, and TomoQA's synthetic dataset."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from tomolens.imaging.distortions import apply_distortion
from tomolens.imaging.phantom import generate_phantom
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import select_device
from tomolens.models.backends.training_loop import Schedule, train_module
from tomolens.models.fusion.network import QUALITY_FEATURE_COUNT, EnsembleMember
from tomolens.models.quality.synthetic import compute_fidelity, create_synthetic_sample, sample_distortions
from tomolens.models.settings import FusionSettings, QualitySettings

pytestmark = pytest.mark.slow

BACKBONE_NAMES = "AlexNet VGG16 ResNet50 DenseNet121 EfficientNet DarkNet53 GhostNet HRNet CoAtNet ConvNeXt"


@pytest.mark.parametrize("name", BACKBONE_NAMES.split())
def test_every_backbone_takes_training_step(name):
    torch.manual_seed(0)
    [model_name] = FusionSettings(backbones=(name,)).backbones
    member = EnsembleMember(Backbone(model_name, select_device("cpu", float32=True)), "sum")
    torch.nn.init.normal_(member.head.output.weight, std=0.1)  # zero weights would block the first gradient
    crops, quality = torch.randn(2, 1, 64, 64), torch.randn(2, QUALITY_FEATURE_COUNT)
    first_layer = next(member.backbone.parameters())
    before = first_layer.detach().clone()

    def compute_loss(batch, _):
        return binary_cross_entropy_with_logits(
            member(crops[batch], quality[batch]), torch.tensor(batch).float()
        )

    schedule = Schedule(epochs=1, batch_size=2, learning_rate=1e-4, seed=0)
    train_module(member, np.arange(2), compute_loss, schedule, member.backbone.device)
    assert first_layer.isfinite().all()
    assert not torch.equal(first_layer, before)


def test_fixed_size_transformer_accepts_any_crop_size():
    backbone = Backbone("vit_srelpos_small_patch16_224", select_device("cpu"))
    assert backbone.forward_inference(torch.randn(1, 48, 48)).shape == (1, backbone.feature_count)


@pytest.fixture(scope="module")
def image():
    stored = generate_phantom((1, 614, 472)).volume[0].astype(np.float32)
    return SliceImage(np.clip((stored - 256) / 512, 0, 1))


def compute_fidelities(image, recipe, kind, levels):
    settings = QualitySettings(recipe=recipe, patches=8, patch_px=64)
    return [create_synthetic_sample(image, kind, level, settings)[1] for level in levels]


@pytest.mark.parametrize(
    ("kind", "levels"), [("blur", (13, 23)), ("gamma", (0.9, 0.65)), ("speckle", (0.1, 0.2))]
)
def test_paper_quality_label_saturates_and_default_does_not(image, kind, levels):
    paper_fidelities, (mild, strong) = (
        compute_fidelities(image, recipe, kind, levels) for recipe in ("paper", "wide")
    )
    for fidelity in paper_fidelities:
        assert fidelity.label == pytest.approx(0.5 + 0.5 * fidelity.ssim, abs=1e-7)
    assert strong.label < paper_fidelities[1].label - 0.15
    assert mild.label - strong.label > 1.5 * (paper_fidelities[0].label - paper_fidelities[1].label) > 0


def test_background_pixels_increase_paper_quality_label_only(image):
    padded_image = SliceImage(np.pad(image.pixels, ((0, 0), (0, 472))))
    paper, default = (
        [compute_fidelities(sample, recipe, "speckle", [0.2])[0].label for sample in (image, padded_image)]
        for recipe in ("paper", "wide")
    )
    assert paper[1] > paper[0] + 0.03
    assert default[1] == pytest.approx(default[0], abs=0.02)


def test_paper_fidelity_equations_on_known_values():
    grey = np.full((256, 256), 0.5, np.float32)
    fidelity = compute_fidelity(grey, grey + np.float32(0.25), paper=True)
    assert fidelity.psnr_db == pytest.approx(12.0412, abs=1e-4)
    assert fidelity.ssim == pytest.approx(0.7501 / 0.8126, abs=1e-4)
    assert fidelity.label == pytest.approx(0.5 / (1 + np.exp(-12.0412)) + 0.5 * fidelity.ssim)
    factors = apply_distortion(grey, "speckle", 0.15) / grey
    assert (factors.mean(), factors.std()) == pytest.approx((1, 0.15), abs=0.003)


def test_paper_recipe_has_published_distortions_and_levels():
    rng, settings = np.random.default_rng(0), QualitySettings(recipe="paper", copies=1)
    slices = [sample_distortions(settings, rng) for _ in range(200)]
    assert {tuple(sorted(kind for kind, _ in sample)) for sample in slices} == {
        ("blur", "clean", "gamma", "gamma", "speckle")
    }
    blur, gamma, speckle = (
        sorted({level for sample in slices for sample_kind, level in sample if sample_kind == kind})
        for kind in ("blur", "gamma", "speckle")
    )
    assert blur == [13, 15, 17, 19, 21, 23]
    assert (len(gamma), gamma[0], gamma[-1], len(speckle), speckle[0], speckle[-1]) == (
        10,
        0.65,
        0.9,
        10,
        0.1,
        0.2,
    )
