"""Findings to and from a DICOM structured report."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.sr.coding import Code

from tomolens.core.errors import ImageError, TableError
from tomolens.core.finding import BIRADS_CATEGORIES, Finding, Pathology
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.io.dicom import sr_codes as codes
from tomolens.io.dicom.header import (
    get_items,
    get_number,
    get_numbers,
    get_text,
    get_values,
    read_header,
    translate_header_errors,
)
from tomolens.io.dicom.references import MANUFACTURER, StackFindings
from tomolens.io.dicom.source import DicomSource
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot, is_dicom
from tomolens.io.read import with_view
from tomolens.io.tables.outline_codec import decode_outline

_SR_CLASSES = "1.2.840.10008.5.1.4.1.1.88."
_FLOAT32_TOLERANCE_PX = 0.01


def write_sr(path: str | Path, findings: StackFindings) -> int:
    """Write one study's accepted findings as a TID 1500 report, and return their count."""
    from tomolens.io.dicom.sr_write import write_report  # highdicom is slow to import, and reading needs none

    return write_report(Path(path), findings)


def is_sr(path: str | Path) -> bool:
    path = Path(path)
    try:
        with translate_header_errors(path):
            if not is_dicom(path):
                return False
            header = read_header(FileSnapshot.from_path(path), last_keyword="SOPClassUID")
            return get_text(header.dataset, "SOPClassUID").startswith(_SR_CLASSES)
    except ImageError:
        return False


def read_sr(path: str | Path, stacks: Iterable[Stack]) -> list[tuple[Stack, Finding]]:
    """Return the (stack, finding) pairs of a report that `write_sr` wrote.

    Scores are left out, because they are specific to a model. A stack with an unknown side
    receives the report's view. Raises `TableError` unless every finding has its image among `stacks`.
    """
    path = Path(path)
    slices_by_frame = _index_frames(stacks)
    findings, updated_stacks = [], {}
    with translate_header_errors(path):
        report = read_header(FileSnapshot.from_path(path)).dataset
        if get_text(report, "Manufacturer") != MANUFACTURER:
            raise TableError(
                f"{path.name} is a report from another program, and only {MANUFACTURER} reports can be read."
            )
        # pydicom accepts a truncated sequence, which would silently drop lesions.
        content = report.get_item("ContentSequence")
        if isinstance(content, RawDataElement) and len(content.value or b"") < content.length:
            raise CorruptDataError(TRUNCATED)
        regions = [(group, region, _read_frame_reference(region)) for group, region in _iter_regions(report)]
    for group, region, frame in regions:
        stack, index = _select_slice(slices_by_frame.get(frame, []), path)  # must not hold the header lock
        with translate_header_errors(path):
            view = _read_text(group, codes.VIEW)
            if stack not in updated_stacks:
                updated_stacks[stack] = with_view(stack, view) if view and not stack.info.side else stack
            findings.append(
                (updated_stacks[stack], _read_finding(group, _read_lesion(group, region, index, stack)))
            )
    if not findings:
        raise TableError(f"{path.name} contains no lesions.")
    return findings


def _index_frames(stacks: Iterable[Stack]) -> dict[tuple[str, int], list[tuple[Stack, int]]]:
    """Map each (SOP Instance UID, frame number) to the slices that it may refer to."""
    slices_by_frame = defaultdict(list)
    for stack in stacks:
        if isinstance(stack.source, DicomSource):
            for index, (instance, frame) in enumerate(stack.source.frames):
                slices_by_frame[instance.sop_uid, frame + 1].append((stack, index))
    return slices_by_frame


def _read_frame_reference(region: Dataset) -> tuple[str, int]:
    reference = region.ContentSequence[0].ReferencedSOPSequence[0]
    return get_text(reference, "ReferencedSOPInstanceUID"), int(
        get_number(reference, "ReferencedFrameNumber", 1)
    )


def _select_slice(candidates: list[tuple[Stack, int]], path: Path) -> tuple[Stack, int]:
    if not candidates:
        raise TableError(f"{path.name} refers to an image that is not open. Open its entire study.")
    if len(candidates) > 1 and len({(stack.fingerprint, index) for stack, index in candidates}) > 1:
        raise TableError(
            f"{path.name} refers to a UID that several images share. Open only the annotated image."
        )
    return candidates[0]


def _iter_regions(container: Dataset) -> Iterator[tuple[Dataset, Dataset]]:
    for child in get_items(container, "ContentSequence"):
        if child.ValueType == "SCOORD":
            yield container, child
        elif child.ValueType == "CONTAINER":
            yield from _iter_regions(child)


def _has_code(dataset: Dataset, keyword: str, code: Code) -> bool:
    return any(
        (concept.get("CodeValue"), concept.get("CodingSchemeDesignator")) == code[:2]
        for concept in get_items(dataset, keyword)
    )


def _find_child(group: Dataset, name: Code) -> Dataset:
    """Return the content item with the concept `name`, or an empty data set."""
    return next(
        (child for child in group.ContentSequence if _has_code(child, "ConceptNameCodeSequence", name)),
        Dataset(),
    )


def _read_text(group: Dataset, name: Code) -> str:
    exact, plain = (
        "".join(get_values(_find_child(group, concept), "TextValue")) for concept in (codes.EXACT_TEXT, name)
    )
    return str(json.loads(exact or "{}").get(name.value, plain))


def _read_number(group: Dataset, name: Code) -> float | None:
    for measurement in get_items(_find_child(group, name), "MeasuredValueSequence"):
        return (get_numbers(measurement, "FloatingPointValue") or get_numbers(measurement, "NumericValue"))[0]
    return None


def _read_lesion(group: Dataset, region: Dataset, index: int, stack: Stack) -> Lesion:
    """The region is authoritative. The exact box and the outline are used only if they agree with it."""
    lesion = Lesion.from_points(index, np.reshape(get_numbers(region, "GraphicData"), (-1, 2))[:, ::-1])
    box = [value for name in codes.BOX.values() if (value := _read_number(group, name)) is not None]
    if len(box) == len(codes.BOX):
        exact = Lesion(index, *box[1:])  # type: ignore[arg-type]
        if np.abs(exact.corners - lesion.corners).max() < _FLOAT32_TOLERANCE_PX:
            # If the series has lost a file, the outline's slice indices are no longer valid.
            outline = _read_text(group, codes.OUTLINE) if box[0] == index else ""
            lesion = replace(exact, outline=decode_outline(outline, stack.shape) if outline else None)
    return replace(lesion, subtype=_read_text(group, codes.SUBTYPE))


def _read_finding(group: Dataset, lesion: Lesion) -> Finding:
    pathology = _find_child(group, codes.PATHOLOGY)
    labels = [
        label
        for label, code in codes.PATHOLOGIES.items()
        if _has_code(pathology, "ConceptCodeSequence", code)
    ]
    birads = _read_text(group, codes.BIRADS)
    return Finding(
        lesion,
        label=cast(Pathology, labels[0]) if labels else None,
        birads=birads if birads in BIRADS_CATEGORIES else "",
        note=_read_text(group, codes.NOTE),
        link=_read_text(group, codes.LINK),
        detector_score=_read_number(group, codes.DETECTOR_SCORE),
    )
