"""Generate the screenshots of the README and the manual, using the phantom and the bundled model.

NAPARI_CONFIG= xvfb-run -a -s "-screen 0 1366x768x24" python scripts/screenshots.py
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from qtpy.QtWidgets import QApplication

import tomolens
from tomolens.gui.napari_private import get_main_window
from tomolens.gui.session import ViewerSession, get_session
from tomolens.imaging.phantom import generate_phantom
from tomolens.io.dicom.write import write_volume
from tomolens.workflows.reading.demo import write_demo_study

IMAGE_DIRECTORY = Path(__file__).resolve().parent.parent / "docs" / "images"


def wait_until_idle(session: ViewerSession) -> None:
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < 0.5:
        QApplication.processEvents()
        time.sleep(0.01)
        if session.is_busy:
            idle_since = time.monotonic()
    if session.status.is_warning:
        raise SystemExit(session.status.message)


def save_screenshot(session: ViewerSession, name: str) -> None:
    wait_until_idle(session)
    get_main_window(session.viewer).grab().save(str(IMAGE_DIRECTORY / name))


def capture_demo(session: ViewerSession, directory: Path) -> None:
    image, table = write_demo_study(directory)
    session.loader.open_paths([image], table)
    session.inference.classify_all()
    wait_until_idle(session)
    session.annotations.jump_to(session.annotations.listed[-1].finding.id)
    save_screenshot(session, "demo.png")


def capture_quality(session: ViewerSession) -> None:
    session.quality.score_all_slices()
    wait_until_idle(session)
    panel = session.viewer.window.dock_widgets["Quality"]
    panel.parent().raise_()
    panel.distortion.setCurrentIndex(panel.distortion.findData("blur"))
    panel.distortion.activated.emit(panel.distortion.currentIndex())
    session.viewer.theme = "light"
    save_screenshot(session, "quality.png")
    session.viewer.theme = "dark"


def capture_study(session: ViewerSession, directory: Path) -> None:
    study_uid, masses = pydicom.uid.generate_uid(), {}
    for seed, view in enumerate(("rcc", "lcc", "rmlo", "lmlo")):
        phantom, path = generate_phantom(side=view[0], seed=seed), directory / f"{view}.dcm"
        write_volume(
            path, phantom.volume, view=view, spacing_mm=(1, 0.2, 0.2), description="Synthetic phantom"
        )
        dataset = pydicom.dcmread(path)
        dataset.StudyInstanceUID = study_uid
        dataset.save_as(path)
        masses[view] = phantom.spiculated
    session.loader.open_paths([directory])
    session.viewer.window.dock_widgets["Lesions"].parent().raise_()
    wait_until_idle(session)
    for viewport in session.viewports.all:
        session.viewports.activate(viewport)
        if viewport.stack.info.side == "l":
            session.annotations.propose_outline(
                viewport.rendered, np.mean(masses[viewport.stack.info.view].corners, axis=0)
            )
        else:
            session.viewports.step_slice(-7)
        wait_until_idle(session)
    session.store.link(*(annotation.finding.id for annotation in session.annotations.listed))
    session.mouse.set_tool("mark")
    save_screenshot(session, "study.png")
    session.viewports.set_layout("one")
    session.explanation.toggle()
    wait_until_idle(session)
    session.actions["actual_size"].run()
    save_screenshot(session, "heat-map.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["TOMOLENS_HOME"] = temporary_directory
        session = get_session(tomolens.view())
        get_main_window(session.viewer).showNormal()
        get_main_window(session.viewer).resize(1366, 768)
        capture_demo(session, Path(temporary_directory) / "demo")
        capture_quality(session)
        capture_study(session, Path(temporary_directory) / "study")
        session.viewer.close()


if __name__ == "__main__":
    main()
