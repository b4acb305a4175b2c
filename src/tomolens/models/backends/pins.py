"""Finding and verifying the exact pretrained weights that a model was trained on."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tomolens.core.errors import ModelError
from tomolens.core.progress import ProgressCallback
from tomolens.models.backends import hub
from tomolens.models.backends.pretrained import (
    ALEXNET,
    download_weights,
    format_download_remedy,
    get_repository,
    list_cached_weights,
    translate_download_errors,
)
from tomolens.models.card import ModelCard
from tomolens.models.directory import compute_file_checksum, read_card, require_size_within_limit
from tomolens.models.manifest import BackbonePin


def compute_tensor_checksum(file: Path) -> str:
    """SHA-256 of the tensors' names, dtypes, shapes and values, whatever their order and the metadata."""
    digest = hashlib.sha256()
    with safe_open(file, framework="pt") as tensors:
        for name in sorted(tensors.keys()):
            header = tensors.get_slice(name)
            digest.update(json.dumps([name, header.get_dtype(), header.get_shape()]).encode())
            digest.update(tensors.get_tensor(name).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_pin(card: ModelCard, file_checksum: str) -> BackbonePin | None:
    """Return the pin in `card`, or the bundled model's pin for the same file: format 1 has no pins."""
    return card.backbone_pins.get(file_checksum) or read_card().backbone_pins.get(file_checksum)


def verify_weights(file: Path, file_checksum: str, pin: BackbonePin | None) -> bool:
    """Whether `file` has the pinned tensors or, failing that, the bytes that the model was trained on."""
    require_size_within_limit(file.stat().st_size, "A backbone")
    try:
        if pin and compute_tensor_checksum(file) == pin.tensor_checksum:
            return True
    except SafetensorError:
        pass
    return compute_file_checksum(file) == file_checksum


def build_mismatch_error(name: str, remedy: str) -> ModelError:
    return ModelError(f"The weights of {name} are not those that this model was trained on. {remedy}")


def fetch_pinned_weights(
    name: str, file_checksum: str, pin: BackbonePin | None, progress: ProgressCallback | None
) -> Path:
    """Return a verified weights file from any cached revision, or else download one."""

    def is_pinned(file: Path) -> bool:
        if pin:
            return hub.get_revision(file) == pin.revision
        return name == ALEXNET or file.resolve().name == file_checksum  # a blob is named by its SHA-256

    cached_files = sorted(list_cached_weights(name), key=is_pinned, reverse=True)
    for file in cached_files:
        if verify_weights(file, file_checksum, pin):
            return file
    if cached_files and is_pinned(cached_files[0]):
        raise build_mismatch_error(name, format_download_remedy(cached_files[0]))
    with translate_download_errors(name):
        for file in _download_candidates(name, file_checksum, pin, progress):
            if verify_weights(file, file_checksum, pin):
                return file
    raise build_mismatch_error(
        name, "No published revision matches. Run `tomolens export-model` on a machine where the model loads."
    )


def _download_candidates(
    name: str, file_checksum: str, pin: BackbonePin | None, progress: ProgressCallback | None
) -> Iterator[Path]:
    """Yield the pinned revision, `main` (all that some mirrors serve), then a match in the history."""
    if pin and pin.revision:
        with hub.suppress_http_errors():
            yield download_weights(name, pin.revision, progress)
    yield download_weights(name, None, progress)
    revision = None
    if name != ALEXNET:
        with hub.suppress_http_errors():
            revision = hub.find_revision(get_repository(name), file_checksum)
    if revision:
        yield download_weights(name, revision, progress)


def add_backbone_pins(card: ModelCard, verified_files: Mapping[str, Path]) -> ModelCard:
    """Return `card` with a pin for each pretrained backbone that is cached or in `verified_files`."""
    pins = {}
    for name, file_checksum in card.public_backbones.items():
        if pin := get_pin(card, file_checksum):
            pins[file_checksum] = pin
            continue
        cached_files = (
            file for file in list_cached_weights(name) if compute_file_checksum(file) == file_checksum
        )
        if file := verified_files.get(name) or next(cached_files, None):
            pins[file_checksum] = BackbonePin(
                revision=hub.get_revision(file), tensor_checksum=compute_tensor_checksum(file)
            )
    return card.model_copy(update={"backbone_pins": pins})
