"""Loading and validation of the labelled lesions for training or evaluation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from tomolens.core.errors import TomoLensError, TrainingError
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.duke.tables import has_unmapped_box
from tomolens.io.tables.lesion_table import has_mapped_columns, read_lesion_table
from tomolens.io.tables.mapping import TableMapping, normalize_value
from tomolens.models.inputs import clip_scorable_lesion
from tomolens.workflows.datasets.cohort_row import CohortRow
from tomolens.workflows.datasets.duplicate_detection import ImageSignature, SignatureTask, compute_pixel_keys
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.datasets.patient_identity import AnyRow, link_patient_ids
from tomolens.workflows.datasets.second_view import find_second_views
from tomolens.workflows.datasets.source import CohortSource
from tomolens.workflows.execution.tasks import LOCAL_EXECUTOR, Executor
from tomolens.workflows.rows import Row, place_rows, problem_lines

Sample = TypeVar("Sample")

READ_THREAD_COUNT = 4
MAX_LISTED_ROWS = 10
BAD_ROWS_ERROR = "Some rows are invalid. Correct them, or skip them (--skip-bad-rows)."
MISSING_PATIENT_IDS_ERROR = (
    "Some rows have no patient_id in the table or in DICOM, so one patient could be in both the "
    "training and the test data. Add that column, or use --patient-per-file if every image is "
    "of a different patient."
)


@dataclass
class Cohort(Generic[Sample]):
    """The usable `lesions`, their `samples` once extracted, and messages about the other rows."""

    data: CohortSource
    lesions: list[LabelledLesion] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    bad_rows: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def needs_patient_ids(self) -> bool:
        return not self.data.patient_per_file and any(not lesion.row.patient_id for lesion in self.lesions)

    @property
    def patient_count(self) -> int:
        return len({lesion.same_patient_as or lesion.patient_id for lesion in self.lesions})

    @property
    def summary(self) -> str:
        malignant_count = sum(lesion.malignant for lesion in self.lesions)
        return (
            f"{len(self.lesions):,} lesions of {self.patient_count:,} patients: "
            f"{len(self.lesions) - malignant_count:,} benign, {malignant_count:,} malignant."
        )

    @property
    def report_metadata(self) -> dict[str, str]:
        metadata = {"Data": f"{', '.join(table.name for table in self.data.tables)}: {self.summary}"}
        return metadata | ({"Labels": self.label_summary} if self.label_summary else {})

    @property
    def label_summary(self) -> str:
        """The class and count of each of the user's label values, if there is a mapping."""
        counts = Counter(
            (normalize_value(lesion.row.cells.get("source_label", "")), lesion.malignant)
            for lesion in self.lesions
        )
        return ", ".join(
            f"{label[:40]} as {'malignant' if malignant else 'benign'} ({count})"
            for (label, malignant), count in counts.most_common()
            if label and self.data.mapping
        )

    def list_errors(self) -> list[str]:
        """Return the problems that prevent training or evaluation."""
        errors = []
        if self.bad_rows and not self.data.skip_bad_rows:
            errors.append(BAD_ROWS_ERROR)
        classes = {"malignant" if lesion.malignant else "benign" for lesion in self.lesions}
        if not classes:
            errors.append("No usable row has a pathology label of benign or malignant.")
        elif len(classes) == 1:
            errors.append(f"Every usable lesion is {classes.pop()}, but both classes are required.")
        if self.needs_patient_ids:
            errors.append(MISSING_PATIENT_IDS_ERROR)
        return errors

    def require_usable(self) -> None:
        if errors := self.list_errors():
            listed_rows = [] if self.data.skip_bad_rows else self.bad_rows[:MAX_LISTED_ROWS]
            raise TrainingError("\n".join([*errors, *listed_rows]))

    def add_rows(self, table: Path, rows: list[Row]) -> None:
        second_views, invalid_rows = find_second_views(rows), []
        excluded_count = unlabelled_count = not_downloaded_count = 0
        for index, row in enumerate(rows):
            if row.excluded:
                excluded_count += 1
            elif row.absent and has_unmapped_box(row.cells):  # partial downloads of BCS-DBT are common
                not_downloaded_count += 1
            elif not (row.stack and row.finding) or row.label_problem:
                invalid_rows.append(replace(row, problem=row.problem or row.label_problem))
            elif row.finding.candidate or not row.finding.label:
                unlabelled_count += 1
            else:
                try:
                    lesion = clip_scorable_lesion(row.stack, row.finding.lesion)
                except TomoLensError as error:
                    invalid_rows.append(replace(row, problem=str(error)))
                    continue
                malignant, second_view = row.finding.label == "malignant", second_views.get(index)
                self.lesions.append(LabelledLesion(row, table, row.stack, lesion, malignant, second_view))
        self._record_bad_rows(table, invalid_rows)
        self.warnings += dict.fromkeys(note for row in rows if row.stack for note in row.stack.info.notes)
        for reason, count in (
            ("labelled as excluded", excluded_count),
            ("with no pathology", unlabelled_count),
            ("of volumes that were not downloaded", not_downloaded_count),
        ):
            self.warnings += [f"Rows of {table.name} {reason} are skipped: {count}."] if count else []

    def detect_duplicates(self, progress: ProgressCallback, executor: Executor = LOCAL_EXECUTOR) -> None:
        """Read each image, and assign the lesions on two exports of one image to one patient."""
        self.lesions, unreadable = link_duplicate_images(self.lesions, progress, executor)
        for lesion, problem in unreadable:
            self._record_bad_rows(lesion.table, [replace(lesion.row, problem=problem)])
        self.warnings += describe_merged_ids(self.lesions)

    def extract_samples(
        self, extract_sample: Callable[[LabelledLesion, SliceImage], Sample], progress: ProgressCallback
    ) -> None:
        """Fill `samples`, and drop each lesion whose slice is unreadable or whose box has no tissue."""

        def try_extract_sample(lesion: LabelledLesion) -> Sample | TomoLensError:
            try:
                image = SliceImage.from_stack(lesion.stack, lesion.lesion.slice)
                image.require_tissue(lesion.lesion)
                return extract_sample(lesion, image)
            except TomoLensError as error:
                return TomoLensError(str(error))  # without the traceback, which references the image

        pool, usable_lesions = ThreadPoolExecutor(READ_THREAD_COUNT, "tomolens-cohort"), []
        try:
            futures = [(lesion, pool.submit(try_extract_sample, lesion)) for lesion in self.lesions]
            for lesion, future in iter_with_progress(futures, "Reading the lesions", progress):
                if isinstance(result := future.result(), TomoLensError):
                    self._record_bad_rows(lesion.table, [replace(lesion.row, problem=str(result))])
                else:
                    usable_lesions.append(lesion)
                    self.samples.append(result)
        finally:
            pool.shutdown(cancel_futures=True)
        self.lesions = usable_lesions

    def _record_bad_rows(self, table: Path, rows: list[Row]) -> None:
        self.bad_rows += [f"{table.name}: {line}" for line in problem_lines(rows)]


