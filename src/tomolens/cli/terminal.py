"""Messages and progress bars. They go to stderr, so that stdout contains only results."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tomolens.core.progress import DownloadStage, ProgressCallback

if TYPE_CHECKING:
    from tomolens.core.stack import Stack


def print_messages(*messages: str) -> None:
    for message in messages:
        from tqdm import tqdm  # it clears a progress bar first; imported late for fast start-up

        tqdm.write(f"tomolens: {message}", file=sys.stderr)


def print_stack_notes(stacks: Iterable["Stack"]) -> None:
    """Print warnings about the files, such as a missing slice, which shifts the later slice indices."""
    print_messages(*(f"{stack.info.path}: {note}" for stack in stacks for note in stack.info.notes))


def report_problems(problems: Sequence[str]) -> int:
    """Print each problem, and return the exit status."""
    print_messages(*problems)
    return int(bool(problems))


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Show a progress bar for each stage. If stderr is not a terminal, only downloads are reported."""
    from tqdm import tqdm

    with tqdm(
        disable=None, leave=False, delay=0.3, bar_format="{desc} {bar} {n}/{total} [{remaining} left]"
    ) as bar:
        current_stage = ""

        def report_progress(stage: str, done: int, total: int) -> None:
            nonlocal current_stage
            if stage != current_stage:
                current_stage = stage
                if bar.disable and isinstance(stage, DownloadStage):
                    print_messages(f"{stage} (first use only).")
                bar.set_description_str(stage, refresh=False)
                bar.reset(total)
            bar.total = total
            bar.update(done - bar.n)

        yield report_progress
