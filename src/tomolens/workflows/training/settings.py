"""The training settings. The panel's form, the command-line flags and settings.json derive from them."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from tomolens.core.errors import TrainingError
from tomolens.core.validation import format_validation_error
from tomolens.imaging.crops import CropSettings
from tomolens.models.cistm.settings import PAPER_CISTM_SETTINGS, PLAIN_BOX_CISTM_SETTINGS, CistmSettings
from tomolens.models.detection.settings import DetectionSettings
from tomolens.models.settings import FusionSettings, QualitySettings, Settings, TuningSettings

TrainingTaskName = Literal["classification", "detection"]


class ValidationSettings(Settings):
    """How patients are split. Model selection uses only the training set of each fold."""

    folds: int = Field(5, ge=2, le=50, description="Number of patient-wise cross-validation folds.")
    holdout: float = Field(0, ge=0, le=0.9, description="Fraction of patients to test on; 0 uses folds.")
    repeats: int = Field(1, ge=1, le=50, description="Number of repeats, each with a new split.")
    split_column: str = Field("", description="A column of 'train' and 'test', or of fold names.")
    without_quality: bool = Field(False, description="Also train each member without TomoQA, to compare.")
    kstm: bool = Field(False, description="Also fit KSTM1, KSTM2 and KSTM3, to compare with CISTM.")
    by: tuple[str, ...] = Field((), description="Additional columns to stratify the results by.")
    against: str = Field("", description="Another run, or its predictions.csv, to compare the AUC with.")


class TrainingSettings(Settings):
    """The defaults are the settings that trained the bundled model."""

    task: TrainingTaskName = Field(
        "classification", description="Train the classifier, or add a lesion detector to a model."
    )
    name: str = Field("", max_length=60, description="Model name; by default the output directory's.")
    with_quality: bool = Field(True, description="Include TomoQA.")
    with_fusion: bool = Field(True, description="Train the fusion ensemble.")
    with_cistm: bool = Field(True, description="Fit CISTM.")
    start_from: str = Field(
        "",
        description="Fine-tune this model, with its architecture, preprocessing, TomoQA and "
        "calibrations: a model directory, or 'bundled'. Detection keeps its classifier.",
    )
    quality_from: str = Field("", description="Reuse this model's TomoQA: a directory, or 'bundled'.")
    random_start: bool = Field(False, description="Start from random weights. For tests and timing only.")
    sensitivity: float = Field(
        0.95, ge=0.5, lt=1, description="Minimum fraction of cancers not classified as benign."
    )
    specificity: float = Field(
        0.9, ge=0.5, lt=1, description="Minimum fraction of benign lesions not classified as malignant."
    )
    licence: str = Field("", description="The terms on which the model may be shared.")
    credit: str = Field("", description="Attribution of the training data.")
    seed: int = Field(0, ge=0, lt=2**31, description="Random seed; the same seed reproduces a run.")
    device: str = Field("auto", description="auto, cuda, mps or cpu.")
    crop: CropSettings = CropSettings()
    quality: QualitySettings = QualitySettings()
    tuning: TuningSettings = TuningSettings()
    fusion: FusionSettings = FusionSettings()
    cistm: CistmSettings = PLAIN_BOX_CISTM_SETTINGS
    detection: DetectionSettings = DetectionSettings()
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="after")
    def _require_classifier(self) -> Self:
        if self.task == "classification" and not (self.with_fusion or self.with_cistm):
            raise ValueError("enable with_fusion, with_cistm or both")
        return self

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes`. A nested field has a dotted name, as in "fusion.epochs"."""
        values = self.model_dump()
        for name, value in changes.items():
            group, _, field = name.rpartition(".")
            (values.setdefault(group, {}) if group else values)[field] = value
        try:
            return self.model_validate(values)
        except ValidationError as error:
            raise TrainingError(f"A setting is not valid ({format_validation_error(error)}).") from error


PRESETS = {
    "quick": TrainingSettings(
        crop=CropSettings(size_px=128),
        quality=QualitySettings(slices=60, copies=1),
        tuning=TuningSettings(share=0),
        fusion=FusionSettings(backbones=("convnext", "densenet121", "efficientnet")),
    ),
    "paper": TrainingSettings(
        crop=CropSettings(size_px=224, context=1, shape="box"),
        quality=QualitySettings(
            backbone="convnext",
            frozen=False,
            statistics=False,
            patch_px=224,
            recipe="paper",
            slices=50,
            copies=1,
            epochs=50,
            batch=8,
            learning_rate=1e-4,
        ),
        tuning=TuningSettings(share=0),
        fusion=FusionSettings(
            backbones=("alexnet", "resnet50", "efficientnet", "ghostnet", "coatnet", "densenet121"),
            frozen=False,
            mode="sum",
            quality_weight=1,
            balance="flips",
            random_flips=False,
            choose_epoch=False,
            epochs=50,
            batch=8,
            learning_rate=1e-4,
            dropout=0,
        ),
        cistm=PAPER_CISTM_SETTINGS,
    ),
    "best": TrainingSettings(),
}
