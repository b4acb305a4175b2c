"""Progress callbacks. A callback cancels the operation by raising `Cancelled`."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage label, the number of completed steps and the total number of steps."""

Item = TypeVar("Item")


class DownloadStage(str):
    """The stage label of a download, which is reported even where no progress bar is shown."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


def iter_with_progress(items: Collection[Item], stage: str, progress: ProgressCallback) -> Iterator[Item]:
    """Yield `items`, calling `progress` before each item and after the last."""
    for completed_count, item in enumerate(items):
        progress(stage, completed_count, len(items))
        yield item
    progress(stage, len(items), len(items))
