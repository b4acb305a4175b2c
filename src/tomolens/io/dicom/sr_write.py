"""Findings as a DICOM measurement report (TID 1500), with one planar region (TID 1410) for each."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code

from tomolens.core.errors import LesionError
from tomolens.core.finding import get_finding_kind
from tomolens.core.formatting import UNCORRECTED_NOTE
from tomolens.core.measurement import measure_axes
from tomolens.io.dicom import sr_codes as codes
from tomolens.io.dicom.header import create_dataset, suppress_dicom_warnings
from tomolens.io.dicom.references import (
    MANUFACTURER,
    ExportedFinding,
    StackFindings,
    build_reference_datasets,
    build_series_arguments,
    copy_study_attributes,
    get_frame_number,
    prepare_findings,
)
from tomolens.io.dicom.write import save_dataset
from tomolens.io.outputs import require_dicom_export_path
from tomolens.io.tables.outline_codec import encode_outline

_SERIES_NUMBER = 9001
_FORBIDDEN_CHARACTERS = re.compile(r"[\x00-\x09\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def write_report(path: Path, findings: StackFindings) -> int:
    require_dicom_export_path(path)
    exports = prepare_findings(findings)
    if len({(export.stack.info.study_uid, export.stack.info.patient_id) for export in exports}) > 1:
        raise LesionError(
            "A DICOM report covers one study, but these lesions are from several. Export each separately."
        )
    sources = {export.source for export in exports}
    images = {
        instance: image for source in sources for instance, image in build_reference_datasets(source).items()
    }
    evidence = [images[export.source.frames[export.lesion.slice][0]] for export in exports]
    device = sr.DeviceObserverIdentifyingAttributes(
        uid.generate_uid(entropy_srcs=[MANUFACTURER]), name=MANUFACTURER
    )
    groups = [
        _build_measurement_group(export, image) for export, image in zip(exports, evidence, strict=True)
    ]
    with suppress_dicom_warnings():
        content = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=sr.ObserverContext(standard.DCM.Device, device)),
            procedure_reported=codes.MAMMOGRAPHY,
            imaging_measurements=groups,
        )
        unique_images = list({image.SOPInstanceUID: image for image in evidence}.values())
        report = sr.ComprehensiveSR(unique_images, content[0], **build_series_arguments(_SERIES_NUMBER))
        report.CodingSchemeIdentificationSequence = [
            create_dataset(
                CodingSchemeDesignator=codes.LINK.scheme_designator,
                CodingSchemeName=f"{MANUFACTURER} concepts",
            )
        ]
        copy_study_attributes(report, exports[0].source)
        save_dataset(report, path)
    return len(exports)


@suppress_dicom_warnings()  # locks per group, so that header reads never wait for an entire report
def _build_measurement_group(
    export: ExportedFinding, image: Dataset
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    finding, lesion, info = export.finding, export.lesion, export.stack.info
    frame = get_frame_number(export.source, lesion.slice)
    source = sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID, [frame] if frame else None)
    site = sr.FindingSite(codes.BREAST, laterality=codes.SIDES.get(info.side or ""))
    pathology = codes.PATHOLOGIES.get(finding.label or "")
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(export.tracking_uid, export.name),
        referenced_region=sr.ImageRegion(sr.GraphicTypeValues.POLYLINE, export.polyline, source),
        geometric_purpose=codes.BOUNDED_BY,
        finding_type=codes.FINDING_TYPES.get(get_finding_kind(lesion.subtype) or "", codes.LESION),
        finding_sites=[site] if export.source.instances[0].is_breast else None,
        measurements=list(_iter_measurements(export)),
        qualitative_evaluations=[sr.QualitativeEvaluation(codes.PATHOLOGY, pathology)] if pathology else None,
    )
    spacing = export.stack.get_pixel_spacing(lesion.slice)
    texts = [
        (codes.CALIBRATION, UNCORRECTED_NOTE if spacing and spacing.uncorrected else ""),
        (codes.SUBTYPE, lesion.subtype),
        (codes.BIRADS, finding.birads),
        (codes.NOTE, finding.note),
        (codes.LINK, finding.link),
        (codes.VIEW, info.view or ""),
        (codes.VERDICT, finding.verdict),
        (codes.SCORE_NOTES, " ".join(finding.score.notes) if finding.score else ""),
        (codes.OUTLINE, encode_outline(lesion.outline) if lesion.outline else ""),
    ]
    # The template allows evaluations as text, but highdicom's argument takes only coded ones.
    for name, text in _sanitize_texts(texts):
        group[0].ContentSequence.append(sr.TextContentItem(name, text, "CONTAINS"))
    return group


def _sanitize_texts(texts: list[tuple[Code, str]]) -> list[tuple[Code, str]]:
    """A Text Value allows no control character but CR LF (PS3.3 C.17.3), and loses trailing spaces."""
    sanitized_texts, originals = [], {}
    for name, text in texts:
        sanitized = _FORBIDDEN_CHARACTERS.sub(" ", "\r\n".join(text.splitlines())).rstrip()
        sanitized_texts.append((name, sanitized))
        if sanitized != text:
            originals[name.value] = text
    sanitized_texts.append((codes.EXACT_TEXT, json.dumps(originals) if originals else ""))
    return [(name, text) for name, text in sanitized_texts if text]


def _iter_measurements(export: ExportedFinding) -> Iterator[sr.Measurement]:
    finding, lesion = export.finding, export.lesion
    if spacing := export.stack.get_pixel_spacing(lesion.slice):
        if axes := measure_axes(lesion, spacing):
            lengths_mm = [(codes.LONG_AXIS, axes.long), (codes.SHORT_AXIS, axes.short)]
        else:
            lengths_mm = [
                (codes.BOX_WIDTH_MM, lesion.width * spacing.column_mm),
                (codes.BOX_HEIGHT_MM, lesion.height * spacing.row_mm),
            ]
        method = codes.UNCORRECTED if spacing.uncorrected else None
        for name, length_mm in lengths_mm:
            yield sr.Measurement(name, float(length_mm), codes.MM, method=method)
    for field, name in codes.BOX.items():
        unit = codes.NO_UNITS if field == "slice" else codes.PIXELS
        yield sr.Measurement(name, float(getattr(lesion, field)), unit)
    if finding.detector_score is not None:
        yield sr.Measurement(codes.DETECTOR_SCORE, float(finding.detector_score), codes.NO_UNITS)
    if score := finding.score:
        algorithm = sr.AlgorithmIdentification(MANUFACTURER, score.model)
        values = score.displayed_outputs
        for field, name in codes.SCORES.items():
            if (value := values.get(field)) is not None:
                yield sr.Measurement(name, float(value), codes.NO_UNITS, algorithm_id=algorithm)
