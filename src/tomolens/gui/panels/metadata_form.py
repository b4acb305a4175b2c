"""The active image's metadata, with fields that override its view, type and spacing."""

from typing import get_args

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDoubleSpinBox, QFormLayout, QWidget

from tomolens.core.formatting import format_count
from tomolens.core.stack_info import ImageType, StackInfo
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.widgets import factories as ui
from tomolens.io.read import allowing_for_processing

_IMAGE_TYPE_LABELS = {"": "unknown", "dbt": "Tomosynthesis", "mammogram": "Mammogram"}
_VIEWS = [side + projection for projection in ("cc", "mlo", "ml", "lm", "xccl") for side in "rl"]


class MetadataForm(QWidget):
    def __init__(self, viewports: ViewportController, case: CaseController, canvas: QWidget) -> None:
        super().__init__()
        self._viewports, self._case, self._canvas = viewports, case, canvas
        self._displayed_info: StackInfo | None = None
        self.summary = ui.create_label(small=True)
        self.view = ui.create_combo_box(self._set_view, "Determines the hanging protocol")
        self.image_type = ui.create_combo_box(self._set_image_type, "Determines the score calibration")
        self.pixel_size = self._create_spacing_field("Enter it if the file has none, to measure in mm")
        self.slice_spacing = self._create_spacing_field("Distance between adjacent slices")
        form = QFormLayout(verticalSpacing=3)
        fields = self.view, self.image_type, self.pixel_size, self.slice_spacing
        for title, field in zip(("View", "Type", "Pixel size", "Slice spacing"), fields, strict=True):
            form.addRow(title, field)
        self.allow_button = ui.create_button(
            "Score it anyway", case.allow_for_processing, "The model was not trained on such images"
        )
        self.setLayout(ui.create_column(self.summary, self.allow_button, form))
        self.allow_button.hide()
        viewports.changed.connect(self._refresh)
        self._refresh()

    def _create_spacing_field(self, tooltip: str) -> QDoubleSpinBox:
        spin_box = QDoubleSpinBox(decimals=4, maximum=50, suffix=" mm", specialValueText="unknown")
        spin_box.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        spin_box.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        ui.ignore_wheel_events(spin_box)
        spin_box.editingFinished.connect(self._set_spacing)
        ui.set_tooltip(spin_box, tooltip)
        return spin_box

    def _refresh(self) -> None:
        viewport = self._viewports.active
        self.setEnabled(viewport is not None)
        if viewport is None or viewport.stack.info is self._displayed_info:
            return
        self._displayed_info = info = viewport.stack.info
        slice_count, row_count, column_count = viewport.stack.shape
        slices = format_count(slice_count, "slice")
        size = f"{column_count} \N{MULTIPLICATION SIGN} {row_count} pixels, {slices}."
        source = f"Spacing: {info.spacing_source}." if info.spacing_source else ""
        self.summary.setText(" ".join(filter(None, [size, source, *info.notes, info.refusal_message])))
        self.allow_button.setVisible(
            allowing_for_processing(viewport.stack).info.refusal_message != info.refusal_message
        )
        image_type, view = info.image_type or "", info.view or ""
        type_labels = {value: _IMAGE_TYPE_LABELS[value] for value in (image_type, *get_args(ImageType))}
        ui.set_combo_items(self.image_type, type_labels, image_type)
        ui.set_combo_items(self.view, {value: value.upper() or "unknown" for value in (view, *_VIEWS)}, view)
        self.slice_spacing.setValue(info.spacing_mm[0] or 0)
        self.pixel_size.setValue(info.spacing_mm[2] or 0)

    def _set_view(self, view: str) -> None:
        if view:
            self._case.set_view(view)

    def _set_image_type(self, image_type: ImageType | None) -> None:
        if image_type:
            self._case.set_image_type(image_type)

    def _set_spacing(self) -> None:
        if (info := self._displayed_info) and self._viewports.active:
            slice_mm, row_mm, column_mm = info.spacing_mm
            if self.slice_spacing.value() != round(slice_mm or 0, 4):
                slice_mm = self.slice_spacing.value() or None
            if self.pixel_size.value() != round(column_mm or 0, 4):
                column_mm = self.pixel_size.value() or None
                row_mm = column_mm and column_mm * info.pixel_aspect
            if (slice_mm, row_mm, column_mm) != info.spacing_mm:
                self._case.set_spacing((slice_mm, row_mm, column_mm))
        if self.pixel_size.hasFocus() or self.slice_spacing.hasFocus():
            self._canvas.setFocus()
