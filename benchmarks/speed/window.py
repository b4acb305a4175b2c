"""The window.

A real window fills the screen, with the bundled model. Each time runs from the request to the drawn frame.
The first slice's baseline is pydicom with pylibjpeg decoding the whole file, as Duke's reader does;
scrolling's is the same decoded array in bare napari, in a window of the same size; quality's and a click's
are those of the scoring table. A pause is the gap between two ticks of a 5 ms timer, while the reader
scrolls a slice every 0.1 s; its baseline is that scrolling with no other work.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import napari
import numpy as np
from fixtures import BenchmarkContext, BenchmarkVolume, write_labelled_phantoms
from measurement import Measurement, measure_seconds
from pydicom.pixels import pixel_array
from qtpy.QtCore import QEventLoop, Qt, QTimer
from vispy.gloo import gl

import tomolens
from tomolens.gui.interpreter import prioritize_gui_thread
from tomolens.gui.napari_private import get_canvas_widget, get_main_window
from tomolens.gui.session import ViewerSession, get_session
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.settings import PRESETS

_SCROLLED_SLICE_COUNT = 15
_TIMER_INTERVAL_MS = 5
_TIMEOUT_S = 300
_TRAINING_DURATION_S = 20
_IDLE_DURATION_S = 10


def wait_until(condition: Callable[[], object]) -> None:
    """Run the event loop as the viewer does, which releases the GIL to worker threads."""
    deadline = time.monotonic() + _TIMEOUT_S
    loop, timer = QEventLoop(), QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: loop.quit() if condition() or time.monotonic() > deadline else None)
    if not condition():
        timer.start()
        loop.exec()
        timer.stop()
    if not condition():
        raise SystemExit(f"The viewer did not finish within {_TIMEOUT_S} s.")


def measure_until_drawn(
    viewer: napari.Viewer, action: Callable[[], object], is_done: Callable[[], object]
) -> float:
    """Return the seconds from `action` until the frame that shows its result."""
    frame_swapped, end_times = get_canvas_widget(viewer).frameSwapped, []
    wait_until(partial(has_passed, time.monotonic() + 0.03))
    start = time.perf_counter()
    action()
    connection = frame_swapped.connect(lambda: end_times.append(time.perf_counter()) if is_done() else None)
    wait_until(lambda: end_times)
    frame_swapped.disconnect(connection)
    return end_times[0] - start


def has_passed(deadline: float) -> bool:
    return time.monotonic() > deadline


@contextmanager
def record_pauses(session: ViewerSession, pauses: list[float]) -> Iterator[None]:
    """Run cine mode, and append to `pauses` each interval in which the event loop was blocked."""
    tick_times = [time.perf_counter()]
    timer = QTimer(interval=_TIMER_INTERVAL_MS, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: tick_times.append(time.perf_counter()))
    timer.start()
    session.viewports.toggle_cine()
    yield
    session.viewports.toggle_cine()
    timer.stop()
    pauses += np.diff([*tick_times, time.perf_counter()]).tolist()


def measure_scrolling(viewer: napari.Viewer, indices: range) -> float:
    step = partial(viewer.dims.set_current_step, 0)
    return statistics.median(
        measure_until_drawn(viewer, partial(step, index), lambda: True) for index in [*indices] * 3
    )


def measure_napari_scrolling(viewer: napari.Viewer, frames: np.ndarray) -> float:
    plain_viewer = napari.Viewer()
    get_main_window(plain_viewer).resize(get_main_window(viewer).size())
    plain_viewer.add_image(frames, contrast_limits=(0, int(frames.max())))
    step = measure_scrolling(plain_viewer, range(len(frames)))
    plain_viewer.close()
    return step


def measure_opening(session: ViewerSession, volume: BenchmarkVolume) -> float:
    previous_viewport = session.viewports.active
    action = partial(session.loader.open_paths, [volume.path], view=volume.view)
    return measure_until_drawn(
        session.viewer, action, lambda: session.viewports.active not in (None, previous_viewport)
    )


def wait_until_idle(session: ViewerSession) -> None:
    wait_until(lambda: not (session.is_busy or session.viewports.pool.is_busy))


def show_slice(session: ViewerSession, index: int) -> None:
    session.viewports.go_to_slice(index)
    wait_until(lambda: session.viewports.is_up_to_date)


def measure_click(session: ViewerSession, lesion: tomolens.Lesion, *, immediately: bool) -> float:
    """If `immediately`, classification starts before the slice's quality has been scored."""
    show_slice(session, lesion.slice)
    id = session.annotations.add(session.viewports.active.stack, lesion).id
    if not immediately:
        wait_until_idle(session)
    seconds = measure_until_drawn(
        session.viewer, session.inference.classify_selected, lambda: not session.inference.is_scoring(id)
    )
    if not session.annotations.get(id).finding.score:
        raise SystemExit(f"A lesion was not scored. {session.annotations.get(id).finding.problem}")
    return seconds


