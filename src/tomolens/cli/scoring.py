"""The `classify` and `quality` commands."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from tomolens.cli.terminal import print_messages, print_stack_notes, report_problems, show_progress_bar
from tomolens.core.errors import Cancelled, ImageError, ModelError, TableError
from tomolens.core.validation import read_json
from tomolens.io.duke.paths_table import is_paths_table
from tomolens.io.outputs import require_non_input_path
from tomolens.io.read import allowing_for_processing, find_stacks
from tomolens.io.tables.mapping import TableMapping
from tomolens.models.directory import read_card
from tomolens.workflows.classify import allow_for_processing_rows, classify_rows, get_unique_stacks
from tomolens.workflows.inference.batch import InferenceOptions, open_resumable_batch
from tomolens.workflows.inference.slice_quality import (
    format_quality_failures,
    score_slices,
    write_quality_table,
)
from tomolens.workflows.rows import open_output_table, place_rows, problem_lines, write_rows


def run_classify(arguments: Namespace) -> int:
    mapping = read_json(TableMapping, arguments.mapping) if arguments.mapping else TableMapping()
    pathology_path = mapping.pathology.path if mapping.pathology else None
    batch_name = "classify", arguments.boxes.resolve(), _resolve_paths(arguments.images)
    with (
        show_progress_bar() as progress,
        open_resumable_batch(batch_name, get_inference_options(arguments), progress, print_messages) as batch,
    ):
        rows = place_rows(
            arguments.boxes,
            arguments.images,
            paths_table=arguments.paths,
            view=arguments.view,
            image_type=arguments.image_type,
            mapping=mapping,
            progress=progress,
        )
        if arguments.for_processing:
            rows = allow_for_processing_rows(rows)
        print_stack_notes(get_unique_stacks(rows))
        require_writable(arguments.out, arguments.boxes, arguments.paths, arguments.mapping, pathology_path)
        rows = classify_rows(batch, rows, arguments.aggregate, progress)
        with open_output(arguments.out) as (stream, base_directory):
            write_rows(rows, stream, base_directory)
    return report_problems(problem_lines(rows))


def run_quality(arguments: Namespace) -> int:
    card, batch_name = read_card(arguments.model), ("quality", _resolve_paths(arguments.images))
    if not card.quality:
        raise ModelError(f"The model {card.name} was trained without TomoQA, so it cannot score quality.")
    with (
        show_progress_bar() as progress,
        open_resumable_batch(batch_name, get_inference_options(arguments), progress, print_messages) as batch,
    ):
        scan = find_stacks(arguments.images, progress)
        if not scan.stacks:
            raise ImageError("\n".join(scan.problems))
        stacks = [
            allowing_for_processing(stack) if arguments.for_processing else stack for stack in scan.stacks
        ]
        print_stack_notes(stacks)
        image_types = {stack.info.image_type for stack in stacks if not stack.info.refusal_message}
        print_messages(*set(map(card.get_quality_note, image_types)) - {""})
        require_writable(arguments.out)
        results = score_slices(batch, stacks, progress)
        with open_output(arguments.out) as (stream, base_directory):
            write_quality_table(results, stream, base_directory)
    return report_problems([*scan.problems, *format_quality_failures(results)])


def get_inference_options(arguments: Namespace) -> InferenceOptions:
    return InferenceOptions(arguments.model, arguments.device, arguments.float32, arguments.scheduler)


def _resolve_paths(paths: list[Path]) -> list[Path]:
    return [path.resolve() for path in paths]


def require_writable(output_path: Path | None, *input_paths: Path | None) -> None:
    """Check `output_path` before scoring, so that no computation is wasted."""
    if output_path is None:
        return
    require_non_input_path(output_path, input_paths)
    if output_path.is_file() and is_paths_table(output_path):  # an input that is discovered automatically
        raise TableError(
            f"{output_path.name} is Duke's file-paths table, and would be overwritten. Choose another --out."
        )
    with suppress(Cancelled), open_output_table(output_path):
        raise Cancelled


@contextmanager
def open_output(output_path: Path | None) -> Iterator[tuple[TextIO, Path | None]]:
    if output_path:
        with open_output_table(output_path) as stream:
            yield stream, output_path.parent
    else:
        with tqdm.external_write_mode():
            yield sys.stdout, None
            sys.stdout.flush()  # a full disk must fail here, while the batch can still resume
