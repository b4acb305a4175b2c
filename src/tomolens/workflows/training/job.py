"""A training job: the data, the settings and the output directory. This is the schema of settings.json."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tomolens.core.validation import read_json
from tomolens.models.settings import Settings
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.datasets.source import AbsolutePath, CohortSource
from tomolens.workflows.evaluation.output_directory import JOB_FILE
from tomolens.workflows.training.settings import TrainingSettings


class TrainingData(CohortSource):
    """The tables of labelled lesions, and the options that resolve their rows to images."""


class Job(Settings):
    version: Literal[1] = 1
    data: TrainingData = TrainingData()
    settings: TrainingSettings = TrainingSettings()
    out: AbsolutePath = Field(Path("run"), validate_default=False)  # JSON mode rejects a Path

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), encoding="utf-8")


def read_job(path: str | Path) -> Job:
    """Read a settings file, or the one in a run directory. Omitted fields take their defaults."""
    return read_json(Job, Path(path, JOB_FILE) if Path(path).is_dir() else Path(path))
