"""Seeded mutations of generated files, and the invariants that hold when they are opened."""

import gzip
import io
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import imagecodecs
import nibabel
import nrrd
import numpy as np
import openpyxl
import tifffile
from pydicom import uid

from support.dicom_files import (
    ENCODERS,
    build_duke_dataset,
    build_mammogram,
    build_tomosynthesis,
    generate_noise,
    get_shared_groups,
    write_dicom,
)
from support.tables import write_table
from tomolens import Lesion, TomoLensError, read_stack
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.io.dicom.header import create_dataset
from tomolens.io.dicom.sr import write_sr
from tomolens.workflows.reading.image_description import describe_images, format_descriptions
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.reading.worklist import scan_worklist
from tomolens.workflows.rows import place_rows, write_rows

VOLUME = generate_noise((3, 12, 10))
_VRS = b"CS DS FD IS LO OB OW PN SQ SS UI UL UN US UT".split()
_ELEMENT = re.compile(b"(?s)....(" + b"|".join(_VRS) + b")")
_HUGE_LENGTHS = [
    b"\xff\xff\xff\x7f",
    b"\xfe\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\xff\xff",
    b"\x00\x10",
    b"\x00\x00",
]
_EDGE_CASE_NUMBERS = [
    b"0",
    b"-1",
    b"1e308",
    b"1e-308",
    b"nan",
    b"inf",
    b"99999999",
    b"9" * 400,
    b"0.5",
    b"x",
    b"",
]


def _choose(rng, choices):
    return choices[rng.integers(len(choices))]


def truncate_data(data, rng):
    return data[: rng.integers(len(data))]


def zero_tail(data, rng):
    """Simulate an incomplete download into a preallocated file."""
    return truncate_data(data, rng).ljust(len(data), b"\0")


def flip_bits(data, rng):
    changed = np.frombuffer(data, np.uint8).copy()
    changed[rng.integers(len(data), size=2)] ^= np.uint8(1) << rng.integers(8, size=2, dtype=np.uint8)
    return changed.tobytes()


