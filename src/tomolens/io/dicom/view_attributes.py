"""The side, projection and view modifiers of a breast X-ray, from coded attributes and then free text."""

import re
from dataclasses import dataclass

from pydicom import Dataset

from tomolens.core.stack_info import Side
from tomolens.io.dicom.header import Header, get_code_strings, get_items, get_number, get_text
from tomolens.io.views import PROJECTION_CODES

_SPOT, _MAGNIFICATION, _IMPLANT_DISPLACED = "spot compression", "magnification", "implant displaced"
_SIDES: dict[str, Side] = {"L": "l", "LT": "l", "LEFT": "l", "R": "r", "RT": "r", "RIGHT": "r"}
_PROJECTION_BY_CODE = {code: name for name, codes in PROJECTION_CODES.items() for code in codes[:2]}
# DICOM PS3.16 CID 4015, in SNOMED CT and RT. Any other modifier is named by its Code Meaning.
_MODIFIER_BY_CODE = {
    **dict.fromkeys(("399055006", "R-102D7"), _SPOT),
    **dict.fromkeys(("399163009", "R-102D6"), _MAGNIFICATION),
    **dict.fromkeys(("399209000", "R-102D5"), _IMPLANT_DISPLACED),
}
_MODIFIER_PATTERNS = {
    _SPOT: re.compile(r"(?<!FOCAL )(?<![A-Z])(SPOT|SPT)"),
    _MAGNIFICATION: re.compile(r"(?<![A-Z])MAG(NIF[A-Z]*)?(?![A-Z])"),
    _IMPLANT_DISPLACED: re.compile(r"IMPLANT DISPLACED|EKLUND|(CC|MLO|ML|LM) ID\b"),
}
_MODIFIER_BY_AFFIX = {"S": _SPOT, "M": _MAGNIFICATION, "ID": _IMPLANT_DISPLACED}
# Longer names precede the names that they contain.
_PROJECTION_NAMES = {
    "XCCL": r"(CRANIO ?CAUDAL|CC) EXAGGERATED LATERALLY",
    "XCCM": r"(CRANIO ?CAUDAL|CC) EXAGGERATED MEDIALLY",
    "XCC": r"EXAGGERATED (CRANIO ?CAUDAL|CC)",
    "CC": r"CRANI(O|AL) ?CAUDAL",
    "FB": r"CAUD(O|AL) ?CRANIAL",
    "MLO": r"MEDI(O|AL) ?LATERAL OBLIQUE|OBLIQUE MEDI(O|AL) ?LATERAL",
    "LMO": r"LATER(O|AL) ?MEDIAL OBLIQUE|OBLIQUE LATER(O|AL) ?MEDIAL",
    "ML": r"MEDI(O|AL) ?LATERAL",
    "LM": r"LATER(O|AL) ?MEDIAL",
}
_PROJECTION_NAME = re.compile("|".join(f"(?P<{code}>{name})" for code, name in _PROJECTION_NAMES.items()))
# An ACR view label: side, spot or magnification prefix, projection, implant-displaced suffix, as in RMCCID.
_VIEW_LABEL = re.compile(
    rf"\b(LEFT|RIGHT|L|R)??([SM]{{0,2}}?)({'|'.join(PROJECTION_CODES).upper()})(ID)?\d?\b"
)
_PROJECTIONS_WITHOUT_HOMONYM = {"cc", "mlo", "xcc", "xccl", "xccm"}
# Fujifilm writes the view in the first of these, and Hologic, GE and Siemens in the others.
_DESCRIPTION_KEYWORDS = ("AcquisitionDeviceProcessingDescription", "SeriesDescription", "ProtocolName")
_BIOPSY_TYPES = re.compile(r"STEREO_|TOMO_SCOUT|PREFIRE|POSTFIRE|POSTBIOPSY|POSTMARKER")
_MIN_MAGNIFICATION = 1.35  # contact views are below 1.2, and magnification stands start at 1.5


@dataclass(frozen=True)
class DicomView:
    side: Side | None = None
    projection: str | None = None
    modifiers: tuple[str, ...] = ()


def get_normalized_text(dataset: Dataset, *keywords: str) -> str:
    """Return the values of `keywords` in upper case, with one space for each run of separators."""
    joined = " ".join(get_text(dataset, keyword) for keyword in keywords)
    return re.sub(r"[\W_]+", " ", joined.upper()).strip()


def read_view(header: Header) -> DicomView:
    dataset = header.dataset
    views = _read_view_attributes(dataset)
    descriptions = [_parse_description(dataset, keyword) for keyword in _DESCRIPTION_KEYWORDS]
    # CBIS-DDSM has the projection in Patient Orientation, whose standard values are not sides.
    orientation = DicomView(projection=_parse_text(get_text(dataset, "PatientOrientation")).projection)
    views += [*descriptions, orientation]
    modifiers = [*_read_modifiers(header), *(modifier for view in views for modifier in view.modifiers)]
    return DicomView(
        _read_side(header, views),
        next((view.projection for view in views if view.projection), None),
        tuple(dict.fromkeys(modifiers)),
    )


