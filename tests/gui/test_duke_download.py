"""End-to-end classification of a Duke download with the bundled model, on real and phantom slices."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import tomolens
from support.dicom_files import write_duke_download
from support.viewer_driver import get_center, read_csv_rows

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def classify_download(driver, model, boxes, get_image_path):
    """Import Duke's table and classify each case. `get_image_path(row)` is the row's upright slice."""
    rows = read_csv_rows(boxes)
    driver.trigger_menu_item("Import", "Table", boxes)
    is_rotated = []
    for _ in driver.session.worklist.cases:
        viewport = driver.get_viewport()
        patient_rows = [row for row in rows if row["PatientID"] == viewport.stack.info.patient_id]
        assert len(driver.findings) == len(patient_rows)
        assert viewport.stack.info.view == patient_rows[0]["View"]
        is_rotated.append(viewport.stack.orientation.flip_rows)

        first = driver.findings[0].lesion
        drawn = driver.draw_box(replace(first, y=first.y + 1.3 * first.height))
        assert get_center(drawn.lesion) == pytest.approx(
            get_center(first) + np.array([1.3 * first.height, 0]), abs=0.1
        )
        driver.click_button("Classify")
        driver.wait_until_idle()
        assert [finding.score is not None for finding in driver.findings] == [False] * len(patient_rows) + [
            True
        ]
        driver.click_button("Classify all")
        driver.wait_until_idle()

        scores = [finding.score for finding in driver.findings]
        assert driver.message == ""
        assert list(driver.viewer.layers["Lesions"].features["malignancy"]) == [
            score.malignancy for score in scores
        ]
        assert scores[-1] == model.classify(viewport.stack, drawn.lesion)
        # The drawn box is on normal tissue, for which the panel may show no malignancy.
        best_index = int(np.argmax([score.lesion_probability for score in scores]))
        assert best_index < len(patient_rows)
        driver.click_list_row(driver.get_panel("Lesions").list, best_index)
        driver.wait_until_idle()
        panel_text, best = driver.get_panel_text("Lesions"), scores[best_index]
        assert len(scores[-1].members) >= 3
        members = [name.partition(".")[0] for name in scores[-1].members]
        for text in ("Research use only", model.card.licence, *model.card.headline(), *members):
            assert text in panel_text
        for value in (best.malignancy, best.fusion, best.cistm, best.quality):
            assert f"{value:.2f}" in panel_text

        for row, score, shape in zip(
            patient_rows, scores, driver.viewer.layers["Lesions"].data, strict=False
        ):
            box = tomolens.Lesion(0, *(float(row[name]) for name in ("X", "Y", "Width", "Height")))
            # The displayed box has Duke's coordinates, in the orientation that Duke's radiologist saw.
            assert shape[:, 1:].min(axis=0) + 0.5 == pytest.approx(box.corners[0])
            single_slice = tomolens.read_stack(get_image_path(row), image_type="dbt")
            assert (
                np.abs(viewport.rendered.pixels[::4, ::4] / 255 - single_slice.display(0)[::4, ::4]).mean()
                < 0.01
            )
            assert score.fusion == pytest.approx(model.classify(single_slice, box).fusion, abs=0.1)
        driver.press_key("PageDown")
        driver.wait_until_idle()
    assert is_rotated == [False, True]


@pytest.mark.network
def test_real_duke_download_is_classified(open_window, bundled_model, shared_data, tmp_path):
    tool = shared_data.parent / "tools" / "make_duke_download.py"
    subprocess.run([sys.executable, tool, tmp_path, "--volumes", "2"], check=True, capture_output=True)
    slices = shared_data / "dbt-slices"
    files = {
        (row["patient_id"], row["view"], row["source_slice"]): slices / row["file"]
        for row in read_csv_rows(slices / "lesions.csv")
    }

    classify_download(
        open_window(tmp_path),
        bundled_model,
        tmp_path / "BCS-DBT boxes-train-v2.csv",
        lambda row: files[row["PatientID"], row["View"], row["Slice"]],
    )


@pytest.mark.network
def test_phantom_duke_download_is_classified(open_window, bundled_model, tmp_path):
    download = write_duke_download(tmp_path / "download", (5, 614, 472))

    def get_image_path(row):
        volume = next(volume for volume in (download.upright, download.rotated) if volume.view == row["View"])
        windowed = np.clip((volume.phantom.volume[int(row["Slice"])] - 256.0) / 2, 0, 255)
        Image.fromarray(windowed.astype(np.uint8)).save(path := tmp_path / f"{volume.view}.png")
        return path

    classify_download(open_window(download.directory), bundled_model, download.boxes, get_image_path)
