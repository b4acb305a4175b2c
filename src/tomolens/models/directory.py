"""Locating and verifying a model's files, and reading its manifest. This module imports no torch."""

import hashlib
import json
import os
from importlib.resources import files
from pathlib import Path

from pydantic import ValidationError

from tomolens.core.errors import ModelError
from tomolens.core.validation import format_validation_error
from tomolens.models.card import ModelCard
from tomolens.models.identity import compute_identity_hash
from tomolens.models.manifest import (
    CHECKSUM_KEY,
    FORMAT_VERSION,
    PatientHashesFile,
    compute_manifest_checksum,
)

MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
DETECTOR_FILE = "detector.safetensors"
PATIENT_HASHES_FILE = "patient-hashes.json"  # in the run directory, never in the model directory
BUNDLED = "bundled"

_MAX_WEIGHTS_BYTES = 4 * 1024**3
_MAX_MANIFEST_BYTES = 8 * 1024**2
_MAX_MANIFEST_VALUES = 250_000  # format 1 has about three hashes per patient; each invalid value costs 1 kB


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_size_within_limit(size_bytes: int, subject: str) -> None:
    if size_bytes > _MAX_WEIGHTS_BYTES:
        raise ModelError(f"{subject} exceeds the limit of {_MAX_WEIGHTS_BYTES >> 30} GB of weights.")


def find_model_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, if it exists. A link to outside the directory is rejected."""
    path = directory / name
    is_bundled = directory == resolve_model_directory()  # some installers link every file of a package
    if not (is_bundled or Path(os.path.realpath(path)).is_relative_to(directory.resolve())):
        raise ModelError(f"{path} is a link that leaves the model directory. Replace it with a copy.")
    return path if path.is_file() else None


def resolve_model_directory(directory: str | Path | None = None) -> Path:
    """Return the directory with the manifest, given a model or run directory, or None for the bundled one."""
    if directory is None or directory == BUNDLED:
        return Path(str(files("tomolens_resources"))) / "model"
    path = Path(directory).expanduser()
    for name in (MANIFEST_FILE, f"model/{MANIFEST_FILE}"):
        if manifest_path := find_model_file(path, name):
            return manifest_path.parent
    cause = f"it contains no {MANIFEST_FILE}" if path.is_dir() else "the directory does not exist"
    raise ModelError(f"There is no model at {path}: {cause}.")


def read_card(directory: str | Path | None = None) -> ModelCard:
    """Read and validate the manifest, and attach the run directory's patient hashes if there are any."""
    path = resolve_model_directory(directory) / MANIFEST_FILE
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ModelError(f"{path} exceeds the limit of {_MAX_MANIFEST_BYTES >> 20} MB.")
        text = path.read_text(encoding="utf-8-sig")
        if sum(map(text.count, ",[{")) > _MAX_MANIFEST_VALUES:
            raise ModelError(f"{path} exceeds the limit of {_MAX_MANIFEST_VALUES:,} values.")
        content = json.loads(text)
        fields = content if isinstance(content, dict) else {}
        if isinstance(version := fields.get("format"), int) and version > FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, from a newer TomoLens. Upgrade to use it.")
        stored_checksum = fields.pop(CHECKSUM_KEY, None)
        card = ModelCard.model_validate(content)
        if stored_checksum != compute_manifest_checksum(content):
            raise ModelError(f"{path} is damaged or was edited: its checksum does not match. Copy it again.")
    except ValidationError as error:
        raise ModelError(f"{path} is not a valid manifest ({format_validation_error(error)}).") from error
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read: {error}.") from error
    return card if card.patients else _attach_patients(card, path.parent)


def _attach_patients(card: ModelCard, model_directory: Path) -> ModelCard:
    """Add the hashes that the run directory has for this model. Other users may lack read permission."""
    path = model_directory.resolve().parent / PATIENT_HASHES_FILE
    try:
        stored = PatientHashesFile.model_validate_json(path.read_bytes()) if path.is_file() else None
    except (OSError, ValidationError):  # `describe_unchecked_overlap` then reports the missing hashes
        return card
    if stored is None or stored.model_hash != compute_identity_hash(card):
        return card
    return card.model_copy(update={"patients": stored.patients})
