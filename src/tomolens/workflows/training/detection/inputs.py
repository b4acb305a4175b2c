"""The training slices of a detection run, and the detector's initial network."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from tomolens.core.errors import ModelError, TrainingError, is_out_of_memory
from tomolens.core.progress import ProgressCallback
from tomolens.models.backends.pretrained import fetch_weights_file, require_known_backbone
from tomolens.models.detection.network import STRIDE_PX, DetectorNetwork, build_network, restore_network
from tomolens.models.detection.sampling import TrainingImage, build_training_image
from tomolens.models.storage import read_detector_weights
from tomolens.workflows.datasets.detection_cohort import AnnotatedImage
from tomolens.workflows.training.detection.plan import DetectionPlan

_NORMAL_SLICE_COUNT = 4
_VISIBLE_SLICE_DISTANCE = 5  # a lesion this close to a slice is still visible on it, and is not background
_PROBE_PX = 8 * STRIDE_PX


def extract_training_images(image: AnnotatedImage, longer_side_px: int) -> list[TrainingImage]:
    """Return each slice with an annotated lesion or, of a normal image, evenly spaced slices."""
    image.require_tissue()
    normal_indices = (np.arange(_NORMAL_SLICE_COUNT) + 0.5) * len(image.stack) // _NORMAL_SLICE_COUNT
    indices = {lesion.slice for lesion in image.lesions} or set(map(int, normal_indices))
    return [
        build_training_image(
            image.stack,
            index,
            [lesion for lesion in image.lesions if abs(lesion.slice - index) <= _VISIBLE_SLICE_DISTANCE],
            longer_side_px,
        )
        for index in sorted(indices)
    ]


def require_suitable_backbone(name: str) -> None:
    """Raise `TrainingError` unless the backbone's third and fourth stages have the detector's strides."""
    require_known_backbone(name)
    message = f"{name} cannot be detection.backbone: its third and fourth stages must have strides 8 and 16."
    try:
        with torch.no_grad():
            maps = build_network(name)(torch.zeros(1, _PROBE_PX, _PROBE_PX), torch.zeros(1))
    except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise TrainingError(message) from error
    if maps.center_logits.shape[1] != _PROBE_PX // STRIDE_PX:
        raise TrainingError(message)


def create_network_factory(plan: DetectionPlan, progress: ProgressCallback) -> Callable[[], DetectorNetwork]:
    """Read or download the initial weights once, and return a function that builds a network from them."""
    name = plan.settings.detection.backbone
    if not plan.inherits_detector:
        weights_file = fetch_weights_file(name, progress) if plan.needs_published_weights else None
        return partial(build_network, name, weights_file)
    factory = partial(restore_network, name, read_detector_weights(plan.source_directory, plan.source) or {})
    try:
        factory()
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"The detector weights in {plan.source_directory} do not fit {name}.") from error
    return factory
