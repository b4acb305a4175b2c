"""A dialog for all training settings, generated with magicgui from their pydantic fields."""

from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from magicgui.widgets import create_widget
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QGridLayout, QTabWidget, QWidget

from tomolens.core.errors import TomoLensError
from tomolens.gui.widgets import factories as ui
from tomolens.workflows.training.job import Job

_DATA_FIELDS = ("image_type", "view", "patient_per_file", "skip_bad_rows")
_PAGE_TITLES = {"quality": "TomoQA", "cistm": "CISTM"}


class SettingField:
    """The widget of one setting. Types other than bool, int and Literal are text that pydantic parses."""

    def __init__(self, info: FieldInfo, value: Any) -> None:
        union_members = get_args(info.annotation) if get_origin(info.annotation) in (Union, UnionType) else ()
        self._is_nullable = NoneType in union_members
        self._type = value_type = next(
            (member for member in union_members if member is not NoneType), info.annotation
        )
        self._is_text = not (value_type in (bool, int) or get_origin(value_type) is Literal)
        options: dict[str, Any] = {"nullable": self._is_nullable} if get_origin(value_type) is Literal else {}
        if value_type is int:
            limits = TypeAdapter(info.rebuild_annotation()).json_schema()
            options = {"min": limits.get("minimum", 0), "max": limits.get("maximum", 2**31 - 1), "step": 1}
        if self._is_text:
            parts = value if isinstance(value, tuple) else () if value is None else (value,)
            value = ", ".join(map(str, parts))
        self.widget = create_widget(value, str if self._is_text else value_type, options=options)

    @property
    def value(self) -> Any:
        if not self._is_text:
            return self.widget.value
        text = self.widget.value.strip()
        if get_origin(self._type) is tuple:
            return [part.strip() for part in text.split(",") if part.strip()]
        return None if self._is_nullable and not text else text


class SettingsDialog(QDialog):
    """Accepts only valid settings, and stores them in `job`."""

    def __init__(self, parent: QWidget, job: Job) -> None:
        super().__init__(parent, windowTitle="Training settings")
        self.job = job
        self.fields: dict[str, SettingField] = {}
        self.pages = QTabWidget()
        groups = {name: value for name, value in job.settings if isinstance(value, BaseModel)}
        self._pending_pages: dict[int, tuple[str, BaseModel, Iterable[str]]] = {}
        self._add_page("General", "", job.settings, [name for name, _ in job.settings if name not in groups])
        for name, group in groups.items():
            self._add_page(_PAGE_TITLES.get(name, name.capitalize()), f"{name}.", group, dict(group))
        self._add_page("Data", "data.", job.data, _DATA_FIELDS)
        self.pages.currentChanged.connect(self._build_page)
        self._build_page(0)
        self.error = ui.create_label(style=ui.WARNING_STYLE)
        self.error.hide()
        ui.set_dialog_layout(self, self.pages, self.error)
        self.resize(860, 580)

    def accept(self) -> None:
        values = {name: field.value for name, field in self.fields.items()}
        data_values = {name: values.pop(f"data.{name}") for name in _DATA_FIELDS if f"data.{name}" in values}
        data = self.job.data.model_copy(update=data_values)
        try:
            self.job = self.job.model_copy(
                update={"data": data, "settings": self.job.settings.changed(values)}
            )
        except TomoLensError as error:
            ui.set_optional_text(self.error, str(error))
        else:
            super().accept()

    def _add_page(self, title: str, prefix: str, values: BaseModel, names: Iterable[str]) -> None:
        self._pending_pages[self.pages.addTab(QWidget(), title)] = prefix, values, names

    def _build_page(self, page_index: int) -> None:
        """Build a page when it is first shown: building all of them at once would stall the GUI."""
        if page_index not in self._pending_pages:
            return
        (prefix, values, names), grid = self._pending_pages.pop(page_index), QGridLayout()
        grid.setHorizontalSpacing(10)
        grid.setColumnMinimumWidth(1, 260)
        grid.setColumnStretch(2, 1)
        for row, name in enumerate(names):
            info = type(values).model_fields[name]
            self.fields[prefix + name] = field = SettingField(info, getattr(values, name))
            field.widget.native.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
            ui.ignore_wheel_events(field.widget.native)
            grid.addWidget(ui.create_label(name.replace("_", " "), wrap=False), row, 0)
            grid.addWidget(field.widget.native, row, 1)
            grid.addWidget(ui.create_label(info.description or "", small=True), row, 2)
        self.pages.widget(page_index).setLayout(
            ui.create_column(ui.create_scroll_area(ui.create_column(6, grid, None)))
        )
