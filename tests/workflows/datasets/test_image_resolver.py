"""Resolution of a row to its image, which is never that of another patient or study."""

import re

import pytest

from support import dicom_files
from support.tables import write_noise_image, write_table
from tomolens import read_stack
from tomolens.core.errors import ImageError
from tomolens.workflows.rows import place_rows, problem_lines

BOX = "slice,x,y,width,height"


def test_moved_files_are_found_by_path_suffix(tmp_path):
    moved = [write_noise_image(tmp_path / "new" / patient / "cc.png") for patient in "ab"]
    lines = [rf"C:\old\{patient}\cc.png,0,1,2,3,4" for patient in "BAC"]
    rows = place_rows(write_table(tmp_path / "t.csv", f"file,{BOX}", *lines), [tmp_path / "new"])
    assert [row.stack and row.stack.info.path for row in rows] == [moved[1], moved[0], None]
    single_image_rows = place_rows(tmp_path / "t.csv", [stack := read_stack(moved[0])])
    assert [row.stack for row in single_image_rows] == [None, stack, None]


def test_dicom_file_is_never_matched_by_its_name_alone(tmp_path):
    dataset = dicom_files.build_mammogram(dicom_files.generate_noise()[0])
    image_path = dicom_files.write_dicom(dataset, tmp_path / "series" / "1-1.dcm")
    path = write_table(tmp_path / "t.csv", f"file,{BOX}", "/gone/other series/1-1.dcm,0,1,2,3,4")
    assert place_rows(path, [image_path])[0].absent


def test_rows_without_a_file_match_by_patient_and_view(tmp_path):
    study = dicom_files.write_four_view_study(tmp_path / "study")
    lines = ["ID-0042,L-CC,0,1,2,3,4", "ID-0042,rmlo,0,1,2,3,4", "ID-0042,CC,0,1,2,3,4", "ID-7,lcc,0,1,2,3,4"]
    path = write_table(tmp_path / "t.csv", f"patient_id,view,{BOX}", *lines)
    rows = place_rows(path, [tmp_path / "study"])
    assert [row.stack and row.stack.info.view for row in rows] == ["lcc", "rmlo", None, None]
    assert "2 images" in rows[2].problem
    assert [bool(row.finding) for row in place_rows(path, [study["rmlo"].path])] == [
        False,
        True,
        False,
        False,
    ]
    box_only = write_table(tmp_path / "box_only.csv", BOX, "0,1,2,3,4", ",1,2,3,4")
    resolved, without_slice = place_rows(box_only, [study["lcc"].path])
    assert (resolved.patient_id, without_slice.finding) == ("ID-0042", None)
    assert re.search("slice.* 5", without_slice.problem)
    directory_table = write_table(
        tmp_path / "directory.csv", f"file,view,{BOX}", "study,rcc,0,1,2,3,4", "study,lcc,0,1,2,3,4"
    )
    assert [row.stack.info.path for row in place_rows(directory_table)] == [
        study["rcc"].path,
        study["lcc"].path,
    ]


def test_row_that_names_one_file_of_a_series_is_on_that_slice(tmp_path):
    files = dicom_files.write_series(dicom_files.build_slice_series(dicom_files.generate_noise()), tmp_path)
    lines = [
        f"{files[file_index].name},{cell},1,2,3,4" for file_index, cell in [(2, ""), (2, 0), (0, 3), (2, 1)]
    ]
    rows = place_rows(write_table(tmp_path / "t.csv", f"file,{BOX}", *lines))
    assert [row.finding and row.finding.lesion.slice for row in rows] == [2, 2, 3, None]
    assert len({row.stack for row in rows}) == 1


