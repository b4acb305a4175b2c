"""The list of cases and the index of the current one."""

from collections.abc import Iterable
from dataclasses import replace

from qtpy.QtCore import QObject, Signal

from tomolens.core.stack import Stack
from tomolens.gui.controllers.status import StatusController
from tomolens.workflows.reading.worklist import Case, group_into_cases, is_case_done, set_case_done


class WorklistController(QObject):
    done_changed = Signal()

    def __init__(self, parent: QObject, status: StatusController) -> None:
        super().__init__(parent)
        self.cases: list[Case] = []
        self.case_index: int | None = None
        self._status = status

    @property
    def current_case(self) -> Case | None:
        return None if self.case_index is None else self.cases[self.case_index]

    @property
    def all_stacks(self) -> list[Stack]:
        return [stack for case in self.cases for stack in case.stacks]

    def set_stacks(self, stacks: Iterable[Stack], open_stacks: Iterable[Stack]) -> None:
        """Group `stacks` into cases. The case that contains `open_stacks`, if any, is the current one."""
        self.cases = group_into_cases(stacks)
        self.case_index = next(iter(self._find_cases(open_stacks)), None)

    def choose_case(self, preferred_stacks: list[Stack]) -> int:
        """Return the index of a case with any of `preferred_stacks`: the current one, or one not done."""
        indices = self._find_cases(preferred_stacks)
        if self.case_index is not None and self.case_index in indices:
            return self.case_index
        return min(indices or range(len(self.cases)), key=lambda i: is_case_done(self.cases[i]), default=0)

    def select_case(self, index: int | None, updated_stacks: Iterable[Stack] = ()) -> None:
        """Make case `index` current. Each of `updated_stacks` replaces its stack of the same source."""
        self.case_index = index
        if index is not None and (by_source := {stack.source: stack for stack in updated_stacks}):
            stacks = [by_source.get(stack.source, stack) for stack in self.cases[index].stacks]
            self.cases[index] = replace(self.cases[index], stacks=stacks)

    def toggle_done(self) -> None:
        if case := self.current_case:
            try:
                set_case_done(case, not is_case_done(case))
            except OSError as error:
                self._status.show_error(error)
            self.done_changed.emit()

    def _find_cases(self, stacks: Iterable[Stack]) -> list[int]:
        sources = {stack.source for stack in stacks}
        return [
            i for i, case in enumerate(self.cases) if any(stack.source in sources for stack in case.stacks)
        ]
