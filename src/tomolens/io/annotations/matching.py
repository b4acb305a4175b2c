"""Selection of the annotation file that belongs to a stack.

UIDs and paths only select candidates. Findings are restored on equal fingerprints or equal decoded pixels.
"""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tomolens.core.formatting import format_count
from tomolens.core.stack import Stack
from tomolens.imaging.slice_ids import find_keyed_slices
from tomolens.io.annotations import migration
from tomolens.io.annotations.files import AnnotationFileError, get_annotation_path, read_annotation_file
from tomolens.io.annotations.index import IndexKey, find_annotation_files, get_path_key
from tomolens.io.annotations.schema import SavedFinding, SavedImage
from tomolens.io.annotations.slice_mapping import add_slice_ids, hash_uid, is_same_image, map_findings


@dataclass(frozen=True)
class LocatedAnnotations:
    path: Path  # the existing annotation file, or the one to create
    saved: SavedImage | None
    findings: dict[str, SavedFinding]  # those that could be restored, in the stack's slice indices
    problem: str = ""  # a message about those that could not


def locate_annotations(stack: Stack) -> LocatedAnnotations:
    """Return the stack's annotations. Slices are decoded only if it may be a re-encoded annotated image.

    Raises `AnnotationFileError` or `OSError` if the file named by the stack's fingerprint cannot be read.
    """
    slice_files = migration.find_slice_annotations(stack)
    if slice_files:
        migration.merge_slice_annotations(slice_files, stack, _select_file(stack, slice_files).path)
    return _select_file(stack, slice_files)


def has_unrestored_findings(stack: Stack) -> bool:
    """Return whether `locate_annotations` reports a problem. An image without candidates is not read."""
    return any(saved.findings for saved in _read_candidates(stack)) and bool(
        locate_annotations(stack).problem
    )


def _select_file(stack: Stack, excluded_paths: Container[Path]) -> LocatedAnnotations:
    default_path = get_annotation_path(stack.fingerprint)
    fallback = LocatedAnnotations(default_path, read_annotation_file(default_path, stack.shape), {})
    if fallback.saved and fallback.saved.findings:
        return _restore_findings(default_path, fallback.saved, stack)
    for saved, original in migration.find_version_1_originals(stack):
        add_slice_ids(saved, original)
    unmatched_count = 0
    for saved in _read_candidates(stack, ("fingerprint", stack.fingerprint)):
        path = get_annotation_path(saved.image)
        if path in excluded_paths or (fallback.saved and not saved.findings):
            continue
        if not is_same_image(saved, stack):
            unmatched_count += len(saved.findings) if _is_replaced_by(saved, stack) else 0
        elif saved.findings:
            return _restore_findings(path, saved, stack)
        else:
            fallback = LocatedAnnotations(path, saved, {})  # it may hold a view or a spacing
    reason = "has changed, and its pixels do not match the annotated image. Open that image to restore them."
    return replace(fallback, problem=_format_problem(unmatched_count, stack, reason))


def _restore_findings(path: Path, saved: SavedImage, stack: Stack) -> LocatedAnnotations:
    findings = map_findings(saved, stack)
    reason = "lacks the annotated slice. The saved work is kept, and is restored when that slice is present."
    problem = _format_problem(len(saved.findings) - len(findings), stack, reason)
    return LocatedAnnotations(path, saved, findings, problem)


def _format_problem(count: int, stack: Stack, reason: str) -> str:
    image_name = stack.info.path.name if stack.info.path else "the image"
    return f"{format_count(count, 'saved lesion')} cannot be restored: {image_name} {reason}" if count else ""


def _read_candidates(stack: Stack, *preferred_keys: IndexKey) -> list[SavedImage]:
    image_key: IndexKey = "image", hash_uid(stack.source.get_image_key())
    paths = find_annotation_files([*preferred_keys, *_list_path_keys(stack), image_key])
    # A series is saved under the path of its first file, which may have been deleted since.
    directory_paths = find_annotation_files(("directory", str(path.parent)) for path in stack.info.files[:1])
    candidates = []
    for path in dict.fromkeys([*paths, *directory_paths]):
        with suppress(AnnotationFileError, OSError):
            saved = read_annotation_file(path)
            if saved and (path in paths or _is_series_without_first_file(saved, stack)):
                candidates.append(saved)
    return candidates


def _list_path_keys(stack: Stack) -> list[IndexKey]:
    return [get_path_key(path.absolute()) for path in (stack.info.path, *stack.info.files) if path]


def _is_series_without_first_file(saved: SavedImage, stack: Stack) -> bool:
    return bool(
        saved.path
        and saved.shape[0] > 1
        and saved.shape[1:] == stack.shape[1:]
        and saved.file_view in (None, stack.info.view)
        and any(path.parent == Path(saved.path).parent for path in stack.info.files[:1])
        and not Path(saved.path).exists()
    )


def _is_replaced_by(saved: SavedImage, stack: Stack) -> bool:
    """Return whether `stack` has the path of the saved image, or its UID while that image is missing."""
    study_key = hash_uid(stack.info.study_uid)
    if not saved.path or (saved.study_key and study_key and saved.study_key != study_key):
        return False
    slice_ids = (
        slice_id for encoding in saved.encodings.values() for slice_id in encoding.slice_ids.values()
    )
    if Path(saved.path) in (stack.info.path, *stack.info.files):
        return True
    return not Path(saved.path).exists() and (
        get_path_key(saved.path) in _list_path_keys(stack)
        or _is_series_without_first_file(saved, stack)
        or any(find_keyed_slices(stack, slice_id) for slice_id in slice_ids)
    )
