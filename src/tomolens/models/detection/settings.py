"""The detector's architecture, input resolution and training schedule."""

from pydantic import Field

from tomolens.models.settings import BackboneName, Settings


class DetectionSettings(Settings):
    """The lesion detector, which `--task detection` trains."""

    backbone: BackboneName = Field(
        "resnet18.tv_in1k", description="A timm network whose third and fourth stages have strides 8 and 16."
    )
    image_px: int = Field(640, ge=64, le=2048, description="The longer side that each image is resized to.")
    crop_px: int = Field(192, ge=48, le=1024, multiple_of=16, description="The side of a training crop.")
    epochs: int = Field(30, ge=1, le=1000, description="The number of training epochs.")
    crops_per_epoch: int = Field(400, ge=2, le=1_000_000, description="Random crops drawn in each epoch.")
    batch: int = Field(8, ge=2, le=4096, description="Crops in a step.")
    learning_rate: float = Field(5e-4, gt=0, le=1, description="Adam's peak learning rate.")
    normal_fraction: float = Field(
        0.1, ge=0, lt=1, description="The fraction of crops that come from images without a lesion."
    )
