"""An exported row stays on its tissue when the image's slices change, or is rejected."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile
from pydicom import uid

from support import dicom_files
from support.tables import write_noise_image, write_table
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.rows import place_rows

BOX = "slice,x,y,width,height"

LESION = Lesion(3, 1, 2, 3, 4, outline=Outline(2, 2, 1, np.ones((3, 4, 3), bool)))


@pytest.fixture(params=["dicom", "png"])
def series(request, tmp_path):
    """Return the path that opens a stack of six slices, and each slice's file."""
    directory = tmp_path / "series"
    if request.param == "png":
        return directory, [
            write_noise_image(directory / f"slice{index}.png", seed=index) for index in range(6)
        ]
    return directory, dicom_files.write_series(
        dicom_files.build_slice_series(dicom_files.generate_noise((6, 24, 20))), directory
    )


def export_lesion(image_path, lesion=LESION):
    stack = read_stack(image_path)
    export_table([(stack, Finding(lesion))], path := image_path.parent / "lesions.csv")
    return path, np.array(stack[lesion.slice])


def edit_table(path, **cells):
    pd.read_csv(path, dtype=str).assign(**cells).to_csv(path, index=False)


@pytest.mark.parametrize("deleted_index", range(6))
def test_row_keeps_its_tissue_or_is_rejected_when_a_slice_is_deleted(series, deleted_index):
    directory, files = series
    path, expected_pixels = export_lesion(directory)
    files[deleted_index].unlink()
    for images in ([], [read_stack(directory)]):
        (row,) = place_rows(path, images)
        if deleted_index in (2, 3, 4):
            assert row.finding is None
        else:
            lesion = row.finding.lesion
            assert np.array_equal(row.stack[lesion.slice], expected_pixels)
            assert lesion.outline == replace(LESION.outline, first_slice=lesion.slice - 1)


@pytest.mark.parametrize(("added_index", "index_at_export"), list(itertools.product((0, 1), (0, 1, 3))))
def test_row_keeps_its_tissue_when_a_slice_is_added(series, tmp_path, added_index, index_at_export):
    directory, files = series
    withheld_file = files[added_index].rename(tmp_path / "late")
    path, expected_pixels = export_lesion(directory, Lesion(index_at_export, 1, 2, 3, 4))
    withheld_file.rename(files[added_index])
    (row,) = place_rows(path)
    assert np.array_equal(row.stack[row.finding.lesion.slice], expected_pixels)


def test_outline_without_an_inner_slice_is_rejected(series):
    directory, files = series
    path, _ = export_lesion(directory, replace(LESION, slice=2))
    files[3].unlink()
    assert place_rows(path)[0].finding is None


def test_edited_slice_is_used_only_while_the_numbering_is_unchanged(series):
    directory, files = series
    path, _ = export_lesion(directory, Lesion(3, 1, 2, 3, 4))
    edit_table(path, slice="4")
    assert place_rows(path)[0].finding.lesion.slice == 4
    files[1].unlink()
    assert place_rows(path)[0].finding is None


def test_row_survives_lossless_encoding_but_not_another_image(tmp_path):
    volume = dicom_files.generate_noise((6, 24, 20))
    dataset = dicom_files.build_tomosynthesis(volume)
    path, _ = export_lesion(image_path := dicom_files.write_dicom(dataset, tmp_path / "a.dcm"))
    dicom_files.write_dicom(
        dicom_files.update_attributes(dataset, SOPInstanceUID="1.2.9"), image_path, uid.JPEG2000Lossless
    )
    assert place_rows(path)[0].finding.lesion == LESION
    other = dicom_files.build_tomosynthesis(
        dicom_files.generate_noise((6, 24, 20), seed=1), SOPInstanceUID="1.2.8"
    )
    dicom_files.write_dicom(other, image_path)
    assert place_rows(path)[0].finding is None
    edit_table(path, slice_id="")
    assert place_rows(path)[0].finding.lesion == LESION


def test_row_follows_its_page_in_a_multi_page_file(tmp_path):
    volume = dicom_files.generate_noise((6, 24, 20))
    tifffile.imwrite(image_path := tmp_path / "a.tif", volume)
    path, _ = export_lesion(image_path)
    tifffile.imwrite(image_path, volume[1:])
    assert place_rows(path)[0].finding.lesion.slice == 2


def test_user_slice_id_column_is_preserved(tmp_path):
    write_noise_image(tmp_path / "a.png")
    (row,) = place_rows(write_table(tmp_path / "t.csv", f"file,{BOX},slice_id", "a.png,0,1,2,3,4,17"))
    assert row.finding.columns["source_slice_id"] == "17"
