"""Loading and validation of the images, with and without lesions, that train or evaluate a detector."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from tomolens.core.errors import ImageError, LesionError, TomoLensError, TrainingError
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.duke.tables import has_unmapped_box
from tomolens.models.inputs import clip_scorable_lesion, require_scorable
from tomolens.workflows.datasets.cohort import (
    BAD_ROWS_ERROR,
    MAX_LISTED_ROWS,
    MISSING_PATIENT_IDS_ERROR,
    describe_merged_ids,
    link_duplicate_images,
    read_lesion_tables,
)
from tomolens.workflows.datasets.cohort_row import CohortRow
from tomolens.workflows.datasets.normal_images import read_normal_rows
from tomolens.workflows.datasets.second_view import find_second_views
from tomolens.workflows.datasets.source import CohortSource
from tomolens.workflows.rows import Row, problem_lines

Result = TypeVar("Result")


@dataclass(frozen=True)
class DetectionRow(CohortRow):
    """One annotated lesion or, if `lesion` is None, one normal image."""

    lesion: Lesion | None = None
    linked_stack: Stack | None = None

    @property
    def stacks(self) -> list[Stack]:
        return [self.stack, self.linked_stack] if self.linked_stack else [self.stack]

    @property
    def slice_index(self) -> int:
        return self.lesion.slice if self.lesion else len(self.stack) // 2


@dataclass(frozen=True)
class AnnotatedImage:
    """One image with all of its rows."""

    rows: Sequence[DetectionRow]

    @property
    def stack(self) -> Stack:
        return self.rows[0].stack

    @property
    def lesions(self) -> list[Lesion]:
        return [row.lesion for row in self.rows if row.lesion]

    @property
    def canonical_patient_id(self) -> str:
        return self.rows[0].same_patient_as or self.rows[0].patient_id

    def require_tissue(self) -> None:
        """Raise `NoTissueError` if a lesion's box contains only air."""
        for lesion in self.lesions:
            SliceImage.from_stack(self.stack, lesion.slice).require_tissue(lesion)


def group_by_image(rows: Sequence[DetectionRow]) -> list[AnnotatedImage]:
    groups: defaultdict[str, list[DetectionRow]] = defaultdict(list)
    for row in rows:
        groups[row.stack.fingerprint].append(row)
    return [AnnotatedImage(group) for group in groups.values()]


