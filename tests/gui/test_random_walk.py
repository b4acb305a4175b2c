"""Random actions against the oracle. `TOMOLENS_WALK=SEED:STEPS` sets the seed and the step count."""

import os

import numpy as np
import pytest

from support.walk.walker import RandomWalker
from tomolens import Lesion
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.core.orientation import Orientation
from tomolens.gui.controllers import rendering
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.workflows.reading.autosave import Autosave

pytestmark = [pytest.mark.gui, pytest.mark.slow]

SEED, STEPS = map(int, os.environ.get("TOMOLENS_WALK", "0:500").split(":"))
CHECK_NAMES = {"features", "list", "card", "label", "tissue", "viewport", "tissue on screen", "saved"}


@pytest.fixture
def walker(open_window, fake_model, tmp_path):
    return RandomWalker(open_window, fake_model, tmp_path, SEED)


@pytest.mark.timeout(300 + STEPS // 2)
def test_random_actions_preserve_scores_and_findings(walker):
    walker.walk(STEPS)
    assert {name for name in CHECK_NAMES if walker.check_counts[name] < STEPS // 500} == set()


def test_oracle_detects_each_injected_fault(walker, monkeypatch):
    driver, session = walker.driver, walker.session
    to_world, render = Viewport.map_to_world, rendering.render_slice

    def move_box():
        annotation = session.annotations.selected
        session.annotations.set_box(
            annotation.stack,
            annotation.finding.lesion.slice,
            annotation.finding.lesion.corners + 1,
            annotation.finding.id,
        )

    def change_model():
        walker.oracle.model = "other"
        session.models.set_model("elsewhere")

    def step_slice():
        session.viewports.step_slice(1)

    def render_next_slice(stack, index, settings):
        return rendering.RenderedSlice(
            stack, index, settings, render(stack, (index + 1) % len(stack), settings).pixels
        )

    def score_one_box():
        """Reset to one scored box, and check that the oracle accepts that state."""
        session.image_layers.close_case()
        session.models.set_model(None)
        walker.oracle.model = "fake"
        for finding in session.store.get_findings():
            session.store.remove(finding.id)
        session.loader.show_lesion(driver.session.worklist.cases[0].stacks[0], Lesion(2, 10, 20, 14, 16))
        driver.wait_until_idle()
        session.inference.classify_all()
        driver.wait_until_idle()
        walker.clear_recorded_findings()
        walker.run_action(RandomWalker.check_idle_state)

    def run_and_check(action):
        walker.run_action(lambda _: (action(), driver.wait_until_idle()), edits=action is move_box)
        walker.run_action(RandomWalker.check_idle_state)

    faults = [
        (
            Finding,
            "with_lesion",
            lambda self, lesion: Finding(**vars(self) | {"lesion": lesion}),
            move_box,
            "score",
        ),
        (ModelController, "set_model", lambda *_: None, change_model, "score"),
        (Viewport, "map_to_world", lambda self, stored: to_world(self, stored) + 1, move_box, "other tissue"),
        (
            Orientation,
            "map_to_display",
            lambda _, points, shape: shape[1:] - np.asarray(points),
            move_box,
            "tissue",
        ),
        ("tomolens.gui.controllers.viewports", "render_slice", render_next_slice, step_slice, "other tissue"),
        (Autosave, "_write_pending", lambda _: None, move_box, "saved work"),
        (
            FindingStore,
            "clear_scores",
            lambda store, *_: store.remove(driver.findings[0].id),
            change_model,
            "lost",
        ),
    ]
    for owner, name, replacement, action, expected_message in faults:
        score_one_box()
        with monkeypatch.context() as patch:
            patch.setattr(*([f"{owner}.{name}"] if isinstance(owner, str) else [owner, name]), replacement)
            with pytest.raises(AssertionError, match=expected_message):
                run_and_check(action)