def read_explicit_projection(dataset: Dataset) -> str | None:
    """Return the projection in View Code Sequence or View Position, ignoring descriptions."""
    return next((view.projection for view in _read_view_attributes(dataset) if view.projection), None)


def _read_view_attributes(dataset: Dataset) -> list[DicomView]:
    codes = get_items(dataset, "ViewCodeSequence")
    return [
        *(
            DicomView(projection=_PROJECTION_BY_CODE.get(get_text(code, "CodeValue").upper()))
            for code in codes
        ),
        _parse_text(get_normalized_text(dataset, "ViewPosition")),
        *(_parse_text(get_normalized_text(code, "CodeMeaning")) for code in codes),
    ]


def _parse_description(dataset: Dataset, keyword: str) -> DicomView:
    """Parse free text, in which "100 CC" is a volume and a bare "ISO" or "ML" need not be a view."""
    view = _parse_text(re.sub(r"\b\d{2,} (CC|ML)\b", "", get_normalized_text(dataset, keyword)))
    if view.projection in _PROJECTIONS_WITHOUT_HOMONYM or (view.side and view.projection):
        return view
    return DicomView(modifiers=view.modifiers)


def _parse_text(normalized_text: str) -> DicomView:
    """Parse a view label. A side or projection is None if the text has several."""
    if not normalized_text:
        return DicomView()
    abbreviated = _PROJECTION_NAME.sub(lambda match: str(match.lastgroup), normalized_text)
    labels = _VIEW_LABEL.findall(abbreviated)
    tokens = [*abbreviated.split(), *(side for side, *_ in labels)]
    sides = {_SIDES[token] for token in tokens if token in _SIDES}
    projections = {projection.lower() for _, _, projection, _ in labels}
    affixes = [affix for _, prefixes, _, suffix in labels for affix in (*prefixes, suffix) if affix]
    return DicomView(
        sides.pop() if len(sides) == 1 else None,
        projections.pop() if len(projections) == 1 else None,
        (*_find_modifiers(abbreviated), *(_MODIFIER_BY_AFFIX[affix] for affix in affixes)),
    )


def _find_modifiers(normalized_text: str) -> list[str]:
    return [name for name, pattern in _MODIFIER_PATTERNS.items() if pattern.search(normalized_text)]


def _read_side(header: Header, views: list[DicomView]) -> Side | None:
    dataset = header.dataset
    lateralities = (
        *get_code_strings(header.find_group(0, "FrameAnatomySequence", "FrameLaterality"), "FrameLaterality"),
        *get_code_strings(dataset, "ImageLaterality"),
        *get_code_strings(dataset, "Laterality"),
    )
    # Converters write "U" (unpaired) when the side is unknown.
    if laterality := next((value for value in lateralities if value not in ("", "U")), None):
        return _SIDES.get(laterality)
    # Siemens writes the side in Image Type, and CBIS-DDSM in Body Part Examined.
    tokens = get_normalized_text(dataset, "ImageType", "BodyPartExamined").split()
    sides = {_SIDES[token] for token in tokens if token in ("LEFT", "RIGHT")}
    sides |= {view.side for view in views if view.side}
    return sides.pop() if len(sides) == 1 else None


def _read_modifiers(header: Header) -> list[str]:
    dataset = header.dataset
    modifiers = [
        _MODIFIER_BY_CODE.get(get_text(code, "CodeValue").upper()) or get_text(code, "CodeMeaning").lower()
        for parent in (*get_items(dataset, "ViewCodeSequence"), dataset)
        for code in get_items(parent, "ViewModifierCodeSequence")
    ]
    for parent in (dataset, *get_items(dataset, "XRay3DAcquisitionSequence")[:1]):
        modifiers += _find_modifiers(get_normalized_text(parent, "PaddleDescription"))
        if _read_magnification(parent) >= _MIN_MAGNIFICATION:
            modifiers.append(_MAGNIFICATION)
    if get_code_strings(dataset, "PartialView") == ["YES"]:
        modifiers.append("partial view")
    if any(map(_BIOPSY_TYPES.match, get_code_strings(dataset, "ImageType")[2:3])):
        modifiers.append("biopsy")
    return list(filter(None, modifiers))


def _read_magnification(dataset: Dataset) -> float:
    patient_distance = get_number(dataset, "DistanceSourceToPatient", 0)
    ratio = (
        get_number(dataset, "DistanceSourceToDetector", 0) / patient_distance if patient_distance > 0 else 1
    )
    return get_number(dataset, "EstimatedRadiographicMagnificationFactor", ratio)
