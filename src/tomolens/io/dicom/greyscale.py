"""The greyscale transformations of a frame (DICOM PS3.3 C.11)."""

from functools import lru_cache
from typing import Literal

import numpy as np
from pydicom import Dataset, uid

from tomolens.core.greyscale import Greyscale, LookupTable, Window
from tomolens.io.dicom.header import (
    Header,
    get_code_strings,
    get_items,
    get_number,
    get_numbers,
    get_text,
    get_values,
)

_VOI_FUNCTIONS: dict[str, Literal["LINEAR", "LINEAR_EXACT", "SIGMOID"]] = {
    "LINEAR_EXACT": "LINEAR_EXACT",
    "SIGMOID": "SIGMOID",
}


def read_greyscale(header: Header, frame_index: int) -> Greyscale:
    dataset = header.dataset
    rescale = header.find_group(
        frame_index, "PixelValueTransformationSequence", "RescaleSlope", "ModalityLUTSequence"
    )
    voi = header.find_group(frame_index, "FrameVOILUTSequence", "WindowCenter", "VOILUTSequence")
    slope, intercept = get_number(rescale, "RescaleSlope", 1) or 1, get_number(rescale, "RescaleIntercept", 0)
    is_signed = bool(get_number(dataset, "PixelRepresentation", 0))
    modality_tables = _read_lookup_tables(header, rescale, "ModalityLUTSequence", is_signed=is_signed)
    voi_tables = _read_lookup_tables(
        header, voi, "VOILUTSequence", is_signed=not modality_tables and (is_signed or intercept < 0)
    )
    padding = [_convert_to_16_bits(value, is_signed) for value in _read_padding(dataset)]
    return Greyscale(
        windows=(*voi_tables, *_read_windows(voi)),
        slope=slope,
        intercept=intercept,
        modality_table=modality_tables[0] if modality_tables else None,
        padding=(min(padding), max(padding)) if padding else None,
        # The two attributes are redundant, so together they invert once.
        inverted=get_code_strings(dataset, "PhotometricInterpretation") == ["MONOCHROME1"]
        or get_code_strings(dataset, "PresentationLUTShape") == ["INVERSE"],
    )


def _read_padding(dataset: Dataset) -> tuple[float, ...]:
    value = get_numbers(dataset, "PixelPaddingValue")[:1]
    return value and value + get_numbers(dataset, "PixelPaddingRangeLimit")[:1]


def _convert_to_16_bits(value: float, is_signed: bool) -> int:
    """Reinterpret `value` as US or SS, because writers often use the wrong VR."""
    return (int(value) + 2**15) % 2**16 - 2**15 if is_signed else int(value) % 2**16


def _read_windows(voi: Dataset) -> list[Window]:
    function = _VOI_FUNCTIONS.get(get_text(voi, "VOILUTFunction").upper().replace(" ", "_"), "LINEAR")
    names = dict(enumerate(get_values(voi, "WindowCenterWidthExplanation")))
    pairs = zip(get_numbers(voi, "WindowCenter"), get_numbers(voi, "WindowWidth"), strict=False)
    return [
        Window(centre, width, function, names.get(index) or f"Window {index + 1}")
        for index, (centre, width) in enumerate(pairs)
        if width > 0
    ]


def _read_lookup_tables(
    header: Header, dataset: Dataset, keyword: str, *, is_signed: bool
) -> list[LookupTable]:
    tables = []
    for index, item in enumerate(get_items(dataset, keyword)):
        descriptor, data = get_numbers(item, "LUTDescriptor"), get_values(item, "LUTData")
        if len(descriptor) != 3 or not data:
            continue
        entry_count = int(descriptor[0]) % 2**16 or 2**16
        if not isinstance(data[0], bytes):
            entries = np.array(data)
        elif len(data[0]) <= entry_count + 1:  # entries of eight bits may be packed two to a word
            entries = np.frombuffer(data[0], np.uint8)
        else:
            entries = np.frombuffer(data[0], ">u2" if header.syntax == uid.ExplicitVRBigEndian else "<u2")
        bits = max(int(descriptor[2]), int(entries.max()).bit_length(), 1)
        max_output = 2**bits - 1 if keyword == "VOILUTSequence" else 1
        name = get_text(item, "LUTExplanation") or f"Table {index + 1}"
        scaled = (entries[:entry_count] / max_output).astype(np.float32)
        tables.append(_intern_table(_convert_to_16_bits(descriptor[1], is_signed), scaled.tobytes(), name))
    return tables


@lru_cache(maxsize=32)
def _intern_table(first_input_value: int, entries: bytes, name: str) -> LookupTable:
    """Return one object for equal tables, because `LookupTable` compares by identity."""
    return LookupTable(first_input_value, np.frombuffer(entries, np.float32), name)
