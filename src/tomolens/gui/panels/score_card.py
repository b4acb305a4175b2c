"""The selected lesion's input crop, verdict and component scores."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QWidget

from tomolens.core.formatting import format_result, format_view
from tomolens.core.score import Score
from tomolens.gui.canvas.actions import Action
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.explanation import ExplanationController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.thumbnails import ThumbnailController
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.colors import get_finding_color

_CROP_PX = 100


class ScoreCard(QWidget):
    def __init__(
        self,
        annotations: AnnotationController,
        inference: InferenceController,
        models: ModelController,
        thumbnails: ThumbnailController,
        explanation: ExplanationController,
        heat_map_action: Action,
    ) -> None:
        super().__init__()
        self._annotations, self._inference, self._models = annotations, inference, models
        self._thumbnails, self._explanation = thumbnails, explanation
        self.title = ui.create_label(small=True, bold=True, wrap=False)
        self.crop = QLabel(alignment=Qt.AlignmentFlag.AlignCenter, styleSheet="background: black; padding: 0")
        self.crop.setFixedSize(_CROP_PX, _CROP_PX)
        ui.set_tooltip(self.crop, "The model's input crop")
        self.verdict = ui.create_label(wrap=False)
        self.verdict.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.names, self.values = (
            ui.create_label(small=True, wrap=False),
            ui.create_label(small=True, wrap=False),
        )
        self.names.setMinimumWidth(1)
        self.values.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        ui.set_tooltip(self.verdict, "The verdict and the malignancy probability, from 0 to 1")
        self.notes = ui.create_label(small=True, style="border-left: 3px solid #e8b339; padding-left: 2px")
        self.calibration_note = ui.create_label(small=True)
        self.heat_map_button = ui.create_button(
            "Heat map", heat_map_action, "Show the occlusion map", checkable=True
        )
        components = ui.create_row(self.names, self.values, expand=0)
        score_column = ui.create_column(self.title, self.verdict, components, None, spacing=2)
        crop_column = ui.create_column(self.crop, self.heat_map_button, None, spacing=2)
        header = ui.create_row(crop_column, score_column, spacing=8)
        self.setLayout(ui.create_column(header, self.notes, self.calibration_note, spacing=3))
        for controller in (annotations, inference, thumbnails, explanation):
            controller.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        if (annotation := self._annotations.selected) is None:
            return
        finding, card = annotation.finding, self._models.manifest
        self.title.setText(f"Lesion {annotation.number} \N{MIDDLE DOT} {format_view(annotation.stack)}")
        if (crop := self._thumbnails.get_thumbnail(annotation)) is None:
            self.crop.clear()
        else:
            self.crop.setPixmap(ui.create_pixmap(crop, _CROP_PX))
        placeholder = (
            "scoring\N{HORIZONTAL ELLIPSIS}" if self._inference.is_scoring(finding.id) else "not classified"
        )
        result = (format_result(finding) or placeholder).capitalize()
        is_unrecognized = finding.score is not None and not finding.score.is_lesion_recognized
        self.verdict.setText(f"No lesion recognised\n{result}" if is_unrecognized else result)
        self.verdict.setStyleSheet(
            f"background: {get_finding_color(finding)}; color: #14161a; font-size: 12pt; font-weight: bold;"
            "border-radius: 3px; padding: 3px"
        )
        fusion_weight = card.calibration.fusion_weight if card else 0.5
        components = _list_component_scores(finding.score, fusion_weight) if finding.score else {}
        self.names.setText("\n".join(components))
        self.values.setText("\n".join(f"{value:.2f}" for value in components.values()))
        warnings = " ".join(finding.score.notes) if finding.score else finding.problem
        has_verdict = finding.score is not None and not is_unrecognized
        calibration_note = (
            card.describe_calibration(annotation.stack.info.image_type) if card and has_verdict else ""
        )
        ui.set_optional_text(self.notes, warnings)
        ui.set_optional_text(self.calibration_note, calibration_note)
        self.heat_map_button.setEnabled(finding.score is not None and finding.score.fusion is not None)
        self.heat_map_button.setChecked(self._explanation.is_active)


def _list_component_scores(score: Score, fusion_weight: float) -> dict[str, float]:
    unused_suffix = ", not counted"
    malignancy_scores = {
        "Malignancy, calibrated": score.malignancy,
        "Ensemble" + unused_suffix * (fusion_weight == 0): score.fusion,
        **{f"    {_shorten_member_name(name, score)}": value for name, value in score.members.items()},
        "CISTM" + unused_suffix * (fusion_weight == 1): score.cistm,
    }
    components = {
        **(malignancy_scores if score.is_lesion_recognized else {}),  # they assume that the box is a lesion
        "Lesion probability": score.lesion_probability,
        "Slice quality": score.quality,
    }
    return {name: value for name, value in components.items() if value is not None}


def _shorten_member_name(member: str, score: Score) -> str:
    """Omit the weights tag to save width, unless two members have the same architecture."""
    architectures = [name.partition(".")[0] for name in score.members]
    architecture = member.partition(".")[0]
    return architecture if architectures.count(architecture) == 1 else member
