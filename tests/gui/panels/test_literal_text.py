"""Names and notes with quotes, markup, formulas or non-Latin scripts are displayed literally."""

import sys

import pandas as pd
import pytest
from napari.utils.notifications import notification_manager
from pydicom import dcmread
from qtpy.QtCore import Qt
from qtpy.QtGui import QInputMethodEvent, QTextDocumentFragment
from qtpy.QtWidgets import QApplication, QComboBox, QLabel, QListWidget, QPushButton, QWidget

from support.dicom_files import (
    SMALL_SHAPE,
    build_tomosynthesis,
    get_shared_groups,
    update_attributes,
    write_dicom,
)
from tomolens.imaging.phantom import generate_phantom

pytestmark = [pytest.mark.gui, pytest.mark.slow]

MARKUP = (
    "<b>R&D &amp; 乳房 ثدي" if sys.platform != "win32" else "R&D &amp; 乳房 ثدي"
)  # also used as a file name
NOTE = f"=1+1 \"a\", 'b'; <i>c</i> {MARKUP} %1 {{0}} \\n"


def render_text(text, format=Qt.TextFormat.AutoText):
    """Return the text that Qt displays. AutoText treats a string that contains a tag as HTML."""
    is_markup = format == Qt.TextFormat.RichText or (format == Qt.TextFormat.AutoText and "<" in text)
    return QTextDocumentFragment.fromHtml(text).toPlainText() if is_markup else text


def iter_displayed_text(window):
    """Yield the displayed text of every label, tooltip, list item and menu entry."""
    for widget in window.findChildren(QWidget):
        yield render_text(widget.toolTip())
        if isinstance(widget, QLabel):
            yield render_text(widget.text(), widget.textFormat())
        elif isinstance(widget, QListWidget):
            for item in map(widget.item, range(widget.count())):
                yield from (item.text(), render_text(item.toolTip()))
        elif isinstance(widget, QComboBox):
            yield from map(widget.itemText, range(widget.count()))
        elif isinstance(widget, QPushButton) and widget.menu() and widget.isEnabled():
            widget.menu().aboutToShow.emit()
            for action in widget.menu().actions():
                yield "&".join(part.replace("&", "") for part in action.text().split("&&"))


def count_intact(window):
    texts = [text for text in iter_displayed_text(window) if "乳房" in text]
    assert [text for text in texts if MARKUP not in text] == []
    return len(texts)


@pytest.fixture
def image(tmp_path):
    names = {"PatientName": MARKUP, "PatientID": MARKUP, "Manufacturer": MARKUP}
    dataset = build_tomosynthesis(
        generate_phantom(SMALL_SHAPE).volume, SpecificCharacterSet="ISO_IR 192", **names
    )
    get_shared_groups(dataset).FrameVOILUTSequence[0].WindowCenterWidthExplanation = MARKUP
    return write_dicom(dataset, tmp_path / MARKUP / f"{MARKUP}.dcm")


def test_text_is_literal_in_panels_autosave_and_tables(open_window, fake_model, image, tmp_path, monkeypatch):
    card = fake_model.card
    card.name = card.licence = MARKUP
    card.list_limitations = card.headline = lambda: [MARKUP]
    box = {"file": image, "slice": 2, "x": 40, "y": 70, "width": 30, "height": 30, "subtype": MARKUP}
    pd.DataFrame([box, box | {"x": MARKUP}]).to_csv(table := tmp_path / f"{MARKUP}.csv", index=False)
    driver = open_window(image, table)
    driver.viewer.add_shapes(name=MARKUP, ndim=3)
    driver.viewer.layers.selection.active = driver.viewer.layers["Lesions"]
    driver.session.case.set_names_shown(True)
    driver.press_key("N")
    input_event = QInputMethodEvent()
    input_event.setCommitString(NOTE)
    QApplication.sendEvent(driver.get_panel("Lesions").form.note, input_event)
    driver.wait_until_idle()
    assert MARKUP in driver.message
    assert count_intact(driver.window) >= 10
    assert MARKUP in [text for text, _ in driver.session.overlay.get_corner_lines(driver.get_viewport())]
    assert not any("乳房" in layer.name for layer in driver.viewer.layers if layer.name != MARKUP)

    driver.trigger_menu_item("Export", "Table of this case", output_path := tmp_path / MARKUP / "out.csv")
    assert str(output_path) in driver.message
    driver.viewer.close()
    reopened = open_window(image)
    reopened.press_key("N")
    assert reopened.get_panel("Lesions").form.note.text() == NOTE
    monkeypatch.setenv("TOMOLENS_HOME", str(tmp_path / "another home"))
    (imported,) = open_window(image, output_path).findings
    assert (imported.note, imported.lesion.subtype) == (NOTE, MARKUP)


def test_text_is_literal_in_train_panel_and_dialogs(open_window, tmp_path):
    box = {"file": MARKUP, "x": 1, "y": 1, "width": 9, "height": 9, "label": MARKUP, MARKUP: 1}
    pd.DataFrame([box]).to_csv(table := tmp_path / f"{MARKUP}.csv", index=False)
    driver = open_window()
    panel = driver.show_panel("Train")
    panel.setup_page.tables.set_paths(table)
    driver.click_button("Columns and labels\N{HORIZONTAL ELLIPSIS}")
    driver.wait_until_idle()
    assert count_intact(panel) >= 2
    panel.controller.ready.emit(
        panel.setup_page.build_job().model_copy(update={"out": tmp_path / MARKUP}), "finished"
    )
    assert any(text.endswith("Overwrite it?") and MARKUP in text for text in iter_displayed_text(panel))


def test_plugin_reader_error_is_reported_in_panel(open_window, fake_model, image):
    """napari's own notification would interpret markup in the file name."""
    write_dicom(update_attributes(dcmread(image), Rows=0), image)
    before, driver = len(notification_manager.records), open_window()
    driver.viewer.open(image, plugin="napari-tomolens")
    driver.wait_until_idle()
    assert len(notification_manager.records) == before
    assert MARKUP in driver.message
    assert count_intact(driver.window)
