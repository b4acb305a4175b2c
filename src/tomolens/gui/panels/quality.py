"""The Quality panel: the quality gauge and the distortion preview."""

from napari import Viewer
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QFormLayout, QSlider, QWidget

from tomolens.core.formatting import RESEARCH_USE_NOTICE, format_slice, format_view
from tomolens.gui.panels.status_line import StatusLine
from tomolens.gui.session import get_session
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.gauge import Gauge
from tomolens.imaging.distortions import DISTORTIONS

_METRIC_LABELS = {
    "quality": "TomoQA score",
    "label": "Training target",
    "psnr_db": "PSNR (dB)",
    "ssim": "SSIM",
}


class QualityPanel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        session = get_session(napari_viewer)
        self._viewports, self._models = session.viewports, session.models
        self._quality, self._previews = session.quality, session.previews
        self.gauge = Gauge(session.viewer, 210)
        self.caption = ui.create_label()
        self.caption.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.distortion = ui.create_combo_box(self._select_distortion)
        labels = {kind: distortion.label for kind, distortion in DISTORTIONS.items()}
        ui.set_combo_items(self.distortion, {"": "None"} | labels, "")
        self.strength = QSlider(Qt.Orientation.Horizontal, pageStep=1, focusPolicy=Qt.FocusPolicy.NoFocus)
        self._level_label = ui.create_label(wrap=False)
        self._level_label.setMinimumWidth(40)
        self.metrics = {name: ui.create_label(wrap=False) for name in _METRIC_LABELS}
        form = QFormLayout()
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Strength", ui.create_row(self.strength, self._level_label))
        for name, title in _METRIC_LABELS.items():
            form.addRow(title, self.metrics[name])
        self._preview_form = ui.create_container(form)
        body = ui.create_column(
            8,
            ui.create_row(None, self.gauge, None),
            self.caption,
            ui.create_label(
                "Quality measures similarity to synthetic DBT distortions, not clinical adequacy.", small=True
            ),
            ui.create_button(
                "Score every slice", session.quality.score_all_slices, "Plot quality along the slice slider"
            ),
            14,
            ui.create_label("Preview a distortion", bold=True),
            ui.create_label("It affects the display and the gauge, never classification.", small=True),
            self.distortion,
            self._preview_form,
            None,
        )
        ui.set_panel_layout(
            self,
            ui.create_scroll_area(body),
            StatusLine(session.status),
            ui.create_label(RESEARCH_USE_NOTICE, small=True, bold=True),
        )
        self.strength.valueChanged.connect(self._update_preview)
        session.viewports.changed.connect(self._refresh)
        session.quality.changed.connect(self._refresh)
        self._refresh()

    def _select_distortion(self, kind: str) -> None:
        if distortion := DISTORTIONS.get(kind):
            step_count = round(
                abs(distortion.strongest_level - distortion.mildest_level) / distortion.level_step
            )
            with QSignalBlocker(self.strength):
                self.strength.setRange(0, step_count)
                self.strength.setValue(step_count // 2)
        self._update_preview()

    def _update_preview(self) -> None:
        kind, preview = self.distortion.currentData(), None
        if distortion := DISTORTIONS.get(kind):
            fraction = self.strength.value() / self.strength.maximum()
            level_range = distortion.strongest_level - distortion.mildest_level
            preview = kind, round(distortion.mildest_level + fraction * level_range, 6)
        self._viewports.update_settings(distortion=preview)

    def _refresh(self) -> None:
        viewport, distortion = self._viewports.active, self._viewports.settings.distortion
        quality, manifest = self._quality.active_quality, self._models.manifest
        self.gauge.set_quality(quality)
        if viewport is None or isinstance(quality, str):
            self.caption.setText(str(quality) if viewport else "No image is open.")
        else:
            stack = viewport.stack
            location = f"{format_view(stack)} \N{MIDDLE DOT} {format_slice(stack, viewport.slice_index)}"
            note = manifest.get_quality_note(stack.info.image_type) if manifest else ""
            self.caption.setText(f"{location}\n{note}".strip())
        self.distortion.setEnabled(viewport is not None)
        self.distortion.setCurrentIndex(self.distortion.findData(distortion[0] if distortion else ""))
        self._preview_form.setVisible(distortion is not None)
        self._level_label.setText(f"{distortion[1]:g}" if distortion else "")
        # Until the slice is rendered at the slider's level, the metrics belong to the previous level.
        is_current = viewport and viewport.rendered.settings.distortion == distortion
        for name, label in self.metrics.items():
            value = getattr(self._previews.result, name, None) if is_current else None
            label.setText("\N{EN DASH}" if value is None else f"{value:.2f}")
