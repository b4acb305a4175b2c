"""A viewer whose invariants are checked after every action, including that no finding is lost."""

from collections import Counter, deque
from dataclasses import replace

import numpy as np
from napari.layers import Image
from pytestqt.exceptions import capture_exceptions
from qtpy.QtTest import QTest

from support.walk.archive import USER_LAYER, write_archive
from support.walk.oracle import Oracle, get_box_layers, map_to_canvas
from tomolens import Stack, read_stack
from tomolens.gui.canvas.transforms import get_affine
from tomolens.gui.launch import dock_panels
from tomolens.workflows.reading.autosave import load_saved_findings


class CheckedWindow:
    """`open_window` returns a `ViewerDriver`, and `model` is the window's `FakeModel`."""

    def __init__(self, open_window, model, directory, seed):
        self._open_window, self._model, self._directory = open_window, model, directory
        self.rng = np.random.default_rng(seed)
        self.check_counts, self.last_actions = Counter(), deque(maxlen=25)
        self.oracle = Oracle(write_archive(directory / "images"), self.check_counts)
        self._stacks = [
            *map(read_stack, directory.glob("images/*")),
            Stack.from_array(self.oracle.pixels[USER_LAYER]),
        ]
        self._recorded = {}
        self._open_viewer()

    def clear_recorded_findings(self):
        self._recorded.clear()

    def run_action(self, method, edits=False):
        """Run one action, and then all checks."""
        self.last_actions.append(method.__name__)
        self._mutable_ids, self._selected = set(), set()
        self._record_selection()
        try:
            with capture_exceptions() as exceptions:
                method(self)
                self._record_selection()
                self._mutable_ids |= self._selected if edits else set()
                self.driver.process_events()
            if exceptions:
                raise exceptions[0][1]
            self._assert_findings_preserved()
            self.oracle.check(self.driver)
        except Exception as error:
            error.add_note(f"Last actions: {', '.join(self.last_actions)}")
            for layer in self.viewer.layers:
                affine = np.round(get_affine(layer), 2).tolist()
                error.add_note(f"{layer!r}, {'shown' if layer.visible else 'hidden'}, at {affine}")
            raise

    def _open_viewer(self):
        self.driver = self._open_window(self._directory / "images", wait=False)
        self.session, self.viewer = self.driver.session, self.driver.viewer
        self.driver.window.resize(900, 560)
        self.driver.process_events()
        self.driver.window.setUpdatesEnabled(False)  # software OpenGL would dominate the run time
        self.oracle.model, self.oracle.aggregate = "fake", "median"
        self._opened, self._selected = set(), set()
        self.session.annotations.changed.connect(self._record_selection)

    def _record_selection(self):
        if annotation := self.session.annotations.selected:
            self._selected.add(annotation.finding.id)

    def _assert_findings_preserved(self):
        store = self.session.store
        current = {
            finding.id: (store.get_image_id(finding.id), _get_user_fields(finding))
            for finding in store.get_findings()
        }
        self._opened |= {image for image, _ in current.values()} | self.session.case.stacks.keys()
        for finding_id, previous in list(self._recorded.items()):
            if previous[0] in self._opened and current.get(finding_id) != previous:
                assert finding_id in self._mutable_ids, (
                    f"A finding was lost or changed: {previous} to {current.get(finding_id)}"
                )
                assert finding_id not in current or current[finding_id][0] == previous[0], (
                    "A finding moved to another image."
                )
                del self._recorded[finding_id]
        self._recorded |= current

    def _choose_random(self, choices):
        choices = list(choices)
        return choices[self.rng.integers(len(choices))] if choices else None

    def _get_random_point(self):
        """Return a canvas point on an image or, occasionally, anywhere."""
        image_layers = [layer for layer in self.viewer.layers if isinstance(layer, Image) and layer.visible]
        if not image_layers or self.viewer.dims.ndisplay == 3 or self.rng.random() < 0.1:
            return self.rng.uniform(0, [self.session.canvas.height(), self.session.canvas.width()])
        return map_to_canvas(
            self.driver, self.rng.uniform(*self._choose_random(image_layers).extent.world[:, -2:])
        )

    def _press_random_key(self, *names, modifiers=()):
        self.session.canvas.setFocus()
        if (
            box_layers := get_box_layers(self.driver)
        ) and self.viewer.layers.selection.active not in box_layers:
            self.viewer.layers.selection.active = max(box_layers, key=lambda layer: layer.ndim)
        self.driver.press_key(self._choose_random(names), *modifiers)

    def _allow_any_change(self):
        self._mutable_ids = {finding.id for finding in self.driver.findings}

    def _show_panel(self, name):
        if not self.driver.has_panel(name):
            dock_panels(self.viewer)
        return self.driver.show_panel(name)

    def _wait_until_idle(self):
        self._model.release_event.set()
        self.session.viewports.cine_timer.stop()
        self.driver.wait_until_idle()

    def check_idle_state(self):
        """Wait for all tasks, then check the panel, the canvas and the saved annotations."""
        self._wait_until_idle()
        if self.rng.random() < 0.8:
            for key in ("F", "0", "N", *"H" * (not self.session.annotations.boxes_shown)):
                self._press_random_key(key)
            self._wait_until_idle()
        self._assert_findings_preserved()
        QTest.qWait(40)  # box edge widths are updated shortly after a zoom
        self.driver.window.setUpdatesEnabled(True)
        if self.viewer.dims.ndisplay == 2:
            self.oracle.check_screen(self.driver)
        self.driver.window.setUpdatesEnabled(False)
        panel = self._show_panel("Lesions")
        lines = [panel.list.item(row).text() for row in range(panel.list.count())]
        assert self.session.status.activity is None, "A task is still active."
        assert not any("scoring" in line for line in lines), "The list still shows a pending score."
        self.session.autosave.flush()
        saved = {
            finding.id: (stack.fingerprint, _get_user_fields(finding))
            for stack, finding in load_saved_findings(self._stacks)
        }
        pairs = (
            (saved.get(finding_id), self._recorded.get(finding_id)) for finding_id in saved | self._recorded
        )
        mismatches = [pair for pair in pairs if pair[0] != pair[1]]
        assert not mismatches, f"The saved work differs from the recorded findings: {mismatches}"
        self.check_counts["saved"] += len(saved)


def _get_user_fields(finding):
    """Keep the fields that the user edits. `link` is excluded: deleting the other finding clears it."""
    # The image type is saved for the image, not for the finding.
    columns = {name: text for name, text in finding.columns.items() if name != "image_type"}
    return replace(finding.with_result(None), link="", columns=columns)
