"""Access to the Hugging Face hub and its local cache, by revision."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from tomolens.core.progress import ProgressCallback
from tomolens.models.directory import require_size_within_limit

_WEIGHTS_FILE = "model.safetensors"
_METADATA_TIMEOUT_S = 5
_MAX_TIMEOUT_S = 3600
_MAX_SEARCHED_COMMITS = 50

_timeout_lock = threading.Lock()


def list_cached_files(repository: str) -> list[Path]:
    """Return the cached weights of every revision of `repository`, `main` first. It makes no request."""
    main_file = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
    directory = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    files = [Path(main_file)] if isinstance(main_file, str) else []
    files += sorted(directory.glob(f"snapshots/*/{_WEIGHTS_FILE}"))
    return [file for file in dict.fromkeys(files) if file.is_file()]


def get_revision(file: Path) -> str | None:
    """Return the commit hash of a file in the hub cache, or None for any other file."""
    return file.parent.name if re.fullmatch("[0-9a-f]{40}", file.parent.name) else None


def download_file(
    repository: str, revision: str | None, name: str, progress: ProgressCallback | None
) -> Path:
    """Download the weights of the backbone `name` at `revision`, or at `main` if it is None."""

    class ProgressBar(tqdm):
        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            require_size_within_limit(total or 0, f"The backbone {name}")
            file = io.StringIO() if progress else None
            super().__init__(desc=name, total=total, initial=initial, file=file, unit="B", unit_scale=True)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if progress:
                progress(f"Downloading {name} (MB)", int(self.n) >> 20, max(int(self.total or 0) >> 20, 1))

    with _clamp_timeouts():
        file = huggingface_hub.hf_hub_download(
            repository,
            _WEIGHTS_FILE,
            revision=revision,
            force_download=True,  # otherwise the client tries an unreachable hub six times
            etag_timeout=_METADATA_TIMEOUT_S,
            tqdm_class=ProgressBar,
        )
    return Path(file)


@contextmanager
def suppress_http_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_http_error(error):
            raise


def _is_http_error(error: BaseException | None) -> bool:
    """Whether the server responded with an error status. The client wraps some of those in other errors."""
    return error is not None and (isinstance(error, HfHubHTTPError) or _is_http_error(error.__cause__))


def find_revision(repository: str, file_checksum: str) -> str | None:
    """Return the latest commit whose weights file has the SHA-256 `file_checksum` (the hub's ETag)."""
    commits = huggingface_hub.HfApi(constants.ENDPOINT).list_repo_commits(repository)
    for commit in commits[:_MAX_SEARCHED_COMMITS]:
        url = huggingface_hub.hf_hub_url(repository, _WEIGHTS_FILE, revision=commit.commit_id)
        try:
            if huggingface_hub.get_hf_file_metadata(url, timeout=_METADATA_TIMEOUT_S).etag == file_checksum:
                return commit.commit_id
        except HfHubHTTPError:  # the commit has no weights file
            continue
    return None


@contextmanager
def _clamp_timeouts() -> Iterator[None]:
    """The client prefers these environment values to its arguments, and a very large one overflows `poll`."""
    with _timeout_lock:
        timeouts = constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT
        constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = (
            min(timeout, _MAX_TIMEOUT_S) for timeout in timeouts
        )
        try:
            yield
        finally:
            constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = timeouts