@dataclass
class DetectionCohort:
    """The usable `rows`, and messages about the others.

    An image is used with all of its lesions or not at all, because a mark on an omitted lesion would count
    as a false mark.
    """

    data: CohortSource
    rows: list[DetectionRow] = field(default_factory=list)
    bad_rows: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _incomplete_paths: set[Path] = field(default_factory=set)

    @property
    def images(self) -> list[AnnotatedImage]:
        return group_by_image(self.rows)

    @property
    def needs_patient_ids(self) -> bool:
        return not self.data.patient_per_file and any(not row.row.patient_id for row in self.rows)

    @property
    def summary(self) -> str:
        images = self.images
        normal_count = sum(not image.lesions for image in images)
        return (
            f"{sum(len(image.lesions) for image in images):,} lesions on {len(images) - normal_count:,} "
            f"images, and {normal_count:,} normal images, of "
            f"{len({image.canonical_patient_id for image in images}):,} patients."
        )

    @property
    def report_metadata(self) -> dict[str, str]:
        names = ", ".join(table.name for table in (*self.data.tables, *self.data.normal_tables))
        return {"Data": f"{names}: {self.summary}"}

    def list_errors(self) -> list[str]:
        """Return the problems that prevent training or evaluation."""
        conditions = {
            BAD_ROWS_ERROR: self.bad_rows and not self.data.skip_bad_rows,
            "No usable row has a lesion.": not any(row.lesion for row in self.rows),
            MISSING_PATIENT_IDS_ERROR: self.needs_patient_ids,
        }
        return [message for message, applies in conditions.items() if applies]

    def require_usable(self) -> None:
        if errors := self.list_errors():
            raise TrainingError("\n".join([*errors, *self.bad_rows[:MAX_LISTED_ROWS]]))

    def add_lesion_rows(self, table: Path, rows: list[Row]) -> None:
        second_views, invalid_rows = find_second_views(rows), []
        excluded_count = candidate_count = not_downloaded_count = 0
        for index, row in enumerate(rows):
            if row.excluded:
                excluded_count += 1
                self._mark_incomplete(row)
            elif row.absent and has_unmapped_box(row.cells):  # partial downloads of BCS-DBT are common
                not_downloaded_count += 1
            elif not (row.stack and row.finding):
                invalid_rows.append(row)
            elif row.finding.candidate:
                candidate_count += 1
            else:
                try:
                    lesion = clip_scorable_lesion(row.stack, row.finding.lesion)
                except TomoLensError as error:
                    invalid_rows.append(replace(row, problem=str(error)))
                    continue
                linked_stack = second_views[index][0] if index in second_views else None
                self.rows.append(DetectionRow(row, table, row.stack, lesion, linked_stack))
        self._record_bad_rows(table, invalid_rows)
        for reason, count in (
            ("labelled as excluded", excluded_count),
            ("that are unreviewed candidates", candidate_count),
            ("of volumes that were not downloaded", not_downloaded_count),
        ):
            self.warnings += [f"Rows of {table.name} {reason} are skipped: {count}."] if count else []

    def add_normal_rows(self, table: Path, rows: list[Row]) -> None:
        invalid_rows = [row for row in rows if not row.stack]
        for row in rows:
            try:
                if row.stack:
                    require_scorable(row.stack)
                    self.rows.append(DetectionRow(row, table, row.stack))
            except TomoLensError as error:
                invalid_rows.append(replace(row, problem=str(error)))
        self._record_bad_rows(table, invalid_rows)

    def validate_images(self, progress: ProgressCallback) -> None:
        """Read each image, merge the patients that share one, and drop the contradictory rows."""
        self.rows, unreadable = link_duplicate_images(self.rows, progress)
        for row, problem in unreadable:
            self._record_bad_rows(row.table, [replace(row.row, problem=problem)])
        self.warnings += dict.fromkeys(note for row in self.rows for note in row.stack.info.notes)
        self.warnings += describe_merged_ids(self.rows)
        incomplete_paths, usable_rows, incomplete_count = set(self._incomplete_paths), [], 0
        for image in self.images:
            if any(_get_image_paths(row.row) & incomplete_paths for row in image.rows):
                incomplete_count += 1
                continue
            for row in image.rows:
                if row.lesion or not image.lesions:
                    usable_rows.append(row)
                else:
                    problem = "The image is listed as normal, but a lesion table has a box on it."
                    self._record_bad_rows(row.table, [replace(row.row, problem=problem)])
        self.rows = usable_rows
        if incomplete_count:
            self.warnings.append(
                f"Images that are skipped because they have an invalid or excluded row: {incomplete_count}."
            )

    def map_images(
        self, function: Callable[[AnnotatedImage], Result], progress: ProgressCallback
    ) -> list[Result]:
        """Return `function(image)` for each of `images`, after dropping those for which it fails."""
        results, usable_rows = [], list[DetectionRow]()
        for image in iter_with_progress(self.images, "Reading the images", progress):
            try:
                results.append(function(image))
                usable_rows += image.rows
            except (ImageError, LesionError) as error:
                self._record_bad_rows(image.rows[0].table, [replace(image.rows[0].row, problem=str(error))])
        self.rows = usable_rows
        return results

    def _record_bad_rows(self, table: Path, rows: list[Row]) -> None:
        self.bad_rows += [f"{table.name}: {line}" for line in problem_lines(rows)]
        for row in rows:
            self._mark_incomplete(row)

    def _mark_incomplete(self, row: Row) -> None:
        self._incomplete_paths |= _get_image_paths(row)


def load_detection_cohort(data: CohortSource, progress: ProgressCallback) -> DetectionCohort:
    """Read the tables and validate their images. Pathology labels are not required."""
    cohort = DetectionCohort(data)
    for table, rows in read_lesion_tables(data, progress):
        cohort.add_lesion_rows(table, rows)
    for table in data.normal_tables:
        cohort.add_normal_rows(table, read_normal_rows(table, data, progress))
    cohort.validate_images(progress)
    return cohort


def _get_image_paths(row: Row) -> set[Path]:
    """A row whose box cannot be parsed has no `stack`, so its `file` cell is compared too."""
    paths = {
        Path(file) if (file := row.cells.get("file")) else None,
        row.stack.info.path if row.stack else None,
    }
    return {path for path in paths if path and path.is_absolute()}
