"""Label values, user mappings, and the join with a pathology sheet."""

import re

import pytest

from support.tables import write_noise_image, write_table
from tomolens import Lesion
from tomolens.core.errors import TableError
from tomolens.io.tables.mapping import PathologySheet, TableMapping
from tomolens.workflows.rows import (
    place_rows,
    read_label_classes,
    read_table_columns,
    unmatched_pathology,
    write_rows,
)


def write_table_with_column(directory, name, cells):
    write_noise_image(directory / "a.png")
    return write_table(
        directory / "t.csv", f"file,x,y,width,height,{name}", *(f"a.png,1,2,3,4,{cell}" for cell in cells)
    )


def test_birads_category_is_never_pathology(tmp_path):
    rows = place_rows(write_table_with_column(tmp_path, "label", ["1", "0", "4A"]))
    assert all(row.finding.label is None and "BI-RADS" in row.label_problem for row in rows)
    write_rows(rows[:2], tmp_path / "part.csv")
    assert [row.finding.label for row in place_rows(tmp_path / "part.csv")] == [None, None]

    path = write_table_with_column(tmp_path, "BI-RADS", ["1", "0", "BIRADS 4a", "4/5"])
    rows = place_rows(path)
    assert [(row.finding.label, row.finding.birads) for row in rows] == [
        (None, category) for category in ("1", "0", "4A", "")
    ]
    with pytest.raises(TableError, match="BI-RADS"):
        place_rows(path, mapping=TableMapping(columns={"label": "BI-RADS"}))


def test_user_columns_and_labels_are_mapped(tmp_path):
    write_noise_image(tmp_path / "a.png")
    lines = [f"a.png,1,2,3,4,99,{label}" for label in ("IDC", "idc", "FA", "FA", "ADH", "other", "")]
    path = write_table(tmp_path / "t.csv", "My cases", "Bild,Links,Oben,Breite,Höhe,x,Befund", *lines)
    assert read_table_columns(path)[:2] == ["Bild", "Links"]
    names = {
        "file": "Bild",
        "x": "Links",
        "y": "Oben",
        "width": "Breite",
        "height": "Höhe",
        "label": "Befund",
    }
    mapping = TableMapping(columns=names, labels={"IDC": "malignant", "fa": "benign", "ADH": "exclude"})
    assert TableMapping.model_validate_json(mapping.model_dump_json()) == mapping
    rows = place_rows(path, mapping=mapping)
    assert rows[0].finding.lesion == Lesion(0, 1, 2, 3, 4)
    assert rows[0].finding.columns["source_x"] == "99"
    assert [row.finding.label for row in rows] == ["malignant"] * 2 + ["benign"] * 2 + [None] * 3
    assert [row.line for row in rows if row.excluded] == [7]
    assert [row.line for row in rows if row.label_problem] == [8]
    assert list(read_label_classes(path, mapping).items())[::3] == [("IDC", "malignant"), ("other", None)]

    write_rows(rows, tmp_path / "out.csv")
    reloaded = place_rows(tmp_path / "out.csv")
    assert [(row.finding.label, row.excluded) for row in reloaded] == [
        (row.finding.label, row.excluded) for row in rows
    ]
    assert reloaded[0].cells["source_label"] == "IDC"


def test_invalid_mapping_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="colour"):
        TableMapping(columns={"colour": "x"})
    with pytest.raises(ValueError, match="Fibroadenoma"):
        TableMapping(labels={"fibroadenoma": "benign", "Fibroadenoma ": "malignant"})
    with pytest.raises(TableError, match="Befund"):
        place_rows(
            write_table_with_column(tmp_path, "label", "B"), mapping=TableMapping(columns={"label": "Befund"})
        )


def test_pathology_join_labels_rows_and_lists_unmatched_rows(tmp_path):
    path = write_table_with_column(tmp_path, "Patient,side", ["007,L", "007,R", "8,L", "9,L", ",", "10,L"])
    results = [
        "007;l;IDC",
        "007;l;DCIS",
        "007;r;benign",
        "008;l;IDC",
        "9;l;IDC",
        "9;l;benign",
        ";;IDC",
        "10;l;",
    ]
    sheet = PathologySheet(
        path=write_table(tmp_path / "lab.csv", "Laboratory export", "MRN;Breast;Result", *results),
        column="Result",
        keys={"patient_id": "MRN", "side": "Breast"},
    )
    mapping = TableMapping(labels={"IDC": "malignant", "DCIS": "malignant"}, pathology=sheet)
    rows = place_rows(path, mapping=mapping)
    assert [row.finding.label for row in rows] == ["malignant", "benign", None, None, None, None]
    assert "IDC, benign" in rows[3].label_problem
    messages = unmatched_pathology(path, mapping)
    assert [re.search(r"(\d+) .*?(\w+\.csv).*\((.*)\)", message).groups() for message in messages] == [
        ("4", "t.csv", "8, L"),
        ("6", "t.csv", ", "),
        ("7", "t.csv", "10, L"),
        ("6", "lab.csv", "008, l"),
        ("9", "lab.csv", ", "),
    ]
