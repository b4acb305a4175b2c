"""Descriptions of the images in a file or directory, from headers only and without patient identifiers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tomolens.core.errors import ImageError
from tomolens.core.greyscale import VoiTransform, Window
from tomolens.core.stack import Stack
from tomolens.io.read import AnyPath, find_stacks, with_view
from tomolens.io.views import require_single_image

Description = dict[str, Any]
"""One JSON object of the output of `tomolens info --json`."""


def describe_images(path: AnyPath, view: str | None = None) -> list[Description]:
    """Return a description of each stack at `path`, then `{"problem": message}` for each unreadable file.

    Raises `ImageError` if there is no stack, or if `view` is specified for more than one.
    """
    scan = find_stacks([path])
    if not scan.stacks:
        raise ImageError(scan.problems[0])
    require_single_image(view, len(scan.stacks))
    stacks = [with_view(stack, view) if view else stack for stack in scan.stacks]
    if Path(path).is_dir() and any(stack.info.duke for stack in stacks):
        from tomolens.io.duke.paths_table import apply_views_from_directories

        stacks = apply_views_from_directories(stacks, [Path(path)])
    return [*map(_describe_stack, stacks), *({"problem": problem} for problem in scan.problems)]


def format_descriptions(descriptions: Sequence[Description]) -> str:
    return "\n\n".join(entry.get("problem") or _format_description(entry) for entry in descriptions)


def _describe_stack(stack: Stack) -> Description:
    info = stack.info
    notes = list(info.notes)
    try:
        windows = stack.source.get_greyscale(len(stack) // 2).windows
    except ImageError as error:
        windows = ()
        notes.append(str(error))
    if info.duke and not info.side:
        notes.append(
            "Duke's files label every breast as left. Specify the view, or open the file with Duke's tables."
        )
    spacings = {stack.get_pixel_spacing(index) for index in range(len(stack))}
    properties = {
        "side": info.side,
        "projection": info.projection,
        "image type": info.image_type,
        "pixel spacing": info.spacing_mm[1],
        "slice spacing": info.spacing_mm[0] or len(stack) == 1,
        "window": windows,
    }
    return {
        "file": str(info.path),
        "files": len(info.files) or 1,
        "title": info.title,
        "content": info.kind_description,
        "image_type": info.image_type,
        "shape": list(stack.shape),
        "dtype": stack.dtype.name,
        "view": info.view,
        "side": info.side,
        "projection": info.projection,
        "modifiers": list(info.modifiers),
        "spacing_mm": list(info.spacing_mm),
        "spacing_source": info.spacing_source or None,
        "spacing_uncorrected": any(spacing and spacing.uncorrected for spacing in spacings),
        "spacing_varies_by_slice": len(spacings) > 1,
        "windows": [_describe_window(window) for window in windows],
        "vendor": info.vendor or None,
        "collection": "Duke BCS-DBT" if info.duke else None,
        "synthetic": info.synthetic,
        "for_processing": info.for_processing,
        "refusal": info.refusal_message or None,
        "notes": notes,
        "unknown": [name for name, value in properties.items() if not value],
    }


def _describe_window(window: VoiTransform) -> Description:
    if isinstance(window, Window):
        return {
            "name": window.name,
            "function": window.function,
            "centre": window.centre,
            "width": window.width,
        }
    return {"name": window.name, "function": "TABLE"}


def _format_description(description: Description) -> str:
    slice_count, row_count, column_count = description["shape"]
    slice_mm, row_mm, column_mm = description["spacing_mm"]
    windows = [
        f"{window['name']} ({window['centre']:g}/{window['width']:g})"
        if "centre" in window
        else window["name"]
        for window in description["windows"]
    ]
    variation = "; differs between slices" if description["spacing_varies_by_slice"] else ""
    lines = [
        ("Shows", description["title"] + ", synthetic" * description["synthetic"]),
        (
            "Size",
            f"{slice_count} x {row_count} x {column_count} (slices, rows, columns), {description['dtype']}",
        ),
        ("Files", description["files"] > 1 and f"{description['files']}, one per slice"),
        (
            "Pixel spacing",
            row_mm and f"{row_mm:.4g} x {column_mm:.4g} mm, from {description['spacing_source']}{variation}",
        ),
        ("Slice spacing", slice_mm and f"{slice_mm:.4g} mm"),
        ("Windows", ", ".join(windows)),
        ("Vendor", description["vendor"]),
        ("Collection", description["collection"]),
        ("Unknown", ", ".join(description["unknown"])),
        ("Not scored", description["refusal"]),
        *(("Note", note) for note in description["notes"]),
    ]
    return "\n".join([description["file"], *(f"  {name:<14} {value}" for name, value in lines if value)])
