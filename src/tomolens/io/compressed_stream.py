"""Random access to a deflate or gzip stream in bounded memory."""

import copy
import threading
import zlib
from dataclasses import dataclass
from typing import BinaryIO

from cachetools import LRUCache, cached

from tomolens.io.files import CorruptDataError, FileSnapshot

DEFLATE_WBITS, GZIP_WBITS = -zlib.MAX_WBITS, 16 + zlib.MAX_WBITS
GZIP_SIGNATURE = b"\x1f\x8b"

_CHUNK_BYTES = 128 * 1024
_CHECKPOINT_INTERVAL_BYTES = 8 * 1024**2
_MAX_INDEXED_FILES = 16


class Inflater:
    """The decompressor of a stream at byte `file_offset` of a file. A deep copy resumes at its position."""

    def __init__(self, file_offset: int, wbits: int) -> None:
        self._file_offset, self._wbits = file_offset, wbits
        self._decompressor = zlib.decompressobj(wbits)

    @property
    def is_at_end(self) -> bool:
        return self._decompressor.eof

    def read(self, stream: BinaryIO, count: int) -> bytes:
        """Read the next `count` bytes, or fewer at the end of the stream."""
        parts = []
        while count:
            stream.seek(self._file_offset)
            chunk = stream.read(_CHUNK_BYTES)
            if self._decompressor.eof:
                if not chunk.startswith(GZIP_SIGNATURE):
                    break
                self._decompressor = zlib.decompressobj(self._wbits)  # gzip may come in several members
            parts.append(part := self._decompressor.decompress(chunk, count))
            if not (chunk or part):
                break
            count -= len(part)
            unread = (
                self._decompressor.unused_data
                if self._decompressor.eof
                else self._decompressor.unconsumed_tail
            )
            self._file_offset += len(chunk) - len(unread)
        return b"".join(parts)


@dataclass(frozen=True, eq=False)
class SeekableCompressedStream:
    """The first `size` decompressed bytes of the stream at `file_offset` in `file`. Thread-safe."""

    file: FileSnapshot
    file_offset: int
    wbits: int
    size: int

    def read(self, offset: int, count: int) -> bytes:
        """Read `count` bytes from `offset`, or fewer if the file is truncated."""
        checkpoints = _build_checkpoints(self)
        if not checkpoints:
            raise CorruptDataError("its data is corrupt or truncated")
        index, remainder = divmod(offset, _CHECKPOINT_INTERVAL_BYTES)
        if index >= len(checkpoints):
            return b""
        inflater = copy.deepcopy(checkpoints[index])
        with self.file.open() as stream:
            inflater.read(stream, remainder)
            return inflater.read(stream, count)


@cached(LRUCache(_MAX_INDEXED_FILES), condition=threading.Condition())
def _build_checkpoints(compressed: SeekableCompressedStream) -> list[Inflater]:
    """Decompress the stream once, verifying the gzip checksum. Return no checkpoints if it is corrupt."""
    inflater, size = Inflater(compressed.file_offset, compressed.wbits), 0
    checkpoints: list[Inflater] = []
    with compressed.file.open() as stream:
        try:
            while (
                size
                == len(checkpoints) * _CHECKPOINT_INTERVAL_BYTES
                <= compressed.size + _CHECKPOINT_INTERVAL_BYTES
            ):
                checkpoints.append(copy.deepcopy(inflater))
                size += len(inflater.read(stream, _CHECKPOINT_INTERVAL_BYTES))
        except zlib.error:
            return []
    # Data before a truncation is valid, but a zero-filled tail decompresses to spurious pixels.
    has_valid_prefix = size <= compressed.size and compressed.file.read(compressed.file.size - 1, 1) != b"\0"
    return checkpoints if inflater.is_at_end or has_valid_prefix else []
