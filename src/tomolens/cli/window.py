"""The `view` and `demo` commands, which start the GUI."""

import os
import subprocess
import sys
from argparse import Namespace

from tomolens.cli.terminal import print_messages, report_problems, show_progress_bar
from tomolens.core.errors import TomoLensError
from tomolens.models.directory import read_card

_QT_PROBE_SCRIPT = "from qtpy.QtGui import QGuiApplication; QGuiApplication([])"


def run_view(arguments: Namespace) -> int:
    for path in filter(None, (*arguments.images, arguments.boxes, arguments.paths)):
        if not path.exists():
            raise TomoLensError(f"There is no file or directory {path}.")
    read_card(arguments.model)
    if display_error := diagnose_display():
        raise TomoLensError(f"{display_error} `tomolens classify` needs no window.")
    from tomolens.gui.launch import run_viewer

    return run_viewer(
        arguments.images or None,
        arguments.boxes,
        paths=arguments.paths,
        view=arguments.view,
        image_type=arguments.image_type,
        model=arguments.model,
        device=arguments.device,
    )


def run_demo(arguments: Namespace) -> int:
    from tomolens.workflows.reading.demo import write_demo_study

    card = read_card(arguments.model)
    if arguments.no_window:
        return _print_demo(arguments)
    if display_error := diagnose_display():
        print_messages(f"{display_error} The demo prints its scores instead.")
        return _print_demo(arguments)
    from tomolens.gui.launch import run_viewer

    image_path, table_path = write_demo_study()
    options = {"model": arguments.model, "device": arguments.device}
    if card.detector:
        return run_viewer(image_path, find_lesions=True, **options)
    return run_viewer(image_path, table_path, classify=True, **options)


def _print_demo(arguments: Namespace) -> int:
    from tomolens.core.formatting import UNRECOGNIZED_RESULT
    from tomolens.io.outputs import require_raster_export_path
    from tomolens.io.read import read_stack
    from tomolens.models.loading import load_model
    from tomolens.workflows.classify import classify_rows
    from tomolens.workflows.detect import detect_in_stacks
    from tomolens.workflows.reading.demo import match_demo_candidates, write_demo_image, write_demo_study
    from tomolens.workflows.rows import place_rows, problem_lines

    require_raster_export_path(arguments.out)
    image_path, table_path = write_demo_study()
    stack, rows = read_stack(image_path), place_rows(table_path)
    with show_progress_bar() as progress:
        model = load_model(arguments.model, device=arguments.device, progress=progress)
        if model.card.detector:
            output = detect_in_stacks(model, [stack], progress=progress, classify=False)
            rows, summary = match_demo_candidates(output.rows, rows)
            problems = output.problems
        else:
            summary, problems = ["The model has no detector, so the phantom's known boxes are scored."], []
        rows = classify_rows(model, rows, progress=progress)
    write_demo_image(stack, rows, arguments.out)
    print("Synthetic phantom: these scores only demonstrate the software. Research use only.")
    print(*summary, sep="\n")
    notes: dict[str, None] = {}
    for row in rows:
        if row.finding and (score := row.finding.score):
            details = ", ".join(f"{name} {value:.2f}" for name, value in score.component_scores.items())
            verdict = score.verdict if score.is_lesion_recognized else UNRECOGNIZED_RESULT
            print(f"{row.finding.note}: malignancy {score.malignancy:.2f}, {verdict} ({details})")
            notes |= dict.fromkeys(score.notes)
    print(*notes, *model.card.headline(), f"Picture: {arguments.out}", sep="\n")
    return report_problems([*problems, *problem_lines(rows)])


def diagnose_display() -> str:
    """Return the reason why no window can open, or an empty string if one can."""
    has_display = sys.platform in ("win32", "darwin") or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))
    if not has_display or os.getenv("QT_QPA_PLATFORM") in ("offscreen", "minimal"):  # they have no OpenGL
        return "There is no display to open a window on."
    # Qt aborts the process if it cannot initialize, so the probe runs in a subprocess.
    probe = subprocess.run([sys.executable, "-P", "-c", _QT_PROBE_SCRIPT], capture_output=True)
    if b"QtBindingsNotFoundError" in probe.stderr:
        return "Qt cannot be loaded: install TomoLens with its pyqt5 or pyqt6 extra, and Qt's libraries."
    if b"no Qt platform plugin could be initialized" in probe.stderr:
        return "Qt cannot reach the display, or lacks system libraries (scripts/demo.sh installs them)."
    return ""
