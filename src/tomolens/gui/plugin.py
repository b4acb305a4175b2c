"""The reader, writer and sample data contributions of `napari.yaml`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tomolens.core.errors import ImageError
from tomolens.gui.canvas.layer_metadata import BOXES_KEY, IMAGE_STYLE, PATHS_KEY, SAVE_TABLE_KEY
from tomolens.io.read import is_breast_study

LayerData = tuple[Any, dict[str, Any], str]
_NO_LAYERS: list[Any] = [(None,)]  # napari's value for a successful read without layers


def get_reader(path: str | list[str]) -> Callable[..., list[LayerData]] | None:
    """Accept breast studies only, and leave other DICOM and raster files to napari's other readers."""
    return read_study if is_breast_study(path if isinstance(path, str) else path[0]) else None


def read_study(path: str | list[str], boxes: Path | None = None) -> list[LayerData]:
    """Return one view as a lazy layer. In a window, the panels then dock and open the whole study."""
    from tomolens.core.formatting import format_view
    from tomolens.gui.controllers.rendering import DisplaySettings, LazyDisplayArray, render_slice
    from tomolens.workflows.reading.worklist import scan_worklist

    paths = [path] if isinstance(path, str) else list(path)
    worklist = scan_worklist(paths)
    if not worklist.cases:
        if _schedule_docking(worklist.problems):  # napari's dialog would parse a file name as HTML
            return _NO_LAYERS
        raise ImageError(worklist.problems[0])
    stack = worklist.cases[0].select_stacks_to_hang()[0]
    volume = LazyDisplayArray(render_slice(stack, len(stack) // 2, DisplaySettings()))
    _schedule_docking([])
    metadata = {PATHS_KEY: paths, BOXES_KEY: boxes}
    return [(volume, {"name": format_view(stack), "metadata": metadata, **IMAGE_STYLE}, "image")]


def write_lesions(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    """Save a Lesions layer as the lesion table, and any other Shapes layer with napari's own writer.

    The manifest selects writers by layer type only, so napari may call this for any Shapes layer.
    """
    if save_table := attributes.get("metadata", {}).get(SAVE_TABLE_KEY):
        save_table(Path(path))
        return [path]
    from napari_builtins.io import napari_write_shapes

    written_path = napari_write_shapes(path, data, attributes)
    return [written_path] if written_path else []


def load_phantom_sample() -> list[LayerData]:
    from tomolens.workflows.reading.demo import write_demo_study

    image, table = write_demo_study()
    return read_study(str(image), table)


def _schedule_docking(warnings: list[str]) -> bool:
    """Dock the panels on the next event loop pass and show `warnings`. Return False without a viewer."""
    import napari

    if (viewer := napari.current_viewer()) is None:
        return False
    from qtpy.QtCore import QTimer

    from tomolens.gui.launch import dock_panels
    from tomolens.gui.napari_private import get_main_window
    from tomolens.gui.session import get_session

    def dock() -> None:
        dock_panels(viewer)
        if warnings:
            get_session(viewer).status.show_warnings(warnings)

    QTimer(get_main_window(viewer), singleShot=True, timeout=dock).start()
    return True
