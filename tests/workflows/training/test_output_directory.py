import errno
import os

import pytest

from support.cohort import write_cohort_table
from tomolens.cli.main import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("command", [["train"], ["train", "--check"], ["evaluate"]], ids=" ".join)
@pytest.mark.parametrize("subdirectory", ["", "nested/run"])
def test_read_only_output_directory_is_reported(rows, tmp_path, capsys, monkeypatch, command, subdirectory):
    table = write_cohort_table(rows, tmp_path / "lesions.csv")
    (read_only := tmp_path / "read-only").mkdir(mode=0o500)
    if os.access(read_only, os.W_OK):  # the superuser ignores the mode, so the denial is simulated
        open_descriptor = os.open

        def deny_read_only_directory(path, *arguments, **options):
            if str(path).startswith(str(read_only)):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return open_descriptor(path, *arguments, **options)

        monkeypatch.setattr(os, "open", deny_read_only_directory)
    output_directory = read_only / subdirectory
    assert main([*command, "--boxes", str(table), "--out", str(output_directory)]) == 1
    message = capsys.readouterr().err
    assert str(output_directory) in message
    assert f"{output_directory}{os.sep}." not in message
