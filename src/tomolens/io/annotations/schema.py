"""The schema of an annotation file. Its field names are stored keys, independent of the classes in `core`.

Version 2 adds `encodings`, `image_key`, `study_key`, a finding's `encoding`, and a score's `slice_count`,
`lesion_probability` and `is_lesion_recognized`. Each has a default that is correct for a version 1 file.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from tomolens.core.finding import Finding
from tomolens.core.lesion import Lesion
from tomolens.core.score import Score
from tomolens.io.tables.metadata_overrides import MetadataOverrides
from tomolens.io.tables.outline_codec import decode_outline, encode_outline
from tomolens.io.tables.retention import select_annotation_cells
from tomolens.io.views import parse_view

SCHEMA_VERSION = 2

_PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class SavedScore(_Record):
    malignancy: float = Field(ge=0, le=1)
    verdict: Literal["benign", "indeterminate", "malignant"]
    fusion: float | None
    cistm: float | None
    quality: float | None
    members: dict[str, float]
    model: str
    notes: tuple[str, ...] = ()
    slice_count: int = 0  # of the stack that was scored; 0 means the count in `SavedImage.shape`
    lesion_probability: float | None = Field(None, ge=0, le=1)
    is_lesion_recognized: bool = True

    @classmethod
    def from_score(cls, score: Score, slice_count: int) -> Self:
        return cls(
            malignancy=score.malignancy,
            verdict=score.verdict,
            fusion=score.fusion,
            cistm=score.cistm,
            quality=score.quality,
            members=dict(score.members),
            model=score.model,
            notes=score.notes,
            slice_count=slice_count,
            lesion_probability=score.lesion_probability,
            is_lesion_recognized=score.is_lesion_recognized,
        )

    def to_score(self) -> Score:
        components = self.model_dump(include={"fusion", "cistm", "quality"}, exclude_none=True)
        return Score(
            self.malignancy,
            self.verdict,
            components,
            self.members,
            self.model,
            self.notes,
            self.lesion_probability,
            self.is_lesion_recognized,
        )


class SavedOverrides(_Record):
    view: str | None = None
    image_type: Literal["dbt", "mammogram"] | None = None
    pixel_aspect: _PositiveFloat | None = None
    spacing_mm: tuple[_PositiveFloat | None, _PositiveFloat | None, _PositiveFloat | None] | None = None

    @classmethod
    def from_overrides(cls, overrides: MetadataOverrides) -> Self:
        return cls(
            view=overrides.view,
            image_type=overrides.image_type,
            pixel_aspect=overrides.pixel_aspect,
            spacing_mm=overrides.spacing_mm,
        )

    def to_overrides(self) -> MetadataOverrides:
        return MetadataOverrides(self.view, self.image_type, self.pixel_aspect, self.spacing_mm)


class SavedBox(_Record):
    slice: int
    x: float
    y: float
    width: float
    height: float
    outline: str = ""

    @classmethod
    def from_lesion(cls, lesion: Lesion) -> Self:
        outline = encode_outline(lesion.outline) if lesion.outline else ""
        return cls(
            slice=lesion.slice,
            x=lesion.x,
            y=lesion.y,
            width=lesion.width,
            height=lesion.height,
            outline=outline,
        )

    def to_lesion(self, shape: tuple[int, int, int], subtype: str = "") -> Lesion:
        outline = decode_outline(self.outline, shape) if self.outline else None
        return Lesion(self.slice, self.x, self.y, self.width, self.height, subtype=subtype, outline=outline)


class SavedFinding(_Record):
    place: SavedBox  # in the slice indices of `encoding`
    encoding: str = ""  # a fingerprint; empty means `SavedImage.image`
    subtype: str = ""
    label: Literal["benign", "malignant"] | None = None
    birads: str = ""
    note: str = ""
    link: str = ""
    detector_score: float | None = None
    candidate: bool = False
    number: int = 0
    columns: dict[str, str] = {}
    score: SavedScore | None = None

    @classmethod
    def from_finding(cls, finding: Finding, slice_count: int) -> Self:
        return cls(
            place=SavedBox.from_lesion(finding.lesion),
            subtype=finding.lesion.subtype,
            label=finding.label,
            birads=finding.birads,
            note=finding.note,
            link=finding.link,
            detector_score=finding.detector_score,
            candidate=finding.candidate,
            number=finding.number,
            columns=select_annotation_cells(finding.columns),
            score=finding.score and SavedScore.from_score(finding.score, slice_count),
        )

    def to_finding(self, finding_id: str, shape: tuple[int, int, int]) -> Finding:
        return Finding(
            self.place.to_lesion(shape, self.subtype),
            finding_id,
            label=self.label,
            birads=self.birads,
            note=self.note,
            link=self.link,
            detector_score=self.detector_score,
            candidate=self.candidate,
            number=self.number,
            columns=self.columns,
            score=self.score.to_score() if self.score else None,
        )

    def list_differences(self, other: "SavedFinding") -> set[str]:
        """Return the names of the reader-editable fields that differ."""
        names = {name for name, value in self if value != getattr(other, name)}
        return names - {"score", "number", "encoding", "columns"}


SavedFindings = Mapping[str, SavedFinding]


class SavedEncoding(_Record):
    """One stored form of the image, with the IDs of its annotated slices and of a sample of the others."""

    slice_count: PositiveInt
    slice_ids: dict[int, str] = {}


class SavedImage(BaseModel):
    """The annotations of one image, shared by all of its encodings."""

    model_config = ConfigDict(extra="forbid")

    version: int = SCHEMA_VERSION
    image: str  # the fingerprint of the first encoding that was opened, which is also the file's name
    shape: tuple[int, int, int]  # of that encoding
    path: str | None = None  # where the image was last opened
    traits: SavedOverrides = SavedOverrides()
    file_view: str | None = None  # the view in the image's header, which `traits.view` may override
    image_key: str = ""  # this and `study_key` are UID hashes, which only select candidates
    study_key: str = ""
    encodings: dict[str, SavedEncoding] = {}  # by fingerprint
    findings: dict[str, SavedFinding] = {}

    @model_validator(mode="after")
    def _add_first_encoding(self) -> Self:
        self.encodings.setdefault(self.image, SavedEncoding(slice_count=self.shape[0]))
        return self

    def get_encoding(self, finding: SavedFinding) -> str:
        return finding.encoding or self.image

    def get_lesion(self, finding: SavedFinding) -> Lesion:
        """Return the lesion in the slice indices of its encoding."""
        return finding.place.to_lesion(self._get_shape(finding), finding.subtype)

    def check_consistency(self) -> None:
        """Raise `KeyError` or a `TomoLensError` for an invalid view, or a lesion outside the image."""
        for finding in self.findings.values():
            self.get_lesion(finding).clip_to_shape(self._get_shape(finding))
        if self.traits.view:
            parse_view(self.traits.view)

    def _get_shape(self, finding: SavedFinding) -> tuple[int, int, int]:
        return self.encodings[self.get_encoding(finding)].slice_count, *self.shape[1:]
