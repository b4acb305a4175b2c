"""Round trips of lesion tables through writing and reading."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from support.tables import make_score, read_table, write_noise_image, write_table
from tomolens import Lesion, Stack, read_stack
from tomolens.core.errors import OutOfScopeError, TableError
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.io.read import with_spacing
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.rows import place_rows, write_rows

BOX = Lesion(0, 1, 2, 3, 4)


def set_results(rows, result):
    return [replace(row, finding=row.finding and row.finding.with_result(result)) for row in rows]


def test_rescoring_replaces_scores_and_keeps_other_columns(tmp_path):
    write_noise_image(tmp_path / "a.png")
    lines = ["a.png,1,2,3,4,North,Pristina,+,smooth", "missing.png,1,2,3,4,South,,,"]
    rows = place_rows(write_table(tmp_path / "t.csv", "file,x,y,width,height,Site,model,ER,outline", *lines))
    write_rows(set_results(rows, make_score(notes=("One slice.",))), output_path := tmp_path / "scores.csv")
    first, missing = read_table(output_path)
    assert (first["Site"], first["source_model"], first["model"]) == ("North", "Pristina", "model one")
    assert (first["ER"], first["outline"]) == ("+", "smooth")
    assert (float(first["malignancy"]), first["cistm"], first["score_notes"]) == (0.8, "", "One slice.")
    assert (missing["file"], missing["x"], missing["Site"], missing["malignancy"]) == (
        "missing.png",
        "1",
        "South",
        "",
    )
    assert "missing.png" in missing["problem"]

    write_noise_image(tmp_path / "missing.png")
    reread_rows = place_rows(output_path)
    assert [(row.finding.score, row.finding.problem) for row in reread_rows] == [(None, "")] * 2
    write_rows(set_results(reread_rows, OutOfScopeError("Never learned.")), output_path)
    for cells in read_table(output_path):
        assert list(cells) == [name for name in first if name != "score_notes"]
        assert (cells["malignancy"], cells["verdict"], cells["problem"]) == (
            "",
            "out of scope",
            "Never learned.",
        )


def test_file_column_resolves_from_any_output_directory(tmp_path, monkeypatch):
    image = write_noise_image(tmp_path / "data/images/a.png")
    write_table(tmp_path / "data/t.csv", "file,x,y,width,height", "images/a.png,1,2,3,4")
    monkeypatch.chdir(tmp_path)
    rows = place_rows("data/t.csv")
    for output_path in ("here.csv", "data/beside.csv", "other/deep/far.csv"):
        write_rows(rows, output_path)
        assert place_rows(output_path)[0].stack.info.path == image
    write_rows(rows, stream := io.StringIO())
    assert stream.getvalue().splitlines()[1].startswith(str(image))
    shutil.move("data", "moved")
    assert place_rows("moved/beside.csv")[0].finding.lesion == BOX
    with pytest.raises(TableError, match="xlsx"):
        write_rows(rows, "scores.xlsx")


def test_all_finding_fields_survive_export(tmp_path):
    stack = with_spacing(
        read_stack(write_noise_image(tmp_path / "a.png"), "lcc2", image_type="dbt"), (None, 0.1, 0.125)
    )
    outline = Outline(0, 2, 1, np.eye(4, 3, dtype=bool)[None])
    lesion = replace(BOX, subtype="mass", outline=outline)
    detailed = Finding(
        lesion, label="benign", birads="4B", note="n", link="L1", columns={"patient_id": "007"}
    )
    assessed = Finding(BOX, birads="5", link="L1", detector_score=0.5)
    annotations = [(stack, finding) for finding in (detailed, Finding(BOX, candidate=True), assessed)]
    assert export_table(annotations, tmp_path / "all.csv") == 2
    rows = place_rows(tmp_path / "all.csv")
    for row, finding in zip(rows, (detailed, assessed), strict=True):
        assert replace(row.finding, id=finding.id, columns=finding.columns) == finding
        assert (row.patient_id, row.stack.info) == ("007", stack.info)

    cleared = replace(rows[0].finding, label=None, birads="")
    export_table([(stack, cleared)], tmp_path / "all.csv")
    assert [(cells["label"], cells["birads"]) for cells in read_table(tmp_path / "all.csv")] == [("", "")]


@given(st.text(st.characters(codec="utf-8")))
@example('=HYPERLINK("x")')
@example("'=1")
@example("-3")
@example(" @a\r乳房,\"'\n")
@example('="007"')
@pytest.mark.slow
def test_text_is_escaped_and_round_trips(tmp_path, text):
    stack = Stack.from_array(np.zeros((9, 9), np.uint8))
    export_table([(stack, Finding(BOX, note=text, columns={"=site": text}))], path := tmp_path / "t.csv")
    (cells,) = read_table(path)
    cell = cells["'=site"]
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or set(cell) <= set("+-.,eE0123456789")
    (row,) = place_rows(path, [stack])
    assert (row.finding.note, row.finding.columns["=site"]) == (text, text)


@given(
    st.tuples(*[st.floats(0.001, 20) | st.sampled_from([1.125, 12.0])] * 4),
    arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=11)),
)
@pytest.mark.slow
def test_box_and_outline_round_trip_exactly(tmp_path, box, mask):
    stack = Stack.from_array(np.zeros((12, 40, 40), np.uint8))
    lesion = Lesion(3, *box, outline=Outline(1, 29, 5, mask))
    export_table([(stack, Finding(lesion))], tmp_path / "t.csv")
    assert place_rows(tmp_path / "t.csv", [stack])[0].finding.lesion == lesion


def test_truncated_or_oversized_outline_fails_its_row(tmp_path):
    stack = Stack.from_array(np.zeros((9, 9), np.uint8))
    lesion = replace(BOX, outline=Outline(0, 0, 0, np.eye(9, dtype=bool)[None]))
    export_table([(stack, Finding(lesion))], path := tmp_path / "t.csv")
    without_id = write_table(
        tmp_path / "u.csv", "x,y,width,height,outline", f"1,2,3,4,{read_table(path)[0]['outline']}"
    )
    assert "outline" in place_rows(without_id, [Stack.from_array(np.zeros((8, 9)))])[0].problem
    path.write_text(path.read_text().rstrip()[:-4])
    assert "outline" in place_rows(path, [stack])[0].problem
