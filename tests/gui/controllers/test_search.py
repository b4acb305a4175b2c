import threading
from dataclasses import replace

import numpy as np
import pytest

from support.dicom_files import build_tomosynthesis, write_dicom, write_four_view_study
from support.viewer_driver import CTRL, get_center, wait_until
from tomolens.core.lesion import Lesion
from tomolens.imaging.phantom import generate_phantom

pytestmark = [pytest.mark.gui, pytest.mark.slow]


@pytest.fixture
def masses(study, fake_model):
    """The LCC view's two masses, which the fake model detects."""
    smooth, spiculated = study["lcc"].phantom.smooth, study["lcc"].phantom.spiculated
    below_threshold = Lesion(4, 40, 230, 30, 30)
    hits = [(smooth, 0.9), (replace(smooth, slice=5), 0.6), (spiculated, 0.7), (below_threshold, 0.1)]
    fake_model.add_detector({"lcc": hits})
    yield smooth, spiculated
    fake_model.detection_permits.release(1000)


def list_searched_slices(model):
    return [argument for method, argument in model.calls if method == "detect"]


def start_blocked_search(driver, model, completed_count):
    """Press L and return once the model has searched `completed_count` slices and is blocked."""
    model.detection_permits = threading.Semaphore(completed_count)
    expected_count = len(list_searched_slices(model)) + completed_count + 1
    driver.press_key("L")
    wait_until(lambda: len(list_searched_slices(model)) == expected_count)


def release_search(driver, model):
    """Unblock the model and wait until every result has been delivered."""
    model.detection_permits.release(1000)
    sentinel = driver.session.models.pool.submit(lambda _: None, print, print, priority=99)
    wait_until(lambda: not sentinel.is_pending)
    driver.wait_until_idle()


def get_boxes(driver):
    return {annotation.finding.lesion for annotation in driver.session.annotations.all}


def test_candidates_are_classified_hidden_and_never_duplicated(masses, driver, fake_model):
    session, stack = driver.session, driver.get_viewport("lcc").stack
    driver.press_key("L")
    driver.press_key("K")  # hidden candidates are classified too
    driver.wait_until_idle()
    assert driver.findings == []
    assert "hidden" in driver.get_panel_text("Lesions")
    assert len({image_id for image_id, _ in list_searched_slices(fake_model)}) == 4
    driver.press_key("K")
    assert {finding.lesion: finding.detector_score for finding in driver.findings} == dict(
        zip(masses, (0.9, 0.7), strict=True)
    )
    expected_scores = [
        fake_model.compute_expected_score(stack, finding.lesion) for finding in driver.findings
    ]
    assert [finding.score.malignancy for finding in driver.findings] == expected_scores
    assert f"Case score {max(expected_scores):.2f}" in driver.get_panel_text("Lesions")
    assert session.annotations.get_accepted() == []
    assert not session.store.can_undo

    driver.press_key("N")
    driver.wait_until_idle()
    assert list(session.slice_bar.slider.lesion_slices) == [4]
    driver.click_button("Accept")
    driver.press_key("N")
    driver.click_button("Dismiss")
    accepted, search_count = driver.findings, len(list_searched_slices(fake_model))
    driver.click_button("Find lesions")
    driver.wait_until_idle()
    assert driver.findings == accepted
    assert len(list_searched_slices(fake_model)) == search_count
    driver.press_key("Z", CTRL)
    assert get_boxes(driver) == set(masses)


def test_click_suspends_search_and_cancelled_search_resumes(masses, single_view_driver, fake_model):
    driver = single_view_driver
    start_blocked_search(driver, fake_model, 1)
    driver.press_key("M")
    driver.click(driver.map_to_canvas(get_center(masses[0])))
    fake_model.detection_permits.release()
    wait_until(lambda: len(list_searched_slices(fake_model)) == 3)
    assert [method for method, _ in fake_model.calls if method in ("detect", "propose")][2] == "propose"
    wait_until(lambda: driver.findings)
    fake_model.detection_permits.release()
    wait_until(lambda: driver.findings[0].score)
    (marked,) = driver.findings
    assert marked.lesion.outline
    assert replace(marked.lesion, outline=None) == masses[0]  # the detector's box
    assert driver.session.search.is_searching

    wait_until(driver.get_panel("Lesions").status.progress_row.isVisible)
    driver.click_button("Cancel")
    release_search(driver, fake_model)
    assert driver.findings == [marked]
    assert "stopped" in driver.get_panel_text("Lesions")

    driver.press_key("L")
    driver.wait_until_idle()
    assert get_boxes(driver) == {marked.lesion, masses[1]}
    searched_slices = list_searched_slices(fake_model)
    assert len(searched_slices) == len(set(searched_slices))


