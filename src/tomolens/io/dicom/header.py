"""Reading a DICOM header without its pixels, and tolerant access to its attributes."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from tomolens.io.compressed_stream import DEFLATE_WBITS, Inflater
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot, translate_read_errors
from tomolens.io.limits import MAX_HEADER_BYTES

_FLOAT_PIXEL_TAGS = {0x7FE00008, 0x7FE00009}
_PIXEL_TAGS = {0x7FE00010, *_FLOAT_PIXEL_TAGS}
_HOLOGIC_DATA = range(0x7E011010, 0x7E011013)
_MAX_DEFLATED_HEADER_BYTES = 16 * 1024**2
_MAX_READ_COUNT = 1_000_000  # 100 per frame at MAX_FRAMES
_TAG_AND_LENGTH_BYTES = 8
_MAX_ZERO_READ_COUNT = 64

_warning_filter_lock = threading.RLock()


@contextmanager
def suppress_dicom_warnings() -> Iterator[None]:
    """Suppress warnings about harmless header defects, because they quote values such as patient names."""
    # The filters are global, so two threads must not swap them at once.
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|highdicom")
        yield


@contextmanager
def translate_header_errors(path: Path) -> Iterator[None]:
    """Wrap all access to a header, because pydicom parses each value on first access."""
    with translate_read_errors(path), suppress_dicom_warnings():
        yield


@dataclass(frozen=True)
class Header:
    """The attributes that precede Pixel Data.

    Attributes
    ----------
    dataset_offset
        The byte offset of the data set in the file.
    pixel_data_offset
        The byte offset of the Pixel Data value in the file, or in the inflated data set. None if absent.
    pixel_data_length
        The declared length of Pixel Data in bytes.
    """

    dataset: Dataset
    syntax: uid.UID
    dataset_offset: int
    pixel_data_offset: int | None
    pixel_data_length: int
    has_float_pixels: bool

    def find_group(self, frame_index: int, macro: str, *keywords: str) -> Dataset:
        """Return the first with any of `keywords`: the per-frame `macro`, the shared one, the top level."""
        # Some files have more per-frame items than frames, and some fewer.
        per_frame_groups = get_items(self.dataset, "PerFrameFunctionalGroupsSequence")[
            frame_index : frame_index + 1
        ]
        for groups in (*per_frame_groups, *get_items(self.dataset, "SharedFunctionalGroupsSequence")[:1]):
            for item in get_items(groups, macro)[:1]:
                if any(get_values(item, keyword) for keyword in keywords):
                    return item
        return self.dataset

    def get_frame_numbers(self, frame_index: int, macro: str, keyword: str) -> tuple[float, ...]:
        return get_numbers(self.find_group(frame_index, macro, keyword), keyword)


def read_header(file: FileSnapshot, last_keyword: str | None = None) -> Header:
    """Read up to Pixel Data, or only through the attribute `last_keyword`. Raises `ImageError`."""
    with translate_read_errors(file.path), file.open() as stream:
        # The first read fills the buffer outside the lock, so that a slow disk does not block other threads.
        stream.seek(132 if stream.read(132)[128:] == b"DICM" else 0)
        with suppress_dicom_warnings():
            return _parse_header(
                _BoundedReader(stream, file.size), int(_get_tag(last_keyword)) if last_keyword else math.inf
            )


def _parse_header(stream: Any, last_tag: float) -> Header:
    meta = read_dataset(stream, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    syntax = uid.UID(get_text(meta, "TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
    sop_class, dataset_offset = get_text(meta, "MediaStorageSOPClassUID"), stream.tell()
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom would inflate it whole, however large
        inflated = Inflater(dataset_offset, DEFLATE_WBITS).read(stream, _MAX_DEFLATED_HEADER_BYTES)
        stream = _BoundedReader(BytesIO(inflated), len(inflated))
    pixel_offset, pixel_length, has_float_pixels = None, 0, False

    def should_stop(tag: BaseTag, vr: str | None, length: int) -> bool:
        nonlocal pixel_offset, pixel_length, has_float_pixels
        code = int(tag)
        if code in _PIXEL_TAGS:
            pixel_offset, pixel_length, has_float_pixels = stream.tell(), length, code in _FLOAT_PIXEL_TAGS
            return True
        # Hologic's secondary captures store an entire volume in these elements, which cannot be decoded.
        return code > last_tag or (code in _HOLOGIC_DATA and is_secondary_capture(sop_class))

    is_implicit_vr, is_little_endian = syntax == uid.ImplicitVRLittleEndian, syntax != uid.ExplicitVRBigEndian
    dataset = read_dataset(stream, is_implicit_vr, is_little_endian, stop_when=should_stop)
    for code in _HOLOGIC_DATA:
        dataset.pop(code, None)
    if sop_class.startswith(get_text(dataset, "SOPClassUID")):  # the file may be truncated before its end
        dataset.SOPClassUID = sop_class
    return Header(dataset, syntax, dataset_offset, pixel_offset, pixel_length, has_float_pixels)


class _BoundedReader:
    """Limits pydicom, which would allocate any declared length and parse a run of zeros indefinitely."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.seek, self.tell, self._read, self._size = stream.seek, stream.tell, stream.read, size
        self._remaining_reads, self._remaining_bytes, self._zero_read_count = (
            _MAX_READ_COUNT,
            MAX_HEADER_BYTES,
            0,
        )

    def read(self, count: int) -> bytes:
        count = min(count, self._size)
        self._remaining_reads -= 1
        self._remaining_bytes -= count
        if self._remaining_reads < 0 or self._remaining_bytes < 0:
            raise CorruptDataError("its header is corrupt or exceeds the size limit")
        data = self._read(count)
        self._zero_read_count = (
            self._zero_read_count + 1 if count <= _TAG_AND_LENGTH_BYTES and not any(data) else 0
        )
        if self._zero_read_count > _MAX_ZERO_READ_COUNT:  # the preallocated tail of an incomplete download
            raise CorruptDataError(TRUNCATED)
        return data


def is_secondary_capture(sop_class: str) -> bool:
    return f"{sop_class}.".startswith(f"{uid.SecondaryCaptureImageStorage}.")


_get_tag = cache(Tag)


def create_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def _get_value(dataset: Dataset, keyword: str) -> Any:
    element = dataset.get(_get_tag(keyword))
    return None if element is None else element.value


def get_items(dataset: Dataset, keyword: str) -> Any:
    """Return the items of a sequence, or an empty tuple if it is absent."""
    return _get_value(dataset, keyword) or ()


def get_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return an attribute's values, or an empty list if it is absent, empty or malformed."""
    try:
        value = _get_value(dataset, keyword)
    except ValueError:
        return []
    if isinstance(value, MultiValue | list):
        return list(value)
    return [] if value is None or value in ("", b"") else [value]


def get_text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(map(str, get_values(dataset, keyword))).strip()


def get_code_strings(dataset: Dataset, keyword: str) -> list[str]:
    """Return the values of a code string, normalized to upper case."""
    return [str(value).strip().upper() for value in get_values(dataset, keyword)]


def get_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return an attribute's values if all are finite numbers, else an empty tuple."""
    try:
        numbers = tuple(map(float, get_values(dataset, keyword)))
    except (TypeError, ValueError):
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def get_number(dataset: Dataset, keyword: str, default: float) -> float:
    return (*get_numbers(dataset, keyword), default)[0]