def measure_pauses(session: ViewerSession, volume: BenchmarkVolume, directory: Path) -> Iterator[Measurement]:
    """The volume has just opened, and the model has not yet loaded."""
    pauses: dict[str, list[float]] = {"loading the model and decoding": [], "scoring": [], "training": []}
    (loading, scoring, training), idle_pauses = pauses.values(), []
    with record_pauses(session, loading):
        session.inference.classify(
            [session.annotations.add(session.viewports.active.stack, volume.lesion).id]
        )
        wait_until(
            lambda: (
                session.models.model
                and not session.models.pool.is_busy
                and not session.viewports.pool.is_busy
            )
        )
    with record_pauses(session, scoring):
        for _ in range(20):
            session.inference.classify_all()
            wait_until(lambda: not session.models.pool.is_busy)

    with record_pauses(session, idle_pauses):
        wait_until(partial(has_passed, time.monotonic() + _IDLE_DURATION_S))

    panel = session.viewer.window.dock_widgets["Train"]
    data = TrainingData(tables=[write_labelled_phantoms(directory, 40)])
    panel.parent().raise_()
    with record_pauses(session, training):
        panel.controller.check_readiness(
            Job(data=data, settings=PRESETS["quick"], out=directory / "run"), False, start_if_ready=True
        )
        wait_until(lambda: panel.controller.is_running or not panel.controller.is_busy)
        if not panel.controller.is_running:
            raise SystemExit("The training did not start.")
        wait_until(partial(has_passed, time.monotonic() + _TRAINING_DURATION_S))
    panel.controller.stop()
    wait_until(lambda: not panel.controller.is_busy)
    session.viewer.window.dock_widgets["Lesions"].parent().raise_()
    for operation, lengths in pauses.items():
        create_row = partial(Measurement, size=volume.name, interface="panel")
        yield create_row(f"Longest pause while {operation}", value=max(lengths), baseline=max(idle_pauses))
        percentile, idle_percentile = (np.percentile(samples, 99) for samples in (lengths, idle_pauses))
        yield create_row("99% of those pauses are under", value=percentile, baseline=idle_percentile)


def measure_reading(
    session: ViewerSession, volume: BenchmarkVolume, baselines: dict[str, float]
) -> Iterator[Measurement]:
    create_row, viewports = partial(Measurement, size=volume.name, interface="panel"), session.viewports
    stack, measure_action = viewports.active.stack, partial(measure_until_drawn, session.viewer)
    for index in range(len(stack)):
        show_slice(session, index)
    wait_until_idle(session)
    frames = np.stack([stack[index] for index in range(_SCROLLED_SLICE_COUNT)])
    scroll_seconds = measure_scrolling(session.viewer, range(_SCROLLED_SLICE_COUNT))
    wait_until_idle(session)
    yield create_row(
        "Scrolling, a decoded slice",
        value=scroll_seconds,
        baseline=measure_napari_scrolling(session.viewer, frames),
    )

    def has_quality() -> bool:
        return viewports.is_up_to_date and session.quality.active_quality is not None

    session.quality._cache.clear()  # scrolling has filled this cache
    gauge_seconds = statistics.median(
        measure_action(partial(viewports.go_to_slice, index), has_quality)
        for index in volume.unclicked_slices
    )
    yield create_row("From scrolling to the gauge", value=gauge_seconds, baseline=baselines["quality"])
    for immediately, (operation, lesions) in zip((True, False), volume.clicks.items(), strict=True):
        seconds = statistics.median(
            measure_click(session, lesion, immediately=immediately) for lesion in lesions
        )
        yield create_row(operation, value=seconds, baseline=baselines["click"])

    count, point = len(session.annotations.listed), volume.lesion.corners.mean(axis=0)
    show_slice(session, volume.lesion.slice)
    wait_until_idle(session)
    propose = partial(session.annotations.propose_outline, viewports.active.rendered, point)
    outline_seconds = measure_action(
        propose,
        lambda: len(session.annotations.listed) > count and session.annotations.selected.finding.score,
    )
    yield create_row("One click: outline and score", value=outline_seconds)
    yield create_row(
        "A slab of 7", value=measure_action(viewports.toggle_slab, lambda: viewports.is_up_to_date)
    )
    viewports.reset_settings()
    yield create_row(
        "A preview with its measures",
        value=measure_action(partial(viewports.update_settings, distortion=("blur", 9)), has_quality),
    )
    viewports.reset_settings()
    wait_until_idle(session)


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    from scoring import measure_torch_baselines

    large, small, baselines = context.full_size, context.small, measure_torch_baselines()
    decoding_seconds = {
        volume: measure_seconds(partial(pixel_array, volume.path, decoding_plugin="pylibjpeg"))
        for volume in (large, small)
    }
    with prioritize_gui_thread():  # as `tomolens view` does
        viewer = tomolens.view()
        gc.freeze()
        yield from measure_session(get_session(viewer), context, baselines, decoding_seconds)
        viewer.close()


def measure_session(
    session: ViewerSession,
    context: BenchmarkContext,
    baselines: dict[str, float],
    decoding_seconds: dict[BenchmarkVolume, float],
) -> Iterator[Measurement]:
    viewer, large, small = session.viewer, context.full_size, context.small
    wait_until(partial(has_passed, time.monotonic() + 1))
    session.canvas.makeCurrent()
    size = f"{get_main_window(viewer).width()} x {get_main_window(viewer).height()}"
    operation = f"First slice in a new window ({size}, {gl.glGetParameter(gl.GL_RENDERER).split(' (')[0]})"
    yield Measurement(
        operation, large.name, "panel", measure_opening(session, large), decoding_seconds[large]
    )
    wait_until(lambda: not session.is_opening)
    yield from measure_pauses(session, large, context.directory)

    times: dict[BenchmarkVolume, list[float]] = {small: [], large: []}
    for volume in [small, large] * 3:
        times[volume].append(measure_opening(session, volume))
        wait_until_idle(session)
    for volume in (large, small):
        first = statistics.median(times[volume])
        yield Measurement(
            "First slice of the next study", volume.name, "panel", first, decoding_seconds[volume]
        )
        measure_opening(session, volume)
        yield from measure_reading(session, volume, baselines)