def test_late_candidates_of_closed_case_or_replaced_model_are_dropped(
    masses, single_view_driver, fake_model, tmp_path
):
    driver = single_view_driver
    start_blocked_search(driver, fake_model, 2)
    driver.session.models.set_model(tmp_path)
    release_search(driver, fake_model)
    driver.press_key("L")
    assert "other has no detector" in driver.message
    assert driver.session.store.get_findings() == []

    driver.session.models.set_model(None)
    start_blocked_search(driver, fake_model, 2)
    driver.session.case.close()
    release_search(driver, fake_model)
    assert driver.session.store.get_findings() == []
    assert driver.session.search.summary == ""


def test_empty_search_and_unrecognized_box_give_no_verdict(masses, single_view_driver, fake_model):
    driver = single_view_driver
    fake_model.add_detector({})
    driver.press_key("L")
    driver.wait_until_idle()
    assert "does not mean that the case is normal" in driver.get_panel_text("Lesions")

    fake_model.is_lesion_recognized = False
    driver.draw_box(masses[0])
    driver.press_key("C")
    driver.wait_until_idle()
    text, card = driver.get_panel_text("Lesions"), driver.get_panel("Lesions").score_card
    assert "No lesion recognised" in card.verdict.text()
    assert card.names.text().splitlines() == ["Lesion probability", "Slice quality"]
    assert card.values.text().split()[0] == "0.04"
    assert not any(word in text.lower() for word in ("case score", "benign", "malignan", "indeterminate"))

    driver.window.resize(1366, 500)
    driver.wait_until_idle()
    assert card.height() >= card.heightForWidth(card.width())


def test_linking_rescores_only_linked_lesions(masses, driver, fake_model, study):
    session, mlo_mass = driver.session, study["lmlo"].phantom.smooth
    boxes = [("lcc", masses[0]), ("lmlo", mlo_mass), ("lcc", masses[1])]
    cc, mlo, _ = [session.annotations.add(driver.get_viewport(view).stack, box) for view, box in boxes]
    driver.press_key("A")
    driver.wait_until_idle()
    for change_link, expected_partners in [
        (lambda: session.store.link(cc.id, mlo.id), {masses[0]: mlo_mass, mlo_mass: masses[0]}),
        (session.store.undo, {masses[0]: None, mlo_mass: None}),
    ]:
        fake_model.partners.clear()
        change_link()
        driver.wait_until_idle()
        assert fake_model.partners == expected_partners
        assert all(finding.score for finding in driver.findings)


def test_automatic_search_caches_next_case(open_window, fake_model, tmp_path):
    for patient in (1, 2):
        volumes = write_four_view_study(tmp_path / str(patient), (3, 128, 100), patient=patient)
    mass = volumes["rcc"].phantom.smooth
    fake_model.add_detector({"rcc": [(mass, 0.9)]})
    driver = open_window(tmp_path)
    driver.click_button("Auto")
    driver.wait_until_idle()
    assert len(list_searched_slices(fake_model)) == 2 * 4 * 3
    (first_candidate,) = driver.session.store.get_findings()

    driver.press_key("PageDown")
    driver.wait_until_idle()
    (second_candidate,) = driver.findings
    assert second_candidate.id != first_candidate.id
    assert second_candidate.score
    assert len(list_searched_slices(fake_model)) == 2 * 4 * 3


@pytest.mark.network
def test_search_of_full_size_volume_yields_accepted_scored_lesion(open_window, bundled_model, tmp_path):
    phantom = generate_phantom((3, 2457, 1890))
    driver = open_window(write_dicom(build_tomosynthesis(phantom.volume, "lcc"), tmp_path / "lcc.dcm"))
    driver.click_button("Find lesions")
    driver.wait_until_idle()
    centers = np.array([get_center(finding.lesion) for finding in driver.findings])
    distances = np.linalg.norm(centers - get_center(phantom.spiculated), axis=1)
    assert distances.min() < phantom.spiculated.width / 4

    driver.click_list_row(driver.get_panel("Lesions").list, int(distances.argmin()))
    driver.click_button("Accept")
    driver.wait_until_idle()
    ((_, accepted),) = driver.session.annotations.get_accepted()
    assert accepted.score.lesion_probability is not None
    assert f"{accepted.score.lesion_probability:.2f}" in driver.get_panel("Lesions").score_card.values.text()
