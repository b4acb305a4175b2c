"""A trained detector in use: it finds lesions on a slice, verifies a box, and proposes a box at a point."""

from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache
from torch.nn import functional

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.display_orientation import get_slice_key, orient_lesion
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.device import Device
from tomolens.models.backends.vision_imports import torchvision
from tomolens.models.detection.images import AIR_VALUE, build_detector_image
from tomolens.models.detection.network import STRIDE_PX, DetectorNetwork, get_cell_centers
from tomolens.models.detection.settings import DetectionSettings
from tomolens.models.inputs import require_scorable

_CACHED_SLICE_COUNT = 64  # at most 3 MB each
_MARGIN_PX = 16
_INPUT_MULTIPLE_PX = 2 * STRIDE_PX
_MAX_PEAK_COUNT = 64
_MAX_OVERLAP_IOU = 0.2
_CLICK_SIGMA_PX = 10


@dataclass(frozen=True)
class _SliceAnalysis:
    """The network's outputs for the part of a displayed slice that holds the breast.

    Attributes
    ----------
    center_probabilities, boxes
        (rows, columns) and (rows, columns, 4), averaged over the input and its rotation by 180 degrees.
    features
        (2, channels, rows, columns) verifier features of those two inputs.
    scale, offset
        A displayed corner box times `scale`, less `offset`, is a box in the network's input.
    """

    center_probabilities: torch.Tensor
    boxes: torch.Tensor
    features: torch.Tensor
    scale: np.ndarray
    offset: np.ndarray


