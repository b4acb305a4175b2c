"""A printable case report: each lesion's crop and scores, and the model's limitations."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from tomolens.core import formatting
from tomolens.core.errors import TomoLensError
from tomolens.core.finding import Finding, compute_finding_numbers
from tomolens.core.stack import Stack
from tomolens.imaging.crops import CropSettings, render_thumbnail
from tomolens.imaging.redaction import redact_annotations
from tomolens.io.outputs import require_non_image_path
from tomolens.utils.atomic_write import write_atomically
from tomolens.utils.thread_pool import map_parallel
from tomolens.workflows.reading.table_export import StackFindings, build_lesion_rows

_MAX_CARD_COUNT = 6  # fits one A4 or Letter page together with the model's limitations
_CARD_COUNT_WITH_TABLE = 4
_MAX_NOTE_LENGTH = 100  # characters on a card
_CROP_SETTINGS = CropSettings(size_px=320, context=1.8, shape="square")
_LOCATOR_PX = 320


@dataclass(frozen=True)
class _ReportItem:
    number: int
    case_number: int
    stack: Stack
    finding: Finding


@dataclass(frozen=True)
class _Figure:
    """`box` is the lesion's left, top, width and height, as percentages of the image size."""

    data_uri: str
    box: tuple[float, ...]


def write_case_report(
    annotations: StackFindings, path: str | Path, *, model_lines: Sequence[str], show_name: bool = False
) -> None:
    """Write one self-contained HTML file. Unaccepted candidates are omitted.

    Up to six lesions each have a card. With more, the four highest-scoring lesions have cards and a table
    lists all. Pixels outside the breast are redacted if the image has burned-in annotations, or if
    `show_name` is false and the header does not rule them out.
    """
    require_non_image_path(Path(path))
    case_numbers: dict[str, int] = {}
    items: list[_ReportItem] = []
    patients = {}
    rows = build_lesion_rows(annotations)
    numbers = compute_finding_numbers([row.finding for row in rows if row.finding])
    for number, row in zip(numbers, rows, strict=True):
        assert row.stack is not None
        assert row.finding is not None
        case_number = case_numbers.setdefault(row.patient_id, len(case_numbers) + 1)
        items.append(_ReportItem(number, case_number, row.stack, row.finding))
        info = row.stack.info
        identifiers = (info.patient_name * show_name, row.patient_id, info.study_date)
        patients[case_number] = ", ".join(filter(None, dict.fromkeys(identifiers)))
    card_items = (
        items if len(items) <= _MAX_CARD_COUNT else sorted(items, key=_get_sort_key)[:_CARD_COUNT_WITH_TABLE]
    )
    figures = map_parallel(partial(_render_figures, show_name=show_name), card_items)
    spacings = [item.stack.get_pixel_spacing(item.finding.lesion.slice) for item in items]
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("case_report.html.jinja").render(
        items=items,
        cards=list(zip(card_items, figures, strict=True)),
        has_uncorrected_spacing=any(spacing and spacing.uncorrected for spacing in spacings),
        max_note_length=_MAX_NOTE_LENGTH,
        has_truncated_note=any(len(item.finding.note) > _MAX_NOTE_LENGTH for item in items),
        linked_numbers=_find_linked_numbers(items),
        lesion_count=len({(item.case_number, item.finding.link or item.number) for item in items}),
        notes=_group_numbers_by_note(items, excluded_notes=model_lines),
        has_multiple_cases=len(case_numbers) > 1,
        patients=patients,
        candidate_count=len(annotations) - len(items),
        is_synthetic=any(item.stack.info.synthetic for item in items),
        models=sorted({item.finding.score.model for item in items if item.finding.score}),
        model_lines=model_lines,
        today=date.today().isoformat(),
        formatting=formatting,
    )
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _get_sort_key(item: _ReportItem) -> float:
    """Sort by descending malignancy. A lesion without one is not known to be benign, so it counts as 0.5."""
    return -(item.finding.score.displayed_outputs.get("malignancy", 0.5) if item.finding.score else 0.5)


def _find_linked_numbers(items: Sequence[_ReportItem]) -> dict[int, list[int]]:
    groups: dict[tuple[int, str], list[int]] = {}
    for item in items:
        if item.finding.link:
            groups.setdefault((item.case_number, item.finding.link), []).append(item.number)
    return {
        number: [other for other in group if other != number] for group in groups.values() for number in group
    }


def _group_numbers_by_note(
    items: Sequence[_ReportItem], excluded_notes: Sequence[str]
) -> dict[str, list[int]]:
    notes: dict[str, list[int]] = {}
    for item in items:
        for note in item.finding.score.notes if item.finding.score else ():
            notes.setdefault(note, []).append(item.number)
    return {note: numbers for note, numbers in notes.items() if note not in excluded_notes}


def _render_figures(item: _ReportItem, *, show_name: bool) -> tuple[_Figure, _Figure] | None:
    """Render the crop and the whole slice in display orientation. Return None if it is unreadable."""
    stack = redact_annotations(item.stack, if_undeclared=not show_name, lesion=item.finding.lesion)
    try:
        lesion = item.finding.lesion.clip_to_shape(stack.shape)
        crop = Image.fromarray(render_thumbnail(stack, lesion, _CROP_SETTINGS))
        slice_image = Image.fromarray(stack.display_uint8(lesion.slice))
    except TomoLensError:
        return None
    corners = stack.orientation.map_to_display(lesion.corners, stack.shape)[:, ::-1]
    size = np.ptp(corners, axis=0)
    pixel_scale = np.array([1, stack.info.pixel_aspect])[:: -1 if stack.orientation.transpose else 1]
    box_fraction = size * pixel_scale / (size * pixel_scale).max() / _CROP_SETTINGS.context
    shape = pixel_scale * slice_image.size
    locator = slice_image.resize(
        np.ceil(shape * _LOCATOR_PX / shape.max()).astype(int).tolist(), Image.Resampling.BOX
    )
    return (
        _encode_figure(crop, (1 - box_fraction) / 2, box_fraction),
        _encode_figure(locator, corners.min(axis=0) / slice_image.size, size / slice_image.size),
    )


def _encode_figure(image: Image.Image, corner: np.ndarray, size: np.ndarray) -> _Figure:
    png = io.BytesIO()
    image.save(png, "PNG")
    data_uri = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return _Figure(data_uri, tuple(np.round(100 * np.concatenate([corner, size]), 2).tolist()))
