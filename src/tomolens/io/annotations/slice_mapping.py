"""Mapping of saved findings between the slice indices of different encodings of one image."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tomolens.core.errors import ImageError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.slice_ids import find_keyed_slices, find_slice, get_slice_id, remap_lesion
from tomolens.io.annotations.files import edit_annotation_file, get_annotation_path
from tomolens.io.annotations.schema import SavedBox, SavedEncoding, SavedFinding, SavedFindings, SavedImage
from tomolens.io.files import compute_digest
from tomolens.io.legacy_fingerprints import match_legacy_fingerprint

_SAMPLE_PIXELS = 2**24  # every slice of a small image; of a full-size volume, the first, middle and last
_MIN_SAMPLE_COUNT = 3
_SEARCH_MARGIN = 2  # slices, in addition to the change in the slice count


def is_same_image(saved: SavedImage, stack: Stack) -> bool:
    return stack.fingerprint in saved.encodings or any(
        _get_index_map(saved, fingerprint, stack) or _matches_sample(encoding, stack)
        for fingerprint, encoding in saved.encodings.items()
    )


def map_findings(saved: SavedImage, stack: Stack) -> dict[str, SavedFinding]:
    """Return the findings whose slice `stack` has, in its slice indices. `stack` must be the saved image."""
    findings = {}
    for finding_id, finding in saved.findings.items():
        update: dict[str, object] = {}
        if saved.get_encoding(finding) != stack.fingerprint:
            if not (lesion := _map_lesion(saved, finding, stack)):
                continue
            update["place"] = SavedBox.from_lesion(lesion)
        # A score also depends on the neighbouring slices.
        if finding.score and (finding.score.slice_count or saved.shape[0]) != len(stack):
            update["score"] = None
        findings[finding_id] = finding.model_copy(update=update)
    return findings


def store_findings(saved: SavedImage, stack: Stack, before: SavedFindings, after: SavedFindings) -> None:
    """Apply to `saved` the edits from `before`, which is the result of `map_findings`, to `after`.

    An unmoved lesion stays in its original encoding, so its outline keeps the slices that `stack` lacks.
    """
    saved.encodings.setdefault(stack.fingerprint, SavedEncoding(slice_count=len(stack)))
    _set_uid_keys(saved, stack)
    for finding_id in before.keys() - after.keys():
        del saved.findings[finding_id]
    for finding_id, finding in after.items():
        update: dict[str, object] = {"encoding": stack.fingerprint}
        if finding_id in before and finding.place == before[finding_id].place:
            update = {
                "place": saved.findings[finding_id].place,
                "encoding": saved.findings[finding_id].encoding,
            }
        saved.findings[finding_id] = finding.model_copy(update=update)


def list_unidentified_slices(saved: SavedImage, stack: Stack) -> list[tuple[str, int, int]]:
    """Return (fingerprint, saved index, stack index) for each missing slice ID that `stack` can supply."""
    slices = []
    for fingerprint, encoding in saved.encodings.items():
        if index_map := _get_index_map(saved, fingerprint, stack):
            sample_count = max(_MIN_SAMPLE_COUNT, _SAMPLE_PIXELS // (saved.shape[1] * saved.shape[2]))
            sample = np.linspace(0, len(index_map) - 1, min(sample_count, len(index_map)))
            indices = set(sample.round().astype(int).tolist())
            for finding in saved.findings.values():
                if saved.get_encoding(finding) == fingerprint:
                    indices.update(_list_slices(saved.get_lesion(finding)))
            missing = sorted(index for index in indices - encoding.slice_ids.keys() if index < len(index_map))
            slices += [(fingerprint, index, index_map[index]) for index in missing]
    return slices


def add_slice_ids(saved: SavedImage, stack: Stack) -> None:
    """Write the slice IDs that `saved` lacks to its file. Unreadable slices are skipped."""
    slice_ids = {}
    for fingerprint, index, stack_index in list_unidentified_slices(saved, stack):
        with suppress(ImageError):
            slice_ids[fingerprint, index] = get_slice_id(stack, stack_index)
    if slice_ids:
        with edit_annotation_file(get_annotation_path(saved.image), saved) as current:
            _set_uid_keys(current, stack)
            for (fingerprint, index), slice_id in slice_ids.items():
                if fingerprint in current.encodings:
                    current.encodings[fingerprint].slice_ids[index] = slice_id


def hash_uid(uid: str) -> str:
    return uid and compute_digest(ascii(uid), ())


def _set_uid_keys(saved: SavedImage, stack: Stack) -> None:
    saved.image_key, saved.study_key = hash_uid(stack.source.get_image_key()), hash_uid(stack.info.study_uid)


def _get_index_map(saved: SavedImage, fingerprint: str, stack: Stack) -> Sequence[int] | None:
    """Return the index in `stack` of every slice of an encoding, if fingerprints alone establish it."""
    if fingerprint == stack.fingerprint:
        return range(len(stack))
    encoding = saved.encodings[fingerprint]
    if encoding.slice_ids or encoding.slice_count > len(stack) or saved.shape[1:] != stack.shape[1:]:
        return None
    return match_legacy_fingerprint(stack, fingerprint, encoding.slice_count)


def _matches_sample(encoding: SavedEncoding, stack: Stack) -> bool:
    """Return whether `stack` has the pixels of the identified slices, except for deleted slices."""
    has_same_keys = any(find_keyed_slices(stack, slice_id) for slice_id in encoding.slice_ids.values())
    allowed_mismatches, matched_indices = max(encoding.slice_count - len(stack), 0), []
    for index, slice_id in encoding.slice_ids.items():
        if (stack_index := _find_saved_slice(encoding, index, stack)) is not None:
            matched_indices.append(stack_index)
        elif not has_same_keys or find_keyed_slices(stack, slice_id):  # not explained by a deleted file
            allowed_mismatches -= 1
            if allowed_mismatches < 0:
                return False
    with suppress(ImageError):  # a constant slice proves nothing, because unrelated images can share one
        return any(stack[index].min() != stack[index].max() for index in matched_indices)
    return False


def _map_lesion(saved: SavedImage, finding: SavedFinding, stack: Stack) -> Lesion | None:
    lesion, fingerprint = saved.get_lesion(finding), saved.get_encoding(finding)
    if index_map := _get_index_map(saved, fingerprint, stack):
        return remap_lesion(lesion, dict(enumerate(index_map)))
    encoding, indices = saved.encodings[fingerprint], _list_slices(lesion)
    if (box_index := _find_saved_slice(encoding, lesion.slice, stack)) is None:
        return None
    offset = box_index - lesion.slice
    # If both ends moved by the box's offset, the slices between them need not be decoded.
    if all(_find_saved_slice(encoding, end, stack) == end + offset for end in (indices[0], indices[-1])):
        return remap_lesion(lesion, {index: index + offset for index in indices})
    new_indices = {index: _find_saved_slice(encoding, index, stack) for index in indices}
    return remap_lesion(lesion, {old: new for old, new in new_indices.items() if new is not None})


def _find_saved_slice(encoding: SavedEncoding, index: int, stack: Stack) -> int | None:
    max_offset = abs(len(stack) - encoding.slice_count) + _SEARCH_MARGIN
    slice_id = encoding.slice_ids.get(index)
    return None if slice_id is None else find_slice(stack, slice_id, index, max_offset)


def _list_slices(lesion: Lesion) -> list[int]:
    outline = lesion.outline
    outline_slices = range(outline.first_slice, outline.first_slice + len(outline.mask)) if outline else ()
    return sorted({lesion.slice, *outline_slices})
