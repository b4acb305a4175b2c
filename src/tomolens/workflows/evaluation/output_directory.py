"""The files that an evaluation writes, and early checks that they can be written."""

import tempfile
from contextlib import suppress
from pathlib import Path

from tomolens.core.errors import Cancelled, TrainingError
from tomolens.utils.atomic_write import write_atomically

REPORT_FILES = ("report.html", "metrics.json", "predictions.csv")
JOB_FILE = "settings.json"  # marks the output directory of a training run


def require_writable_directory(output_directory: Path) -> Path:
    """Return `output_directory`, or its nearest existing parent, after checking that it accepts files."""
    try:
        existing = next(path for path in (output_directory, *output_directory.parents) if path.exists())
        if not existing.is_dir():
            raise TrainingError(f"{existing} is a file, not a directory. Choose another output directory.")
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise TrainingError(
            f"The output directory {output_directory} is not writable: {error.strerror}."
        ) from error
    return existing


def require_writable_reports(output_directory: Path) -> None:
    """Raise the `OSError` that writing the report files would raise, without writing them."""
    for name in REPORT_FILES:
        with suppress(Cancelled), write_atomically(output_directory / name) as temporary_path:
            temporary_path.touch()
            raise Cancelled
