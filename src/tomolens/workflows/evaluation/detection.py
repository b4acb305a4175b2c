"""Measurements of a detector on held-out images, and the thresholds that are fitted to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tomolens.core.lesion import Lesion, compute_box_iou
from tomolens.core.stack import Stack
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE, CalibratedImageType
from tomolens.models.detection.manifest import (
    DetectionResult,
    DetectorManifest,
    DetectorThresholds,
    SensitivityEstimate,
)
from tomolens.models.detection.settings import DetectionSettings
from tomolens.workflows.evaluation.bootstrap import PatientBootstrap, summarize_draws
from tomolens.workflows.evaluation.froc import MatchedImage, compute_sensitivities, match_marks
from tomolens.workflows.evaluation.metrics import Estimate

if TYPE_CHECKING:
    from tomolens.models.detection.detector import Detector

FALSE_MARK_RATES = (0.25, 0.5, 1.0, 2.0, 3.0, 4.0)
_DEFAULT_FALSE_MARK_RATE = 0.25
_UNRECOGNIZED_LESION_FRACTION = 0.025  # half of the 5 % that is tolerated, because the estimate is noisy
_MAX_LESION_THRESHOLD = 0.5
_NORMAL_BOXES_PER_LESION = 8
_CLICK_RANGE_FRACTION = 0.4


class ImageMeasurement(NamedTuple):
    """A detector's outputs on one image.

    Attributes
    ----------
    lesion_probabilities, click_overlaps
        For each lesion, the probability given to its box, and the IoU of the box proposed for a click in it.
    normal_probabilities
        The probabilities given to boxes of the lesions' sizes elsewhere in the breast, on the same slices.
    """

    image_type: CalibratedImageType
    slice_count: int
    matches: MatchedImage
    lesion_probabilities: list[float]
    normal_probabilities: list[float]
    click_overlaps: list[float]


class DetectionSummary(NamedTuple):
    """`sensitivities` is keyed by false marks per image, over the images that have a lesion, as in DBTex.

    `normal_false_marks` is the mean count on images without a lesion, at the default candidate threshold.
    """

    sensitivities: dict[float, Estimate]
    lesion_auc: Estimate
    click_iou: Estimate
    normal_false_marks: Estimate
    lesions: int
    patients: int
    normal_images: int
    single_slices: bool


def measure_image(
    detector: "Detector",
    stack: Stack,
    patient_id: str,
    lesions: Sequence[Lesion],
    marks: Sequence[tuple[Lesion, float]],
) -> ImageMeasurement:
    """`marks` are the image's candidates with their scores, found without a threshold."""
    rng = np.random.default_rng([*stack.shape, *(round(abs(lesion.x) + abs(lesion.y)) for lesion in lesions)])
    normal_boxes = [box for lesion in lesions for box in _sample_normal_boxes(stack, lesion, lesions, rng)]
    click_overlaps = []
    for lesion in lesions:
        fractions = 0.5 + _CLICK_RANGE_FRACTION * rng.uniform(-0.5, 0.5, 2)
        row, column = lesion.corners[0] + fractions * (lesion.height, lesion.width)
        proposed = detector.propose_box(stack, lesion.slice, row, column)
        click_overlaps.append(compute_box_iou(proposed, lesion) if proposed else 0.0)
    return ImageMeasurement(
        stack.info.image_type or UNKNOWN_IMAGE_TYPE,
        len(stack),
        match_marks(stack, patient_id, lesions, marks),
        [detector.verify_lesion(stack, lesion) for lesion in lesions],
        [detector.verify_lesion(stack, box) for box in normal_boxes],
        click_overlaps,
    )


def group_by_image_type(
    measurements: Sequence[ImageMeasurement],
) -> dict[CalibratedImageType, list[ImageMeasurement]]:
    """Group the measurements, leaving out any image type that has no lesion."""
    image_types = sorted({image.image_type for image in measurements if image.lesion_probabilities})
    return {name: [image for image in measurements if image.image_type == name] for name in image_types}


