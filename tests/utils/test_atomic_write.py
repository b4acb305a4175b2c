import errno
import sys

import pytest

from tomolens.core.errors import format_error
from tomolens.utils.atomic_write import write_atomically


def test_full_disk_keeps_old_file_and_error_names_it(tmp_path):
    def write_partial_file():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "work.csv").write_text("old")
    with pytest.raises(OSError, match="No space") as raised:
        write_partial_file()
    assert format_error(raised.value) == f"No space left on device: {path}"
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege on Windows")
def test_symlink_target_is_written(tmp_path):
    (link := tmp_path / "latest.csv").symlink_to(tmp_path / "first.csv")
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "first.csv").read_text() == "new"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_replaced_file_keeps_mode_and_temporary_file_is_private(tmp_path, mode):
    (path := tmp_path / "table.csv").touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.stat().st_mode & 0o777 == 0o600
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_read_only_file_system_error_names_output_path(tmp_path, monkeypatch):
    def raise_read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    for method in ("unlink", "write_text"):
        monkeypatch.setattr(type(tmp_path), method, raise_read_only)
    with (
        pytest.raises(OSError, match="Read-only") as raised,
        write_atomically(tmp_path / "out.csv") as temporary_path,
    ):
        temporary_path.write_text("new")
    assert raised.value.filename == str(tmp_path / "out.csv")


def test_maximum_length_name_can_be_written(tmp_path):
    with write_atomically(path := tmp_path / f"{'a' * 251}.csv") as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new"
