"""One DICOM image file: the attributes that assign it to a stack, and on-demand access to its frames."""

import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached
from pydicom import uid

from tomolens.core.errors import ImageError
from tomolens.core.greyscale import Greyscale
from tomolens.core.stack_info import ImageKind, RefusalCode, StackInfo
from tomolens.io.dicom import classification, geometry
from tomolens.io.dicom.acquisition import read_acquisition, read_collection
from tomolens.io.dicom.codecs import COMPRESSED_SYNTAXES
from tomolens.io.dicom.greyscale import read_greyscale
from tomolens.io.dicom.header import (
    Header,
    get_number,
    get_numbers,
    get_text,
    read_header,
    translate_header_errors,
)
from tomolens.io.dicom.pixels import FrameReader, PixelFormat
from tomolens.io.dicom.view_attributes import read_view
from tomolens.io.duke.headers import is_duke_dataset
from tomolens.io.files import TRUNCATED, CorruptDataError, FileSnapshot, translate_read_errors

_MODIFIER_BY_REFUSAL = {RefusalCode.CONTRAST_ENHANCED: "contrast-enhanced", RefusalCode.SPECIMEN: "specimen"}
_MAX_CACHED_READERS = 256  # enough for a single-frame series


class Instance:
    """The header is not retained, so that a worklist or batch of thousands of files uses little memory."""

    def __init__(self, file: FileSnapshot, header: Header) -> None:
        dataset = header.dataset
        self.file = file
        self.format = PixelFormat.from_header(header, file)
        self.sop_class = get_text(dataset, "SOPClassUID")
        self.sop_uid = get_text(dataset, "SOPInstanceUID")
        self.number = get_number(dataset, "InstanceNumber", 0)
        self.concatenation_uid = get_text(dataset, "ConcatenationUID")
        self.concatenation_number = get_number(dataset, "InConcatenationNumber", 0)
        is_breast = classification.detect_breast_xray(header)
        self.is_breast = bool(is_breast)
        self.plane = geometry.read_direction_cosines(header)
        self.directions = geometry.read_patient_directions(header)
        frame_count = self.format.shape[0]
        # Duke files have the same position in every frame, so the positions are not read.
        self.slice_positions = (
            () if is_duke_dataset(dataset) else geometry.read_slice_positions(header, frame_count)
        )
        self.location = (*self.slice_positions, *get_numbers(dataset, "SliceLocation"), None)[0]
        file_class = classification.classify_image(header, frame_count, is_breast)
        self.min_slice_count = file_class.min_slice_count
        self.reconstruction_kind = classification.get_reconstruction_kind(header)
        self.info = _add_classification(_read_stack_info(header, file.path, frame_count), header, file_class)
        self.stored_frame_count = self.format.count_stored_frames(header, file)
        self._greyscales: dict[int, Greyscale] = {}

    def read_frame(self, frame_index: int) -> np.ndarray:
        return _get_frame_reader(self).read_frame(frame_index)

    def get_greyscale(self, frame_index: int) -> Greyscale:
        if frame_index not in self._greyscales:
            header = _get_frame_reader(self).header
            with translate_header_errors(self.file.path):
                self._greyscales[frame_index] = read_greyscale(header, frame_index)
        return self._greyscales[frame_index]

    def iter_fingerprint_bytes(self) -> Iterator[bytes]:
        """Yield bytes that distinguish these pixels from others with this UID. Raises `ImageError`."""
        with translate_read_errors(self.file.path):
            yield from _get_frame_reader(self).iter_fingerprint_bytes(sampled=bool(self.sop_uid))


@cached(LRUCache(_MAX_CACHED_READERS), condition=threading.Condition())
def _get_frame_reader(instance: Instance) -> FrameReader:
    return FrameReader(instance.file, read_header(instance.file), instance.format)