def summarize_detection(measurements: Sequence[ImageMeasurement]) -> DetectionSummary:
    """Summarize one image type, with intervals by patient. At least one image must have a lesion."""
    positives = [image for image in measurements if image.lesion_probabilities]
    normals = [image.matches for image in measurements if not image.lesion_probabilities]
    lesion_patients = [image.matches.patient_id for image in positives for _ in image.lesion_probabilities]
    by_lesion = PatientBootstrap(np.ones(len(lesion_patients)), lesion_patients)
    draws = compute_sensitivities([image.matches for image in positives], FALSE_MARK_RATES)
    is_lesion, probabilities, box_patients = zip(
        *(
            (label, probability, image.matches.patient_id)
            for image in positives
            for label, values in ((1, image.lesion_probabilities), (0, image.normal_probabilities))
            for probability in values
        ),
        strict=True,
    )
    by_box = PatientBootstrap(is_lesion, box_patients)
    normal_false_marks = Estimate(None, None)
    if normals:
        threshold = fit_thresholds(measurements).candidate
        by_image = PatientBootstrap(np.zeros(len(normals)), [image.patient_id for image in normals])
        counts = [(image.false_mark_scores >= threshold).sum() for image in normals]
        normal_false_marks = summarize_draws(by_image.compute_mean(counts))
    return DetectionSummary(
        dict(zip(FALSE_MARK_RATES, map(by_lesion.estimate_proportion, draws), strict=True)),
        by_box.estimate_proportion(by_box.compute_auc(probabilities)),
        summarize_draws(
            by_lesion.compute_mean(np.concatenate([image.click_overlaps for image in positives]))
        ),
        normal_false_marks,
        len(lesion_patients),
        len(set(lesion_patients)),
        len(normals),
        all(image.slice_count == 1 for image in measurements),
    )


def fit_thresholds(measurements: Sequence[ImageMeasurement]) -> DetectorThresholds:
    """Fit one image type's thresholds on its images with lesions, of which there must be at least one."""
    positives = [image for image in measurements if image.lesion_probabilities]
    false_scores = np.sort(np.concatenate([image.matches.false_mark_scores for image in positives]))[::-1]
    admitted_count = int(_DEFAULT_FALSE_MARK_RATE * len(positives))
    probabilities = np.concatenate([image.lesion_probabilities for image in positives])
    lesion_threshold = float(np.quantile(probabilities, _UNRECOGNIZED_LESION_FRACTION, method="lower"))
    return DetectorThresholds(
        candidate=false_scores[admitted_count] if admitted_count < len(false_scores) else 0,
        lesion=min(lesion_threshold, _MAX_LESION_THRESHOLD),
    )


def build_detector_manifest(
    settings: DetectionSettings, measurements: Sequence[ImageMeasurement]
) -> DetectorManifest:
    """Build the manifest entry from measurements on held-out patients. Saving fills in its checksum."""
    groups, results = group_by_image_type(measurements), {}
    for image_type, images in groups.items():
        summary = summarize_detection(images)
        results[image_type] = DetectionResult(
            sensitivities=tuple(
                SensitivityEstimate(false_marks_per_image=rate, sensitivity=value, interval=interval)
                for rate, (value, interval) in summary.sensitivities.items()
                if value is not None and interval
            ),
            lesions=summary.lesions,
            patients=summary.patients,
            single_slices=summary.single_slices,
        )
    thresholds = {image_type: fit_thresholds(images) for image_type, images in groups.items()}
    return DetectorManifest(settings=settings, thresholds=thresholds, results=results)


def _sample_normal_boxes(
    stack: Stack, lesion: Lesion, lesions: Sequence[Lesion], rng: np.random.Generator
) -> list[Lesion]:
    """Return random boxes of the size of `lesion` that are centred on the breast and touch no lesion."""
    mask = SliceImage.from_stack(stack, lesion.slice).coarse_breast_mask
    cells = rng.permutation(np.argwhere(mask))[: 4 * _NORMAL_BOXES_PER_LESION]
    boxes = (
        replace(lesion, x=column - lesion.width / 2, y=row - lesion.height / 2, outline=None).clip_to_shape(
            stack.shape
        )
        for row, column in (cells + 0.5) * stack.shape[1:] / mask.shape
    )
    disjoint = [box for box in boxes if not any(compute_box_iou(box, other) for other in lesions)]
    return disjoint[:_NORMAL_BOXES_PER_LESION]
