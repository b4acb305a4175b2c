"""The detector's training and geometry, with a tiny network on synthetic discs."""

import numpy as np
import pytest
import torch

from tomolens import Lesion, Stack
from tomolens.core.lesion import compute_box_iou
from tomolens.core.orientation import Orientation
from tomolens.models.backends.device import select_device
from tomolens.models.detection.detector import Detector
from tomolens.models.detection.network import build_network, export_arrays, restore_network
from tomolens.models.detection.sampling import build_training_image, sample_crop
from tomolens.models.detection.settings import DetectionSettings
from tomolens.models.detection.training import fit_detector
from tomolens.workflows.evaluation.detection import measure_image, summarize_detection

pytestmark = pytest.mark.slow

SETTINGS = DetectionSettings(
    backbone="test_resnet", image_px=160, crop_px=80, epochs=3, crops_per_epoch=320, learning_rate=5e-3
)


def make_image(seed):
    """A noisy half-ellipse on air with one bright disc, and the disc's box."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:320, :240] + 0.5
    row, column, radius = rng.uniform([110, 40, 22], [210, 130, 30])
    tissue = rng.normal(110, 12, rows.shape) + 70 * (np.hypot(rows - row, columns - column) < radius)
    pixels = np.where(np.hypot((rows - 160) / 150, columns / 210) < 1, tissue, 0).astype(np.uint8)
    return Stack.from_array(pixels), Lesion(0, column - radius, row - radius, 2 * radius, 2 * radius)


@pytest.fixture(
    scope="module",
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    ],
)
def detector(request):
    torch.manual_seed(0)
    network, device = build_network(SETTINGS.backbone), select_device(request.param)
    images = [build_training_image(stack, 0, [lesion], 160) for stack, lesion in map(make_image, range(12))]
    fit_detector(network, images, SETTINGS, device, seed=0)
    return Detector(restore_network(SETTINGS.backbone, export_arrays(network)), SETTINGS, device)


@pytest.mark.parametrize("seed", range(10))
def test_augmented_box_follows_its_lesion(seed):
    stack, lesion = make_image(seed)
    image = build_training_image(stack, 0, [lesion], 160)
    rng, contrasts = np.random.default_rng(seed), []
    for crop, boxes in (sample_crop(image, 160, rng) for _ in range(8)):
        for left, top, right, bottom in boxes.round().int().tolist():
            if min(left, top) >= 0 and max(right, bottom) <= 160:
                inset = (right - left) // 4
                inside = crop[top + inset : bottom - inset, left + inset : right - inset]
                contrasts.append(float(inside.mean() - crop[[top, bottom - 1]][:, [left, right - 1]].mean()))
    assert min(contrasts) > 1


def test_trained_detector_finds_verifies_and_boxes_unseen_lesions(detector):
    measurements = [
        measure_image(detector, stack, f"P{index}", [lesion], detector.detect_on_slice(stack, 0))
        for index, (stack, lesion) in enumerate(map(make_image, range(100, 108)))
    ]
    summary = summarize_detection(measurements)

    assert summary.sensitivities[0.5].value >= 0.85
    assert summary.lesion_auc.value > 0.9
    assert summary.click_iou.value > 0.5


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2)))
def test_storage_orientation_changes_no_result(detector, flags):
    stack, _ = make_image(200)
    orientation = Orientation(*map(bool, flags))
    source = Stack.from_array(orientation.inverse.orient_array(stack[0])).source
    stored = Stack(source, None, lambda _: orientation)

    (expected, expected_score), (actual, actual_score) = (
        detector.detect_on_slice(image, 0)[0] for image in (stack, stored)
    )

    displayed = Lesion.from_points(0, orientation.map_to_display(actual.corners, stored.shape))
    assert compute_box_iou(displayed, expected) > 0.99
    assert actual_score == pytest.approx(expected_score)
    assert detector.verify_lesion(stored, actual) == pytest.approx(
        detector.verify_lesion(stack, expected), abs=0.01
    )


def test_slice_without_tissue_has_no_candidates(detector):
    stack = Stack.from_array(np.zeros((320, 240), np.uint8))

    assert detector.detect_on_slice(stack, 0) == []
    assert detector.propose_box(stack, 0, 100, 100) is None