def load_cohort(data: CohortSource, progress: ProgressCallback) -> Cohort:
    """Read the tables and the headers of their images."""
    if data.normal_tables:
        raise TrainingError(
            f"Classification does not use normal images ({data.normal_tables[0].name}). "
            "Remove --normals, or pass --task detection."
        )
    cohort: Cohort = Cohort(data)
    for table, rows in read_lesion_tables(data, progress):
        cohort.add_rows(table, rows)
    mappings = _select_mappings(data)
    line_sets = [read_lesion_table(*pair).unmatched_pathology_lines for pair in mappings if pair[1].pathology]
    if lines := sorted(set.intersection(*line_sets or [set()])):  # numbers only: a log holds no patient ID
        listed = ", ".join(map(str, lines[:MAX_LISTED_ROWS])) + ", ..." * (len(lines) > MAX_LISTED_ROWS)
        cohort.warnings.append(f"{len(lines)} of the pathology sheet's lines match no lesion: {listed}.")
    return cohort


def read_lesion_tables(data: CohortSource, progress: ProgressCallback) -> Iterator[tuple[Path, list[Row]]]:
    """Yield each of `data.tables` with its resolved rows."""
    if not data.tables:
        raise TrainingError("No lesion table was specified. Supply at least one.")
    read_rows = partial(place_rows, paths_table=data.paths_table, view=data.view, image_type=data.image_type)
    for table, mapping in _select_mappings(data):
        yield table, read_rows(table, data.images, mapping=mapping, progress=progress)


def link_duplicate_images(
    rows: Sequence[AnyRow], progress: ProgressCallback, executor: Executor = LOCAL_EXECUTOR
) -> tuple[list[AnyRow], list[tuple[AnyRow, str]]]:
    """Return the readable rows, with one patient for all exports of an image, and the others' problems."""
    indices = {stack: {len(stack) // 2} for row in rows for stack in row.stacks}
    if any(len(stack) == 1 for stack in indices):  # a 2-D image may be the lesion's slice of a volume
        for row in rows:
            indices[row.stack].add(row.slice_index)
    tasks = [SignatureTask(stack, tuple(sorted(indices[stack]))) for stack in indices]
    signatures: dict[Stack, ImageSignature] = {}
    problems: dict[Stack, str] = {}
    for task_index, result in executor.map(None, tasks):
        stack = tasks[task_index].stack
        if isinstance(result, ImageSignature):
            signatures[stack] = result
            stack.fingerprint = result.fingerprint  # it may have been computed on a worker
        else:
            problems[stack] = str(result)
        progress("Detecting duplicates", len(signatures) + len(problems), len(tasks))
    pixel_keys, readable_rows, unreadable = compute_pixel_keys(signatures), [], []
    for row in rows:
        if messages := [problems[stack] for stack in row.stacks if stack in problems]:
            unreadable.append((row, messages[0]))
        else:
            keys = frozenset(key for stack in row.stacks for key in pixel_keys[stack])
            readable_rows.append(replace(row, pixel_keys=keys))
    return link_patient_ids(readable_rows), unreadable


def describe_merged_ids(rows: Sequence[CohortRow]) -> list[str]:
    """Return a warning if any patient has several IDs."""
    merged_ids = {row.row.patient_id for row in rows if row.same_patient_as} - {""}
    warning = (
        "Patient IDs that are merged with another ID, because they share an image or differ only in "
        f"spelling, side or view: {len(merged_ids)}."
    )
    return [warning] if merged_ids else []


def _select_mappings(data: CohortSource) -> list[tuple[Path, TableMapping]]:
    """If only some tables have the mapped columns, the others, such as Duke's, use only the mapped labels."""
    mapping = data.mapping or TableMapping()
    may_differ = len(data.tables) > 1 and (mapping.columns or mapping.pathology)
    mapped = [
        table for table in data.tables if may_differ and has_mapped_columns(table, mapping)
    ] or data.tables
    return [
        (table, mapping if table in mapped else TableMapping(labels=mapping.labels)) for table in data.tables
    ]