def test_metadata_of_all_rows_is_merged_and_conflicts_are_rejected(tmp_path):
    write_noise_image(tmp_path / "a.png")
    lines = [f"a.png,{metadata},0,1,2,3,4" for metadata in (",", "lcc,2", "rcc,", ",-1")]
    rows = place_rows(
        write_table(tmp_path / "t.csv", f"file,view,pixel_aspect,{BOX}", *lines), image_type="dbt"
    )
    info = rows[0].stack.info
    assert (info.view, info.pixel_aspect, info.image_type) == ("lcc", 2, "dbt")
    conflict, negative = problem_lines(rows)
    assert re.search("4: .*view.*lcc.*rcc", conflict)
    assert re.search("5: .*pixel_aspect.*-1", negative)


@pytest.mark.parametrize(
    ("patient_id", "study_id", "is_resolved"),
    [
        ("ID-0042", "", True),
        ("id 42", "S1", True),
        ("", "", True),
        ("ID-9999", "", False),
        ("ID-0042", "S2", False),
        ("ID-0042", "1.2.3.4", False),
    ],
)
def test_row_without_a_file_never_matches_another_patient_or_study(
    tmp_path, patient_id, study_id, is_resolved
):
    frame = dicom_files.generate_noise()[0]
    images = [
        dicom_files.write_dicom(
            dicom_files.build_mammogram(frame, StudyID="S1", ViewPosition=view), tmp_path / view
        )
        for view in ("CC", "MLO")
    ]
    path = write_table(
        tmp_path / "t.csv", f"patient_id,study_id,view,{BOX}", f"{patient_id},{study_id},lcc,0,1,2,3,4"
    )
    for supplied in (images, images[:1]):
        assert bool(place_rows(path, supplied)[0].finding) == is_resolved


def test_table_supplies_a_missing_patient_id_but_not_another_side(tmp_path):
    path = write_table(tmp_path / "t.csv", f"patient_id,view,{BOX}", "P1,rcc,0,1,2,3,4")
    assert place_rows(path, [write_noise_image(tmp_path / "a.png")])[0].finding
    assert not place_rows(path, [read_stack(tmp_path / "a.png").with_info(side="l")])[0].finding


def test_each_row_of_a_moved_file_must_match_its_patient(tmp_path):
    image_path = dicom_files.write_dicom(
        dicom_files.build_mammogram(dicom_files.generate_noise()[0]), tmp_path / "new/cc/1.dcm"
    )
    lines = [f"/old/cc/1.dcm,{patient_id},0,1,2,3,4" for patient_id in ("ID-0042", "ID-9999")]
    rows = place_rows(write_table(tmp_path / "t.csv", f"file,patient_id,{BOX}", *lines), [image_path])
    assert [bool(row.finding) for row in rows] == [True, False]


@pytest.mark.parametrize(
    ("file_cell", "patient_id", "supplied", "is_resolved"),
    [
        ("P001/cc.png", "", "P002/cc.png", False),
        ("doe/cc.png", "Doe", "roe/cc.png", False),
        ("P001/cc.png", "P001", "copy/P001/cc.png", True),
        ("images/cc.png", "P001", "pictures/cc.png", True),
        ("batch1/P001_cc.png", "", "batch2/P001_cc.png", True),
    ],
)
def test_moved_image_is_not_matched_in_another_case_directory(
    tmp_path, file_cell, patient_id, supplied, is_resolved
):
    path = write_table(tmp_path / "t.csv", f"file,patient_id,{BOX}", f"{file_cell},{patient_id},0,1,2,3,4")
    assert bool(place_rows(path, [write_noise_image(tmp_path / supplied)])[0].finding) == is_resolved


@pytest.mark.parametrize("has_readable_image", [False, True])
def test_row_without_a_file_names_the_unreadable_image_and_the_cause(tmp_path, has_readable_image):
    (empty_path := tmp_path / "empty.dcm").touch()
    with pytest.raises(ImageError, match=r"empty\.dcm") as error:
        read_stack(empty_path)
    images = [empty_path, write_noise_image(tmp_path / "a.png")] if has_readable_image else [empty_path]
    (row,) = place_rows(write_table(tmp_path / "t.csv", BOX, "0,1,2,3,4"), images)
    assert row.finding is None
    assert str(error.value) in row.problem
