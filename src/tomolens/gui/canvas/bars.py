"""The tool bar above the canvas and the slice bar below it."""

from functools import partial

from napari import Viewer
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QMenu, QPushButton, QSizePolicy, QSpinBox, QWidget

from tomolens.gui.canvas.actions import ActionRegistry
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.mouse import TOOL_HINTS, MouseController
from tomolens.gui.canvas.slice_slider import SliceSlider
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.quality import QualityController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.napari_private import get_canvas_widget, get_sliders_widget
from tomolens.gui.widgets.factories import (
    add_menu_action,
    create_button,
    create_label,
    create_menu_button,
    create_row,
    set_tooltip,
    stop_key_propagation,
)
from tomolens.gui.widgets.gauge import Gauge

_LAYOUT_LABELS = {"one": "1", "pair": "2", "all": "4"}
_BAR_STYLE = "QPushButton { padding: 3px 8px; font-size: 9pt } QLabel, QSpinBox { font-size: 9pt }"


def install_bars(canvas: QWidget, tool_bar: QWidget, slice_bar: QWidget) -> None:
    for index, bar in ((0, tool_bar), (2, slice_bar)):
        canvas.parentWidget().layout().insertWidget(index, bar)
        bar.setStyleSheet(_BAR_STYLE)
        bar.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        stop_key_propagation(bar)
        bar.hide()


class ToolBar(QWidget):
    def __init__(
        self,
        worklist: WorklistController,
        viewports: ViewportController,
        case: CaseController,
        mouse: MouseController,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self._worklist, self._viewports, self._mouse = worklist, viewports, mouse

        def create_toggle(action_id: str, text: str = "", tooltip: str = "") -> QPushButton:
            action = actions[action_id]
            return create_button(text or action.label, action, tooltip or action.label, checkable=True)

        self._tool_buttons = {
            tool: create_toggle(f"tool_{tool}", "", hint) for tool, hint in TOOL_HINTS.items()
        }
        self._layout_buttons = {
            name: create_toggle(f"layout_{name}", text) for name, text in _LAYOUT_LABELS.items()
        }
        self._invert_button = create_toggle("invert")
        self.setLayout(
            create_row(
                *self._tool_buttons.values(),
                None,
                create_label("Views", wrap=False),
                *self._layout_buttons.values(),
                10,
                create_button("Fit", actions["fit"]),
                create_button("1:1", actions["actual_size"], "One image pixel per screen pixel"),
                None,
                create_menu_button("Presets", self._populate_presets),
                self._invert_button,
                create_button(
                    "Reset", actions["reset_display"], "The file's window, with no slab or preview"
                ),
                spacing=2,
            )
        )
        self.layout().setContentsMargins(0, 0, 0, 3)
        for signal in (viewports.changed, case.changed, mouse.changed):
            signal.connect(self._refresh)

    def _refresh(self) -> None:
        self.setVisible(bool(self._viewports.all) or self._worklist.current_case is not None)
        for tool, button in self._tool_buttons.items():
            button.setChecked(tool == self._mouse.tool)
        for layout, button in self._layout_buttons.items():
            button.setChecked(layout == self._viewports.layout)
            button.setEnabled(len(self._viewports.all) > 1)
        self._invert_button.setChecked(self._viewports.settings.inverted)

    def _populate_presets(self, menu: QMenu) -> None:
        if viewport := self._viewports.active:
            for index, window in enumerate(viewport.stack.get_greyscale(viewport.slice_index).windows):
                select = partial(self._viewports.update_settings, preset=index, level=0.0, width=1.0)
                add_menu_action(menu, window.name or f"Window {index + 1}", select)


class SliceBar(QWidget):
    def __init__(
        self,
        viewer: Viewer,
        worklist: WorklistController,
        viewports: ViewportController,
        case: CaseController,
        quality: QualityController,
        camera: Camera,
        actions: ActionRegistry,
        slider: SliceSlider,
    ) -> None:
        super().__init__()
        self._viewer, self._worklist, self._viewports = viewer, worklist, viewports
        self._quality, self._camera, self.slider, self.gauge = quality, camera, slider, Gauge(viewer, 46)
        self.cine_rate = self._create_spin_box(60, 10, "", " /s", "Slices per second in cine")
        self.slab_size = self._create_spin_box(
            99, 1, "Slab ", "", "Show the maximum over this many slices (S)"
        )
        self._cine_button = create_button("Cine", actions["toggle_cine"], checkable=True)
        self._quality_label = create_label(wrap=False)
        self._quality_label.setMinimumWidth(self.fontMetrics().horizontalAdvance("Quality 0.00") + 8)
        self.cine_rate.valueChanged.connect(viewports.set_cine_rate)
        self.slab_size.valueChanged.connect(lambda size: viewports.update_settings(slab_size=size))
        self._volume_controls = [self._cine_button, self.cine_rate, slider, self.slab_size]
        self.setLayout(create_row(*self._volume_controls, 6, self.gauge, self._quality_label))
        self.layout().setContentsMargins(0, 2, 0, 0)
        for signal in (viewports.changed, case.changed, quality.changed, camera.mode_changed):
            signal.connect(self._refresh)

    def _create_spin_box(self, maximum: int, value: int, prefix: str, suffix: str, tooltip: str) -> QSpinBox:
        box = QSpinBox(
            minimum=1, maximum=maximum, value=value, prefix=prefix, suffix=suffix, keyboardTracking=False
        )
        box.setAlignment(Qt.AlignmentFlag.AlignCenter)
        box.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        box.setFixedWidth(104 if prefix else 92)
        for signal in (box.valueChanged, box.editingFinished):
            signal.connect(lambda *_: get_canvas_widget(self._viewer).setFocus() if box.hasFocus() else None)
        set_tooltip(box, tooltip)
        return box

    def _refresh(self) -> None:
        viewport, slab_size = self._viewports.active, self._viewports.settings.slab_size
        is_visible = (
            viewport is not None or self._worklist.current_case is not None
        ) and self._camera.is_slice_mode
        self.setVisible(is_visible)
        get_sliders_widget(self._viewer).setVisible(not is_visible or self._viewer.dims.ndim > 3)
        for control in self._volume_controls:
            control.setEnabled(viewport is not None and len(viewport.stack) > 1)
        self._cine_button.setChecked(self._viewports.cine_timer.isActive())
        self.gauge.set_quality(self._quality.active_quality)
        self._quality_label.setText(f"Quality {self.gauge.text}")
        if self.slab_size.value() != slab_size:
            self.slab_size.setValue(slab_size)
