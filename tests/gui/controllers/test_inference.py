import threading

import numpy as np
import pytest
from qtpy.QtWidgets import QTextBrowser

from support.dicom_files import build_mammogram, write_dicom, write_duke_download
from support.viewer_driver import CTRL, get_center, wait_until
from tomolens.core.errors import ModelError, format_error
from tomolens.core.lesion import Lesion
from tomolens.gui.controllers import models
from tomolens.workflows.inference.occlusion_map import OcclusionMap

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def list_classified_lesions(model):
    return [argument for kind, argument in model.calls if kind == "classify"]


def start_blocked_classification(driver, model):
    """Click Classify and return once the model has started and is blocked."""
    driver.wait_until_idle()
    model.release_event.clear()
    count = len(list_classified_lesions(model))
    driver.click_button("Classify")
    wait_until(lambda: len(list_classified_lesions(model)) > count)


def release_model(driver, model):
    """Unblock the model and wait until its result has been delivered."""
    model.release_event.set()
    sentinel = driver.session.models.pool.submit(lambda _: None, print, print, priority=99)
    wait_until(lambda: not sentinel.is_pending)
    driver.wait_until_idle()


@pytest.fixture
def masses(study):
    return study["lcc"].phantom.smooth, study["lcc"].phantom.spiculated


def test_late_score_is_not_applied_to_moved_or_new_box(single_view_driver, fake_model, masses):
    driver = single_view_driver
    driver.draw_box(masses[0])
    start_blocked_classification(driver, fake_model)
    driver.drag(driver.map_to_canvas(get_center(masses[0])), driver.map_to_canvas(get_center(masses[1])))
    release_model(driver, fake_model)
    assert driver.findings[0].score is None

    start_blocked_classification(driver, fake_model)
    driver.press_key("Delete")
    driver.draw_box(masses[1])
    release_model(driver, fake_model)
    assert [finding.score for finding in driver.findings] == [None]
    assert driver.viewer.layers["Lesions"].features["malignancy"].isna().all()


def test_cancel_discards_tasks_and_keeps_boxes(single_view_driver, fake_model, masses):
    driver = single_view_driver
    for mass in masses:
        driver.draw_box(mass)
    driver.wait_until_idle()
    fake_model.release_event.clear()
    driver.click_button("Classify all")
    wait_until(lambda: list_classified_lesions(fake_model))
    driver.press_key("Down")
    wait_until(lambda: driver.get_viewport().slice_index == 5)  # the window stays responsive
    wait_until(driver.get_panel("Lesions").status.progress_row.isVisible)
    driver.click_button("Cancel")
    release_model(driver, fake_model)
    assert len(list_classified_lesions(fake_model)) == 1
    assert [finding.score for finding in driver.findings] == [None, None]

    driver.click_button("Classify all")
    driver.wait_until_idle()
    assert all(finding.score for finding in driver.findings)


def test_one_thread_prioritizes_click_then_displayed_slice_then_other_slices(
    single_view_driver, fake_model, masses
):
    driver = single_view_driver
    lesion = driver.draw_box(masses[0]).lesion
    driver.wait_until_idle()
    fake_model.release_event.clear()
    fake_model.calls.clear()
    driver.show_panel("Quality")
    driver.click_button("Score every slice")
    wait_until(lambda: fake_model.calls == [("quality", 3)])
    driver.session.viewports.go_to_slice(8)
    wait_until(lambda: ("quality", 8) in fake_model.calls)
    driver.press_key("C")
    wait_until(lambda: list_classified_lesions(fake_model))
    release_model(driver, fake_model)

    assert fake_model.calls[:4] == [("quality", 3), ("quality", 8), ("classify", lesion), ("quality", 8)]
    assert list(driver.session.slice_bar.slider.qualities) == list(range(9))
    assert len(fake_model.threads) == 1
    assert threading.main_thread() not in fake_model.threads


