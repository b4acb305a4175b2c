"""Migration of annotations saved under another image: single files that now form a series, or an original."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from weakref import WeakKeyDictionary

from tomolens.core.errors import TomoLensError
from tomolens.core.stack import Stack
from tomolens.imaging.slice_ids import remap_lesion
from tomolens.io.annotations.files import edit_annotation_file, get_annotation_path, read_annotation_file
from tomolens.io.annotations.index import find_annotation_files, get_single_slice_key, get_version_1_key
from tomolens.io.annotations.schema import SavedBox, SavedEncoding, SavedImage
from tomolens.io.dicom.instance import read_instance
from tomolens.io.dicom.source import DicomSource
from tomolens.io.files import FileSnapshot
from tomolens.io.read import read_stack

_MAX_HEADER_COUNT = 16
_fingerprints: WeakKeyDictionary[DicomSource, list[str]] = WeakKeyDictionary()


def find_slice_annotations(stack: Stack) -> dict[Path, int]:
    """Return the annotation files of single DICOM files that are slices of `stack`, with their indices."""
    source = stack.source
    if not isinstance(source, DicomSource) or not 1 < len(source.instances) == len(stack):
        return {}
    if not (candidates := set(find_annotation_files([get_single_slice_key(stack.shape[1:])]))):
        return {}
    if source not in _fingerprints:
        _fingerprints[source] = [
            DicomSource([instance]).compute_fingerprint() for instance in source.instances
        ]
    paths = map(get_annotation_path, _fingerprints[source])
    return {path: index for index, path in enumerate(paths) if path in candidates}


def merge_slice_annotations(slice_files: dict[Path, int], stack: Stack, target_path: Path) -> None:
    """Add the findings of `slice_files` to `target_path`. The source files are renamed to `*.merged`."""
    default = SavedImage(image=target_path.stem, shape=stack.shape, path=str(stack.info.path))
    with edit_annotation_file(target_path, default) as target:
        target.encodings.setdefault(stack.fingerprint, SavedEncoding(slice_count=len(stack)))
        for path, index in slice_files.items():
            if not (saved := read_annotation_file(path, stack.shape)):
                continue
            if target is default:  # the image type, like the scores, applied to a 2-D image
                target.traits = saved.traits.model_copy(update={"image_type": None})
                target.file_view = saved.file_view
            for finding_id, finding in saved.findings.items():
                box = SavedBox.from_lesion(remap_lesion(saved.get_lesion(finding), {0: index}))
                update = {"place": box, "encoding": stack.fingerprint, "score": None}
                target.findings.setdefault(finding_id, finding.model_copy(update=update))
    for path in slice_files:
        path.replace(path.with_suffix(".merged"))


def find_version_1_originals(stack: Stack) -> Iterator[tuple[SavedImage, Stack]]:
    """Yield version 1 annotations, with their unchanged image, of which `stack` may be a copy.

    Only the headers of a few images with the same shape and view are read, those with the same name first.
    """
    if not (image_key := stack.source.get_image_key()) or not (stack_path := stack.info.path):
        return
    candidates = []
    for path in find_annotation_files(
        get_version_1_key(stack.shape, view) for view in (stack.info.view, None)
    ):
        with suppress(TomoLensError, OSError):
            if (saved := read_annotation_file(path)) and saved.path and Path(saved.path) != stack_path:
                candidates.append((Path(saved.path), saved))
    candidates.sort(key=lambda candidate: candidate[0].stem != stack_path.stem)
    for image_path, saved in candidates[:_MAX_HEADER_COUNT]:
        with suppress(TomoLensError, OSError):
            has_same_key = _read_image_key(FileSnapshot.from_path(image_path)) == image_key
            if has_same_key and (original := read_stack(image_path)).fingerprint == saved.image:
                yield saved, original


@lru_cache(1024)
def _read_image_key(file: FileSnapshot) -> str:
    return DicomSource([instance]).get_image_key() if (instance := read_instance(file.path)) else ""
