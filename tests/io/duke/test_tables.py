"""Duke's boxes, file-paths and detector tables, and exports that must not be mistaken for them."""

import csv
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from support import dicom_files
from support.tables import read_table, write_table
from tomolens import Lesion, read_stack
from tomolens.core.errors import ImageError, TableError
from tomolens.io.dicom.sr import write_sr
from tomolens.workflows.rows import place_rows, problem_lines, write_rows

SCORE_COLUMNS = ["malignancy", "verdict", "fusion", "cistm", "quality", "model", "problem"]


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    return dicom_files.write_duke_download(tmp_path_factory.mktemp("duke"))


@pytest.fixture
def copied_tables(download, tmp_path):
    """A copy of the download's tables, in a directory without images."""
    return [shutil.copy(path, tmp_path) for path in (download.boxes, download.paths)]


def crop_box(volume, box):
    return volume[box.slice][int(box.y) : int(box.y + box.height), int(box.x) : int(box.x + box.width)]


def test_boxes_cover_their_masses_on_upright_and_rotated_volumes(download):
    rows = place_rows(download.boxes)
    for volume, pair in ((download.upright, rows[:2]), (download.rotated, rows[2:])):
        assert pair[0].stack is pair[1].stack
        assert pair[0].stack.info.view == volume.view
        for row, mass in zip(pair, (volume.phantom.smooth, volume.phantom.spiculated), strict=True):
            step = -1 if volume.is_rotated else 1
            assert (
                crop_box(row.stack, row.finding.lesion)[::step, ::step]
                == crop_box(volume.phantom.volume, mass)
            ).all()
    assert [row.finding.label for row in rows] == ["benign", "malignant"] * 2


def test_export_after_import_has_the_same_lesions_and_views(download, tmp_path):
    rows = place_rows(download.boxes)
    write_rows(rows, tmp_path / "scores.csv")
    reloaded = place_rows(tmp_path / "scores.csv")
    assert [(row.finding.lesion, row.stack.info.view) for row in reloaded] == [
        (row.finding.lesion, row.stack.info.view) for row in rows
    ]
    assert read_table(tmp_path / "scores.csv")[0]["study_id"] == "DBT-S90001"


def test_laterality_requires_a_paths_table_or_a_view(download, copied_tables, tmp_path):
    boxes, paths = copied_tables
    paths = shutil.move(paths, tmp_path / "elsewhere.txt")
    assert all(
        not row.finding and "file-paths table" in row.problem
        for row in place_rows(boxes, [download.directory])
    )
    expected = place_rows(download.boxes)[2].finding.lesion
    assert place_rows(boxes, [download.directory], paths_table=paths)[2].finding.lesion == expected
    assert place_rows(boxes, [download.rotated.path], view="R MLO")[2].finding.lesion == expected
    assert place_rows(boxes, [read_stack(download.rotated.path, "rmlo")])[2].finding.lesion == expected
    for other in ("lmlo", "rmlo1"):
        assert not any(row.finding for row in place_rows(boxes, [download.rotated.path], view=other))
    with pytest.raises(ImageError, match=" 2"):
        place_rows(boxes, [download.directory], view="lcc")


@pytest.mark.parametrize(
    ("edge", "is_duke_file", "expected"),
    [
        (0, True, 20 - 2 - 4),
        (-1, True, 2),
        (-1, False, 2),
        (0, False, "chest wall"),
        (9, True, "neither edge"),
    ],
)
def test_row_resolves_only_if_the_rotation_is_known(tmp_path, edge, is_duke_file, expected):
    volume = np.zeros((3, 24, 20), np.uint16)
    volume[..., edge] = 500
    dataset = (dicom_files.build_duke_dataset if is_duke_file else dicom_files.build_tomosynthesis)(volume)
    header = "PatientID,StudyUID,View,Slice,X,Y,Width,Height,Class,AD"
    boxes = write_table(tmp_path / "boxes.csv", header, "ID-0042,1,rcc,1,2,3,4,5,cancer,0")
    (row,) = place_rows(boxes, [dicom_files.write_dicom(dataset, tmp_path / "a")], view="rcc")
    assert row.finding.lesion.x == expected if row.finding else expected in row.problem


def test_partial_download_resolves_its_rows_and_summarizes_the_rest(download, tmp_path):
    header, *lines = download.boxes.read_text().splitlines()
    shutil.copy(download.paths, tmp_path / "any name.csv")
    write_table(tmp_path / "labels.csv", "PatientID,StudyUID,View,Normal", "a,b,lcc,1")
    rows = place_rows(write_table(tmp_path / "boxes.csv", header, *lines * 6), [download.upright.path])
    assert [row.absent for row in rows] == [False, False, True, True] * 6
    (summary,) = problem_lines(rows)
    assert summary.startswith("12 rows")
    # An unresolved row's coordinates may be rotated, so they must not be read back as stored pixels.
    write_rows(rows[2:3], tmp_path / "scores.csv")
    assert place_rows(tmp_path / "scores.csv", [download.rotated.path])[0].finding is None


