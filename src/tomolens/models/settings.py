"""Settings of TomoQA and the fusion ensemble. Field names are manifest keys and command-line flags."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, field_validator

from tomolens.core.score import Aggregate
from tomolens.imaging.distortions import DISTORTIONS

QUALITY_FEATURE_COUNT = 768

# The first paper's ten architectures, and the pretrained weights used for each.
PAPER_BACKBONES = {
    "alexnet": "alexnet",
    "vgg16": "vgg16.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "densenet121": "densenet121.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "darknet53": "darknet53.c2ns_in1k",
    "ghostnet": "ghostnet_100.in1k",
    "hrnet": "hrnet_w18.ms_aug_in1k",
    "coatnet": "coatnet_nano_rw_224.sw_in1k",
    "convnext": "convnext_tiny.fb_in1k",
}

# Without a slash or a colon, a name cannot refer to a path or another hub repository.
BackboneName = Annotated[
    str,
    StringConstraints(pattern=r"^[A-Za-z0-9_]+(\.[A-Za-z0-9_-]+)?$", max_length=100),
    AfterValidator(lambda name: PAPER_BACKBONES.get(name.lower(), name)),
]
FusionMode = Literal["sum", "concat", "none"]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False)


class QualitySettings(Settings):
    """TomoQA and its synthetic training set."""

    backbone: BackboneName = Field("efficientnet", description="The network that encodes each patch.")
    frozen: bool = Field(True, description="Train only the regressor, and not the backbone.")
    statistics: bool = Field(
        True,
        description="With a frozen backbone, also give the regressor brightness and sharpness.",
    )
    patches: int = Field(25, ge=1, le=100, description="Patches whose scores are averaged for a slice.")
    patch_px: int = Field(64, ge=32, le=512, description="A patch's side, in stored pixels.")
    recipe: Literal["wide", "paper"] = Field(
        "wide",
        description="'paper': its three distortions and levels, and its label over the whole frame. "
        "'wide': all distortions and clean slices, labelled inside the breast.",
    )
    leave_out: tuple[str, ...] = Field((), description="Distortions that are tested but never trained on.")
    slices: int = Field(100, ge=2, le=10_000, description="The maximum number of slices to distort.")
    copies: int = Field(2, ge=1, le=20, description="Levels of each distortion drawn for a slice.")
    epochs: int = Field(30, ge=1, le=1000, description="Passes over the synthetic set.")
    batch: int = Field(32, ge=2, le=4096, description="Samples per training step.")
    learning_rate: float = Field(1e-3, gt=0, le=1, description="Adam's learning rate.")

    @field_validator("leave_out")
    @classmethod
    def _validate_distortions(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if not set(kinds) < set(DISTORTIONS):
            raise ValueError(f"expected a proper subset of {', '.join(DISTORTIONS)}")
        return kinds


class FusionSettings(Settings):
    """The ensemble of lesion networks, each fused with TomoQA's features."""

    backbones: tuple[BackboneName, ...] = Field(
        ("convnext", "densenet121", "vit_small_patch14_dinov2.lvd142m"),
        min_length=1,
        max_length=32,
        description=f"The members: any timm names, or {', '.join(PAPER_BACKBONES)}.",
    )
    frozen: bool = Field(True, description="Train only each member's head, and not its backbone.")
    mode: FusionMode = Field("concat", description="How TomoQA's features are fused with the lesion's.")
    aggregate: Aggregate = Field("median", description="How the members' scores are aggregated.")
    quality_weight: float = Field(
        0.25, gt=0, le=10, description="The scale of TomoQA's features relative to a frozen backbone's."
    )
    neighbours: int = Field(0, ge=0, le=10, description="Slices on each side whose features are pooled.")
    balance: Literal["weights", "flips", "none"] = Field(
        "weights", description="'flips' adds a rotated copy of each lesion of the rarer class."
    )
    random_flips: bool = Field(True, description="Flip each training crop at random.")
    choose_epoch: bool = Field(True, description="Keep the epoch that is best on validation, not the last.")
    epochs: int = Field(30, ge=1, le=1000, description="Passes over the training lesions.")
    batch: int = Field(32, ge=2, le=4096, description="Lesions per training step.")
    learning_rate: float = Field(1e-4, gt=0, le=1, description="Adam's learning rate.")
    dropout: float = Field(
        0.3, ge=0, lt=1, description="The fraction of features dropped before the last layer."
    )

    @field_validator("backbones")
    @classmethod
    def _validate_unique_backbones(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(names)) < len(names):
            raise ValueError("each backbone may be listed only once")
        return names


class TuningSettings(Settings):
    """LoRA fine-tuning of the backbones, done once on patients who are excluded from testing."""

    share: float = Field(
        0.8,
        ge=0,
        le=0.9,
        description="The fraction of patients to fine-tune on; 0 disables it. If the data contains both "
        "mammograms and DBT, it is a fraction of the mammography patients.",
    )
    rank: int = Field(8, ge=1, le=128, description="The rank of each adapter.")
    fixed_share: float = Field(
        0.3, ge=0, lt=1, description="The fraction of each backbone, from its input, that stays frozen."
    )
    epochs: int = Field(8, ge=1, le=1000, description="Passes over the tuning lesions.")
    batch: int = Field(16, ge=2, le=4096, description="Lesions per training step.")
    learning_rate: float = Field(
        2e-3,
        gt=0,
        le=1,
        description="Adam's peak learning rate. A plain vision transformer uses a quarter of it.",
    )
    dropout: float = Field(
        0.2, ge=0, lt=1, description="The fraction of features dropped before the last layer."
    )
    rotate: bool = Field(True, description="Rotate each crop by any angle, in addition to flipping it.")
    jitter: float = Field(0.15, ge=0, le=0.4, description="How far each box is moved and resized at random.")
    scanner: float = Field(
        1, ge=0, le=2, description="How strongly sharpness, contrast and noise are varied."
    )
    extra_targets: tuple[str, ...] = Field(
        ("shape", "margins", "assessment"),
        description="Columns whose terms are auxiliary training targets, if the table has them.",
    )
    extra_weight: float = Field(
        4, gt=0, le=100, description="The total loss weight of those targets; the pathology's is 1."
    )
