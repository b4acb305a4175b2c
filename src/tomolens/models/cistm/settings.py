"""CISTM's input and solver settings. Field names are manifest keys and command-line flags."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_MAX_PIXELS = 200_000_000  # 17 times the paper's
_Side = Annotated[int, Field(ge=8, le=2048)]


class CistmSettings(BaseModel):
    """The defaults are the paper's, except for `start`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    slices: int = Field(default=20, ge=1, le=128, description="Slices around the lesion's centre, per view.")
    canvas: tuple[_Side, _Side] = Field(
        default=(767, 695), description="Rows and columns. A larger lesion is scaled to fit."
    )
    fill_canvas: bool = Field(
        default=False,
        description="Scale every lesion to the canvas, so that the size of a pixel does not matter.",
    )
    spacing_mm: float | None = Field(
        default=0.1,
        ge=0.01,
        le=5,
        description="Resample to pixels of this size, where an image's spacing is known.",
    )
    outline: bool = Field(default=True, description="Use only the pixels inside the lesion's outline.")
    paired_views: bool = Field(
        default=False, description="Use a lesion's linked CC and MLO views as one collection."
    )
    search: bool = Field(default=True, description="Choose C and gamma from the 9 x 9 grid, by three folds.")
    C: float = Field(default=1.0, gt=0, le=1024, description="The SVM's error penalty, if search is off.")
    gamma: float = Field(
        default=1.0, gt=0, le=1024, description="The RBF kernel's coefficient, if search is off."
    )
    start: Literal["data", "random"] = Field(
        default="data",
        description="Weight initialization: from the difference of the class means, or random.",
    )
    starts: int = Field(
        default=1, ge=1, le=32, description="Machines averaged. All but the first start at random."
    )
    max_rounds: int = Field(
        default=20, ge=1, le=200, description="The maximum rounds of the alternating solver."
    )

    @model_validator(mode="after")
    def _validate_pixel_count(self) -> Self:
        if self.collection_slice_count * max(self.canvas) ** 2 > _MAX_PIXELS:
            raise ValueError(f"slices and canvas exceed the limit of {_MAX_PIXELS:,} pixels per lesion")
        return self

    @property
    def collection_slice_count(self) -> int:
        return self.slices * (2 if self.paired_views else 1)


PAPER_CISTM_SETTINGS = CistmSettings()
PLAIN_BOX_CISTM_SETTINGS = CistmSettings(
    slices=1, canvas=(48, 48), fill_canvas=True, spacing_mm=None, outline=False, search=False, max_rounds=10
)
