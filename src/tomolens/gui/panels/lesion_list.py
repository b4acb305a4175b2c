"""The list of the open case's lesions, with thumbnail, size and score."""

import numpy as np
from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QColor, QIcon, QPainter, QPen, QPixmap, QResizeEvent
from qtpy.QtWidgets import QListWidget, QListWidgetItem

from tomolens.core.formatting import format_lesion_size, format_result
from tomolens.gui.controllers.annotations import Annotation, AnnotationController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.thumbnails import ThumbnailController
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.colors import get_finding_color

_ICON_PX = 40
_MIN_HEIGHT_PX = 52
_ID_ROLE = Qt.ItemDataRole.UserRole


class LesionList(QListWidget):
    def __init__(
        self,
        annotations: AnnotationController,
        inference: InferenceController,
        thumbnails: ThumbnailController,
    ) -> None:
        super().__init__(iconSize=QSize(_ICON_PX, _ICON_PX), focusPolicy=Qt.FocusPolicy.NoFocus)
        self.setMinimumHeight(_MIN_HEIGHT_PX)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setStyleSheet("QListWidget { font-size: 9pt } QListWidget::item { padding: 1px; margin: 0 }")
        self._annotations, self._inference, self._thumbnails = annotations, inference, thumbnails
        self._icons: dict[str, tuple[np.ndarray | None, str, QIcon]] = {}
        self.itemClicked.connect(self._jump_to_item)
        for signal in (annotations.changed, inference.changed, thumbnails.changed):
            signal.connect(self._refresh)
        self._refresh()

    def sizeHint(self) -> QSize:
        """Request the minimum height only, so that the panel scrolls only if the score card cannot fit."""
        return QSize(super().sizeHint().width(), _MIN_HEIGHT_PX)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.scrollTo(self.currentIndex())

    def _jump_to_item(self, item: QListWidgetItem) -> None:
        self._annotations.jump_to(item.data(_ID_ROLE))

    def _refresh(self) -> None:
        annotations = self._annotations
        while self.count() > len(annotations.listed):
            self.takeItem(self.count() - 1)
        while self.count() < len(annotations.listed):
            self.addItem("")
        old_icons, self._icons = self._icons, {}
        for index, annotation in enumerate(annotations.listed):
            item, finding_id = self.item(index), annotation.finding.id
            crop, color = self._thumbnails.get_thumbnail(annotation), get_finding_color(annotation.finding)
            is_cached = (
                finding_id in old_icons
                and old_icons[finding_id][0] is crop
                and old_icons[finding_id][1] == color
            )
            self._icons[finding_id] = (
                old_icons[finding_id] if is_cached else (crop, color, _create_thumbnail_icon(crop, color))
            )
            if not is_cached or item.data(_ID_ROLE) != finding_id:
                item.setData(_ID_ROLE, finding_id)
                item.setIcon(self._icons[finding_id][2])
            item.setText(self._format_item(annotation))
        self.setCurrentRow(annotations.listed.index(annotations.selected) if annotations.selected else -1)

    def _format_item(self, annotation: Annotation) -> str:
        finding, separator = annotation.finding, " \N{MIDDLE DOT} "
        result = (
            "scoring\N{HORIZONTAL ELLIPSIS}"
            if self._inference.is_scoring(finding.id)
            else format_result(finding)
        )
        links = [f"same as {other.number}" for other in self._annotations.get_linked(annotation)]
        heading = [
            f"{annotation.number}  {(annotation.stack.info.view or '').upper() or 'Lesion'}",
            result,
            *links,
        ]
        details = [f"slice {finding.lesion.slice + 1}", format_lesion_size(annotation.stack, finding.lesion)]
        if finding.candidate:
            details.append(
                "candidate" + ("" if finding.detector_score is None else f" {finding.detector_score:.2f}")
            )
        elif finding.birads:
            details.append(f"BI-RADS {finding.birads}")
        return f"{separator.join(filter(None, heading))}\n{separator.join(details)}"


def _create_thumbnail_icon(crop: np.ndarray | None, color: str) -> QIcon:
    pixmap = QPixmap(_ICON_PX, _ICON_PX)
    pixmap.fill(QColor("black"))
    painter = QPainter(pixmap)
    if crop is not None:
        painter.drawPixmap(0, 0, ui.create_pixmap(crop, _ICON_PX))
    painter.setPen(QPen(QColor(color), 3))
    painter.drawRect(pixmap.rect())
    painter.end()
    return ui.create_icon(pixmap)
