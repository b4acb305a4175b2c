"""Image metadata that a table or a user supplies in addition to the image file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from tomolens.core.errors import ImageError, TableError
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType, Spacing
from tomolens.io.limits import MAX_PIXEL_ASPECT
from tomolens.io.read import with_image_type, with_spacing, with_view
from tomolens.io.tables.columns import IDENTITY_COLUMNS, SPACING_COLUMNS
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.numbers import format_number, get_cell_text, parse_small_number
from tomolens.io.views import parse_view

_IMAGE_TYPES: dict[str, ImageType] = {
    **dict.fromkeys(("dbt", "tomosynthesis"), "dbt"),
    **dict.fromkeys(("mammogram", "mammography"), "mammogram"),
}
_NUMERIC_COLUMNS = ("pixel_aspect", *SPACING_COLUMNS)


@dataclass(frozen=True)
class MetadataOverrides:
    """A field that is None leaves the value from the image file unchanged."""

    view: str | None = None
    image_type: ImageType | None = None
    pixel_aspect: float | None = None
    spacing_mm: Spacing | None = None

    @classmethod
    def from_stack(cls, stack: Stack) -> Self:
        info = stack.info
        pixel_aspect = None if info.spacing_mm[1] or info.pixel_aspect == 1 else info.pixel_aspect
        spacing_mm = info.spacing_mm if info.is_spacing_overridden else None
        return cls(info.view, info.image_type, pixel_aspect, spacing_mm)

    def merge(self, other: "MetadataOverrides") -> Self:
        """Return the union with `other`, or raise `TableError` if a field conflicts."""
        for name, value in vars(other).items():
            if value and (current := getattr(self, name)) not in (None, value):
                raise TableError(f"An earlier row gives this image the {name} {current}, not {value}.")
        return self.with_defaults(other)

    def with_defaults(self, defaults: "MetadataOverrides") -> Self:
        return replace(self, **{name: getattr(self, name) or value for name, value in vars(defaults).items()})

    def apply_to(self, stack: Stack) -> Stack:
        """Return `stack` with these values. It is the same object if none differs."""
        if self.view and self.view != stack.info.view:
            stack = with_view(stack, self.view)
        if self.image_type:
            stack = with_image_type(stack, self.image_type)
        if self.spacing_mm and self.spacing_mm != stack.spacing_mm:
            stack = with_spacing(stack, self.spacing_mm)
        if self.pixel_aspect not in (None, stack.info.pixel_aspect) and not stack.spacing_mm[1]:
            stack = stack.with_info(pixel_aspect=self.pixel_aspect)
        return stack

    def to_cells(self) -> dict[str, str]:
        numbers = zip(_NUMERIC_COLUMNS, (self.pixel_aspect, *(self.spacing_mm or ())), strict=False)
        cells = {name: text for name, text in (("view", self.view), ("image_type", self.image_type)) if text}
        return cells | {name: format_number(value) for name, value in numbers if value}


def normalize_view(text: str) -> str | None:
    """Return "lcc" for "L-CC" or "Left CC", and None for an unknown view or one without a side."""
    try:
        return "".join(parse_view(normalize_value(text)))
    except ImageError:
        return None


def parse_image_identity(cells: Mapping[str, str]) -> tuple[str, str, str]:
    """Return the comparison keys of the row's patient, study and view."""
    patient, study, view = (normalize_value(get_cell_text(cells, name)) for name in IDENTITY_COLUMNS)
    return patient, study, normalize_view(view) or view


def parse_overrides(cells: Mapping[str, str]) -> MetadataOverrides:
    type_key = normalize_value(get_cell_text(cells, "image_type"))
    if type_key and type_key not in _IMAGE_TYPES:
        raise TableError(f'The image_type must be dbt or mammogram, not "{type_key[:40]}".')
    aspect, slice_mm, row_mm, column_mm = (_parse_positive_cell(cells, name) for name in _NUMERIC_COLUMNS)
    if aspect and not 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT:
        raise TableError(
            f"The pixel_aspect must be 1/{MAX_PIXEL_ASPECT} to {MAX_PIXEL_ASPECT}, not {aspect:g}."
        )
    if bool(row_mm) != bool(column_mm):
        raise TableError("Specify both row_spacing_mm and column_spacing_mm, or neither.")
    spacing = (slice_mm, row_mm, column_mm) if slice_mm or row_mm else None
    return MetadataOverrides(
        normalize_view(cells.get("view", "")), _IMAGE_TYPES.get(type_key), aspect, spacing
    )


def _parse_positive_cell(cells: Mapping[str, str], column: str) -> float | None:
    if not (text := get_cell_text(cells, column)):
        return None
    if (value := parse_small_number(text, column)) <= 0:
        raise TableError(f"The {column} must be greater than 0, not {text}.")
    return value
