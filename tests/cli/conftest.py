import csv
import io
import re
from dataclasses import dataclass

import pytest

from support.dicom_files import SMALL_SHAPE, build_tomosynthesis, write_dicom
from support.tables import write_table
from tomolens.cli.main import main
from tomolens.imaging.phantom import generate_phantom
from tomolens.models import loading


@dataclass(frozen=True)
class CommandResult:
    exit_status: int
    stdout: str
    stderr: str
    device: str | None

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.stdout)))

    @property
    def error_message(self):
        """The single error message of a failed command."""
        assert self.exit_status == 1
        (line,) = self.stderr.splitlines()
        assert line.startswith("tomolens: ")
        assert "Unexpected" not in line
        return line


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command in this process, in an empty directory, without a display."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")

    def run_command(*arguments):
        capsys.readouterr()
        exit_status = main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        device = re.search(r"^tomolens: Device: (.*)\.\n", stderr, re.MULTILINE)
        return CommandResult(
            exit_status, stdout, stderr.replace(device[0], "") if device else stderr, device and device[1]
        )

    return run_command


@pytest.fixture
def cached_model(model, monkeypatch):
    """Make commands use the bundled model that the test session has already loaded."""
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: model)
    return model


@pytest.fixture(scope="session")
def phantom():
    return generate_phantom(SMALL_SHAPE)


@pytest.fixture
def volume_path(phantom, tmp_path):
    return write_dicom(build_tomosynthesis(phantom.volume), tmp_path / "volume.dcm")


@pytest.fixture
def write_boxes(tmp_path):
    """Return a function that writes a table of (file, lesion) pairs."""

    def write_boxes_table(*annotations):
        lines = [f"{file},{box.slice},{box.x},{box.y},{box.width},{box.height}" for file, box in annotations]
        return write_table(tmp_path / "boxes.csv", "file,slice,x,y,width,height", *lines)

    return write_boxes_table
