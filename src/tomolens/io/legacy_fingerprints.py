"""Matching the fingerprint of an earlier encoding, for saved annotations that have no slice IDs.

Version 1 files hold only that fingerprint. It can be recomputed, which proves that the pixels are the same,
if the earlier file was uncompressed, differed only in its offset table, or was one of a series that has since
gained slices. It cannot be recomputed for a compressed file of which only a decompressed copy remains.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from weakref import WeakKeyDictionary

from pydicom import uid

from tomolens.core.errors import ImageError
from tomolens.core.frame_source import FrameSource
from tomolens.core.stack import Stack
from tomolens.io.dicom.codecs import COMPRESSED_SYNTAXES
from tomolens.io.dicom.fragments import find_frame_offsets
from tomolens.io.dicom.header import read_header
from tomolens.io.dicom.instance import Instance
from tomolens.io.dicom.source import DicomSource
from tomolens.io.files import FileSnapshot, compute_digest, translate_read_errors

_MAX_SEARCH_BYTES = 1024**3
_MAX_SUBSET_COUNT = 256
_ITEM_TAG = b"\xfe\xff\x00\xe0"
_ITEM_HEADER_BYTES = 8
_results: WeakKeyDictionary[FrameSource, dict[str, Sequence[int] | None]] = WeakKeyDictionary()


def match_legacy_fingerprint(stack: Stack, fingerprint: str, slice_count: int) -> Sequence[int] | None:
    """The index in `stack` of each of the `slice_count` slices that had `fingerprint`, or None if unproven.

    This may read and decode the whole image, once for each `fingerprint`.
    """
    results = _results.setdefault(stack.source, {})
    if fingerprint not in results:
        candidates = _hash_subsets(stack, slice_count) if slice_count < len(stack) else _hash_encodings(stack)
        match = None
        with suppress(ImageError):
            match = next((indices for digest, indices in candidates if digest == fingerprint), None)
        results[fingerprint] = match
    return results[fingerprint]


def _hash_subsets(stack: Stack, slice_count: int) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield the fingerprints of a single-frame series without the files that may have been added later."""
    if len(stack.info.files) != len(stack):
        return
    files, indices = [FileSnapshot.from_path(path) for path in stack.info.files], range(len(stack))
    with translate_read_errors(files[0].path.parent):
        by_change_time = sorted(indices, key=lambda index: files[index].path.stat().st_ctime_ns)
    subsets = [tuple(sorted(order[:slice_count])) for order in (by_change_time, indices, indices[::-1])]
    max_count = min(_MAX_SUBSET_COUNT, _MAX_SEARCH_BYTES // max(sum(file.size for file in files), 1))
    if math.comb(len(stack), slice_count) <= max_count:
        subsets += combinations(indices, slice_count)
    for subset in dict.fromkeys(subsets):
        if isinstance(stack.source, DicomSource):
            yield (
                DicomSource([stack.source.instances[index] for index in subset]).compute_fingerprint(),
                subset,
            )
        else:
            chunks = (chunk for index in subset for chunk in files[index].iter_chunks())
            yield compute_digest(repr((slice_count, *stack.shape[1:])), chunks), subset


def _hash_encodings(stack: Stack) -> Iterator[tuple[str, Sequence[int]]]:
    """The fingerprints of a DICOM stack with and without offset tables, and then uncompressed."""
    source, indices = stack.source, range(len(stack))
    if not isinstance(source, DicomSource):
        return
    syntaxes = {read_header(instance.file).syntax for instance in source.instances}
    if syntaxes <= COMPRESSED_SYNTAXES:
        for has_table in (True, False):
            parts = (
                part
                for instance in source.instances
                for part in _read_with_table(instance, has_table=has_table)
            )
            yield source.hash_pixel_data(parts), indices
    if not syntaxes <= {uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian}:
        yield (
            source.hash_pixel_data(part for instance in source.instances for part in _read_native(instance)),
            indices,
        )


def _read_with_table(instance: Instance, *, has_table: bool) -> Iterator[bytes]:
    """Yield the result of `Instance.iter_fingerprint_bytes` for a filled or empty Basic Offset Table."""
    file, frame_count = instance.file, instance.format.shape[0]
    header = read_header(file)
    is_rle = header.syntax == uid.RLELossless
    with translate_read_errors(file.path), file.open() as stream:
        frame_offsets = find_frame_offsets(
            stream, header.pixel_data_offset or 0, frame_count, is_single_fragment=is_rle
        )
        offsets = [start - frame_offsets[0] for start in frame_offsets]
        table = struct.pack(f"<{len(offsets)}L", *offsets) if has_table else b""
        if len(frame_offsets) != frame_count:
            return
        if instance.sop_uid and frame_count > 1 and not is_rle:
            edges = [*frame_offsets, file.size]
            yield repr([edge - frame_offsets[0] + _ITEM_HEADER_BYTES + len(table) for edge in edges]).encode()
            start, stop = edges[frame_count // 2 : frame_count // 2 + 2]
            yield file.read(start, stop - start)
        else:
            yield _ITEM_TAG + struct.pack("<L", len(table)) + table
            yield from file.iter_chunks(frame_offsets[0])


def _read_native(instance: Instance) -> Iterator[bytes]:
    """The value of Pixel Data in an uncompressed little-endian copy."""
    shape, dtype = instance.format.shape, instance.format.dtype
    with translate_read_errors(instance.file.path):
        for frame in range(shape[0]):
            yield instance.read_frame(frame).astype(dtype.newbyteorder("<"), copy=False).tobytes()
    yield bytes(math.prod(shape) * dtype.itemsize % 2)