def test_scores_match_current_model_and_aggregate(single_view_driver, fake_model, masses, tmp_path):
    driver, stack = single_view_driver, single_view_driver.get_viewport().stack
    lesion = driver.draw_box(masses[0]).lesion
    driver.press_key("C")
    driver.wait_until_idle()
    driver.trigger_menu_item("Model", "Ensemble by mean")
    assert driver.findings[0].score.malignancy == fake_model.compute_expected_score(stack, lesion, "mean")

    driver.drag(driver.map_to_canvas(get_center(masses[0])), driver.map_to_canvas(get_center(masses[1])))
    start_blocked_classification(driver, fake_model)
    driver.session.models.set_model(tmp_path)
    release_model(driver, fake_model)
    assert driver.findings[0].score is None
    driver.press_key("Z", CTRL)
    assert (driver.findings[0].lesion, driver.findings[0].score) == (lesion, None)
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.findings[0].score.malignancy == fake_model.other.compute_expected_score(stack, lesion)
    assert "other, on CPU. Weights: CC0" in driver.get_panel_text("Lesions")


def test_gauge_follows_displayed_slice(single_view_driver, fake_model):
    gauge, stack = single_view_driver.show_panel("Quality").gauge, single_view_driver.get_viewport().stack
    assert gauge.value == fake_model.compute_quality(stack.apply_window(4))
    fake_model.release_event.clear()
    single_view_driver.press_key("Down")
    wait_until(lambda: single_view_driver.get_viewport().slice_index == 5)
    assert gauge.value is None
    without_needle = gauge.grab().toImage()
    release_model(single_view_driver, fake_model)
    assert gauge.value == fake_model.compute_quality(stack.apply_window(5))
    assert gauge.grab().toImage() != without_needle


@pytest.mark.network
def test_preview_changes_display_and_gauge_but_no_score(open_window, bundled_model, study, masses):
    driver = open_window(study["lcc"].path)
    lesion, stack = driver.draw_box(masses[1]).lesion, driver.get_viewport().stack
    panel, clean = driver.show_panel("Quality"), driver.grab_canvas().astype(float)
    for kind in ("Blur", "Gamma", "Speckle"):
        driver.select_combo_item(panel.distortion, kind)
        measured = []
        for strength in (panel.strength.minimum(), panel.strength.maximum()):
            panel.strength.setValue(strength)
            driver.wait_until_idle()
            measured.append({name: float(label.text()) for name, label in panel.metrics.items()})
            measured[-1]["change"] = np.abs(driver.grab_canvas() - clean).mean()
            assert panel.gauge.text == panel.metrics["quality"].text()
        mild, strong = measured
        assert strong["change"] > mild["change"] > 0
        assert all(strong[name] < mild[name] for name in ("psnr_db", "ssim", "label"))

    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.findings[0].score == bundled_model.classify(stack, lesion)
    driver.press_key("0")
    driver.wait_until_idle()
    assert panel.distortion.currentText() == "None"
    assert panel.gauge.value == bundled_model.quality(stack, 4)


def test_classification_error_is_reported_and_panel_stays_usable(single_view_driver, fake_model, masses):
    driver = single_view_driver
    driver.draw_box(masses[0])
    fake_model.error = RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.message == f"Lesion 1: {format_error(fake_model.error)}"
    assert "CUDA" not in driver.message

    fake_model.error = None
    driver.press_key("M")
    driver.drag(driver.map_to_canvas([10, 340]), driver.map_to_canvas([50, 390]))
    driver.press_key("A")
    driver.wait_until_idle()
    assert driver.message == f"Lesion 2: {driver.findings[1].problem}"
    assert driver.findings[1].problem
    assert [bool(finding.score) for finding in driver.findings] == [True, False]


def test_download_shows_progress_and_can_be_retried(open_window, fake_model, study, masses, monkeypatch):
    disconnected, attempts = threading.Event(), []

    def load_model(directory, progress, device):
        attempts.append(directory)
        if len(attempts) > 1:
            return fake_model
        progress("Downloading resnet", 3 * 2**30, 4 * 2**30)
        disconnected.wait(60)
        raise ModelError("There is no network.")

    monkeypatch.setattr(models, "load_model_in_subprocess", load_model)
    driver = open_window(study["lcc"].path, wait=False)
    status_line = driver.get_panel("Lesions").status
    wait_until(lambda: status_line.stage.text().startswith("Downloading resnet"))
    assert status_line.progress_bar.value() / status_line.progress_bar.maximum() == 0.75
    driver.draw_box(masses[0])
    driver.press_key("C")
    disconnected.set()
    driver.wait_until_idle()
    assert driver.message == "There is no network."
    driver.press_key("Down")
    driver.wait_until_idle()
    assert len(attempts) == 1

    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.findings[0].score


