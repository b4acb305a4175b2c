"""A fitted tensor machine and its margins. Inference does not import scikit-learn, which is slow to load."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch

from tomolens.models.cistm.contraction import CollectionBatch
from tomolens.models.cistm.modes import Mode, Weights, pad_to_canvas
from tomolens.models.cistm.projections import Projections, crop_or_pad


@dataclass(frozen=True, eq=False)
class TensorMachine:
    """Equation 10: an RBF support vector machine on the last mode, with the others' weights fixed.

    Attributes
    ----------
    support
        (vectors, *the last mode's shape): projections of training collections.
    gamma
        The kernel coefficient for distances between unscaled projections.
    """

    weights: Weights
    support: np.ndarray
    coefficients: np.ndarray
    intercept: float
    gamma: float
    rounds: int
    converged: bool


def compute_margins(
    data: CollectionBatch, modes: Sequence[Mode], machines: Sequence[TensorMachine], *, mirror: bool = False
) -> np.ndarray:
    """Return (machines, collections) signed margins; with `mirror`, averaged over all reflections.

    Collections may be larger than the training data: the weights are then zero-padded.
    """
    sides = [
        1 if mode.axis is None else max(data.canvas[mode.axis], *(m.weights[i].shape[1] for m in machines))
        for i, mode in enumerate(modes)
    ]
    weights = [
        tuple(pad_to_canvas(vector, [side]) for vector, side in zip(machine.weights, sides, strict=True))
        for machine in machines
    ]
    axes = range(len(data.canvas) if mirror else 0)
    flips = [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]
    scores = np.zeros((len(machines), len(data)))
    for flip in flips:
        projections = data.flip(flip).project(modes, weights, len(modes) - 1)
        scores += [_evaluate_machine(*pair) for pair in zip(machines, projections, strict=True)]
    return scores / len(flips)


def _evaluate_machine(machine: TensorMachine, projections: Projections) -> np.ndarray:
    # Centring and scaling keep the distances precise in float32.
    support, scale = projections[0].values.new_tensor(machine.support), machine.gamma**0.5
    mean, side = support.mean(dim=0), support.shape[-1]
    support = support.sub_(mean).mul_(scale).flatten(1)
    support_norms = torch.linalg.vector_norm(support, dim=1).square()
    scores = np.empty(sum(len(block.indices) for block in projections))
    for indices, values in projections:
        points = crop_or_pad(values, max(side, values.shape[-1])).clone()
        overlap = crop_or_pad(points, side).sub_(mean)
        point_norms = points.mul_(scale).square().sum(dim=(1, 2))
        distances = point_norms[:, None] + support_norms - 2 * (overlap.flatten(1) @ support.T)
        scores[indices] = distances.clamp(min=0).neg().exp().cpu().numpy() @ machine.coefficients
    return scores + machine.intercept