def insert_huge_length(data, rng):
    """Overwrite a random even offset, which may hold a length or a count."""
    huge, offset = _choose(rng, _HUGE_LENGTHS), 2 * rng.integers(len(data) // 2)
    return data[:offset] + huge + data[offset + len(huge) :]


def replace_number(data, rng):
    """Replace a decimal number, preserving its length in a binary file."""
    match = _choose(rng, [*re.finditer(rb"[0-9][0-9.]*", data)] or [re.match(b"", data)])
    number = _choose(rng, _EDGE_CASE_NUMBERS)
    number = number[: len(match[0])].ljust(len(match[0])) if b"\0" in data else number
    return data[: match.start()] + number + data[match.end() :]


def drop_element(data, rng):
    """Remove one DICOM element, or a few bytes of another format."""
    starts = [match.start() for match in _ELEMENT.finditer(data)]
    starts = starts if len(starts) > 9 else range(0, len(data), max(2, len(data) // 50))
    index = rng.integers(len(starts) - 1)
    return data[: starts[index]] + data[starts[index + 1] :]


def replace_vr(data, rng):
    if not (offsets := [match.start(1) for match in _ELEMENT.finditer(data)]):
        return flip_bits(data, rng)
    offset = _choose(rng, offsets)
    return data[:offset] + _choose(rng, _VRS) + data[offset + 2 :]


MUTATIONS = [
    truncate_data,
    zero_tail,
    flip_bits,
    insert_huge_length,
    replace_number,
    drop_element,
    replace_vr,
]


def _mutate_gzip_content(mutate, data, rng):
    return gzip.compress(mutate(gzip.decompress(data), rng))


def _mutate_zip_member(mutate, data, rng):
    buffer, source = io.BytesIO(), zipfile.ZipFile(io.BytesIO(data))
    member_name = _choose(
        rng, [name for name in source.namelist() if re.search("sheet|Strings|styles", name)]
    )
    with zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(
                name, mutate(source.read(name), rng) if name == member_name else source.read(name)
            )
    return buffer.getvalue()


def _read_frames(path):
    """Scan, describe and display `path`, and return each readable frame."""
    scan_worklist([path])
    format_descriptions(describe_images(path))
    stack, frames = read_stack(path, "lcc"), {}
    assert stack.fingerprint
    assert 0 < stack.info.pixel_aspect < np.inf
    for index in range(min(len(stack), 4)):
        with suppress(TomoLensError):
            frames[index] = stack[index].tolist()
            assert (stack[index].shape, stack[index].dtype) == (stack.shape[1:], stack.dtype)
            assert 0 <= stack.display(index).min() <= stack.display(index).max() <= 1
    return frames


def _read_lesions(path):
    rows = place_rows(path, [path.with_name("image.dcm")], view="lcc")
    write_rows(rows, io.StringIO())
    assert all(bool(row.finding) != bool(row.problem) for row in rows)
    assert all(row.finding.lesion.clip_to_shape(VOLUME.shape) for row in rows if row.finding)
    return {row.line: (row.finding.lesion.slice, row.finding.lesion.x) for row in rows if row.finding}


@dataclass(frozen=True)
class FileType:
    """If the format `has_checksum`, no mutation may change the values that are read."""

    write: Callable
    read: Callable = _read_frames
    has_checksum: bool = False
    mutate_content: Callable | None = None


def _write_mammogram(path):
    dataset = build_mammogram(
        VOLUME[0], RescaleSlope="1.00000", RescaleIntercept="0.00000", PatientOrientation=["A", "R"],
        ImagerPixelSpacing=["0.10000", "0.10000"], EstimatedRadiographicMagnificationFactor="1.20000",
        WindowCenter="512.000", WindowWidth="512.000", WindowCenterWidthExplanation="NORMAL",
        VOILUTSequence=[create_dataset()],
    )  # fmt: skip
    dataset.VOILUTSequence[0].add_new("LUTDescriptor", "US", [8, 0, 10])
    dataset.VOILUTSequence[0].add_new("LUTData", "US", list(range(0, 1024, 128)))
    write_dicom(dataset, path)


def _write_duke_file(path):
    dataset = build_duke_dataset(VOLUME)
    for element in dataset.iterall():  # as in Duke files
        element.is_undefined_length = element.VR == "SQ"
    get_shared_groups(dataset).FrameVOILUTSequence[0].WindowWidth = "512.000"
    write_dicom(dataset, path, uid.JPEG2000Lossless, has_bot=False)


def _build_findings(path):
    lesion = Lesion(1, 2, 3, 4.5, 5, "mass", Outline(1, 3, 2, VOLUME[:2, :4, :4] > 400))
    findings = [
        Finding(lesion, label="benign", note='a "b"\n', detector_score=0.5),
        Finding(Lesion(2, 1, 1, 3, 3)),
    ]
    return [(read_stack(path.with_name("image.dcm")), finding) for finding in findings]


def _write_workbook(path):
    workbook = openpyxl.Workbook()
    for row in [
        ("slice", "x", "y", "width", "height", "label"),
        (1, 2, 3, 4.5, 5, "M"),
        (2, 1, 1, 3, 3, "B"),
    ]:
        workbook.active.append(row)
    workbook.save(path)


def _write_duke_table(path):
    key = "ID-0042,1,lcc"
    header = "PatientID,StudyUID,View,X,Width,Y,Height,Z,Depth,Score,VolumeSlices"
    write_table(path, header, f"{key},2,4,3,5,0,2,0.5,3", f"{key},1,3,1,3,1,2,0.25,3")


_SYNTAXES = [*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS]
FILE_TYPES = {
    **{
        f"{syntax.keyword}.dcm": FileType(partial(write_dicom, build_tomosynthesis(VOLUME), syntax=syntax))
        for syntax in _SYNTAXES
    },
    "mammogram.dcm": FileType(_write_mammogram),
    "duke.dcm": FileType(_write_duke_file),
    "a.png": FileType(lambda path: path.write_bytes(imagecodecs.png_encode(VOLUME[0])), has_checksum=True),
    "a.jpg": FileType(lambda path: path.write_bytes(imagecodecs.jpeg8_encode(VOLUME[0].astype("u1")))),
    "a.tif": FileType(
        lambda path: tifffile.imwrite(path, VOLUME, photometric="minisblack", compression="zlib")
    ),
    "tiled.tif": FileType(lambda path: tifffile.imwrite(path, VOLUME[0], tile=(16, 16))),
    "a.nii": FileType(lambda path: nibabel.save(nibabel.Nifti1Image(VOLUME.T, np.eye(4)), path)),
    "a.nii.gz": FileType(
        lambda path: nibabel.save(nibabel.Nifti1Image(VOLUME.T, np.eye(4)), path),
        _read_frames,
        True,
        _mutate_gzip_content,
    ),
    "a.nrrd": FileType(lambda path: nrrd.write(str(path), VOLUME.T, {"spacings": [0.1, 0.1, 1]})),
    "report.dcm": FileType(lambda path: write_sr(path, _build_findings(path)), _read_lesions),
    "a.csv": FileType(lambda path: export_table(_build_findings(path), path), _read_lesions),
    "duke.csv": FileType(_write_duke_table, _read_lesions),
    "a.xlsx": FileType(_write_workbook, _read_lesions, True, _mutate_zip_member),
}


def iter_mutation_results(directory, name, seeds):
    """Yield each seed with the result or the error message. Fails on any other error or a wrong result."""
    file_type, path = FILE_TYPES[name], directory / name
    write_dicom(build_tomosynthesis(VOLUME + np.arange(9, -1, -1, dtype="u2") * 900), directory / "image.dcm")
    file_type.write(path)
    original, expected = path.read_bytes(), file_type.read(path)
    assert expected
    for seed in seeds:
        rng, mutate = np.random.default_rng(seed), MUTATIONS[seed % len(MUTATIONS)]
        is_content_mutation = file_type.mutate_content and seed % 2
        path.unlink()
        path.write_bytes(
            file_type.mutate_content(mutate, original, rng) if is_content_mutation else mutate(original, rng)
        )
        try:
            actual = file_type.read(path)
        except TomoLensError as error:
            yield seed, str(error)
            continue
        is_detectable = mutate is truncate_data or (
            mutate is zero_tail and name.startswith(("JPEG", "HTJ2K", "duke"))
        )
        if is_detectable or (file_type.has_checksum and not is_content_mutation):
            assert actual.items() <= expected.items(), f"seed {seed} is misread"
        yield seed, actual
