"""The search of annotated images with a detector, as a user would run it, and its measurement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tomolens.core.errors import ImageError, LesionError
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.workflows.datasets.detection_cohort import AnnotatedImage
from tomolens.workflows.evaluation.detection import ImageMeasurement, measure_image
from tomolens.workflows.inference.lesion_search import search_stack
from tomolens.workflows.rows import problem_lines

if TYPE_CHECKING:
    from tomolens.models.detection.detector import Detector

_STAGE = "Searching the images"


@dataclass(frozen=True)
class SearchedImage:
    """An image with all marks of the detector, whatever their scores, and the fold that tested it."""

    image: AnnotatedImage
    marks: list[tuple[Lesion, float]]
    measurement: ImageMeasurement
    fold_index: int


def search_images(
    detector: "Detector", images: Sequence[AnnotatedImage], progress: ProgressCallback, fold_index: int = 0
) -> tuple[list[SearchedImage], list[str]]:
    """Return the searched images, and a message for each image that cannot be searched completely."""
    searched_images: list[SearchedImage] = []
    failures: list[str] = []

    def check_cancelled(*_: object) -> None:
        progress(_STAGE, len(searched_images) + len(failures), len(images))

    for image in iter_with_progress(images, _STAGE, progress):
        try:
            image.require_tissue()
            candidates = search_stack(detector, image.stack, 0, check_cancelled)
            marks = [(candidate.lesion, candidate.score) for candidate in candidates]
            measurement = measure_image(
                detector, image.stack, image.canonical_patient_id, image.lesions, marks
            )
        except (ImageError, LesionError) as error:
            (line,) = problem_lines([replace(image.rows[0].row, problem=str(error))])
            failures.append(f"{image.rows[0].table.name}: {line}")
        else:
            searched_images.append(SearchedImage(image, marks, measurement, fold_index))
    return searched_images, failures
