"""A run's output directory: its preconditions, its lock, and the checkpoints from which a run resumes."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from safetensors import numpy as safetensors

from tomolens.core.errors import TomoLensError, TrainingError
from tomolens.models.directory import DETECTOR_FILE, MANIFEST_FILE, PATIENT_HASHES_FILE, WEIGHTS_FILE
from tomolens.models.storage import NamedArrays, serialize_arrays
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.evaluation.output_directory import JOB_FILE, REPORT_FILES, require_writable_directory
from tomolens.workflows.training.job import Job, read_job

RunState = Literal["new", "resumable", "finished", "occupied"]

_CONFLICTS = {"finished": "a finished model", "occupied": "a run with other data or settings"}
_MODEL_FILES = {MANIFEST_FILE, WEIGHTS_FILE, DETECTOR_FILE}
_REMEDY = "Choose another output directory"


class RunDirectory:
    """Checkpoints are stored under the plan's `digest`, so that a run cannot resume from another run's."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path, self.model_directory = path, path / "model"
        self._checkpoint_directory = path / "checkpoints" / digest

    @property
    def state(self) -> RunState:
        if self._checkpoint_directory.is_dir():
            return "resumable"
        if (self.model_directory / MANIFEST_FILE).exists():
            return "finished"
        has_report = any((self.path / name).exists() for name in REPORT_FILES)
        return "occupied" if has_report or _list_checkpoint_directories(self.path) else "new"

    @staticmethod
    def is_unfinished_run_of(job: Job) -> bool:
        """Return whether `job.out` holds checkpoints that were written under exactly `job.settings`."""
        try:
            return read_job(job.out).settings == job.settings and bool(_list_checkpoint_directories(job.out))
        except (TomoLensError, OSError):
            return False

    def require_available(self, overwrite: bool) -> None:
        if (conflict := _CONFLICTS.get(self.state)) and not overwrite:
            raise TrainingError(f"{self.path} already holds {conflict}. {_REMEDY}, or pass --overwrite.")

    def require_usable(self, required_bytes: int) -> None:
        """Raise `TrainingError` if a run would replace a user's file or run out of disk space."""
        existing_directory, model = require_writable_directory(self.path), self.model_directory
        if model.exists() and not (model / MANIFEST_FILE).exists():
            raise TrainingError(f"{model} would be replaced, but it is not a TomoLens model. {_REMEDY}.")
        if user_files := {path.name for path in model.glob("[!.]*")} - _MODEL_FILES:
            raise TrainingError(
                f"{model} would be replaced, but it contains {min(user_files)}. Move that file."
            )
        if (job_path := self.path / JOB_FILE).exists():
            try:
                read_job(job_path)
            except TomoLensError as error:
                raise TrainingError(
                    f"{job_path} would be replaced, but no run wrote it. {_REMEDY}."
                ) from error
        required_bytes -= sum(
            path.stat().st_size for path in self._checkpoint_directory.glob("*.safetensors")
        )
        if (free_bytes := shutil.disk_usage(existing_directory).free) < required_bytes:
            raise TrainingError(
                f"The run needs {required_bytes >> 20:,} MB of disk space in {self.path}, but "
                f"{free_bytes >> 20:,} MB are free. {_REMEDY}, or free some space."
            )

    @contextmanager
    def lock_for_run(self, job: Job, overwrite: bool) -> Iterator[None]:
        """Lock the directory for one run. An existing model remains until the new one is complete."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise TrainingError(f"Another run has locked {self.path}. {_REMEDY}, or stop that run.") from None
        with lock:
            self.require_available(overwrite)
            for directory in set(_list_checkpoint_directories(self.path)) - {self._checkpoint_directory}:
                shutil.rmtree(directory)
            self._remove_temporary_files()
            job.save(self.path / JOB_FILE)
            self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
            yield
            # Renamed first: a kill during deletion must not leave a finished run in the resumable state.
            shutil.rmtree(self._checkpoint_directory.rename(self._checkpoint_directory.with_name("0" * 16)))
            with suppress(OSError):  # it contains a user's file
                self._checkpoint_directory.parent.rmdir()

    def has_checkpoint(self, task_id: str) -> bool:
        return self._get_task_path(task_id).exists()

    def ensure_checkpoint(self, task_id: str, compute_result: Callable[[Path], NamedArrays]) -> None:
        """Store `compute_result(state_path)` unless the task already has a checkpoint."""
        if not self._checkpoint_directory.is_dir():
            raise TrainingError(f"{self.path} has no checkpoint directory. All workers must share that path.")
        if not self.has_checkpoint(task_id):
            content = serialize_arrays(compute_result(state_path := self._get_task_path(task_id, "state")))
            with write_atomically(self._get_task_path(task_id)) as temporary_path:
                temporary_path.write_bytes(content)
            state_path.unlink(missing_ok=True)

    def load_checkpoint(self, task_id: str) -> NamedArrays:
        return safetensors.load(self._get_task_path(task_id).read_bytes())

    def _get_task_path(self, task_id: str, extension: str = "safetensors") -> Path:
        return self._checkpoint_directory / re.sub(r"[^\w.-]+", "_", f"{task_id}.{extension}")

    def _remove_temporary_files(self) -> None:
        """Remove the files that `write_atomically` left behind in a killed process."""
        paths = list(self._checkpoint_directory.glob(".????????-*"))
        for name in (JOB_FILE, PATIENT_HASHES_FILE, *REPORT_FILES):
            paths += self.path.glob(f".????????-{name}")
        for path in paths:
            path.unlink(missing_ok=True)


def _list_checkpoint_directories(run_path: Path) -> list[Path]:
    return list((run_path / "checkpoints").glob("[0-9a-f]" * 16))