def test_unavailable_weights_are_reported_and_findings_are_kept(
    open_window, study, masses, tmp_path, monkeypatch
):
    """Load the bundled model in its subprocess, offline and with an empty cache."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    driver = open_window(study["lcc"].path, wait=False)
    drawn = driver.draw_box(masses[0])
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.session.status.is_warning
    assert "download" in driver.message
    assert (driver.findings, driver.get_panel("Lesions").score_card.verdict.text()) == (
        [drawn],
        "Not classified",
    )


@pytest.mark.network
def test_missing_model_is_reported_and_current_model_is_kept(open_window, bundled_model, study, tmp_path):
    driver = open_window(study["lcc"].path)
    driver.trigger_menu_item("Model", "Use a model from a folder", tmp_path)
    assert str(tmp_path) in driver.message
    assert "model.json" in driver.message
    assert driver.session.models.model is bundled_model


def test_heat_map_aligns_with_tissue_and_is_cleared_with_score(
    open_window, fake_model, tmp_path, monkeypatch
):
    def compute_fake_map(model, stack, lesion, progress):
        values = np.zeros((8, 8), np.float32)
        values[:4, :4] = 1  # stored top left, displayed at the bottom right of a rotated volume
        return OcclusionMap(values, lesion)

    def find_orange_quadrants():
        image = driver.session.overlay.grab().toImage()
        quadrant_centers = (
            driver.map_to_canvas((box.corners + get_center(box)) / 2).round().astype(int).tolist()
        )
        return [
            image.pixelColor(x, y).red() > image.pixelColor(x, y).blue() + 50 for y, x in quadrant_centers
        ]

    monkeypatch.setattr("tomolens.workflows.inference.occlusion_map.compute_occlusion_map", compute_fake_map)
    driver = open_window(write_duke_download(tmp_path).rotated.path, view="rmlo")
    box = driver.draw_box(Lesion(2, 20, 100, 60, 50)).lesion
    for key in "CX":
        driver.press_key(key)
        driver.wait_until_idle()
    assert find_orange_quadrants() == [True, False, False, False]
    driver.session.models.set_model(tmp_path)
    assert find_orange_quadrants() == [False] * 4


@pytest.mark.network
def test_score_card_shows_calibration_heat_map_and_model_card(
    open_window, bundled_model, study, masses, monkeypatch
):
    monkeypatch.setattr("tomolens.workflows.inference.occlusion_map._GRID_SIZE", 2)
    driver = open_window(study["lcc"].path)
    driver.draw_box(masses[1])
    driver.press_key("C")
    driver.wait_until_idle()
    card = driver.get_panel("Lesions").score_card
    assert card.calibration_note.text() == bundled_model.card.describe_calibration("dbt")
    assert card.notes.text() == " ".join(driver.findings[0].score.notes)
    for label in (card.notes, card.calibration_note, driver.get_panel("Lesions").model_selector.summary):
        assert label.visibleRegion().boundingRect().height() >= label.heightForWidth(label.width())
    driver.click_button("Heat map")
    driver.wait_until_idle()
    assert np.abs(driver.session.explanation.heat_map.values).max() > 0
    driver.click_button("Model card")
    assert bundled_model.card.licence in driver.get_panel("Lesions").findChild(QTextBrowser).toPlainText()


@pytest.mark.network
def test_for_processing_image_is_scored_only_when_allowed(
    open_window, bundled_model, study, masses, tmp_path
):
    raw = build_mammogram(study["lcc"].phantom.volume[4], PresentationIntentType="FOR PROCESSING")
    driver = open_window(write_dicom(raw, tmp_path / "raw.dcm"))
    driver.draw_box(masses[0])
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.findings[0].problem == driver.get_viewport().stack.info.refusal_message != ""
    driver.show_panel("Cases")
    driver.click_button("Score it anyway")
    driver.wait_until_idle()
    assert driver.session.slice_bar.gauge.value is not None
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.findings[0].score


def test_missing_startup_model_has_no_fallback(open_window, tmp_path):
    download = write_duke_download(tmp_path)
    driver = open_window(download.directory, download.boxes, model=tmp_path / "lost")
    for _ in range(2):
        assert str(tmp_path / "lost") in driver.message
        driver.press_key("A")
        driver.wait_until_idle()
    assert [finding.score for finding in driver.findings] == [None, None]
