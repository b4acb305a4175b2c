"""The scoring commands with the bundled model. No test depends on the values of its weights."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tomolens
from support.dicom_files import build_tomosynthesis, write_dicom, write_duke_download
from support.tables import read_table

pytestmark = [pytest.mark.network, pytest.mark.slow]

SCORE_COLUMNS = ("malignancy", "fusion", "cistm", "quality")


def parse_scores(row):
    return [float(row[column]) for column in SCORE_COLUMNS]


def approximate_scores(score):
    return pytest.approx([getattr(score, column) for column in SCORE_COLUMNS], abs=1e-5)


def test_demo_without_a_display_prints_scores_and_saves_an_image(
    run_cli, cached_model, tmp_path, private_home
):
    result = run_cli("demo")

    assert result.exit_status == 0
    assert "display" in result.stderr
    assert "Synthetic phantom" in result.stdout
    assert "Research use only" in result.stdout
    assert cached_model.card.headline()[0] in result.stdout
    with Image.open(tmp_path / "tomolens-demo.png") as image:
        is_box_color = (np.asarray(image) == (255, 215, 0)).all(axis=-1)
    for row in read_table(private_home / "demo" / "synthetic-lesions.csv"):
        assert tomolens.read_stack(private_home / "demo" / row["file"]).info.synthetic
        assert f"{row['note']}: malignancy " in result.stdout
        x, y, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
        center_row, center_column = y + height // 2, x + width // 2
        # The drawn box encloses the centre of the mass.
        assert is_box_color[center_row, x - width : center_column].any()
        assert is_box_color[center_row, center_column : x + 2 * width].any()
    assert result.stdout.count(" mass: ") == 2


def test_commands_match_the_python_api(run_cli, model, phantom, volume_path, write_boxes, tmp_path):
    lesions = (phantom.spiculated, phantom.smooth)
    boxes = write_boxes(*(("volume.dcm", lesion) for lesion in lesions))

    classify_result = run_cli("classify", "--boxes", boxes, "--out", "scores.csv")
    quality_result = run_cli("quality", volume_path)

    assert (classify_result.exit_status, classify_result.stdout, classify_result.stderr) == (0, "", "")
    assert (quality_result.exit_status, quality_result.stderr) == (0, "")
    stack = tomolens.read_stack(volume_path)
    for row, lesion in zip(read_table(tmp_path / "scores.csv"), lesions, strict=True):
        score = model.classify(stack, lesion)
        assert parse_scores(row) == approximate_scores(score)
        assert (row["verdict"], row["model"], row["problem"]) == (score.verdict, model.identity, "")
        assert row["file"] == "volume.dcm"
        assert float(quality_result.rows[lesion.slice]["quality"]) == pytest.approx(score.quality, abs=1e-5)
    assert [(int(row["slice"]), float(row["quality"])) for row in quality_result.rows] == [
        (index, pytest.approx(model.quality(stack, index), abs=1e-5)) for index in range(len(stack))
    ]


def test_fusion_score_is_the_median_or_mean_of_the_members(
    run_cli, cached_model, phantom, volume_path, write_boxes
):
    members = list(cached_model.classify(tomolens.read_stack(volume_path), phantom.smooth).members.values())
    boxes = write_boxes((volume_path, phantom.smooth))
    assert len(members) >= 3
    for options, aggregate in [((), np.median), (("--aggregate", "mean"), np.mean)]:
        (row,) = run_cli("classify", "--boxes", boxes, *options).rows
        assert float(row["fusion"]) == pytest.approx(aggregate(members), abs=1e-5)


def test_float32_and_device_are_passed_to_load_model(
    run_cli, model, phantom, volume_path, write_boxes, monkeypatch
):
    load_options = []
    monkeypatch.setattr(
        "tomolens.models.loading.load_model", lambda _, **options: load_options.append(options) or model
    )
    run_cli("classify", "--boxes", write_boxes((volume_path, phantom.smooth)), "--float32", "--device", "cpu")
    assert [(options["float32"], options["device"]) for options in load_options] == [(True, "cpu")]


def test_duke_boxes_match_the_masses_of_upright_and_rotated_volumes(run_cli, cached_model, tmp_path):
    download = write_duke_download(tmp_path / "download")

    result = run_cli("classify", download.directory, "--boxes", download.boxes, "--out", "scores.csv")

    assert (result.exit_status, result.stderr) == (0, "")
    rows = iter(read_table(tmp_path / "scores.csv"))
    for duke_volume in (download.upright, download.rotated):
        _, height, width = duke_volume.phantom.volume.shape
        upright_path = write_dicom(
            build_tomosynthesis(duke_volume.phantom.volume, duke_volume.view),
            tmp_path / f"{duke_volume.view}.dcm",
        )
        for box, label in [
            (duke_volume.phantom.smooth, "benign"),
            (duke_volume.phantom.spiculated, "malignant"),
        ]:
            row = next(rows)
            corner = (
                (width - box.x - box.width, height - box.y - box.height)
                if duke_volume.is_rotated
                else (box.x, box.y)
            )
            assert (float(row["x"]), float(row["y"]), row["label"]) == (*corner, label)
            upright = cached_model.classify(tomolens.read_stack(upright_path), box)
            assert float(row["fusion"]) == pytest.approx(upright.fusion, abs=0.01)

    # The result is itself a table, in stored pixels, and is not rotated a second time.
    rescored_rows = run_cli("classify", "--boxes", "scores.csv").rows
    assert list(map(parse_scores, rescored_rows)) == list(
        map(parse_scores, read_table(tmp_path / "scores.csv"))
    )


def test_rows_keep_their_order_when_their_images_alternate(
    run_cli, cached_model, phantom, volume_path, write_boxes, tmp_path
):
    other = write_dicom(build_tomosynthesis(phantom.volume[::-1]), tmp_path / "乳房.dcm")
    annotations = [(volume_path, phantom.smooth), (other, phantom.smooth), (volume_path, phantom.spiculated)]
    rows = run_cli("classify", "--boxes", write_boxes(*annotations)).rows
    assert [(row["file"], float(row["x"])) for row in rows] == [
        (str(file), box.x) for file, box in annotations
    ]


def test_real_rows_are_scored(run_cli, cached_model, shared_data, tmp_path):
    directory, boxes = shared_data / "dbt-slices", tmp_path / "lesions.csv"
    rows = pd.read_csv(directory / "lesions.csv", dtype=str)[::8]  # all 88 take minutes on one thread
    rows.assign(file=[directory / name for name in rows["file"]]).to_csv(boxes, index=False)
    result = run_cli("classify", "--boxes", boxes)

    assert (result.exit_status, result.stderr, len(result.rows)) == (0, "", 11)
    for row, input_row in zip(result.rows, read_table(boxes), strict=True):
        assert all(0 <= score <= 1 for score in parse_scores(row))
        assert row["verdict"] in ("benign", "indeterminate", "malignant")
        assert all(row[name] == input_row[name] for name in ("patient_id", "label", "x", "y", "source_slice"))
