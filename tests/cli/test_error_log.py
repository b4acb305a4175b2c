"""An unexpected exception in a command is written to the error log."""

import pytest

from tomolens.cli import images
from tomolens.cli.main import main
from tomolens.io.error_log import get_log_path


def test_unexpected_exception_is_logged_and_bad_input_is_not(monkeypatch, tmp_path):
    assert main(["info", str(tmp_path / "absent.dcm")]) == 1
    assert not get_log_path().exists()
    monkeypatch.setattr(images, "describe_images", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["info", str(tmp_path)])
    assert "ZeroDivisionError" in get_log_path().read_text()