def test_joined_table_resolves_without_a_paths_table_and_sets_the_subtype(download, tmp_path):
    first, paths = read_table(download.boxes)[0], read_table(download.paths)[0]
    with (tmp_path / "joined.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, ["", *first | paths])
        writer.writeheader()
        for index, change in enumerate([{}, {"AD": 1}, {"VolumeSlices": 70}]):
            writer.writerow({"": index} | first | paths | change)
    mass, distortion, other = place_rows(tmp_path / "joined.csv", [download.directory])
    assert (mass.finding.lesion.subtype, distortion.finding.lesion.subtype) == ("mass", "distortion")
    assert re.search("VolumeSlices.* 70.* 5", other.problem)


def test_detector_output_gives_candidates_on_their_middle_slice(download, copied_tables, tmp_path):
    header, line = "PatientID,StudyUID,View,X,Width,Y,Height,Z,Depth,Score", "DBT-P90002,DBT-S90002,rmlo"
    (row,) = place_rows(
        write_table(tmp_path / "detections.csv", header, f"{line},10,20,30,40,1,3,0.75"), [download.directory]
    )
    assert row.finding.lesion == Lesion(2, 200 - 10 - 20, 256 - 30 - 40, 20, 40)
    assert (row.finding.candidate, row.finding.detector_score, row.finding.label) == (True, 0.75, None)


def test_table_without_boxes_or_key_columns_is_rejected(download, tmp_path):
    with pytest.raises(TableError, match=re.escape(download.paths.name)):
        place_rows(download.paths)
    trimmed = write_table(
        tmp_path / "t.csv", "View,Slice,X,Y,Width,Height,Class,AD", "rmlo,1,2,3,4,5,cancer,0"
    )
    with pytest.raises(TableError, match="PatientID, StudyUID"):
        place_rows(trimmed, [download.rotated.path])


@pytest.mark.slow
def test_dukes_real_tables_are_read(shared_data, download):
    for name in ("BCS-DBT boxes-train-v2.csv", "boxes-train-joined-with-file-paths.csv"):
        rows = place_rows(shared_data / "duke-tables" / name, [download.directory])
        assert sum(row.absent for row in rows) == 224
        assert {row.cells["label"] for row in rows} == {"benign", "malignant"}
        assert {row.cells["subtype"] for row in rows} == {"mass", "distortion"}


@pytest.mark.slow
def test_structured_report_resolves_like_a_table(download, tmp_path):
    row = place_rows(download.boxes)[2]
    write_sr(tmp_path / "report.dcm", [(row.stack, row.finding)])
    (reloaded,) = place_rows(tmp_path / "report.dcm", [download.directory])
    assert (reloaded.finding.lesion, reloaded.patient_id) == (row.finding.lesion, "DBT-P90002")


@pytest.mark.parametrize("dropped", [[], ["slice_id"], SCORE_COLUMNS, ["slice_id", *SCORE_COLUMNS]])
@pytest.mark.parametrize(
    "new_names",
    [
        {"study_id": "StudyUID"},
        {"study_id": "StudyUID", "patient_id": "PatientID", "label": "Class", "x": "X", "slice_id": "key"},
        {"study_id": "StudyUID", "file": "image_path", "image_type": "kind", "cistm": "c", "fusion": "f"},
    ],
)
def test_export_is_never_rotated_again(download, tmp_path, dropped, new_names):
    rows = place_rows(download.boxes)
    write_rows(rows, path := tmp_path / "t.csv")
    pd.read_csv(path).drop(columns=dropped).rename(columns=new_names).to_csv(path, index=False)
    assert [row.finding.lesion for row in place_rows(path)] == [row.finding.lesion for row in rows]


def test_export_without_any_distinguishing_column_is_rejected_as_ambiguous(download, tmp_path):
    write_rows(place_rows(download.boxes), path := tmp_path / "t.csv")
    export = pd.read_csv(path).drop(columns=["slice_id", *SCORE_COLUMNS])
    export.rename(columns={"study_id": "StudyUID"}).iloc[:, ::-1].to_csv(path, index=False)
    with pytest.raises(TableError, match="StudyUID"):
        place_rows(path)


def test_dukes_table_with_added_files_or_scores_is_still_rotated(download, tmp_path):
    rows = place_rows(download.boxes)
    files = [str(row.stack.info.path) for row in rows]
    for added in ({"file": files, "image_type": "dbt"}, dict.fromkeys(SCORE_COLUMNS, "1")):
        pd.read_csv(download.boxes).assign(**added).to_csv(path := tmp_path / "t.csv", index=False)
        reloaded = place_rows(path, [download.directory], paths_table=download.paths)
        assert [row.finding.lesion for row in reloaded] == [row.finding.lesion for row in rows]