def read_instance(path: Path) -> Instance | None:
    """Return None for a non-image object, such as a report or a DICOMDIR. Raises `ImageError`."""
    file = FileSnapshot.from_path(path)
    header = read_header(file, last_keyword="SharedFunctionalGroupsSequence")
    with translate_header_errors(path):
        # Per-frame groups are 90% of a header, and Duke's do not affect classification.
        is_complete = header.syntax in COMPRESSED_SYNTAXES and is_duke_dataset(header.dataset)
    if header.pixel_data_offset is None and not is_complete:
        header = read_header(file)
    with translate_header_errors(path):
        dataset = header.dataset
        if classification.is_hologic_private_capture(dataset):
            raise ImageError(
                f"{path.name} is Hologic's private secondary capture, whose slices are in a proprietary "
                "format: export the study as Breast Tomosynthesis objects."
            )
        if "Rows" in dataset and "BitsAllocated" in dataset:
            return Instance(file, header)
        sop_class = uid.UID(get_text(dataset, "SOPClassUID"))
        if not sop_class or "Image Storage" in sop_class.name:
            raise CorruptDataError(f"{TRUNCATED} or corrupt")
    return None


def is_breast_file(path: Path) -> bool:
    header = read_header(FileSnapshot.from_path(path))
    with translate_header_errors(path):
        is_breast = "Rows" in header.dataset and classification.detect_breast_xray(header)
        return classification.has_mammography_attributes(header.dataset) if is_breast is None else is_breast


def _read_stack_info(header: Header, path: Path, frame_count: int) -> StackInfo:
    dataset = header.dataset
    spacing, spacing_source = geometry.read_plane_spacing(header)
    row_mm, column_mm = spacing or (None, None)
    date = re.fullmatch(r"(\d{4})\D?(\d\d)\D?(\d\d)", get_text(dataset, "StudyDate"))
    return StackInfo(
        path=path,
        modality=classification.get_modality(dataset) or "DICOM",
        spacing_mm=(None, row_mm, column_mm),
        spacing_source=spacing_source,
        frame_spacings=geometry.read_frame_spacings(header, frame_count),
        burned_in_annotation={"YES": True, "NO": False}.get(get_text(dataset, "BurnedInAnnotation").upper()),
        pixel_aspect=geometry.read_pixel_aspect(header, spacing),
        synthetic=classification.is_synthetic(dataset),
        header_acquisition=read_acquisition(dataset),
        collection=read_collection(dataset),
        vendor=get_text(dataset, "Manufacturer"),
        patient_id=get_text(dataset, "PatientID"),
        patient_name=" ".join(get_text(dataset, "PatientName").replace("^", " ").split()),
        study_id=get_text(dataset, "StudyID"),
        study_uid=get_text(dataset, "StudyInstanceUID"),
        series_uid=get_text(dataset, "SeriesInstanceUID"),
        study_date="-".join(date.groups()) if date else "",
        acquisition_datetime=get_text(dataset, "AcquisitionDateTime")
        or get_text(dataset, "AcquisitionDate") + get_text(dataset, "AcquisitionTime")
        or get_text(dataset, "ContentDate") + get_text(dataset, "ContentTime"),
    )


def _add_classification(
    info: StackInfo, header: Header, file_class: classification.Classification
) -> StackInfo:
    kind = file_class.kind
    refusal_code = classification.get_refusal_code(header, kind)
    info = replace(
        info,
        kind=kind,
        is_kind_certain=file_class.is_certain,
        image_type=kind.image_type,
        refusal_code=refusal_code,
    )
    if kind is ImageKind.NON_BREAST:
        return info
    view, is_duke = read_view(header), is_duke_dataset(header.dataset)
    refusal_modifiers = [name for code, name in _MODIFIER_BY_REFUSAL.items() if code is refusal_code]
    return replace(
        info,
        side=None if is_duke else view.side,  # Duke's laterality is "L" for both breasts
        projection=view.projection,
        modifiers=(*view.modifiers, *refusal_modifiers),
        duke=is_duke,
        for_processing=classification.is_for_processing(header.dataset),
    )
