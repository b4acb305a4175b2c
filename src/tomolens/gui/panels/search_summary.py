"""The outcome of the case's search, and the case score."""

from qtpy.QtWidgets import QWidget

from tomolens.core.finding import Finding
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.search import SearchController
from tomolens.gui.widgets import factories as ui
from tomolens.workflows.inference.lesion_search import compute_case_score


class SearchSummary(QWidget):
    def __init__(self, annotations: AnnotationController, search: SearchController) -> None:
        super().__init__()
        self._annotations, self._search = annotations, search
        self.case_score, self.outcome = ui.create_label(small=True, bold=True), ui.create_label(small=True)
        ui.set_tooltip(
            self.case_score,
            "The highest malignancy probability of the case's lesions and candidates, including hidden ones. "
            "It says nothing about tissue that has no box.",
        )
        self.setLayout(ui.create_column(self.case_score, self.outcome, spacing=0))
        for controller in (annotations, search):
            controller.changed.connect(self.refresh)

    def refresh(self) -> None:
        findings = [annotation.finding for annotation in self._annotations.all]
        # For a single lesion that the user marked, the case score would only repeat the score card.
        is_displayed = len(findings) > 1 or any(finding.detector_score is not None for finding in findings)
        case_score = (
            _format_case_score(findings, is_searching=self._search.is_searching) if is_displayed else ""
        )
        ui.set_optional_text(self.case_score, case_score)
        ui.set_optional_text(self.outcome, self._search.summary)
        self.setVisible(bool(case_score or self._search.summary))


def _format_case_score(findings: list[Finding], *, is_searching: bool) -> str:
    if (case_score := compute_case_score(findings)) is None:
        return ""
    scored_count = sum(bool(finding.score and finding.score.is_lesion_recognized) for finding in findings)
    boxes = f"{scored_count} of {len(findings)} boxes" if len(findings) > 1 else "1 box"
    return f"Case score{' so far' * is_searching} {case_score:.2f}, from {boxes}"
