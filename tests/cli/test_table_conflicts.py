"""The warnings of `classify` when a table or an option contradicts the image."""

import pytest

from support.tables import write_table


@pytest.mark.parametrize(("cell", "options"), [("mammogram", []), ("", ["--image-type", "mammogram"])])
@pytest.mark.network
@pytest.mark.slow
def test_image_type_conflict_is_in_the_row_and_on_stderr(
    run_cli, cached_model, phantom, volume_path, cell, options
):
    box = phantom.smooth
    line = f"{box.slice},{box.x},{box.y},{box.width},{box.height},{cell}"
    boxes = write_table(volume_path.parent / "boxes.csv", "slice,x,y,width,height,image_type", line)
    result = run_cli("classify", volume_path, "--boxes", boxes, *options)
    (row,) = result.rows
    assert (result.exit_status, row["image_type"]) == (0, "dbt")
    assert "image_type mammogram" in row["score_notes"]
    assert "image_type mammogram" in result.stderr
