import gc
import os
from contextlib import ExitStack, suppress

import pytest
from qtpy.QtCore import QCoreApplication, QEvent

import tomolens
from support.dicom_files import write_four_view_study
from support.fake_model import FakeModel
from support.viewer_driver import ViewerDriver
from tomolens.gui.controllers import models
from tomolens.gui.interpreter import prioritize_gui_thread

os.environ.setdefault("RESOURCE_NAME", "tomolens")  # as the launcher does, for plain napari windows


@pytest.fixture(scope="session", autouse=True)
def _napari_settings():
    from napari.settings import get_settings

    with suppress(Exception):  # a test outside this directory has already loaded them
        get_settings(None)


@pytest.fixture
def open_window(qapp, monkeypatch):
    """A factory that calls `start` and returns a `ViewerDriver`. Its windows are closed on teardown."""
    drivers, interpreter_settings = [], ExitStack()
    monkeypatch.setattr(gc, "unfreeze", lambda: None)  # avoids a full collection for each window

    def create_driver(*arguments, wait=True, start=tomolens.view, **options):
        drivers.append(driver := ViewerDriver(start(*arguments, **options)))
        if start is tomolens.view:  # as the command does
            interpreter_settings.enter_context(prioritize_gui_thread())
        if wait:
            driver.wait_until_idle()
        return driver

    yield create_driver
    for driver in drivers:
        if driver.is_open:
            driver.viewer.close()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    drivers.clear()
    interpreter_settings.close()
    gc.collect()  # collect now, so that no worker thread of the next test destroys Qt objects


@pytest.fixture
def fake_model(monkeypatch):
    """The default model of every window. Any model directory loads `fake_model.other`."""
    model = FakeModel()
    model.other = FakeModel("other")
    monkeypatch.setattr(models, "read_card", lambda directory: (model.other if directory else model).card)
    monkeypatch.setattr(
        models,
        "load_model_in_subprocess",
        lambda directory, progress, device: model.other if directory else model,
    )
    yield model
    model.release_event.set()


@pytest.fixture
def bundled_model(model, monkeypatch):
    """The real model, loaded once for all windows."""
    monkeypatch.setattr(models, "load_model_in_subprocess", lambda directory, progress, device: model)
    return model


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The volumes of a four-view study, by view."""
    return write_four_view_study(tmp_path_factory.mktemp("study"), (9, 512, 400))


@pytest.fixture
def driver(open_window, fake_model, study):
    """A window with all four views."""
    return open_window(study["rcc"].path.parent)


@pytest.fixture
def single_view_driver(open_window, fake_model, study):
    """A window with only the LCC view."""
    return open_window(study["lcc"].path)
