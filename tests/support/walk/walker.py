"""A simulated user who performs random actions at random times."""

import csv

import numpy as np
from napari.layers._layer_actions import _duplicate_layer
from qtpy.QtCore import QCoreApplication, QEvent, QPoint
from qtpy.QtTest import QTest

from support.viewer_driver import CTRL, LEFT, RIGHT, SHIFT, get_center
from support.walk.archive import USER_LAYER
from support.walk.checked_window import CheckedWindow
from support.walk.oracle import get_box_layers

_IDLE_CHECK_INTERVAL = 50
_MAX_BOXES = 8
_ACTIONS = {}


def action(weight, *, edits=False):
    """Register an action. Only one that `edits` may change or remove a finding, and only a selected one."""

    def register(method):
        _ACTIONS[method] = weight, edits
        return method

    return register


class RandomWalker(CheckedWindow):
    def walk(self, steps):
        methods, weights = list(_ACTIONS), np.array([weight for weight, _ in _ACTIONS.values()])
        for step, action_index in enumerate(
            self.rng.choice(len(methods), steps, p=weights / weights.sum()), 1
        ):
            self.run_action(methods[action_index], edits=_ACTIONS[methods[action_index]][1])
            if step % _IDLE_CHECK_INTERVAL == 0:
                self.run_action(RandomWalker.check_idle_state)

    # Reading

    @action(10)
    def scroll_slices(self):
        self.driver.scroll_wheel(int(self.rng.integers(-2, 3)), self._get_random_point())

    @action(4)
    def step_slice(self):
        self._press_random_key("Up", "Down")

    @action(2)
    def drag_slider(self):
        slider = self.session.slice_bar.slider
        QTest.mouseClick(slider, LEFT, pos=QPoint(int(self.rng.integers(1, max(slider.width(), 2))), 27))

    @action(5)
    def change_view(self):
        self._press_random_key("V", "V", "1", "2", "4", "4")

    @action(3)
    def change_display_settings(self):
        self._press_random_key("S", "I", "0", "0", "O")

    @action(1)
    def toggle_cine(self):
        self._press_random_key("Space")

    @action(1)
    def hide_boxes(self):
        self._press_random_key("H")

    @action(1)
    def adjust_window_level(self):
        self.driver.drag(
            start := self._get_random_point(), start + self.rng.uniform(-30, 30, 2), button=RIGHT
        )

    @action(2)
    def zoom_camera(self):
        self.driver.scroll_wheel(int(self.rng.integers(-3, 3)), self._get_random_point(), CTRL)

    @action(8)
    def fit_viewports(self):
        self._press_random_key("F")

    @action(1)
    def preview_distortion(self):
        combo = self._show_panel("Quality").distortion
        if combo.isEnabled():
            self.driver.select_combo_item(
                combo, combo.itemText(self._choose_random([0, 0, *range(combo.count())]))
            )

    @action(0.5)
    def score_every_slice(self):
        self.session.quality.score_all_slices()

    @action(2.5)
    def change_case(self):
        self._press_random_key("PageDown", "PageUp")

    @action(2)
    def click_case_or_image(self):
        panel = self._show_panel("Cases")
        rows = self._choose_random([panel.cases, panel.images])
        if rows.count():
            self.driver.click_list_row(rows, self._choose_random(range(rows.count())))

    @action(1)
    def override_metadata(self):
        metadata_form = self._show_panel("Cases").metadata_form
        if metadata_form.isEnabled() and (
            box := self._choose_random([metadata_form.view, metadata_form.image_type, None])
        ):
            self.driver.select_combo_item(box, box.itemText(self._choose_random(range(box.count()))))
        elif metadata_form.isEnabled():
            self.session.case.set_spacing((1.0, *[self._choose_random([0.2, 0.25])] * 2))

    # Marking

    @action(6, edits=True)
    def draw_box(self):
        if len(self.driver.findings) >= _MAX_BOXES:
            self.select_next_lesion()
            self.delete_selected()
            return
        self._press_random_key("M")
        start = self._get_random_point()
        ends = np.array([start, start + self.rng.uniform(10, 20, 2) * self.session.camera.zoom])
        self.driver.drag(*ends)

    @action(1)
    def click_mass(self):
        self._press_random_key("M")
        self.driver.click(self._get_random_point())

    @action(4, edits=True)
    def drag_box(self):
        viewport = self.driver.get_viewport()
        if viewport and (
            annotation := self._choose_random(self.session.annotations.get_for_stack(viewport.stack))
        ):
            self._press_random_key("B")
            lesion = annotation.finding.lesion
            start = self.driver.map_to_canvas(self._choose_random([get_center(lesion), *lesion.corners]))
            self.driver.drag(start, start + self.rng.uniform(-25, 25, 2))

    @action(2, edits=True)
    def interrupt_drag(self):
        self._press_random_key("M", "B", "R", "E")
        if (layer := self.viewer.layers.selection.active) in get_box_layers(self.driver) and layer.ndim == 3:
            layer.mode = self._choose_random(["pan_zoom", "pan_zoom", "add_rectangle", "select"])
        self.driver.send_mouse_event("ButtonPress", start := self._get_random_point())
        self.driver.send_mouse_event("Move", start + 15)
        self._allow_any_change()
        self._press_random_key("Down", "V", "PageDown", "PageUp", "Delete", "N", "1", "4")
        QTest.qWait(12)
        self.driver.send_mouse_event("Move", start + 30)
        self.driver.send_mouse_event("ButtonRelease", start + 30)
        self._press_random_key("B")

    @action(1, edits=True)
    def correct_outline(self):
        if (annotation := self.session.annotations.selected) and self.driver.get_viewport():
            self._press_random_key("E")
            self.driver.drag(*self.driver.map_to_canvas(annotation.finding.lesion.corners[:3] + 3))

    @action(1.5)
    def use_napari_tools(self):
        if layer := next((layer for layer in get_box_layers(self.driver) if layer.ndim == 3), None):
            self._allow_any_change()
            self.viewer.layers.selection.active = layer
            layer.mode = self._choose_random(["add_rectangle", "add_ellipse", "select", "select"])
            self.driver.drag(start := self._get_random_point(), start + self.rng.uniform(20, 40, 2))
            self.driver.press_key("B")

    @action(6)
    def select_next_lesion(self):
        self._press_random_key("N", "P")

    @action(1)
    def click_lesion_list(self):
        if (rows := self._show_panel("Lesions").list).count():
            self.driver.click_list_row(rows, self._choose_random(range(rows.count())))

    @action(2)
    def delete_selected(self):
        if annotation := self.session.annotations.selected:
            self._mutable_ids = {annotation.finding.id}
        self._press_random_key("Delete")

    @action(4)
    def undo_or_redo(self):
        self._allow_any_change()
        self._press_random_key("Z", modifiers=[self._choose_random([CTRL, CTRL, CTRL | SHIFT])])

    @action(1)
    def undo_and_redo(self):
        """Redo reverses undo, so no finding may change."""
        if self.session.store.can_undo and not self.session.is_opening:
            self._press_random_key("Z", modifiers=[CTRL])
            self._press_random_key("Z", modifiers=[CTRL | SHIFT])

    @action(2, edits=True)
    def edit_finding_form(self):
        form = self._show_panel("Lesions").form
        if self.session.annotations.selected and (
            box := self._choose_random([form.subtype, form.birads, form.link, None])
        ):
            self.driver.select_combo_item(box, box.itemText(self._choose_random(range(box.count()))))
            if box is not form.subtype:  # the category is copied to linked findings
                self._mutable_ids = {
                    partner.finding.id
                    for partner in self.session.annotations.get_linked(self.session.annotations.selected)
                }
        elif annotation := self.session.annotations.selected:
            form.note.setFocus()
            QTest.keyClicks(form.note, "ab")
            assert self.session.annotations.get(annotation.finding.id).finding.note == form.note.text(), (
                "A note is not kept."
            )

    @action(1)
    def import_table(self):
        """Import a box for any case, sometimes with a different image type."""
        name = self._choose_random(name for name in self.oracle.pixels if name != USER_LAYER)
        box = {"slice": 0, "x": self._choose_random([5, 20.5]), "y": 12, "width": 14, "height": 16}
        row = {"file": f"images/{name}", **box, "image_type": self._choose_random(["", "dbt", "mammogram"])}
        with (table := self._directory / f"{self.rng.integers(2**31)}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([row.keys(), row.values()])
        self.driver.drop_files(table, wait=False)

    @action(0.5)
    def reopen_study(self):
        self.driver.drop_files(
            self._directory / "images" / self._choose_random(["", "", "", "7.dcm"]), wait=False
        )

    # Scoring

    @action(9)
    def classify_lesions(self):
        self._press_random_key("A", "A", "A", "C", "C", "X")

    @action(3)
    def block_or_release_model(self):
        self._model.release_event.clear() if self.rng.random() < 0.3 else self._model.release_event.set()

    @action(6)
    def wait_until_idle(self):
        if self._model.release_event.is_set() and not self.session.viewports.cine_timer.isActive():
            self.driver.wait_until_idle()

    @action(2)
    def cancel_tasks(self):
        self.session.status.cancel()

    @action(1)
    def cancel_loading(self):
        self._choose_random(
            [self.change_case, self.reopen_study, self.override_metadata, self.import_table]
        )()
        for _ in range(self.rng.integers(4)):
            QTest.qWait(3)
        self.session.status.cancel()

    @action(1)
    def change_model(self):
        self.oracle.model, self.oracle.aggregate = self._choose_random(["fake", "other"]), "median"
        self.session.models.set_model(self._directory if self.oracle.model == "other" else None)

    @action(0.7)
    def change_aggregate(self):
        self.oracle.aggregate = self._choose_random(["mean", "median"])
        self.session.inference.set_aggregate(self.oracle.aggregate)

    # napari operations

    @action(1)
    def rename_layer(self):
        if layer := self._choose_random(self.viewer.layers):
            layer.name = self._choose_random(["Lesions", "LCC", "<b>x", ""])

    @action(0.4)
    def remove_layer(self):
        if layer := self._choose_random(self.viewer.layers):
            self.viewer.layers.remove(layer)

    @action(0.7)
    def duplicate_layer(self):
        """Duplicate a layer as napari's context menu does, keeping at most two copies."""
        copies = [layer for layer in self.viewer.layers if layer.source.parent is not None]
        if len(copies) > 1:
            self.viewer.layers.remove(copies[0])
        elif layer := self._choose_random(self.viewer.layers):
            self.viewer.layers.selection.active = layer
            _duplicate_layer(self.viewer.layers)

    @action(1)
    def reorder_layers(self):
        if count := len(self.viewer.layers):
            self.viewer.layers.move(*self.rng.integers(count, size=2).tolist())

    @action(1)
    def transform_layer(self):
        if layer := self._choose_random(self.viewer.layers):
            plane = {"translate": self.rng.uniform(-20, 20, 2), "scale": self.rng.uniform(0.6, 1.6, 2)}
            name = self._choose_random(
                [*plane, "rotate"] if layer.source.parent or layer.name != USER_LAYER else plane
            )
            value = [*getattr(layer, name)[:-2], *plane[name]] if name in plane else 90
            setattr(layer, name, value)

    @action(0.2)
    def add_user_layer(self):
        if all(layer.data is not self.oracle.pixels[USER_LAYER] for layer in self.viewer.layers):
            self.viewer.add_image(self.oracle.pixels[USER_LAYER], name=USER_LAYER)
        user_layer = next(
            layer for layer in self.viewer.layers if layer.data is self.oracle.pixels[USER_LAYER]
        )
        self.session.external_layers.open_layer(user_layer)

    @action(0.7)
    def leave_slice_mode(self):
        dims, grid = self.viewer.dims, self.viewer.canvas.grid
        self._choose_random(
            [
                dims.roll,
                dims.transpose,
                lambda: setattr(dims, "ndisplay", 5 - dims.ndisplay),
                lambda: setattr(grid, "enabled", not grid.enabled),
            ]
        )()

    @action(1)
    def move_napari_slider(self):
        if (dims := self.viewer.dims).ndim > 2:
            dims.set_current_step(0, self._choose_random(range(dims.nsteps[0])))

    @action(0.5)
    def flip_camera(self):
        self.viewer.scene.camera.orientation2d = (
            self._choose_random(["down", "down", "up"]),
            self._choose_random(["right", "left"]),
        )

    @action(0.4)
    def close_panel(self):
        if panel := self._choose_random(self.viewer.window.dock_widgets.values()):
            self.viewer.window.remove_dock_widget(panel)
            panel.deleteLater()
            QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)

    @action(0.15)
    def close_window(self):
        self._choose_random([self.viewer, self.driver.window]).close()
        QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        self._open_viewer()