class Detector:
    """Boxes are in stored pixels. Results do not depend on the orientation that an image is stored in.

    Only one thread at a time may use it.
    """

    def __init__(self, network: DetectorNetwork, settings: DetectionSettings, device: Device) -> None:
        self.network, self.settings, self.device = network.eval(), settings, device
        self._analyses: LRUCache[tuple, _SliceAnalysis] = LRUCache(_CACHED_SLICE_COUNT)

    def detect_on_slice(self, stack: Stack, slice_index: int) -> list[tuple[Lesion, float]]:
        """The slice's candidate boxes and their scores from 0 to 1, in descending order of score."""
        analysis = self._analyze_slice(stack, slice_index)
        probabilities = analysis.center_probabilities
        is_peak = (probabilities == functional.max_pool2d(probabilities[None], 3, 1, 1)[0]) & (
            probabilities > 0
        )
        if not is_peak.any():
            return []
        strengths, order = probabilities[is_peak].topk(min(_MAX_PEAK_COUNT, int(is_peak.sum())))
        boxes = analysis.boxes[is_peak][order]
        scores = (strengths * self._verify_boxes(analysis, boxes)).sqrt()
        return [
            (_map_to_stored(stack, slice_index, analysis, boxes[index]), float(scores[index]))
            for index in torchvision.ops.nms(boxes, scores, _MAX_OVERLAP_IOU)
        ]

    def verify_lesion(self, stack: Stack, lesion: Lesion) -> float:
        """The probability that the box fits a lesion, if lesions and other boxes were equally common."""
        analysis = self._analyze_slice(stack, lesion.slice)
        return float(self._verify_boxes(analysis, _map_to_input(stack, lesion, analysis)[None]))

    def propose_box(self, stack: Stack, slice_index: int, row: float, column: float) -> Lesion | None:
        """The box of the lesion at a stored point; None if the point is not near the breast."""
        analysis = self._analyze_slice(stack, slice_index)
        point = (
            _map_to_input(stack, Lesion(slice_index, column - 0.5, row - 0.5, 1, 1), analysis)
            .view(2, 2)
            .mean(0)
        )
        distances = (get_cell_centers(*analysis.center_probabilities.shape) - point).norm(dim=-1)
        weights = analysis.center_probabilities * (-0.5 * (distances / _CLICK_SIGMA_PX) ** 2).exp()
        weights = weights * (distances < 3 * _CLICK_SIGMA_PX)
        if not weights.any():
            return None
        box = (analysis.boxes * weights[..., None]).sum((0, 1)) / weights.sum()
        return _map_to_stored(stack, slice_index, analysis, box)

    def _analyze_slice(self, stack: Stack, slice_index: int) -> _SliceAnalysis:
        require_scorable(stack)
        is_dbt = stack.info.image_type != "mammogram"
        key = (get_slice_key(stack, slice_index), stack.info.pixel_aspect, is_dbt)
        if key not in self._analyses:
            image = SliceImage.from_stack(stack, slice_index).displayed
            self._analyses[key] = self._run_network(image, is_dbt)
        return self._analyses[key]

    @torch.no_grad()
    def _run_network(self, image: SliceImage, is_dbt: bool) -> _SliceAnalysis:
        resampled = build_detector_image(image, self.settings.image_px)
        rows, columns = (_find_tissue_range(np.asarray(resampled.breast_mask.any(axis))) for axis in (1, 0))
        region = torch.from_numpy(resampled.pixels[rows, columns]).float()
        # Air surrounds the image, as it does in training.
        bottom, right = (_MARGIN_PX + -side % _INPUT_MULTIPLE_PX for side in region.shape)
        padding = (_MARGIN_PX, right, _MARGIN_PX, bottom)
        pixels = functional.pad(region, padding, value=AIR_VALUE)
        tissue = functional.pad(torch.from_numpy(resampled.breast_mask[rows, columns]).float(), padding)

        def run() -> list[torch.Tensor]:
            inputs = torch.stack([pixels, pixels.flip(0, 1)]).to(self.device.torch)
            network = self.device.register_module(self.network)
            return [output.cpu() for output in network(inputs, inputs.new_full((2,), is_dbt))]

        logits, boxes, features = self.device.run_with_fallback(run)
        on_tissue = functional.max_pool2d(tissue[None], STRIDE_PX)[0]
        return _SliceAnalysis(
            ((logits[0] + logits[1].flip(0, 1)) / 2).sigmoid() * on_tissue,
            (boxes[0] + _rotate_boxes(boxes[1].flip(0, 1), features)) / 2,
            features,
            resampled.scale,
            np.tile([columns.start, rows.start], 2) - _MARGIN_PX,
        )

    @torch.no_grad()
    def _verify_boxes(self, analysis: _SliceAnalysis, boxes: torch.Tensor) -> torch.Tensor:
        def run() -> torch.Tensor:
            inputs = analysis.features, torch.stack([boxes, _rotate_boxes(boxes, analysis.features)])
            network = self.device.register_module(self.network)
            return network.verify_boxes(*(tensor.to(self.device.torch) for tensor in inputs)).cpu()

        return self.device.run_with_fallback(run).mean(0).sigmoid()


def _find_tissue_range(has_tissue: np.ndarray) -> slice:
    indices = np.flatnonzero(has_tissue) if has_tissue.any() else [0]
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _rotate_boxes(boxes: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Corner boxes after a rotation by 180 degrees of the input that gave `features`."""
    return STRIDE_PX * boxes.new_tensor(features.shape[:1:-1]).repeat(2) - boxes.roll(2, -1)


def _map_to_input(stack: Stack, lesion: Lesion, analysis: _SliceAnalysis) -> torch.Tensor:
    corners = orient_lesion(stack, lesion).corners[[0, 2], ::-1].ravel()
    return torch.from_numpy(corners * analysis.scale - analysis.offset).float()


def _map_to_stored(stack: Stack, slice_index: int, analysis: _SliceAnalysis, box: torch.Tensor) -> Lesion:
    corners = ((box.numpy() + analysis.offset) / analysis.scale).reshape(2, 2)[:, ::-1]
    stored = stack.orientation.map_to_stored(corners, stack.shape).clip(0, stack.shape[1:]).round(1)
    return Lesion.from_points(slice_index, stored)
