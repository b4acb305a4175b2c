"""The tables and images from which a cohort is loaded."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from tomolens.core.stack_info import ImageType
from tomolens.io.tables.mapping import TableMapping
from tomolens.models.settings import Settings

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class CohortSource(Settings):
    """Labelled lesion tables, with the arguments of `place_rows`. The field names are stored in a run."""

    tables: tuple[AbsolutePath, ...] = ()
    normal_tables: tuple[AbsolutePath, ...] = ()  # images without a lesion, for detection only
    images: tuple[AbsolutePath, ...] = ()
    paths_table: AbsolutePath | None = None
    view: str | None = None
    image_type: ImageType | None = None
    mapping: TableMapping | None = None
    patient_per_file: bool = Field(False, description="Treat each image without a patient ID as one patient.")
    skip_bad_rows: bool = Field(False, description="Skip invalid rows instead of raising an error.")
