"""The detector's training loss: centre heat map, box regression and box verification."""

import numpy as np
import torch
from torch.nn import functional

from tomolens.models.backends.vision_imports import torchvision
from tomolens.models.detection.network import STRIDE_PX, DetectorMaps, DetectorNetwork, get_cell_centers

_MIN_POSITIVE_IOU = 0.45
_MAX_NEGATIVE_IOU = 0.22
_PROPOSALS_PER_GROUP = 8
_BOX_LOSS_WEIGHT = 2.0


def compute_loss(
    network: DetectorNetwork, maps: DetectorMaps, boxes: list[torch.Tensor], rng: np.random.Generator
) -> torch.Tensor:
    """The loss of one batch, in which image `i` holds the (lesions, 4) `boxes[i]`."""
    device = maps.center_logits.device
    targets, target_boxes = (
        torch.stack(part).to(device)
        for part in zip(
            *(_build_targets(image_boxes, maps.boxes.shape[1]) for image_boxes in boxes), strict=True
        )
    )
    logits, is_peak = maps.center_logits, targets == 1
    probabilities = logits.sigmoid()
    # CenterNet's focal loss, which penalizes a response less the closer it is to a centre.
    center_loss = -torch.where(
        is_peak,
        (1 - probabilities) ** 2 * functional.logsigmoid(logits),
        (1 - targets) ** 4 * probabilities**2 * functional.logsigmoid(-logits),
    ).sum() / len(boxes)
    is_inside = targets > 0.1
    weights = targets[is_inside] / targets.sum((1, 2), keepdim=True).expand_as(targets)[is_inside]
    box_loss = (
        torchvision.ops.generalized_box_iou_loss(maps.boxes[is_inside], target_boxes[is_inside])
        @ weights
        / len(boxes)
    )
    return center_loss + _BOX_LOSS_WEIGHT * box_loss + _compute_verifier_loss(network, maps, boxes, rng)


def _build_targets(boxes: torch.Tensor, cell_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A Gaussian at each box's centre, and the box that each cell is closest to."""
    if not len(boxes):
        return torch.zeros(cell_count, cell_count), torch.zeros(cell_count, cell_count, 4)
    centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    offsets = get_cell_centers(cell_count, cell_count)[:, :, None] - centers
    gaussians = (-0.5 * (offsets / (sides / 5).clamp(min=STRIDE_PX * 0.7)).square().sum(-1)).exp()
    gaussians[(offsets.abs() <= STRIDE_PX / 2).all(-1)] = 1
    targets, nearest = gaussians.max(-1)
    return targets, boxes[nearest]


def _compute_verifier_loss(
    network: DetectorNetwork, maps: DetectorMaps, boxes: list[torch.Tensor], rng: np.random.Generator
) -> torch.Tensor:
    logits = maps.center_logits.detach()
    is_peak = logits == functional.max_pool2d(logits, 3, 1, 1)
    strongest = logits.masked_fill(~is_peak, -torch.inf).flatten(1).topk(_PROPOSALS_PER_GROUP // 2).indices
    predicted = maps.boxes.detach().flatten(1, 2).take_along_dim(strongest[..., None], 1).cpu()
    size_px = logits.shape[1] * STRIDE_PX
    proposals = torch.stack(
        [_sample_proposals(*pair, size_px, rng) for pair in zip(boxes, predicted, strict=True)]
    )
    overlaps = torch.stack(
        [
            functional.pad(torchvision.ops.box_iou(image_proposals, image_boxes), (0, 1)).amax(1)
            for image_proposals, image_boxes in zip(proposals, boxes, strict=True)
        ]
    ).to(logits.device)
    is_positive, is_negative = overlaps >= _MIN_POSITIVE_IOU, overlaps <= _MAX_NEGATIVE_IOU
    losses = functional.binary_cross_entropy_with_logits(
        network.verify_boxes(maps.features, proposals.to(logits.device)),
        is_positive.float(),
        reduction="none",
    )
    class_losses = [
        losses[selected].sum() / selected.sum().clamp(min=1) for selected in (is_positive, is_negative)
    ]
    return torch.stack(class_losses).sum()


def _sample_proposals(
    boxes: torch.Tensor, predicted: torch.Tensor, size_px: int, rng: np.random.Generator
) -> torch.Tensor:
    """Boxes that fit a lesion, lie far inside or far around one, were predicted, or lie anywhere."""
    count = _PROPOSALS_PER_GROUP
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    visible = boxes[((centers > 0) & (centers < size_px)).all(1)]
    anchors = visible if len(visible) else predicted
    anchors = anchors[rng.integers(len(anchors), size=count)]
    misfit_log_scales = rng.choice([-1, 1], (count, 1)) * rng.uniform(0.8, 1.5, (count, 1))
    corners = torch.from_numpy(rng.uniform(0, size_px, (count, 2))).float()
    random_boxes = torch.cat([corners - size_px / 10, corners + size_px / 10], 1)
    return torch.cat(
        [
            _jitter_boxes(anchors, rng.normal(0.05, 0.15, (count, 1)), rng),
            _jitter_boxes(anchors, misfit_log_scales, rng),
            _jitter_boxes(random_boxes, rng.normal(0, 0.5, (count, 1)), rng),
            predicted,
            _jitter_boxes(predicted, rng.normal(0, 0.2, (len(predicted), 1)), rng),
        ]
    )


def _jitter_boxes(boxes: torch.Tensor, log_scales: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
    centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    centers = centers + sides * torch.from_numpy(rng.normal(0, 0.07, sides.shape)).float()
    sides = sides * torch.from_numpy(np.exp(log_scales + rng.normal(0, 0.1, sides.shape))).float()
    return torch.cat([centers - sides / 2, centers + sides / 2], 1)
