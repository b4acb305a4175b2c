"""The interface that each image file format implements."""

from abc import ABC, abstractmethod
from pathlib import Path

from tomolens.core.stack import Stack


class ImageFormat(ABC):
    """A file format. `name` appears in error messages, and `suffixes` are lower case with a leading dot."""

    name: str
    suffixes: tuple[str, ...] = ()

    def matches_content(self, path: Path) -> bool:
        """Return whether `path` has this format despite its suffix. Raises `ImageError`."""
        return False

    @abstractmethod
    def open_stack(self, path: Path) -> Stack:
        """Open `path` from its header, without decoding pixels. Raises `ImageError`."""
