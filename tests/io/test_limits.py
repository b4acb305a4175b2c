"""Small files that declare gigabytes are rejected, and large compressed files are read in bounded memory."""

import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager

import imagecodecs
import nibabel
import numpy as np
import openpyxl
import pytest
import tifffile
from pydicom import uid

from support.dicom_files import build_mammogram, build_tomosynthesis, generate_noise, write_dicom
from tomolens import TomoLensError, read_stack
from tomolens.io.dicom.header import create_dataset
from tomolens.workflows.rows import place_rows

pytestmark = pytest.mark.slow

HEADER = "x,y,width,height"


@contextmanager
def assert_peak_memory(max_megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_megabytes * 1024**2
    finally:
        tracemalloc.stop()


def create_dicom_writer(syntax=uid.ExplicitVRLittleEndian, old=b"", new=b"", **attributes):
    def write_file(path):
        data = write_dicom(build_tomosynthesis(generate_noise(), **attributes), path, syntax).read_bytes()
        assert old in data
        path.write_bytes(data.replace(old, new))

    return write_file


def write_zero_filled_sequence(path):
    dataset = build_mammogram(generate_noise()[0], ViewCodeSequence=[create_dataset(CodeValue="stops here")])
    dataset["ViewCodeSequence"].is_undefined_length = True
    data = write_dicom(dataset, path).read_bytes()
    path.write_bytes(data[: data.index(b"stops here")] + bytes(20 * 1024**2))


def create_nifti_writer(shape, offset=352):
    def write_file(path):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        header.set_data_offset(offset)
        path.write_bytes(gzip.compress(header.binaryblock + b"\1\0\0\0" + struct.pack("<2i", 2**31 - 16, 0)))

    return write_file


def write_oversized_png(path):
    data = bytearray(imagecodecs.png_encode(generate_noise()[0]))
    data[16:24] = struct.pack(">2L", 60000, 60000)
    data[29:33] = struct.pack(">L", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def write_oversized_tiles(path):
    tifffile.imwrite(path, generate_noise()[0], tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("TileWidth", "TileLength"):
            file.pages[0].tags[name].overwrite(60000)


SIZE, HUGE = struct.pack(">2L", 20, 24), struct.pack(">2L", 60000, 60000)
IMAGES = {
    "pixels.dcm": (create_dicom_writer(Rows=60000, Columns=60000), "80,000,000"),
    "frames.dcm": (create_dicom_writer(NumberOfFrames=2**31 - 1), "10,000"),
    "deflated.dcm": (
        create_dicom_writer(uid.DeflatedExplicitVRLittleEndian, Rows=8000, Columns=8000, NumberOfFrames=100),
        "4 GiB",
    ),
    "codestream.dcm": (create_dicom_writer(uid.JPEG2000Lossless, SIZE, HUGE), "60000"),
    "channels.dcm": (
        create_dicom_writer(uid.JPEG2000Lossless, SIZE + bytes(8) + b"\0\1", SIZE + bytes(8) + b"\x40\0"),
        "16384",
    ),
    "colour.dcm": (create_dicom_writer(uid.JPEG2000Lossless, SIZE, HUGE, SamplesPerPixel=3), "60000"),
    "length.dcm": (
        create_dicom_writer(old=b"\x08\0\x70\0LO\x08\0", new=b"\x08\0\x70\0UT\0\0\0\0\0\xf0"),
        "truncated",
    ),
    "zeros.dcm": (write_zero_filled_sequence, "truncated"),
    "size.nii.gz": (create_nifti_writer((8000, 8000, 100)), "4 GiB"),
    "offset.nii.gz": (create_nifti_writer((8, 8, 1), offset=2**40), "4 GiB"),
    "size.png": (write_oversized_png, "80,000,000"),
    "tiles.tif": (write_oversized_tiles, r"tiles\.tif"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_oversized_image_is_rejected(tmp_path, name):
    write_file, pattern = IMAGES[name]
    write_file(tmp_path / name)
    with assert_peak_memory(30), pytest.raises(TomoLensError, match=pattern):
        read_stack(tmp_path / name)[0]


def test_compressed_volume_has_random_access_in_bounded_memory(tmp_path):
    volume = np.arange(40, dtype=np.uint16)[:, None, None] + np.arange(1000, dtype=np.uint16)[:, None]
    data = nibabel.Nifti1Image(np.repeat(volume, 999, axis=2).T, np.eye(4)).to_bytes()
    members = (gzip.compress(part, 1) for part in (data[:9_000_001], data[9_000_001:]))
    (tmp_path / "a.nii.gz").write_bytes(b"".join(members))
    with assert_peak_memory(40):
        stack = read_stack(tmp_path / "a.nii.gz")
        for index in (39, 4, 0, 21):
            assert (stack[index] == volume[index]).all()


def create_workbook_writer(rows):
    def write_file(path):
        openpyxl.Workbook().save(buffer := io.BytesIO())
        with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                target.writestr(name, source.read(name).replace(b"<sheetData>", b"<sheetData>" + rows))

    return write_file


def write_oversized_workbook(path):
    openpyxl.Workbook().save(path)
    data = bytearray(path.read_bytes())
    struct.pack_into("<L", data, data.index(b"PK\1\2") + 24, 2**31)
    path.write_bytes(data)


def create_text_writer(*parts):
    return lambda path: path.write_text("".join(part * repeat_count for part, repeat_count in parts))


TABLES = {
    "rows.csv": (create_text_writer((HEADER, 1), ("\n1", 200_001)), "200,000 rows"),
    "lines.csv": (create_text_writer((HEADER, 1), ("\n", 3_000_000)), "200,000 rows"),
    "columns.csv": (create_text_writer((HEADER, 1), (",a", 1_000_000)), "500 columns"),
    "cells.csv": (create_text_writer((HEADER, 1), (",a", 400), ("\n1", 30_000)), "10,000,000 cells"),
    "unpacked.xlsx": (write_oversized_workbook, "256 MB"),
    "far.xlsx": (
        create_workbook_writer(b'<row r="999999999"><c r="A999999999"><v>1</v></c></row>'),
        "10,000,000 cells",
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_oversized_table_is_rejected(tmp_path, name):
    write_file, pattern = TABLES[name]
    write_file(tmp_path / name)
    with pytest.raises(TomoLensError, match=pattern):
        place_rows(tmp_path / name)
