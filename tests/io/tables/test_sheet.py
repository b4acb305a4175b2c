"""Parsing of lesion tables in every supported dialect, and rejection of invalid tables and rows."""

import random

import openpyxl
import pytest

from support.tables import write_noise_image, write_table
from tomolens import Lesion
from tomolens.core.errors import TableError
from tomolens.io.tables.raw_rows import LIMITS
from tomolens.workflows.rows import place_rows

HEADER = "file,slice,x,y,width,height,patient_id,label"

ROWS = ["images/é.png,0,1116,2.5,20,10,007,benign", "images/é.png,0,5,6,7.25,8,007,malignant"]

EXPECTED = [(Lesion(0, 1116, 2.5, 20, 10), "007", "benign"), (Lesion(0, 5, 6, 7.25, 8), "007", "malignant")]

PLAIN = "\n".join([HEADER, *ROWS])

GERMAN = PLAIN.replace(",", ";").replace("2.5", "2,5").replace("7.25", "7,25")


@pytest.fixture
def path(tmp_path):
    write_noise_image(tmp_path / "images/é.png", (30, 1200))
    return tmp_path / "lesions.csv"


def read_lesions(path):
    return [(row.finding.lesion, row.patient_id, row.finding.label) for row in place_rows(path)]


DIALECTS = {
    "tabs": PLAIN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1116", "1.116"),
    "thousands commas": PLAIN.replace("1116", '"1,116"'),
    "thousands spaces": PLAIN.replace("1116", "1\N{NO-BREAK SPACE}116"),
    "sep line": f"sep=;\n{GERMAN}",
    "windows": PLAIN.replace("\n", "\r\n").replace("/", "\\"),
    "another machine's paths": PLAIN.replace("images/", "D:\\Study\\images\\"),
    "full-width letters": PLAIN.replace("benign", "\uff22"),
    "old mac": PLAIN.replace("\n", "\r"),
    "spaces": PLAIN.replace(",", " , "),
    "other names": "\n".join(["File Name,SLICE,X (px),Y [px],Width,Height,Patient ID,Pathology", *ROWS]),
    "title and gaps": f'Masses; "x, y" in px\nSite,North\n\n{HEADER}\n,,,\n{ROWS[0]}\n  \n{ROWS[1]}\n\n',
    "index column": f",{HEADER}\n0,{ROWS[0]}\n1,{ROWS[1]}",
    "trailing commas": PLAIN.replace("\n", ",,\n"),
    "concatenated": "\n".join([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "whole numbers with a point": PLAIN.replace(",0,", ",0.0,"),
    "cancer": PLAIN.replace("malignant", "Cancer"),
    "letters": PLAIN.replace("malignant", "M").replace("benign", "B"),
    "binary": PLAIN.replace("malignant", "1.0").replace("benign", "0"),
    "id as a formula": PLAIN.replace("007", '="007"'),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_dialects_parse_to_the_same_lesions(path, text):
    assert read_lesions(write_table(path, text)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_parse_to_the_same_lesions(path, encoding):
    assert read_lesions(write_table(path, PLAIN, encoding=encoding)) == EXPECTED


def test_workbook_is_read_from_the_visible_sheet_with_boxes(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me", "x is the column"])
    boxes = workbook.create_sheet()
    boxes.append(["Lesions"])
    boxes.append(HEADER.split(","))
    boxes.append(["images/é.png", 0, 1116, 2.5, 20, 10, "007", 0])
    boxes.append(["images/é.png", None, 5, 6, 7.25, 8, 7, 1])
    boxes["G4"].number_format = "000"
    workbook.save(path := path.with_suffix(".xlsx"))
    assert read_lesions(path) == EXPECTED
    assert [row.line for row in place_rows(path)] == [3, 4]

    workbook.copy_worksheet(boxes).title = "Other site"
    workbook.save(path)
    with pytest.raises(TableError, match="Other site"):
        place_rows(path)
    workbook["Other site"].sheet_state = "hidden"
    workbook.save(path)
    assert read_lesions(path) == EXPECTED


@pytest.mark.parametrize(
    ("row", "expected_value"),
    [
        ("images/é.png,0,left,2,3,4", '"left"'),
        ("images/é.png,0,1,,3,4", " y "),
        ("images/é.png,0,1,2,inf,4", "inf"),
        ("images/é.png,0,1,2,0,4", " 0"),
        ("images/é.png,0.5,1,2,3,4", "0.5"),
        ("images/é.png,1,1,2,3,4", " 1"),
        ("images/é.png,0,1,30,3,4", "1200"),
        ("images/é.png,0,1,5,2,3,4", "7 cells"),
        ('images/é.png,0,"1,116",2,3,4', "1,116"),
        ("images/lost.png,0,1,2,3,4", "images/lost.png"),
        ("lesions.csv,0,1,2,3,4", "lesions.csv"),
        (",0,1,2,3,4", "file"),
    ],
)
def test_invalid_row_reports_its_line_and_value_and_affects_no_other(path, row, expected_value):
    invalid, valid = place_rows(
        write_table(path, "Title", "file,slice,x,y,width,height", "", row, "images/é.png,0,1,2,3,4")
    )
    assert (invalid.line, invalid.finding) == (4, None)
    assert expected_value in invalid.problem
    assert valid.finding.lesion == Lesion(0, 1, 2, 3, 4)


@pytest.mark.parametrize(
    ("content", "expected_value"),
    [
        (b"", "lesions.csv"),
        (b"file,x,y,w\na,1,2,3", "width, height.*file, x, y, w"),
        (b"file,x,y,width,height,X\n", r"lesions.csv.* x\."),
        (b'file,x,y,width,height,note\na,1,2,3,4,"open\na,1,2,3,4,b\n', " 2 .*lesions.csv"),
        (b"PK\x03\x04 truncated", "lesions.csv.*xlsx"),
        (bytes(range(256)), "lesions.csv.*UTF-8"),
    ],
)
def test_invalid_table_raises_table_error(path, content, expected_value):
    path.write_bytes(content)
    with pytest.raises(TableError, match=expected_value):
        place_rows(path)


@pytest.mark.parametrize(("unit", "limit"), [("rows", 1), ("columns", 7), ("cells", 9), ("bytes", 50)])
def test_table_over_a_limit_raises_table_error(path, monkeypatch, unit, limit):
    monkeypatch.setitem(LIMITS, unit, limit)
    with pytest.raises(TableError, match="MB" if unit == "bytes" else f" {limit} {unit}"):
        place_rows(write_table(path, PLAIN))


def test_box_partly_outside_is_clipped(path):
    (row,) = place_rows(write_table(path, "file,x,y,width,height", "images/é.png,-2,23,10,10"))
    assert row.finding.lesion == Lesion(0, 0, 23, 8, 7)


@pytest.mark.slow
def test_mutated_table_yields_rows_or_table_error(path):
    rng, resolved_count = random.Random(0), 0
    for _ in range(300):
        data = bytearray(PLAIN.encode())
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice(b'\0\n\r",;.\\/-9e\xff')
        path.write_bytes(data[: rng.randint(len(data) // 2, 2 * len(data))])
        try:
            rows = place_rows(path)
        except TableError:
            continue
        assert all(bool(row.problem) != bool(row.finding) for row in rows)
        resolved_count += any(row.finding for row in rows)
    assert resolved_count > 20


@pytest.mark.slow
def test_real_tables_resolve_completely(shared_data):
    slices = place_rows(shared_data / "dbt-slices/lesions.csv")
    masses = place_rows(shared_data / "cbis-masses/lesions.csv")
    assert [sum(row.finding.label == "malignant" for row in rows) for rows in (slices, masses)] == [37, 629]
    assert [len({row.stack for row in rows}) for rows in (slices, masses)] == [87, 1225]
    assert (masses[0].stack.info.pixel_aspect, masses[0].stack.info.image_type) == (1.667, "mammogram")


def test_table_truncated_within_a_number_rejects_only_that_row(tmp_path):
    image, path = write_noise_image(tmp_path / "a.png"), tmp_path / "truncated.csv"
    path.write_text("x,y,width,height,label\n1,2,30,40,benign\n1,2,30,4")
    complete, truncated = place_rows(path, [image])
    assert (complete.finding.lesion.height, truncated.finding) == (40, None)
    assert truncated.problem
    path.write_text(path.read_text() + "\n")
    assert place_rows(path, [image])[1].finding.lesion.height == 4
