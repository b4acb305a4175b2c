"""Downloading and caching pretrained weights. A failure raises; it never falls back to random weights."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from tomolens.core.errors import ModelError
from tomolens.core.progress import DownloadStage, ProgressCallback
from tomolens.models.backends import hub
from tomolens.models.backends.vision_imports import timm, torchvision
from tomolens.models.directory import compute_file_checksum
from tomolens.utils.atomic_write import write_atomically

ALEXNET = "alexnet"  # the one backbone that timm lacks
_ALEXNET_URL = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.url


@dataclass(frozen=True)
class PretrainedWeights:
    """A safetensors file, its checksum in a manifest, and the remedy to show if the file is damaged."""

    file: Path
    checksum: str
    remedy: str


def require_known_backbone(name: str) -> None:
    if name != ALEXNET and not timm.is_model(name):
        raise ModelError(f"There is no backbone {name!r}. `timm.list_models()` lists the valid names.")


def fetch_pretrained_weights(name: str, progress: ProgressCallback | None = None) -> PretrainedWeights:
    file = fetch_weights_file(name, progress)
    return PretrainedWeights(file, compute_file_checksum(file), format_download_remedy(file))


def format_download_remedy(file: Path) -> str:
    return f"Delete {file.resolve()} to download them again."


def list_cached_weights(name: str) -> list[Path]:
    """Return the cached weights files of every revision. It makes no request."""
    if name == ALEXNET:
        return [_get_alexnet_path()] if _get_alexnet_path().exists() else []
    return hub.list_cached_files(get_repository(name))


def find_cached_weights(name: str) -> Path | None:
    """Return the weights file if it is cached. It makes no request."""
    return next(iter(list_cached_weights(name)), None)


def fetch_weights_file(name: str, progress: ProgressCallback | None = None) -> Path:
    """Return the weights file, downloading it if necessary. Without `progress`, stderr shows a bar."""
    if cached := find_cached_weights(name):
        return cached
    with translate_download_errors(name):
        return download_weights(name, None, progress)


def download_weights(name: str, revision: str | None, progress: ProgressCallback | None) -> Path:
    """Download `revision`, or `main` if it is None. It raises the clients' own errors."""
    if progress:
        progress(DownloadStage(f"Downloading {name}"), 0, 1)
    if name == ALEXNET:
        return _download_alexnet(progress)
    return hub.download_file(get_repository(name), revision, name, progress)


def get_repository(name: str) -> str:
    return _get_pretrained_config(name).hf_hub_id


@contextmanager
def translate_download_errors(name: str) -> Iterator[None]:
    """Raise `ModelError` for any failure to download the backbone `name`."""
    try:
        yield
    except ModelError:
        raise
    # The clients raise their own unrelated types for a refused, absent or cut-off download.
    except Exception as error:
        host = "download.pytorch.org" if name == ALEXNET else "huggingface.co"
        cause = type(error.__cause__ or error).__name__
        raise ModelError(
            f"The weights of {name} could not be downloaded from {host} ({cause}). They are needed once: "
            "check the network and the free disk space. To score with no network, use a directory that "
            "`tomolens export-model` made on another machine."
        ) from error


def describe_weights_source(name: str) -> str:
    """Return the URL of the weights and the licence that their publisher states."""
    if name == ALEXNET:
        return f"{_ALEXNET_URL}; torchvision is BSD-3-Clause, and states no other licence for its weights"
    config = _get_pretrained_config(name)
    return f"https://huggingface.co/{config.hf_hub_id}; licence {config.license or 'as stated there'}"


def _download_alexnet(progress: ProgressCallback | None) -> Path:
    """Convert the published pickle to safetensors, so that no model directory contains a pickle."""
    file = _get_alexnet_path()
    with write_atomically(file) as temporary_path:
        torch.hub.download_url_to_file(
            _ALEXNET_URL, str(temporary_path), file.stem.rpartition("-")[2], not progress
        )
        temporary_path.write_bytes(
            save(torch.load(io.BytesIO(temporary_path.read_bytes()), weights_only=True))
        )
    return file


def _get_pretrained_config(name: str) -> Any:
    require_known_backbone(name)
    try:
        config = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        config = None
    if not (config and config.hf_hub_id):
        raise ModelError(f"timm has no pretrained weights called {name!r}.")
    return config


def _get_alexnet_path() -> Path:
    name = _ALEXNET_URL.rpartition("/")[2]
    return Path(torch.hub.get_dir(), "checkpoints", name).with_suffix(".safetensors")
