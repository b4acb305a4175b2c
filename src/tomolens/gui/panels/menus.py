"""The Open, Import and Export menus, and the list of keyboard shortcuts."""

from collections.abc import Iterable, Mapping
from functools import partial

from qtpy.QtWidgets import QGridLayout, QMenu, QPushButton, QWidget

from tomolens.gui.canvas.actions import Action
from tomolens.gui.canvas.external_layers import ExternalLayerController
from tomolens.gui.canvas.file_dialogs import FileDialogs
from tomolens.gui.controllers.import_export import EXPORTERS, IMPORTERS
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.widgets import factories as ui

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


def create_open_button(dialogs: FileDialogs, layers: ExternalLayerController) -> QPushButton:
    def populate_menu(menu: QMenu) -> None:
        ui.add_menu_action(menu, f"Folder{_ELLIPSIS}", dialogs.open_directory)
        ui.add_menu_action(menu, f"Files{_ELLIPSIS}", dialogs.open_files)
        for layer in layers.image_layers:
            ui.add_menu_action(menu, f"Layer: {layer.name}", partial(layers.open_layer, layer))

    return ui.create_menu_button("Open", populate_menu)


def create_import_button(
    dialogs: FileDialogs, layers: ExternalLayerController, viewports: ViewportController
) -> QPushButton:
    def populate_menu(menu: QMenu) -> None:
        has_image = bool(viewports.all)
        for importer_id, importer in IMPORTERS.items():
            run_import = partial(dialogs.import_file, importer_id)
            enabled = has_image or not importer.needs_viewport
            ui.add_menu_action(menu, importer.label + _ELLIPSIS, run_import, enabled=enabled)
        for layer in layers.annotation_layers:
            ui.add_menu_action(
                menu, f"Layer: {layer.name}", partial(layers.import_layer, layer), enabled=has_image
            )

    return ui.create_menu_button("Import", populate_menu)


def create_export_button(
    dialogs: FileDialogs, layers: ExternalLayerController, worklist: WorklistController
) -> QPushButton:
    def populate_menu(menu: QMenu) -> None:
        add_export = partial(ui.add_menu_action, menu, enabled=bool(worklist.cases))
        for exporter_id, exporter in EXPORTERS.items():
            add_export(exporter.label + _ELLIPSIS, partial(dialogs.export_file, exporter_id))
        add_export("This view's outlines as a Labels layer", layers.export_labels_layer)

    return ui.create_menu_button("Export", populate_menu)


def create_shortcut_list(groups: Mapping[str, Iterable[Action]]) -> QWidget:
    widget = QWidget()
    grid = QGridLayout(widget)
    grid.setVerticalSpacing(0)
    grid.setContentsMargins(0, 0, 0, 0)
    for title, actions in groups.items():
        heading_row = grid.rowCount()
        heading = ui.create_label(title, bold=True)
        heading.setContentsMargins(0, 6, 0, 2)
        grid.addWidget(heading, heading_row, 0, 1, 2)
        for row, action in enumerate(actions, heading_row + 1):
            grid.addWidget(ui.create_label(action.shortcut_text, small=True, bold=True, wrap=False), row, 0)
            grid.addWidget(ui.create_label(action.label, small=True, wrap=False), row, 1)
    grid.setColumnStretch(1, 1)
    return widget
