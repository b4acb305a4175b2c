"""A local, rotating log of unexpected exceptions.

Exception messages, file paths and local variables can hold a patient's name, so a record has only
exception types, module names, function names and line numbers.
"""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from filelock import FileLock

from tomolens.core.errors import is_expected_error
from tomolens.utils.app_directories import (
    PRIVATE_FILE_MODE,
    create_data_directory,
    get_data_directory,
    open_private,
)

MAX_LOG_BYTES = 256 * 1024
BACKUP_COUNT = 2
_LOCK_TIMEOUT_SECONDS = 2


def get_log_path() -> Path:
    return get_data_directory() / "logs" / "errors.log"


def log_unexpected_error(error: BaseException) -> None:
    """Append the traceback of `error` to the log, unless it is an expected error or a cancellation.

    Any thread or process may call it. It never raises: a log that cannot be written is skipped.
    """
    if not isinstance(error, Exception) or is_expected_error(error):
        return
    with suppress(Exception):
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        header = f"{timestamp} TomoLens {version('napari-tomolens')}, process {os.getpid()}"
        record = logging.makeLogRecord({"msg": "\n".join([header, *_format_chain(error), ""])})
        lock_path = create_data_directory("logs") / "lock"
        # The file is open only under the lock, so several processes can rotate it safely.
        with FileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS, mode=PRIVATE_FILE_MODE):
            handler = _PrivateFileHandler(get_log_path(), maxBytes=MAX_LOG_BYTES, backupCount=BACKUP_COUNT)
            try:
                handler.emit(record)
            finally:
                handler.close()


class _PrivateFileHandler(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", opener=open_private)

    def handleError(self, record: logging.LogRecord) -> None:
        """Print nothing: the default prints the active exception's message to stderr."""


def _format_chain(error: BaseException) -> Iterator[str]:
    """Yield the log lines for `error`, then for its causes and, if it is a group, its members."""
    pending = [error]
    visited: set[int] = set()
    while pending:
        current = pending.pop(0)
        if id(current) in visited:
            continue
        type_name = f"{type(current).__module__}.{type(current).__name__}"
        yield f"{'Caused by' if visited else 'Unexpected'} {type_name}"
        visited.add(id(current))
        for frame, line_number in traceback.walk_tb(current.__traceback__):
            yield f"  {frame.f_globals.get('__name__')}, line {line_number}, in {frame.f_code.co_qualname}"
        if (cause := current.__cause__ or current.__context__) is not None:
            pending.append(cause)
        if isinstance(current, BaseExceptionGroup):
            pending.extend(current.exceptions)
