"""The metadata of a stack."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Literal

from tomolens.core.spacing import PixelSpacing

ImageType = Literal["dbt", "mammogram"]
Acquisition = Literal["film", "digital", "synthetic_2d", "unstated"]
"""How a 2-D mammogram was acquired. It is "unstated" without a header that says so."""
Side = Literal["l", "r"]
Spacing = tuple[float | None, float | None, float | None]


class ImageKind(StrEnum):
    """The kinds of image, in order of preference for display."""

    SLICES = "tomosynthesis slices"
    SLABS = "tomosynthesis slabs"
    MAMMOGRAM = "2-D mammogram"
    SYNTHETIC_2D = "synthetic 2-D mammogram"
    VOLUME = "volume"  # NIfTI or NRRD
    UNKNOWN = "image"
    PROJECTIONS = "raw projections"
    NON_BREAST = "non-breast image"

    @property
    def image_type(self) -> ImageType | None:
        """The calibration that applies to this kind, if any."""
        if self in (ImageKind.SLICES, ImageKind.SLABS):
            return "dbt"
        return "mammogram" if self in (ImageKind.MAMMOGRAM, ImageKind.SYNTHETIC_2D) else None


class RefusalCode(Enum):
    """Why a stack must not be scored or trained on. Only `FOR_PROCESSING` can be waived."""

    NON_BREAST = auto()
    PROJECTIONS = auto()
    CONTRAST_ENHANCED = auto()
    SPECIMEN = auto()
    FOR_PROCESSING = auto()


_REFUSAL_MESSAGES = {
    RefusalCode.NON_BREAST: "This {content} is not a breast X-ray, so the model does not apply to it.",
    RefusalCode.PROJECTIONS: (
        "These are raw projections, whose frames are angles and not slices: open the reconstruction."
    ),
    RefusalCode.CONTRAST_ENHANCED: (
        "This is a contrast-enhanced image, which the model was not trained on: open the low-energy image."
    ),
    RefusalCode.SPECIMEN: "This is a specimen image, which the model was not trained on.",
    RefusalCode.FOR_PROCESSING: (
        "This is detector data (FOR PROCESSING): open the corresponding FOR PRESENTATION image."
    ),
}


@dataclass(frozen=True)
class StackInfo:
    """Metadata from the file, a table or the user. An unknown value is None or empty.

    Attributes
    ----------
    path
        The path from which `read_stack` opens this stack; None for an array in memory.
    files
        The file of each slice, if the stack is stored as one file per slice.
    kind
        The kind of image. `kind_description` is its display text.
    is_kind_certain
        The header has positive evidence of `kind`, so `stated_image_type` cannot change it.
    modality
        The DICOM Modality, "DICOM" if that attribute is absent, and empty for other formats.
    image_type
        Selects the calibration. Set it with `tomolens.io.read.with_image_type`.
    stated_image_type
        The image type that the user gave, whether or not it was applied.
    header_acquisition
        The acquisition that the header states. Read it with `acquisition`.
    collection
        The public collection of mammograms that the header names.
    side, projection
        "l" or "r", and a view's code in lower case such as "cc" or "mlo".
    repeat
        The digit that distinguishes a repeat view from the first, as in "lcc2".
    modifiers
        The view modifiers, such as "spot compression".
    spacing_mm
        The spacing between slices, rows and columns, in stored orientation.
    is_spacing_overridden
        Whether the user specified `spacing_mm`, in which case it is saved with the annotations.
    frame_spacings
        Each slice's pixel spacing in the file. Read it with `Stack.get_pixel_spacing`.
    burned_in_annotation
        DICOM's Burned In Annotation; None if the file does not state it.
    pixel_aspect
        A stored pixel's height over its width.
    synthetic
        Whether the image was generated, like the phantom, and shows no patient.
    for_processing
        Whether the image is unprocessed detector data (FOR PROCESSING).
    refusal_code
        Why the stack must not be scored or trained on; None if it may be. See `refusal_message`.
    notes
        Warnings about the files, as complete sentences.
    study_date, acquisition_datetime
        Formatted as "2024-01-31", and as the concatenated DICOM date and time, which sorts chronologically.
    """

    path: Path | None = None
    files: tuple[Path, ...] = field(default=(), repr=False)
    kind: ImageKind = ImageKind.UNKNOWN
    is_kind_certain: bool = False
    modality: str = ""
    image_type: ImageType | None = None
    stated_image_type: ImageType | None = None
    header_acquisition: Acquisition = "unstated"
    collection: str = ""
    side: Side | None = None
    projection: str | None = None
    repeat: str = ""
    modifiers: tuple[str, ...] = ()
    spacing_mm: Spacing = (None, None, None)
    spacing_source: str = ""
    is_spacing_overridden: bool = False
    frame_spacings: tuple[PixelSpacing | None, ...] = field(default=(), repr=False)
    burned_in_annotation: bool | None = None
    pixel_aspect: float = 1.0
    synthetic: bool = False
    duke: bool = False
    for_processing: bool = False
    refusal_code: RefusalCode | None = None
    notes: tuple[str, ...] = ()
    vendor: str = ""
    # Kept out of repr, so that they appear in no log or traceback.
    patient_id: str = field(default="", repr=False)
    patient_name: str = field(default="", repr=False)
    study_id: str = field(default="", repr=False)
    study_uid: str = field(default="", repr=False)
    series_uid: str = field(default="", repr=False)
    study_date: str = field(default="", repr=False)
    acquisition_datetime: str = field(default="", repr=False)

    @property
    def kind_description(self) -> str:
        """Display text for `kind`, such as "tomosynthesis slices" or "MR image"."""
        if self.modality and self.kind in (ImageKind.UNKNOWN, ImageKind.NON_BREAST):
            return f"{self.modality} image"
        return self.kind.value

    @property
    def acquisition(self) -> Acquisition | None:
        """How the image was acquired, or None if `image_type` is not "mammogram"."""
        if self.image_type != "mammogram":
            return None
        return "synthetic_2d" if self.kind is ImageKind.SYNTHETIC_2D else self.header_acquisition

    @property
    def refusal_message(self) -> str:
        """The message for `refusal_code`; empty if the stack may be scored."""
        return (
            _REFUSAL_MESSAGES[self.refusal_code].format(content=self.kind_description)
            if self.refusal_code
            else ""
        )

    @property
    def image_type_conflict(self) -> str:
        """A warning if the header contradicts `stated_image_type`; otherwise empty. It is also in `notes`."""
        if self.stated_image_type in (None, self.image_type):
            return ""
        evidence = self.kind_description if self.is_kind_certain else "several slices"
        result = f" The image_type {self.image_type} is used." if self.image_type else ""
        return (
            f"The given image_type {self.stated_image_type} conflicts with the file's header ({evidence}) "
            f"and is ignored.{result}"
        )

    @property
    def view(self) -> str | None:
        """A view such as "lcc" or "rmlo1", or None unless both the side and the projection are known."""
        return f"{self.side}{self.projection}{self.repeat}" if self.side and self.projection else None

    @property
    def title(self) -> str:
        """Text such as "LCC spot compression, tomosynthesis slabs", without any patient identifier."""
        view = f"{self.side or ''}{self.projection or ''}{self.repeat}".upper()
        parts = (
            " ".join((view, *self.modifiers)).strip(),
            self.kind_description,
            "for processing" * self.for_processing,
        )
        return ", ".join(filter(None, parts))
