"""The data directory is private, and its error log contains no patient data."""

import os
import stat
import sys

import pytest

from support.tables import write_noise_image
from tomolens import Lesion, TomoLensError, read_stack
from tomolens.core.errors import Cancelled
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.io import error_log
from tomolens.io.error_log import get_log_path, log_unexpected_error
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.inference.result_cache import CacheEntry, ResultCache
from tomolens.workflows.reading.autosave import Autosave
from tomolens.workflows.reading.worklist import group_into_cases, set_case_done

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_modes(directory):
    paths = (directory, *directory.rglob("*"))
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}


def log_chained_error(patient_name):
    try:
        try:
            {}[patient_name]
        except KeyError as error:
            raise ValueError(f"/images/{patient_name}.dcm") from error
    except ValueError as error:
        error.add_note(patient_name)
        log_unexpected_error(error)


@posix_only
def test_new_data_directory_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TOMOLENS_HOME", str(home := tmp_path / "home"))
    autosave = Autosave(store := FindingStore(), pytest.fail)
    stack = autosave.attach(read_stack(write_noise_image(tmp_path / "a.png")))
    store.add(stack.fingerprint, Finding(Lesion(0, 1, 2, 3, 4)))
    autosave.close()
    set_case_done(group_into_cases([stack])[0], True)
    ResultCache("batch", "model").append_entry(CacheEntry({}, "cpu"))
    log_chained_error("Doe")
    with write_atomically(home / "tables" / "viewer.csv") as temporary_path:
        temporary_path.write_text("x")
    assert {path.name for path in home.iterdir()} == {"work", "done", "batches", "logs", "tables"}
    assert get_modes(home) == {(True, 0o700), (False, 0o600)}


@posix_only
def test_existing_data_directory_becomes_private_and_other_files_keep_their_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("TOMOLENS_HOME", str(home := tmp_path / "home"))
    for name in ("tables", "done", "images"):
        (home / name).mkdir(parents=True)
        (home / name / "file").touch()
    Autosave(FindingStore(), pytest.fail).close()
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert get_modes(home / "tables") == get_modes(home / "done") == {(True, 0o700), (False, 0o600)}
    assert get_modes(home / "images") == {(True, 0o755), (False, 0o644)}


def test_log_contains_only_types_and_code_locations():
    log_chained_error("Doe^Jane")
    text = get_log_path().read_text()
    assert all(substring in text for substring in ("ValueError", "KeyError", "log_chained_error"))
    assert not any(substring in text for substring in ("Doe", "/", "\\"))


def test_expected_errors_are_not_logged():
    for error in (TomoLensError("x"), FileNotFoundError(), MemoryError(), Cancelled()):
        log_unexpected_error(error)
    assert not get_log_path().exists()


def test_log_rotates(monkeypatch):
    monkeypatch.setattr(error_log, "MAX_LOG_BYTES", 1000)
    for _ in range(30):
        log_chained_error("Doe")
    sizes = [path.stat().st_size for path in get_log_path().parent.glob("errors.log*")]
    assert len(sizes) == error_log.BACKUP_COUNT + 1
    assert max(sizes) <= 1000
