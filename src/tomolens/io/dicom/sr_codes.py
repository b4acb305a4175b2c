"""The coded concepts of the structured report. Existing reports depend on them, so none may change."""

from pydicom.sr.coding import Code


def _create_private_code(value: str, meaning: str) -> Code:
    return Code(value, "99TOMOLENS", meaning)


MAMMOGRAPHY = Code("71651007", "SCT", "Mammography")
BREAST = Code("76752008", "SCT", "Breast")
SIDES = {"l": Code("7771000", "SCT", "Left"), "r": Code("24028007", "SCT", "Right")}
LESION = Code("52988006", "SCT", "Lesion")
FINDING_TYPES = {
    "mass": Code("129788004", "SCT", "Mammographic breast mass"),
    "distortion": Code("129792006", "SCT", "Architectural distortion of breast"),
    "calcifications": Code("309587003", "SCT", "Calcification of breast"),
    "asymmetry": Code("129790003", "SCT", "Asymmetric breast tissue"),
    "lymph node": Code("443808008", "SCT", "Intramammary lymph node"),
}
BOUNDED_BY = Code("75958009", "SCT", "Bounded by")

PATHOLOGY = Code("111042", "DCM", "Pathology")
PATHOLOGIES = {"benign": Code("30807003", "SCT", "Benign"), "malignant": Code("21594007", "SCT", "Malignant")}
BIRADS = _create_private_code("BIRADS", "Reader's BI-RADS category")
NOTE = Code("121106", "DCM", "Comment")
SUBTYPE = _create_private_code("SUBTYPE", "Kind of finding as recorded")
LINK = _create_private_code("LINK", "Link between views")
VIEW = _create_private_code("VIEW", "View")
OUTLINE = _create_private_code("OUTLINE", "Outline as packed by TomoLens")
EXACT_TEXT = _create_private_code("EXACT", "Texts that DICOM would alter, as JSON by concept")
DETECTOR_SCORE = _create_private_code("DETECTOR", "Detector's score")

# The region has 32-bit coordinates, so the box is also stored at full precision.
BOX = {
    "slice": _create_private_code("SLICE", "Slice counted from 0"),
    "x": _create_private_code("X", "Box's left edge"),
    "y": _create_private_code("Y", "Box's top edge"),
    "width": _create_private_code("WIDTH", "Box's width in pixels"),
    "height": _create_private_code("HEIGHT", "Box's height in pixels"),
}
# Private concepts, because other programs take the standard Width and Height as the lesion's size.
BOX_WIDTH_MM = _create_private_code("BOXWIDTHMM", "Bounding box width")
BOX_HEIGHT_MM = _create_private_code("BOXHEIGHTMM", "Bounding box height")
LONG_AXIS = Code("103339001", "SCT", "Long axis")
SHORT_AXIS = Code("103340004", "SCT", "Short axis")
UNCORRECTED = _create_private_code("UNCORRECTED", "At the detector, not corrected for magnification")
CALIBRATION = _create_private_code("CALIBRATION", "Calibration of lengths")

# DICOM's Probability of cancer is not used, because the model is not clinically validated.
SCORES = {
    "malignancy": _create_private_code("MALIGNANCY", "Malignancy score, for research only"),
    "fusion": _create_private_code("FUSION", "Fusion ensemble's score"),
    "cistm": _create_private_code("CISTM", "CISTM's score"),
    "quality": _create_private_code("QUALITY", "Slice's quality score"),
    "lesion_probability": _create_private_code("LESION_PROB", "Probability that the box fits a lesion"),
}
VERDICT = _create_private_code("VERDICT", "Model's verdict, for research only")
SCORE_NOTES = _create_private_code("CAVEATS", "Limits of the score")

MM = Code("mm", "UCUM", "millimeter")
PIXELS = Code("{pixels}", "UCUM", "pixels")
NO_UNITS = Code("1", "UCUM", "no units")
