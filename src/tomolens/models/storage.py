"""Saving a model and reading its weights. The files are JSON and safetensors, which cannot run code."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from tomolens.core.errors import ModelError
from tomolens.models.card import ModelCard
from tomolens.models.directory import (
    DETECTOR_FILE,
    MANIFEST_FILE,
    PATIENT_HASHES_FILE,
    WEIGHTS_FILE,
    compute_file_checksum,
    find_model_file,
    require_size_within_limit,
)
from tomolens.models.identity import compute_identity_hash
from tomolens.models.manifest import FORMAT_VERSION, PatientHashesFile
from tomolens.utils.atomic_write import write_atomically

NamedArrays = dict[str, np.ndarray]

QUALITY_PREFIX, CISTM_PREFIX, OOD_DETECTOR_PREFIX = "quality", "cistm", "familiarity"
ADAPTERS_PREFIX = "adapters"


def get_member_prefix(backbone: str) -> str:
    return f"member:{backbone}"


def pack_arrays(components: Mapping[str, NamedArrays]) -> NamedArrays:
    return {
        f"{prefix}/{name}": array for prefix, arrays in components.items() for name, array in arrays.items()
    }


def unpack_arrays(arrays: NamedArrays, prefix: str) -> NamedArrays:
    return {
        name.removeprefix(f"{prefix}/"): array
        for name, array in arrays.items()
        if name.startswith(f"{prefix}/")
    }


def serialize_arrays(arrays: NamedArrays) -> bytes:
    # safetensors copies an array's raw buffer, which would corrupt a non-contiguous array.
    return safetensors.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise ModelError(f"{directory} already exists and is not empty. Choose a new or empty directory.")


@contextmanager
def replace_directory(directory: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary directory that replaces `directory` on success. Concurrent writers are serialized."""
    target = directory.resolve()  # preserves a symbolic link
    # Fixed names, so that the next save removes the leftovers of a killed process.
    temporary_path, backup, lock_file = (
        target.with_name(f".{target.name}.{suffix}") for suffix in ("draft", "replaced", "lock")
    )
    try:
        with FileLock(lock_file):  # creates the parent directory
            try:
                if not overwrite:
                    require_empty_directory(directory)
                shutil.rmtree(temporary_path, ignore_errors=True)
                temporary_path.mkdir()
                yield temporary_path
                _commit_directory(temporary_path, target, backup)
            finally:
                shutil.rmtree(temporary_path, ignore_errors=True)
                # filelock retries if the file that it locked was unlinked. On Windows it deletes the file.
                with suppress(OSError):
                    lock_file.unlink()
    except OSError as error:
        raise ModelError(f"The model cannot be saved in {directory}: {error.strerror or error}.") from error


def _commit_directory(temporary_path: Path, target: Path, backup: Path) -> None:
    for path in filter(Path.is_file, temporary_path.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    if target.exists():
        shutil.rmtree(backup, ignore_errors=True)
        target.rename(backup)
    try:
        temporary_path.rename(target)
    except BaseException:
        if backup.exists() and not target.exists():
            backup.rename(target)
        raise
    shutil.rmtree(backup, ignore_errors=True)


def save_model(
    directory: Path,
    card: ModelCard,
    components: Mapping[str, NamedArrays],
    detector: NamedArrays | None = None,
) -> ModelCard:
    """Write the shareable model, without `card.patients`. Returns the card with its checksums and pins.

    `detector` holds the weights of `card.detector`, and is required if and only if the card has one.
    """
    return _write_model(directory, card, pack_arrays(components), detector)


def save_model_with_detector(
    directory: Path, card: ModelCard, classifier_directory: Path, detector: NamedArrays
) -> ModelCard:
    """Write `card` with the weights `detector` and the unchanged classifier of `classifier_directory`."""
    return _write_model(directory, card, read_weights(classifier_directory, card), detector)


def _write_model(
    directory: Path, card: ModelCard, classifier: NamedArrays, detector: NamedArrays | None
) -> ModelCard:
    if (card.detector is None) != (detector is None):
        raise ValueError("card.detector and the detector's weights must be given together")
    files = {WEIGHTS_FILE: serialize_arrays(classifier)}
    changes: dict[str, object] = {"weights_checksum": hashlib.sha256(files[WEIGHTS_FILE]).hexdigest()}
    if card.detector and detector is not None:
        files[DETECTOR_FILE] = serialize_arrays(detector)
        checksum = hashlib.sha256(files[DETECTOR_FILE]).hexdigest()
        changes["detector"] = card.detector.model_copy(update={"weights_checksum": checksum})
    require_size_within_limit(sum(map(len, files.values())), "The model")
    if card.backbone_pins.keys() != set(card.public_backbones.values()):
        from tomolens.models.backends.pins import add_backbone_pins  # imports torch

        card = add_backbone_pins(card, {})
    card = card.model_copy(update=changes | {"format": FORMAT_VERSION})
    with replace_directory(directory) as temporary_path:
        for name, content in (files | {MANIFEST_FILE: card.to_json_bytes()}).items():
            (temporary_path / name).write_bytes(content)
    return card


def save_patient_hashes(run_directory: Path, card: ModelCard) -> None:
    """Write `card.patients` beside the run's model, for the owner only. `card` is `save_model`'s result."""
    content = PatientHashesFile(model_hash=compute_identity_hash(card), patients=card.patients)
    with write_atomically(run_directory / PATIENT_HASHES_FILE) as temporary_path:
        temporary_path.touch()
        temporary_path.chmod(0o600)
        temporary_path.write_text(content.model_dump_json(), encoding="utf-8")


def read_weights(directory: Path, card: ModelCard) -> NamedArrays:
    return _read_arrays(directory, WEIGHTS_FILE, card.weights_checksum)


def read_detector_weights(directory: Path, card: ModelCard) -> NamedArrays | None:
    """Return the detector's weights, or None if the model has no detector."""
    return _read_arrays(directory, DETECTOR_FILE, card.detector.weights_checksum) if card.detector else None


def _read_arrays(directory: Path, filename: str, checksum: str) -> NamedArrays:
    path = find_model_file(directory, filename)
    if not path:
        raise ModelError(f"The model at {directory} has no {filename}. Copy it again.")
    require_size_within_limit(path.stat().st_size, f"The model at {directory}")
    if compute_file_checksum(path) != checksum:
        raise ModelError(
            f"{path} is damaged or belongs to another model: its checksum differs. Copy it again."
        )
    try:
        arrays = safetensors.load_file(path)
    # The other errors come from dtypes that NumPy lacks, such as bfloat16.
    except (SafetensorError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(f"{path} is not a safetensors file written by TomoLens.") from error
    if not all(array.dtype in (np.float32, np.float64, np.int64) for array in arrays.values()):
        raise ModelError(f"{path} contains a dtype other than float32, float64 and int64.")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ModelError(f"{path} contains NaN or infinity.")
    return arrays
