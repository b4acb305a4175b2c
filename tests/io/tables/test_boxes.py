"""The column layouts of a box, and the rejection of implausible boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import dicom_files
from support.tables import read_table, write_noise_image, write_table
from tomolens import Lesion, Stack
from tomolens.core.errors import TableError
from tomolens.core.finding import Finding
from tomolens.io.tables.mapping import TableMapping
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.rows import place_rows, write_rows

EXPECTED = Lesion(0, 10, 20, 15, 12)

SHAPES_HEADER = "index,shape-type,vertex-index,axis-0,axis-1,axis-2"


@pytest.fixture
def stack():
    return Stack.from_array(np.zeros((60, 80), np.uint8))


def read_lesions(path, images, **columns):
    rows = place_rows(path, images, mapping=TableMapping(columns=columns))
    return [row.finding and row.finding.lesion for row in rows]


@pytest.mark.parametrize(
    "names",
    [
        "xmin,ymin,xmax,ymax",
        "X_Min (px),Y_Min (px),X_Max (px),Y_Max (px)",
        "x1,y1,x2,y2",
        "x0,y0,x1,y1",
        "bbox_x1,bbox_y1,bbox_x2,bbox_y2",
        "min_x,min_y,max_x,max_y",
        "Left,Top,Right,Bottom",
        "x,y,x2,y2",
    ],
)
def test_corner_columns_override_width_and_height_under_any_mapping(tmp_path, stack, names):
    path = write_table(tmp_path / "t.csv", "A title", f"height,width,{names}", "60,80,10,20,25,32")
    left, top, right, bottom = names.split(",")
    for columns in (
        {},
        {"x": left, "y": top},
        {"x": left, "y": top, "width": "width", "height": "height"},
        {"x": left, "y": top, "width": right, "height": bottom},
        {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom},
    ):
        assert read_lesions(path, [stack], **columns) == [EXPECTED], columns


def test_mapping_selects_among_boxes_and_may_swap_the_axes(tmp_path, stack):
    path = write_table(tmp_path / "t.csv", "xmin,ymin,xmax,ymax,x1,y1,x2,y2", "1,1,5,5,20,10,32,25")
    with pytest.raises(TableError, match="x1, y1, x2, y2"):
        place_rows(path, [stack])
    assert read_lesions(path, [stack], x="y1", y="x1") == [EXPECTED]
    path = write_table(tmp_path / "t.csv", "a,b,c,d,xmin,ymin,xmax,ymax", "10,20,15,12,1,1,5,5")
    assert read_lesions(path, [stack], x="a", y="b", width="c", height="d") == [EXPECTED]


def test_other_regions_and_polygons_are_not_corner_columns(tmp_path, stack):
    for names in ("crop_xmin,crop_ymin,crop_xmax,crop_ymax,a,b", "x1,y1,x2,y2,x3,y3"):
        path = write_table(tmp_path / "t.csv", f"x,y,width,height,{names}", "10,20,15,12,1,1,5,5,1,5")
        assert read_lesions(path, [stack]) == [EXPECTED]


def test_corner_table_is_exported_with_standard_columns_and_its_invalid_rows(tmp_path):
    write_noise_image(tmp_path / "a.png")
    lines = ["a.png,80,60,10,20,25,32", "a.png,80,60,25,20,10,32", "a.png,80,60,,,,"]
    rows = place_rows(write_table(tmp_path / "t.csv", "file,width,height,xmin,ymin,xmax,ymax", *lines))
    assert "xmax (10)" in rows[1].problem
    write_rows(rows, output_path := tmp_path / "scores.csv")
    assert [read_table(output_path)[0][name] for name in ("width", "source_width")] == ["15", "80"]
    assert read_lesions(output_path, []) == [EXPECTED, None, None]


def test_corner_columns_copied_into_an_export_do_not_replace_its_box(tmp_path, stack):
    stale_corners = {"xmin": "1", "ymin": "1", "xmax": "5", "ymax": "5"}
    export_table([(stack, Finding(EXPECTED, columns=stale_corners))], path := tmp_path / "t.csv")
    assert read_lesions(path, [stack]) == [EXPECTED]


@given(st.tuples(*[st.integers(1, 200)] * 4), st.sampled_from(".,"))
@pytest.mark.slow
def test_corners_give_the_same_box_under_either_decimal_mark(tmp_path, eighths, decimal_mark):
    x, y, width, height = (value / 8 for value in eighths)
    line = ";".join(f"{value:.4f}".replace(".", decimal_mark) for value in (x, y, x + width, y + height))
    path = write_table(tmp_path / "t.csv", "x1;y1;x2;y2", line)
    assert read_lesions(path, [Stack.from_array(np.zeros((60, 80)))]) == [Lesion(0, x, y, width, height)]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ("70,20,15,12", Lesion(0, 70, 20, 10, 12)),
        ("10,5,56,42", Lesion(0, 10, 5, 56, 42)),
        ("75,20,15,12", None),
        ("-10,-5,15,12", None),
        ("0,0,80,60", None),
        ("2,2,76,56", None),
        ("10,10,80,60", None),
    ],
)
def test_box_that_is_mostly_outside_or_image_sized_is_rejected(tmp_path, stack, box, expected):
    path = write_table(tmp_path / "t.csv", "x,y,width,height", box)
    assert read_lesions(path, [stack]) == [expected]
    write_rows(place_rows(path, [stack]), path)
    assert read_lesions(path, [stack]) == [expected]


def test_whole_image_box_that_a_reader_exported_opens_again(tmp_path, stack):
    export_table([(stack, Finding(lesion := Lesion(0, 0, 0, 80, 60)))], path := tmp_path / "t.csv")
    assert read_lesions(path, [stack]) == [lesion]


@pytest.mark.parametrize("name", ["cbis-crops", "cbis-masses", "dbt-slices"])
@pytest.mark.slow
def test_every_box_of_the_real_tables_is_accepted(shared_data, name):
    assert {row.problem for row in place_rows(shared_data / name / "lesions.csv")} == {""}


@pytest.mark.slow
def test_shapes_csv_from_napari_covers_the_pixels_that_napari_covers(tmp_path):
    from napari.layers import Shapes
    from napari_builtins.io import napari_write_shapes

    rectangle = [[2, 19.5, 9.5], [2, 19.5, 24.5], [2, 31.5, 24.5], [2, 31.5, 9.5]]
    triangle = [[1, 4.625, 5], [1, 4.625, 9], [1, 12, 7]]
    layer = Shapes([rectangle, triangle], shape_type=["rectangle", "polygon"])
    data, attributes, _ = layer.as_layer_data_tuple()
    path = napari_write_shapes(str(tmp_path / "shapes.csv"), data, attributes)
    first, second = read_lesions(path, [Stack.from_array(np.zeros((3, 60, 80)))])
    rows, columns = np.nonzero(layer.to_masks((3, 60, 80))[0, 2])
    assert (first.slice, first.y, first.x) == (2, rows.min(), columns.min())
    assert (first.height, first.width) == (np.ptp(rows) + 1, np.ptp(columns) + 1)
    assert second == Lesion(1, 5.5, 5.125, 4, 7.375)


def test_shapes_whose_image_or_coordinates_are_ambiguous_are_rejected(tmp_path, stack):
    vertices = ["0,2,2", "0,2,9", "0,9,9", "0,9,2"]
    lines = [f"0,rectangle,{index},{vertex}" for index, vertex in enumerate(vertices)]
    lines += [
        "1,line,0,0,2,2",
        "1,line,1,0,9,9",
        "2,polygon,0,0,2,2",
        "2,polygon,1,1,2,9",
        "2,polygon,2,0,9,9",
    ]
    path = write_table(tmp_path / "shapes.csv", SHAPES_HEADER, *lines)
    assert read_lesions(path, [stack]) == [Lesion(0, 2.5, 2.5, 7, 7), None, None]
    flipped = dicom_files.build_mammogram(dicom_files.generate_noise()[0], PatientOrientation=["P", "R"])
    for images in (
        [stack, Stack.from_array(np.ones((60, 80)))],
        [stack.with_info(pixel_aspect=2)],
        [dicom_files.write_dicom(flipped, tmp_path / "flipped.dcm")],
    ):
        assert read_lesions(path, images) == [None] * 3
