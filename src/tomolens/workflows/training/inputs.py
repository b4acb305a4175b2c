"""The model inputs of a run's lesions. They stay in memory, so that no patient pixels are written to disk."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tomolens.imaging.crops import extract_lesion_crop
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.cistm.collection import Collection, build_collection
from tomolens.models.fusion.augmentation import AUGMENTATION_MARGIN
from tomolens.models.inputs import extract_lesion_crops, extract_quality_patches
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.training.settings import TrainingSettings


@dataclass(frozen=True)
class LesionInputs:
    """One lesion's input to each component; None if the run does not train that component."""

    crops: np.ndarray  # (slices, size, size), for the ensemble members
    wide_crop: np.ndarray | None  # includes the augmentation margin, for LoRA fine-tuning
    patches: np.ndarray | None  # (patches, side, side) of the lesion's slice, for TomoQA
    collection: Collection | None  # for CISTM

    @classmethod
    def from_lesion(cls, settings: TrainingSettings, sample: LabelledLesion, image: SliceImage) -> Self:
        stack, lesion = sample.stack, sample.lesion
        return cls(
            extract_lesion_crops(stack, image, lesion, settings.crop, settings.fusion.neighbours),
            extract_lesion_crop(image, lesion, settings.crop, AUGMENTATION_MARGIN).astype(np.float16)
            if settings.tuning.share
            else None,
            extract_quality_patches(image, settings.quality) if settings.with_quality else None,
            build_collection(stack, lesion, settings.cistm, sample.second_view)
            if settings.with_cistm
            else None,
        )
