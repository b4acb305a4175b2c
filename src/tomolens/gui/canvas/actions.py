"""The table of actions by stable ID, which supplies the key bindings, the buttons and the shortcut list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.mouse import CONTROL_KEY_NAME, MouseController
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.explanation import ExplanationController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.search import SearchController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController


@dataclass(frozen=True)
class Action:
    """`keys` are in napari's notation, separated by spaces. The first is displayed."""

    label: str
    keys: str
    run: Callable[[], object]

    @property
    def shortcut_text(self) -> str:
        return self.keys.split()[0].replace("Control-", f"{CONTROL_KEY_NAME}+").replace("Shift-", "Shift+")


class ActionRegistry:
    def __init__(
        self,
        worklist: WorklistController,
        viewports: ViewportController,
        case: CaseController,
        annotations: AnnotationController,
        inference: InferenceController,
        search: SearchController,
        explanation: ExplanationController,
        camera: Camera,
        mouse: MouseController,
    ) -> None:
        self._mouse = mouse
        table = {
            "Slices and views": {
                "next_slice": Action("Next slice", "Down Right", partial(viewports.step_slice, 1)),
                "previous_slice": Action("Previous slice", "Up Left", partial(viewports.step_slice, -1)),
                "toggle_cine": Action("Cine", "Space", viewports.toggle_cine),
                "toggle_slab": Action("Thick slab", "S", viewports.toggle_slab),
                "next_view": Action("Next view", "V", viewports.activate_next),
                "layout_one": Action("One view", "1", partial(viewports.set_layout, "one")),
                "layout_pair": Action("Right and left", "2", partial(viewports.set_layout, "pair")),
                "layout_all": Action("All views", "4", partial(viewports.set_layout, "all")),
                "fit": Action("Fit", "F", camera.restore_slice_mode),
                "actual_size": Action("One to one", "Z", camera.zoom_to_actual_size),
                "invert": Action(
                    "Invert", "I", lambda: viewports.update_settings(inverted=not viewports.settings.inverted)
                ),
                "reset_display": Action("Reset", "0", viewports.reset_settings),
            },
            "Tools": {
                "tool_browse": Action("Browse", "B Escape", partial(mouse.set_tool, "browse")),
                "tool_mark": Action("Mark", "M", partial(mouse.set_tool, "mark")),
                "tool_window": Action("Window", "W", partial(mouse.set_tool, "window")),
                "tool_ruler": Action("Ruler", "R", partial(mouse.set_tool, "ruler")),
                "tool_outline": Action("Outline", "E", partial(mouse.set_tool, "outline")),
            },
            "Lesions": {
                "find_lesions": Action("Find lesions", "L", search.find_lesions),
                "classify": Action("Classify", "C", inference.classify_selected),
                "classify_all": Action("Classify all", "A", inference.classify_all),
                "toggle_heat_map": Action("Heat map", "X", explanation.toggle),
                "next_lesion": Action("Next lesion", "N", partial(annotations.step_selection, 1)),
                "previous_lesion": Action("Previous lesion", "P", partial(annotations.step_selection, -1)),
                "accept_candidate": Action("Accept candidate", "Enter", annotations.accept_selected),
                "delete": Action("Delete or dismiss", "Delete Backspace", annotations.remove_selected),
                "toggle_candidates": Action("Hide candidates", "K", annotations.toggle_candidates),
                "toggle_boxes": Action("Hide boxes", "H", annotations.toggle_boxes),
                "toggle_outlines": Action("Hide outlines", "O", annotations.toggle_outlines),
                "undo": Action("Undo", "Control-Z", annotations.store.undo),
                "redo": Action("Redo", "Control-Shift-Z", annotations.store.redo),
            },
            "Cases": {
                "next_case": Action("Next case", "PageDown", partial(case.step_case, 1)),
                "previous_case": Action("Previous case", "PageUp", partial(case.step_case, -1)),
                "toggle_done": Action("Done", "D", worklist.toggle_done),
            },
        }
        self.groups = {title: list(group.values()) for title, group in table.items()}
        self._actions = {action_id: action for group in table.values() for action_id, action in group.items()}

    def __getitem__(self, action_id: str) -> Action:
        return self._actions[action_id]

    def bind_keys(self, target: Any) -> None:
        """Bind on the viewer or a TomoLens layer. Any other layer keeps its own keys while it is selected."""
        for action in self._actions.values():
            for key in action.keys.split():
                target.bind_key(key, self._create_handler(action), overwrite=True)

    def _create_handler(self, action: Action) -> Callable[[object], None]:
        def on_key(_target: object) -> None:
            if not self._mouse.is_napari_dragging:
                action.run()

        return on_key
