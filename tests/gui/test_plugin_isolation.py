"""The plugin's effect on napari's readers, writers and dock widgets, and on the interpreter."""

import gc
import sys
from pathlib import Path
from unittest import mock

import napari
import numpy as np
import pytest
from napari.layers import Shapes
from napari_builtins.io import napari_write_shapes
from npe2 import PluginManager, PluginManifest
from qtpy.QtWidgets import QDockWidget, QFileDialog, QMenu

from support.viewer_driver import read_csv_rows, wait_until
from tomolens.cli.main import main
from tomolens.gui.canvas.layer_metadata import PLUGIN_NAME
from tomolens.gui.napari_private import get_viewer_widget

pytestmark = [pytest.mark.gui, pytest.mark.slow]

PANEL_NAMES = ("Lesions", "Quality", "Cases", "Train")


def has_reader(file_name):
    manager = PluginManager()
    manager.register(PluginManifest.from_file(Path(__file__).parents[2] / "napari.yaml"))
    return any(manager.iter_compatible_readers(file_name))


def save_selected_layers(driver, path):
    """Accept the default file type of File > Save Selected Layers."""

    def choose_default(*_arguments, filter, **_options):
        return str(path), filter.split(";;")[0]

    with mock.patch.object(QFileDialog, "getSaveFileName", choose_default):
        get_viewer_widget(driver.viewer)._save_layers_dialog(selected=True)


def get_panel_classes(driver):
    docks = driver.viewer.window.dock_widgets.values()
    return sorted(type(panel).__name__ for panel in docks)


@pytest.mark.parametrize(
    "file_name",
    ["a.png", "1.2.3.PNG", "a.ome.tif", "a.jp2", "a.1.mp4", "a.h264", "a.csv", "a.npy", "a.py", "a.geojson"],
)
def test_the_manifest_does_not_match_other_formats(file_name):
    assert not has_reader(file_name)


@pytest.mark.parametrize(
    "file_name",
    [
        "a.dcm",
        "A.DCM",
        "a.IMA",
        "a.nii.gz",
        "a.nrrd",
        "1.2.840.7",
        "MG.1.2.840.11368",
        "IM.001",
        str(Path.cwd()),
    ]
    + ["I" * length for length in (1, 3, 8, 11, 12, 64)],
)
def test_the_manifest_matches_dicom_volumes_and_directories(file_name):
    assert has_reader(file_name)


def test_the_writer_saves_other_shapes_layers_as_napari_does(tmp_path):
    PluginManager.instance().discover()
    layer = Shapes([np.array([[1.0, 2], [1, 9], [7, 9]])], shape_type="polygon")
    napari_write_shapes(str(tmp_path / "expected.csv"), *layer.as_layer_data_tuple()[:2])
    layer.save(str(tmp_path / "actual.csv"), plugin=PLUGIN_NAME)
    assert (tmp_path / "actual.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_the_default_file_type_follows_the_selected_layer(driver, study, tmp_path):
    box = study["lmlo"].phantom.smooth
    lesion = driver.draw_box(box, "lmlo").lesion
    layer = driver.viewer.layers["Lesions"]
    image_points = [
        driver.viewer.layers["LMLO"].world_to_data(layer.data_to_world(point)) for point in layer.data[0]
    ]
    assert layer.data[0] == pytest.approx(np.array(image_points), abs=1e-3)

    driver.viewer.layers.selection.active = layer
    save_selected_layers(driver, tmp_path / "lesions.csv")
    driver.session.annotations.remove_selected()
    driver.press_key("V")
    driver.drop_files(tmp_path / "lesions.csv")
    ((stack, finding),) = driver.session.annotations.get_accepted()
    assert (stack.info.view, finding.lesion) == ("lmlo", lesion)

    driver.viewer.add_shapes([box.corners])
    save_selected_layers(driver, tmp_path / "shapes.csv")
    assert "shape-type" in read_csv_rows(tmp_path / "shapes.csv")[0]


def test_plain_napari_keeps_its_settings_and_has_one_of_each_panel(open_window, fake_model, study, tmp_path):
    interpreter_settings = sys.getswitchinterval(), gc.get_freeze_count() > 0

    def start():
        viewer = napari.Viewer()
        viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Lesions")
        return viewer

    with mock.patch.object(gc, "freeze") as freeze:
        driver = open_window(start=start)
        (tmp_path / "points.csv").write_text("index,axis-0,axis-1\n0,3,4\n")
        with mock.patch.object(driver.session.loader, "open_paths") as open_study:
            driver.drop_files(tmp_path / "points.csv")
        assert not open_study.called
        assert "points" in driver.viewer.layers
        driver.viewer.open(study["lcc"].path, plugin=PLUGIN_NAME)
        wait_until(lambda: driver.has_panel("Train"))
        driver.wait_until_idle()
    assert not freeze.called
    assert (sys.getswitchinterval(), gc.get_freeze_count() > 0) == interpreter_settings
    assert not driver.session.frame_pacer.is_installed
    assert not driver.get_panel("Lesions").visibleRegion().isEmpty()
    assert driver.get_panel("Quality").visibleRegion().isEmpty()

    panel_classes, cases_panel = get_panel_classes(driver), driver.get_panel("Cases")
    plugins_menu = driver.viewer.window.plugins_menu
    menu = next(submenu for submenu in plugins_menu.findChildren(QMenu) if submenu.title() == "TomoLens")
    next(action for action in menu.actions() if action.text().startswith("Cases")).trigger()
    driver.wait_until_idle()
    assert get_panel_classes(driver) == panel_classes
    assert not cases_panel.visibleRegion().isEmpty()
    for name in PANEL_NAMES:
        driver.viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name)
        driver.wait_until_idle()
    assert get_panel_classes(driver) == panel_classes
    assert isinstance(cases_panel.parent(), QDockWidget)


@pytest.mark.parametrize("command", ["view", "demo"])
def test_the_window_commands_pass_the_device_and_restore_the_switch_interval(command, monkeypatch, qapp):
    from tomolens.cli import window
    from tomolens.gui import launch

    default_interval, intervals = sys.getswitchinterval(), []
    monkeypatch.setattr(window, "diagnose_display", lambda: "")
    monkeypatch.setattr(launch, "view", view := mock.Mock())
    monkeypatch.setattr(launch, "get_session", mock.Mock())
    monkeypatch.setattr(napari, "run", lambda: intervals.append(sys.getswitchinterval()))
    assert main([command, "--device", "cpu"]) == 0
    assert view.call_args.kwargs["device"] == "cpu"
    assert intervals[0] < default_interval == sys.getswitchinterval()
