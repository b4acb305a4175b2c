"""Normalization of patient IDs, so that different spellings and per-image IDs map to one patient."""

import re
import unicodedata

_SEPARATOR = r"[\W_]"
_TOKEN_START, _TOKEN_END = r"(?<![^\W\d_])", r"(?![^\W\d_])"
_SIDE = r"(?:left|right|lt|rt|l|r)"
_VIEW = r"(?:mlo|xccl|xccm|xcc|cc|lmo|ml|lm)"
_SIDE_AND_VIEW = rf"(?:{_SIDE}{_SEPARATOR}*{_VIEW}|{_VIEW}{_SEPARATOR}*{_SIDE})"
_LESION_WORD = r"(?:lesion|mass|roi|abnormality)"

# A number after a single token may be the patient's own, as in 2019-CC-0123 or S1-R-7, so less is removed.
_IMAGE_SUFFIX = re.compile(
    rf"{_TOKEN_START}(?:{_SIDE_AND_VIEW}(?:{_SEPARATOR}*{_LESION_WORD}?{_SEPARATOR}*\d{{1,2}})?"
    rf"|(?:left|right|{_VIEW}){_SEPARATOR}+[1-9]"
    rf"|(?:{_SIDE}|{_VIEW}){_SEPARATOR}*{_LESION_WORD}{_SEPARATOR}*\d{{1,2}})$"
)
_IMAGE_TOKEN = re.compile(rf"{_TOKEN_START}(?:{_SIDE_AND_VIEW}|{_SIDE}|{_VIEW}){_TOKEN_END}")
_STANDARD_VIEW_ID = re.compile(
    rf"(.*?){_TOKEN_START}(left|right|l|r)({_SEPARATOR}*)(?:cc|mlo){_TOKEN_END}(.*)"
)
_SIDE_PREFIX = re.compile(rf"[lr]{_SEPARATOR}*(\d+)")
# CBIS-DDSM also prefixes the abnormality type and the split, and a patient can occur under several prefixes.
_CBIS_DDSM_ID = re.compile(
    r"(?:(?:mass|calc)[-_ ](?:training|test)[-_ ])?(p_\d{5})(?:[-_ ](?:left|right).*)?"
)


def get_base_patient_id(patient_id: str) -> str:
    """Return `patient_id` in lower case, without the side, view and lesion number that name one image."""
    text = unicodedata.normalize("NFKC", patient_id).strip().casefold()
    if match := _CBIS_DDSM_ID.fullmatch(text):
        return match[1]
    if match := _SIDE_PREFIX.fullmatch(text):  # L12 and R12 are one patient, but 12 is another ID
        return f"side {match[1]}"
    suffix = _IMAGE_SUFFIX.search(text)
    has_number_before_suffix = suffix and re.search(r"\d", text[: suffix.start()])
    stem = text[: suffix.start()] if suffix and has_number_before_suffix else text
    base = _IMAGE_TOKEN.sub("_", stem)
    if base == text:
        return text
    return re.sub(rf"^{_SEPARATOR}+|{_SEPARATOR}+$|(?<={_SEPARATOR}){_SEPARATOR}+", "", base) or text


def get_patient_keys(patient_id: str) -> set[str]:
    """Return the lookup keys of `patient_id`. Two IDs that share a key belong to one patient.

    Hashes of these keys are stored with training runs, so an existing key's format must not change.
    """
    spellings = {patient_id.strip().casefold(), get_base_patient_id(patient_id)} - {""}
    return spellings | {key for spelling in spellings if (key := _get_normalized_key(spelling))}


def get_sibling_ids(patient_id: str) -> set[str]:
    """Return an ID that contains a side and a view, such as P1_LEFT_CC, for all four standard views."""
    match = _STANDARD_VIEW_ID.fullmatch(patient_id.strip().casefold())
    if not match:
        return set()
    prefix, side, separator, suffix = match.groups()
    sides = ("l", "r") if len(side) == 1 else ("left", "right")
    return {f"{prefix}{other}{separator}{view}{suffix}" for other in sides for view in ("cc", "mlo")}


def is_same_patient(first_id: str, second_id: str) -> bool:
    """Return whether the IDs differ only in case, punctuation, leading zeros, side or view."""
    return not get_patient_keys(first_id).isdisjoint(get_patient_keys(second_id))


def _get_normalized_key(patient_id: str) -> str:
    """Return a key that is unchanged when a spreadsheet drops leading zeros or appends ".0"."""
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", patient_id).casefold())
    tokens = re.findall(r"\d+|[^\W\d_]+", text)
    return f"id-{'-'.join(token.lstrip('0') for token in tokens)}" if tokens else ""
