"""A detector without a network, which finds the bright masses of a phantom."""

import numpy as np
from scipy import ndimage

from tomolens.core.lesion import Lesion
from tomolens.models.detection.manifest import DetectorManifest, DetectorThresholds
from tomolens.models.detection.settings import DetectionSettings

MANIFEST = DetectorManifest(
    settings=DetectionSettings(),
    thresholds={
        "dbt": DetectorThresholds(candidate=0.6, lesion=0.1),
        "mammogram": DetectorThresholds(candidate=0.55, lesion=0.1),
    },
    results={},
)


class BlobDetector:
    """Scores each local maximum of the smoothed slice by its contrast to the median of the tissue."""

    def detect_on_slice(self, stack, index):
        pixels = stack[index].astype(float)
        if not (is_tissue := pixels > pixels.min()).any():
            return []
        side, median = round(0.12 * min(pixels.shape)), np.median(pixels[is_tissue])
        contrast = ndimage.gaussian_filter(np.where(is_tissue, pixels / median - 1, 0), side / 6)
        is_peak = (contrast == ndimage.maximum_filter(contrast, side)) & (contrast > 0) & is_tissue
        hits = [
            (
                Lesion(index, column - side / 2, row - side / 2, side, side).clip_to_shape(stack.shape),
                float(np.tanh(4 * contrast[row, column])),
            )
            for row, column in np.argwhere(is_peak).tolist()
        ]
        return sorted(hits, key=lambda hit: -hit[1])

    def verify_lesion(self, stack, lesion):
        return 0.9

    def propose_box(self, stack, index, row, column):
        return None
