"""Findings as greyscale softcopy presentation states, in the viewer's display orientation."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import highdicom
import numpy as np
from highdicom import pr
from pydicom import Dataset, uid

from tomolens.core.errors import ImageError, TomoLensError
from tomolens.core.formatting import format_result
from tomolens.core.greyscale import Greyscale, Window
from tomolens.core.stack import Stack
from tomolens.io.dicom.header import (
    create_dataset,
    get_items,
    get_text,
    read_header,
    suppress_dicom_warnings,
    translate_header_errors,
)
from tomolens.io.dicom.instance import Instance
from tomolens.io.dicom.references import (
    MANUFACTURER,
    RESEARCH_USE_LABEL,
    ExportedFinding,
    StackFindings,
    build_reference_datasets,
    build_series_arguments,
    copy_study_attributes,
    get_frame_number,
    prepare_findings,
)
from tomolens.io.dicom.source import DicomSource
from tomolens.io.dicom.write import create_decimal_string, save_dataset
from tomolens.io.files import FileSnapshot

_SERIES_NUMBER = 9002
_LAYER = "LESIONS"


def write_presentation_states(
    output_directory: str | Path, findings: StackFindings, *, stacks: Sequence[Stack] | None = None
) -> list[Path]:
    """Write one state for each image with accepted findings, and remove the states that are now obsolete.

    Parameters
    ----------
    output_directory
        Created if it does not exist.
    findings
        (stack, finding) pairs. There may be none if `stacks` is given.
    stacks
        The images that the export covers, in addition to those in `findings`; by default their whole
        studies. An earlier TomoLens state of a covered image is replaced, or removed if it has no findings.
    """
    exports_by_source: dict[DicomSource, list[ExportedFinding]] = defaultdict(list)
    if stacks is None or any(not finding.candidate for _, finding in findings):
        for export in prepare_findings(findings):
            exports_by_source[export.source].append(export)
    states = {}
    for exports in exports_by_source.values():
        stack = exports[0].stack
        name = f"presentation-{stack.info.view or 'image'}-{stack.fingerprint[:12]}.dcm"
        states[Path(output_directory, name)] = _build_state(exports)
    with suppress_dicom_warnings():
        for path, state in states.items():
            save_dataset(state, path)
    covered_stacks = [*(stack for stack, _ in findings), *(stacks or ())]
    for path in sorted(Path(output_directory).glob("presentation-*.dcm")):
        if path not in states and _is_state_of(path, covered_stacks, whole_study=stacks is None):
            _remove_state(path)
    return list(states)


def _is_state_of(path: Path, stacks: Sequence[Stack], *, whole_study: bool) -> bool:
    """Whether `path` is a TomoLens presentation state of one of `stacks`, or of one of their studies."""
    with suppress(ImageError), translate_header_errors(path):  # an unreadable file is never removed
        state = read_header(FileSnapshot.from_path(path)).dataset
        kind = get_text(state, "SOPClassUID"), get_text(state, "Manufacturer")
        if kind != (uid.GrayscaleSoftcopyPresentationStateStorage, MANUFACTURER):
            return False
        study = get_text(state, "StudyInstanceUID"), get_text(state, "PatientID")
        referenced_uids = {
            get_text(image, "ReferencedSOPInstanceUID")
            for series in get_items(state, "ReferencedSeriesSequence")
            for image in get_items(series, "ReferencedImageSequence")
        }
        return any(
            whole_study or any(instance.sop_uid in referenced_uids for instance in stack.source.instances)
            for stack in stacks
            if isinstance(stack.source, DicomSource)
            and (stack.info.study_uid, stack.info.patient_id) == study
        )
    return False


def _remove_state(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise TomoLensError(f"Cannot remove the obsolete state {path.name}: {error.strerror}.") from error


def _build_state(exports: list[ExportedFinding]) -> Dataset:
    stack, source = exports[0].stack, exports[0].source
    if not source.instances[0].format.is_greyscale or stack.dtype.kind == "f" or stack.dtype.itemsize > 2:
        raise ImageError("A presentation state requires a greyscale image of at most 16 bits.")
    images = list(build_reference_datasets(source).values())
    # These may decode frames, so they come before the header lock is acquired.
    greyscales, spatial = (
        [stack.get_greyscale(index) for index in range(len(stack))],
        _build_spatial_transform(stack),
    )
    with suppress_dicom_warnings():
        layer = pr.GraphicLayer(_LAYER, order=1)
        rescale, windows, inverted = _build_greyscale_transforms(source, greyscales)
        state = pr.GrayscaleSoftcopyPresentationState(
            images,
            content_label=_LAYER,
            content_description=f"Lesion boxes. {RESEARCH_USE_LABEL}",
            graphic_layers=[layer],
            modality_lut_transformation=rescale,
            voi_lut_transformations=[pr.SoftcopyVOILUTTransformation(0.0, 1.0)],
            **build_series_arguments(_SERIES_NUMBER),
        )
        # highdicom references frames only in multi-frame SOP classes, but real files have them in others.
        state.SoftcopyVOILUTSequence = windows
        state.GraphicAnnotationSequence = [_build_annotation(export) for export in exports]
        state.PresentationLUTShape = "INVERSE" if inverted else "IDENTITY"
        state.DisplayedAreaSelectionSequence = [_build_displayed_area(stack)]
        state.update(spatial)
        state.Laterality = (stack.info.side or "").upper()
        copy_study_attributes(state, source)
    return state


def _build_references(source: DicomSource, slices: list[int]) -> list[Dataset]:
    frames: dict[Instance, list[int]] = defaultdict(list)
    for index in slices:
        frames[source.frames[index][0]] += filter(None, [get_frame_number(source, index)])
    return [
        create_dataset(
            ReferencedSOPClassUID=instance.sop_class,
            ReferencedSOPInstanceUID=instance.sop_uid,
            **({"ReferencedFrameNumber": numbers} if numbers else {}),
        )
        for instance, numbers in frames.items()
    ]


def _build_annotation(export: ExportedFinding) -> Dataset:
    """Pixel units refer to the stored frame, before rotation and flipping (PS3.3 C.10.5.1.2)."""
    finding, lesion = export.finding, export.lesion
    label_parts = [export.name, finding.birads and f"BI-RADS {finding.birads}"]
    if finding.verdict:
        label_parts.append(f"research model: {format_result(finding)}")
    tracking = {"tracking_id": export.name, "tracking_uid": export.tracking_uid}
    corner = (float(lesion.x), float(lesion.y))
    label = pr.TextObject(", ".join(filter(None, label_parts)), "PIXEL", anchor_point=corner, **tracking)  # type: ignore[arg-type]
    return create_dataset(
        ReferencedImageSequence=_build_references(export.source, [lesion.slice]),
        GraphicLayer=_LAYER,
        GraphicObjectSequence=[pr.GraphicObject("POLYLINE", export.polyline, "PIXEL", **tracking)],  # type: ignore[arg-type]
        TextObjectSequence=[label],
    )


def _build_greyscale_transforms(
    source: DicomSource, greyscales: list[Greyscale]
) -> tuple[highdicom.ModalityLUTTransformation, list[Dataset], bool]:
    """Return the rescale, each slice's first window, and the inversion, which override the image's."""
    transforms = {
        (greyscale.slope, greyscale.intercept, greyscale.modality_table, greyscale.inverted)
        for greyscale in greyscales
    }
    slope, intercept, modality_table, inverted = transforms.pop()
    uses_windows = not (transforms or modality_table) and all(
        isinstance(greyscale.windows[0], Window) for greyscale in greyscales
    )
    if not uses_windows:
        # A state has one rescale for all slices, so each slice's entire transformation becomes a table.
        slope, intercept, inverted = 1.0, 0.0, False
    slices = defaultdict(list)
    for index, greyscale in enumerate(greyscales):
        slices[greyscale].append(index)
    windows = [
        _build_window(greyscale) if uses_windows else _build_voi_table(greyscale, source)
        for greyscale in slices
    ]
    if len(windows) > 1:
        for window, indices in zip(windows, slices.values(), strict=True):
            window.ReferencedImageSequence = _build_references(source, indices)
    rescale = highdicom.ModalityLUTTransformation(
        create_decimal_string(intercept), create_decimal_string(slope), "US"
    )
    return rescale, windows, inverted


def _build_window(greyscale: Greyscale) -> Dataset:
    window = greyscale.windows[0]
    assert isinstance(window, Window)
    centre, width, function = window.centre, window.width, window.function
    if function == "LINEAR_EXACT":  # the equivalent LINEAR window, which every viewer supports
        centre, width, function = centre + 0.5, width + 1, "LINEAR"
    return create_dataset(
        WindowCenter=create_decimal_string(centre),
        WindowWidth=create_decimal_string(width),
        VOILUTFunction=function,
    )


def _build_voi_table(greyscale: Greyscale, source: DicomSource) -> Dataset:
    entry_count, signed = 2 ** source.instances[0].format.bits_stored, source.dtype.kind == "i"
    first = -entry_count // 2 if signed else 0
    rendered = greyscale.render(np.arange(first, first + entry_count).astype(source.dtype))
    table = Dataset()
    table.add_new("LUTDescriptor", "SS" if signed else "US", [entry_count % 2**16, first, 16])
    table.add_new("LUTData", "OW", np.rint(rendered * (2**16 - 1)).astype("<u2").tobytes())
    return create_dataset(VOILUTSequence=[table])


def _build_spatial_transform(stack: Stack) -> Dataset:
    """DICOM rotates clockwise and then flips horizontally."""
    orientation = stack.orientation
    if orientation.transpose:
        degrees, flip = (
            (270, orientation.flip_columns) if orientation.flip_rows else (90, not orientation.flip_columns)
        )
    else:
        degrees, flip = 180 * orientation.flip_rows, orientation.flip_rows != orientation.flip_columns
    return create_dataset(ImageRotation=degrees, ImageHorizontalFlip="Y" if flip else "N")


def _build_displayed_area(stack: Stack) -> Dataset:
    """The corners are the one-based stored pixels that are displayed at the top left and bottom right."""
    _, rows, columns = stack.orientation.get_display_shape(stack.shape)
    centres = stack.orientation.map_to_stored([(0.5, 0.5), (rows - 0.5, columns - 0.5)], stack.shape)
    top_left, bottom_right = np.ceil(centres[:, ::-1]).astype(int).tolist()
    aspect = Fraction(stack.info.pixel_aspect).limit_denominator(10_000)
    return create_dataset(
        DisplayedAreaTopLeftHandCorner=top_left,
        DisplayedAreaBottomRightHandCorner=bottom_right,
        PresentationSizeMode="SCALE TO FIT",
        PresentationPixelAspectRatio=[aspect.numerator, aspect.denominator],
    )
