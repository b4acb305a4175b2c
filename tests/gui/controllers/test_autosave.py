"""Autosave under disk errors, missing or corrupt files, and concurrent windows."""

import errno
import shutil

import pytest
from qtpy.QtCore import QCoreApplication, QEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QMessageBox

from support.viewer_driver import CTRL, LEFT, read_csv_rows, wait_until
from tomolens import read_stack
from tomolens.io.annotations import files as annotation_files
from tomolens.workflows.reading.autosave import load_saved_findings

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def load_findings(path):
    return [finding for _, finding in load_saved_findings([read_stack(path)])]


def click_dialog_button(driver, text):
    box = next(item for item in driver.window.findChildren(QMessageBox) if item.isVisible())
    QTest.mouseClick(next(item for item in box.buttons() if item.text().startswith(text)), LEFT)
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)


def make_writes_fail(patch, error_number, text):
    def raise_os_error(path):
        raise OSError(error_number, text, str(path))

    patch.setattr(annotation_files, "write_atomically", raise_os_error)


@pytest.mark.parametrize(
    ("error_number", "text"),
    [(errno.ENOSPC, "No space left on device"), (errno.EROFS, "Read-only file system")],
)
def test_unsaved_work_is_flagged_exportable_and_saved_later(
    single_view_driver, study, tmp_path, monkeypatch, error_number, text
):
    driver, banner = single_view_driver, single_view_driver.session.unsaved_warning.banner
    with monkeypatch.context() as patch:
        make_writes_fail(patch, error_number, text)
        drawn = driver.draw_box(study["lcc"].phantom.smooth)
        wait_until(banner.isVisible)
        driver.press_key("C")
        driver.trigger_menu_item("Export", "Table of all cases", tmp_path / "all.csv")
        assert len(read_csv_rows(tmp_path / "all.csv")) == 1
        assert banner.isVisible()
        assert text in banner.text()
        driver.window.close()
        click_dialog_button(driver, "Keep")
        assert driver.window.isVisible()
    wait_until(lambda: not banner.isVisible())
    assert [finding.lesion for finding in load_findings(study["lcc"].path)] == [drawn.lesion]


def test_window_closes_with_unsaved_work_after_confirmation(single_view_driver, study, monkeypatch, caplog):
    make_writes_fail(monkeypatch, errno.ENOSPC, "No space left on device")
    single_view_driver.draw_box(study["lcc"].phantom.smooth)
    single_view_driver.window.close()
    click_dialog_button(single_view_driver, "Close")
    wait_until(
        lambda: (
            QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
            or not single_view_driver.is_open
        )
    )
    assert "No space left on device" in caplog.text


def test_note_is_saved_per_keystroke_and_undone_in_one_step(single_view_driver, study):
    driver, note = single_view_driver, single_view_driver.get_panel("Lesions").form.note
    driver.draw_box(study["lcc"].phantom.smooth)
    QTest.keyClicks(note, "first")
    driver.press_key("Z", CTRL)
    assert (driver.findings[0].note, note.text()) == ("", "")
    QTest.keyClicks(note, "cut sho")
    driver.viewer.close()
    assert load_findings(study["lcc"].path)[0].note == "cut sho"


def test_corrupt_annotation_file_is_reported_and_kept(open_window, fake_model, study, private_home):
    file = annotation_files.get_annotation_path(read_stack(study["lcc"].path).fingerprint)
    file.parent.mkdir()
    file.write_text('{"version": 1, "find')
    driver = open_window(study["lcc"].path)
    assert driver.session.status.is_warning
    assert file.name in driver.message
    drawn = driver.draw_box(study["lcc"].phantom.smooth)
    driver.viewer.close()
    assert load_findings(study["lcc"].path) == [drawn]
    assert [item.read_text() for item in file.parent.glob("*.damaged-*")] == ['{"version": 1, "find']


def test_missing_image_is_reported_and_its_annotations_are_kept(open_window, fake_model, study, tmp_path):
    driver = open_window(path := shutil.copy(study["lcc"].path, tmp_path))
    (tmp_path / "lcc.dcm").rename(tmp_path / "away")
    drawn = driver.draw_box(study["lcc"].phantom.smooth)
    driver.session.viewports.go_to_slice(0)
    driver.wait_until_idle()
    assert "lcc.dcm" in driver.message
    assert driver.grab_canvas().max() == 0
    for key in "MANXSSV":
        driver.press_key(key)
        driver.click(driver.map_to_canvas([250, 100]))
        driver.wait_until_idle()
        assert "Unexpected" not in driver.message
    for item in (
        "Table of this",
        "Table of all",
        "Printable",
        "DICOM SR",
        "DICOM pres",
        "This view's outlines as N",
    ):
        driver.trigger_menu_item("Export", item, tmp_path / item / "out.nii")
        assert "Unexpected" not in driver.message
    driver.viewer.close()
    (tmp_path / "away").rename(path)
    assert open_window(path).findings[0].lesion == drawn.lesion


def test_two_windows_on_one_study_merge_their_work(open_window, fake_model, study):
    path, masses = study["lcc"].path, study["lcc"].phantom
    first, second = open_window(path), open_window(path)
    drawn = [first.draw_box(masses.smooth), second.draw_box(masses.spiculated)]
    for driver in (first, second):
        driver.viewer.close()
    assert open_window(path).findings == drawn
