"""The `detector` entry of `model.json`. Field names are stored keys and must not be renamed."""

from pydantic import Field, NonNegativeInt

from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE, CalibratedImageType
from tomolens.models.detection.settings import DetectionSettings
from tomolens.models.settings import Settings


class DetectorThresholds(Settings):
    """Operating points for one image type, fitted on held-out patients.

    Attributes
    ----------
    candidate
        The default minimum `detector_score` of a reported candidate.
    lesion
        The `lesion_probability` below which the model recognizes no lesion in a box.
    """

    candidate: float = Field(ge=0, le=1)
    lesion: float = Field(ge=0, le=1)


class SensitivityEstimate(Settings):
    """One point of the FROC curve on held-out patients, with a patient-level 95 % confidence interval."""

    false_marks_per_image: float = Field(ge=0)
    sensitivity: float = Field(ge=0, le=1)
    interval: tuple[float, float]


class DetectionResult(Settings):
    """`single_slices` is true if every tested image was one slice, so that no volume was measured."""

    sensitivities: tuple[SensitivityEstimate, ...]
    lesions: NonNegativeInt
    patients: NonNegativeInt
    single_slices: bool


class DetectorManifest(Settings):
    weights_checksum: str = Field("0" * 64, pattern="^[0-9a-f]{64}$")
    settings: DetectionSettings
    thresholds: dict[CalibratedImageType, DetectorThresholds] = Field(min_length=1)
    results: dict[CalibratedImageType, DetectionResult]

    def get_thresholds(self, image_type: str | None) -> DetectorThresholds:
        """Return the thresholds of `image_type` or, if it was not measured, the lowest of each."""
        for name, thresholds in self.thresholds.items():
            if name == (image_type or UNKNOWN_IMAGE_TYPE):
                return thresholds
        return DetectorThresholds(
            candidate=min(thresholds.candidate for thresholds in self.thresholds.values()),
            lesion=min(thresholds.lesion for thresholds in self.thresholds.values()),
        )
