"""The current model's name, measured performance and licence, and the Model menu."""

from functools import partial
from typing import get_args

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QMenu, QTextBrowser, QWidget

from tomolens.core.formatting import RESEARCH_USE_NOTICE
from tomolens.core.score import Aggregate
from tomolens.gui.canvas.file_dialogs import FileDialogs
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.widgets import factories as ui


class ModelSelector(QWidget):
    def __init__(self, models: ModelController, inference: InferenceController, dialogs: FileDialogs) -> None:
        super().__init__()
        self._models, self._inference, self._dialogs = models, inference, dialogs
        self.summary = ui.create_label(small=True)
        self.menu_button = ui.create_menu_button("Model", self._populate_menu)
        self._card_button = ui.create_button(
            "Model card", self._show_card, "Training data, results and limitations"
        )
        heading = ui.create_row(
            ui.create_label(RESEARCH_USE_NOTICE, small=True, bold=True),
            self._card_button,
            self.menu_button,
            expand=0,
        )
        self.setLayout(ui.create_column(heading, self.summary, spacing=1))
        self._models.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        card, model = self._models.manifest, self._models.model
        self._card_button.setEnabled(card is not None)
        if card is None:
            self.summary.setText("No model is selected. Choose one in the Model menu.")
            return
        device = f", on {model.device_name}" if model else ""
        description = f"{card.name}{device}. Weights: {card.licence or 'no licence stated'}"
        self.summary.setText("\n".join([*card.headline(), description]))
        ui.set_tooltip(self.summary, "\n".join(card.list_limitations()))

    def _populate_menu(self, menu: QMenu) -> None:
        for aggregate in get_args(Aggregate):
            ui.add_menu_action(
                menu, f"Ensemble by {aggregate}", partial(self._inference.set_aggregate, aggregate)
            )
            menu.actions()[-1].setCheckable(True)
            menu.actions()[-1].setChecked(aggregate == self._models.aggregate)
        menu.addSeparator()
        ui.add_menu_action(menu, "Use the bundled model", partial(self._models.set_model, None))
        ui.add_menu_action(
            menu, "Use a model from a folder\N{HORIZONTAL ELLIPSIS}", self._dialogs.choose_model
        )

    def _show_card(self) -> None:
        if card := self._models.manifest:
            browser = QTextBrowser(self, windowTitle="Model card", openLinks=False)
            browser.setWindowFlag(Qt.WindowType.Dialog)
            browser.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            browser.setMarkdown(card.to_markdown())
            browser.resize(640, 560)
            browser.show()
