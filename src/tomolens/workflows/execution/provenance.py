"""Identification of the code and the inputs that determine a result."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import tomolens
from tomolens.core.errors import ImageError
from tomolens.core.stack import Stack


@cache
def get_build_id() -> str:
    """Return the version and a hash of every module, because installations from git share a version."""
    sources = sorted(path.read_text("utf-8") for path in Path(tomolens.__file__).parent.rglob("*.py"))
    return f"{version('napari-tomolens')} ({compute_digest(*sources)[:8]})"


def get_source_files(stack: Stack) -> tuple[Path, ...]:
    if not stack.info.path:
        raise ImageError("An in-memory image has no file that can be reopened. Save it to a file first.")
    return stack.info.files or (stack.info.path,)


def compute_digest(*values: object) -> str:
    """Hash `values`, each of which must be fully described by its `repr`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
