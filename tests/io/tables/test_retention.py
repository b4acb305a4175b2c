"""Derived outputs do not copy a user's columns."""

import csv

from support.tables import read_table, write_noise_image, write_table
from tomolens.io.tables.retention import select_annotation_cells, select_prediction_cells
from tomolens.workflows.rows import format_row_cells, place_rows, write_rows

BOX = "slice,x,y,width,height"


def test_derived_outputs_name_the_source_row_instead_of_copying_user_columns(tmp_path):
    write_noise_image(tmp_path / "a.png")
    lines = ["a.png,0,1,2,3,4,007,Doe,1950-01-31,A", "a.png,0,5,2,3,4,008,Roe,1960-02-29,B"]
    rows = place_rows(
        path := write_table(tmp_path / "t.csv", f"file,{BOX},patient_id,Nachname,DOB,arm", *lines)
    )
    source_lines = list(csv.reader(path.read_text().splitlines()))
    for row, arm in zip(rows, "AB", strict=True):
        saved = select_annotation_cells(row.finding.columns)
        for cells in (saved, select_prediction_cells(format_row_cells(row, tmp_path), path.name, row.line)):
            assert not cells.keys() & {"Nachname", "DOB", "arm"}
            assert (cells["source_table"], cells["patient_id"]) == ("t.csv", row.patient_id)
            assert source_lines[int(cells["source_line"]) - 1][-1] == arm
    write_rows(rows, tmp_path / "scores.csv")
    first = read_table(tmp_path / "scores.csv")[0]
    assert (first["Nachname"], "source_line" in first) == ("Doe", False)
