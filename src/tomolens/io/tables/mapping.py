"""A user's mapping of column names and label values to those of the standard lesion table."""

import re
import unicodedata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from tomolens.io.tables.columns import STANDARD_COLUMNS

LabelClass = Literal["benign", "malignant", "exclude"]


def normalize_value(value: str) -> str:
    """Return the comparison key of a label or ID. pandas writes 1 as 1.0 in a column with missing values."""
    text = unicodedata.normalize("NFKC", value).replace("_", " ").casefold()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(text.split())).removesuffix(".")


class PathologySheet(BaseModel):
    """A second table with the pathology results, which replace the labels of the lesion table."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: Path
    column: str = Field(description="The sheet's pathology column.")
    keys: dict[str, str] = Field(min_length=1, description="Join keys: lesion table column to sheet column.")


class TableMapping(BaseModel):
    """A user's column names and label values. Those that it omits are recognized by the default rules."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    columns: dict[str, str] = Field(default={}, description="Standard column name to the table's name.")
    labels: dict[str, LabelClass] = Field(default={}, description="Label value (case-insensitive) to class.")
    pathology: PathologySheet | None = None

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        if unknown := set(columns) - {*STANDARD_COLUMNS, "xmin", "ymin", "xmax", "ymax"}:
            raise ValueError(f"the standard lesion table has no column {', '.join(sorted(unknown))}")
        if duplicates := {name for name in columns.values() if list(columns.values()).count(name) > 1}:
            raise ValueError(f"the column {min(duplicates)} is mapped to two standard columns")
        return columns

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: dict[str, LabelClass]) -> dict[str, LabelClass]:
        classes: dict[str, LabelClass] = {}
        for label, label_class in labels.items():
            if classes.setdefault(normalize_value(label), label_class) != label_class:
                raise ValueError(f"two spellings of the label {label} are mapped to different classes")
        return labels
