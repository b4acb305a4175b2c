"""A lesion together with its annotations and its inference result."""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from tomolens.core.errors import OutOfScopeError, format_error
from tomolens.core.lesion import Lesion
from tomolens.core.score import Score

Pathology = Literal["benign", "malignant"]

BIRADS_CATEGORIES = ("0", "1", "2", "3", "4", "4A", "4B", "4C", "5", "6")

# Each kind of finding, with the stems that name it in a `subtype`. A calcified mass counts as a mass.
_KIND_STEMS = {
    "mass": ("mass", "nodul"),
    "distortion": ("distortion",),
    "calcifications": ("calc",),
    "asymmetry": ("asymm",),
    "lymph node": ("lymph node",),
    "other": ("other",),
}
FINDING_KINDS = tuple(_KIND_STEMS)


def get_finding_kind(subtype: str) -> str | None:
    """Return the kind of finding that `subtype` names, or None, for example for a histology."""
    text = subtype.lower().replace("_", " ")
    return next((kind for kind, stems in _KIND_STEMS.items() if any(stem in text for stem in stems)), None)


@dataclass(frozen=True)
class Finding:
    """An annotated lesion, which corresponds to one row of a lesion table.

    Attributes
    ----------
    id
        A unique identifier that no edit changes.
    number
        The number displayed within its case; 0 until the finding is first displayed.
    label
        The pathology. A reader's assessment belongs in `birads`, never here.
    link
        An identifier shared by the findings that show one lesion in several views.
    detector_score
        The confidence of the detector that proposed the box.
    candidate
        Whether a detector proposed the box and the reader has not yet accepted it.
    columns
        The other cells of the source table's row, unchanged.
    problem
        The reason why there is no score.
    """

    lesion: Lesion
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    label: Pathology | None = None
    birads: str = ""
    note: str = ""
    link: str = ""
    detector_score: float | None = None
    candidate: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    score: Score | None = None
    problem: str = ""
    out_of_scope: bool = False
    number: int = field(default=0, compare=False)

    @property
    def verdict(self) -> str:
        """The score's verdict, "out of scope", or empty."""
        return self.score.verdict if self.score else "out of scope" if self.out_of_scope else ""

    def with_result(self, result: Score | Exception | None) -> Self:
        """Return a copy with a score, with the error that prevented one, or with no result."""
        return replace(
            self,
            score=result if isinstance(result, Score) else None,
            problem=format_error(result) if isinstance(result, Exception) else "",
            out_of_scope=isinstance(result, OutOfScopeError),
        )

    def with_lesion(self, lesion: Lesion) -> Self:
        """Return a copy with `lesion`. The result is discarded if the lesion differs."""
        return self if lesion == self.lesion else replace(self, lesion=lesion).with_result(None)


def compute_finding_numbers(findings: Sequence[Finding]) -> list[int]:
    """Return each finding's number, replacing missing and duplicate ones by numbers above the maximum."""
    numbers: dict[int, None] = {}
    unused_numbers = itertools.count(max((finding.number for finding in findings), default=0) + 1)
    for finding in findings:
        is_free = finding.number > 0 and finding.number not in numbers
        numbers[finding.number if is_free else next(unused_numbers)] = None
    return list(numbers)
