"""The tables of import and export formats, and the controller that runs them on worker threads."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from qtpy.QtCore import QObject, QTimer

from tomolens.core.finding import Finding
from tomolens.core.formatting import format_count
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback
from tomolens.core.stack import Stack
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.loading import LoadingController
from tomolens.gui.controllers.loading_tasks import prepare_stacks
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.models.card import ModelCard
from tomolens.workflows.reading.autosave import Autosave

StackFindings = list[tuple[Stack, Finding]]

NO_LESIONS_MESSAGE = "There are no lesions to export. Candidates are exported once they are accepted."
_SCORING_POLL_INTERVAL_MS = 50
_TABLE_FILTER, _MASK_FILTER = "Table (*.csv)", "NIfTI or NRRD (*.nii.gz *.nii *.nrrd)"


@dataclass(frozen=True)
class ExportContent:
    findings: StackFindings
    case_stacks: list[Stack]
    manifest: ModelCard | None = None
    names_shown: bool = False


@dataclass(frozen=True)
class Exporter:
    """`write` runs on a worker thread, and receives a directory if `file_name` is None."""

    label: str
    write: Callable[[ExportContent, Path], None]
    file_name: str | None = None
    file_filter: str = ""
    scope: Literal["view", "case", "worklist"] = "case"
    has_scores: bool = True
    allows_empty: bool = False


@dataclass(frozen=True)
class Importer:
    """`read` returns lesions for the active viewport's stack. Without it the file is read as a table."""

    label: str
    dialog_title: str
    file_filter: str
    read: Callable[[Stack, Path], list[Lesion]] | None = None

    @property
    def needs_viewport(self) -> bool:
        return self.read is not None


def _write_table(content: ExportContent, path: Path) -> None:
    from tomolens.workflows.reading.table_export import export_table

    export_table(content.findings, path)


def _write_report(content: ExportContent, path: Path) -> None:
    from tomolens.workflows.reading.case_report import write_case_report

    manifest = content.manifest
    lines = (
        [f"Model: {manifest.name}", *manifest.headline(), *manifest.list_limitations()] if manifest else []
    )
    write_case_report(content.findings, path, model_lines=lines, show_name=content.names_shown)


def _write_sr(content: ExportContent, path: Path) -> None:
    from tomolens.io.dicom.sr import write_sr

    write_sr(path, content.findings)


def _write_presentation_states(content: ExportContent, directory: Path) -> None:
    from tomolens.io.dicom.presentation import write_presentation_states

    write_presentation_states(directory, content.findings, stacks=content.case_stacks)


def _write_mask(content: ExportContent, path: Path) -> None:
    from tomolens.workflows.reading.outline_editing import export_mask

    export_mask(content.findings[0][0], [finding.lesion for _, finding in content.findings], path)


def _read_mask(stack: Stack, path: Path) -> list[Lesion]:
    from tomolens.workflows.reading.outline_editing import import_mask

    return import_mask(stack, path)


EXPORTERS = {
    "table": Exporter("Table of this case", _write_table, "lesions.csv", _TABLE_FILTER),
    "all_cases_table": Exporter(
        "Table of all cases", _write_table, "all-lesions.csv", _TABLE_FILTER, "worklist"
    ),
    "report": Exporter("Printable report", _write_report, "report.html", "Printable report (*.html)"),
    "sr": Exporter("DICOM SR", _write_sr, "lesions-sr.dcm", "DICOM (*.dcm)"),
    # An export without lesions removes the case's earlier presentation states.
    "presentation_states": Exporter(
        "DICOM presentation states", _write_presentation_states, allows_empty=True
    ),
    "mask": Exporter(
        "This view's outlines as NIfTI or NRRD", _write_mask, "outlines.nii.gz", _MASK_FILTER, "view", False
    ),
}
IMPORTERS = {
    "table": Importer(
        "Table, detector output or DICOM SR",
        "Import lesions or candidates",
        "Tables and DICOM SR (*.csv *.tsv *.txt *.xlsx *.dcm);;All files (*)",
    ),
    "mask": Importer("Outlines from NIfTI or NRRD", "Import outlines", _MASK_FILTER, _read_mask),
}


@dataclass(eq=False)
class ImportExportController(QObject):
    """An export waits until its findings are no longer being classified."""

    _parent: QObject
    _status: StatusController
    _autosave: Autosave
    _worklist: WorklistController
    _viewports: ViewportController
    _case: CaseController
    _annotations: AnnotationController
    _loader: LoadingController
    _models: ModelController
    _inference: InferenceController

    def __post_init__(self) -> None:
        super().__init__(self._parent)
        self._deferred_exports: list[tuple[list[str], Callable[[], object]]] = []
        self._poll_timer = QTimer(self, interval=_SCORING_POLL_INTERVAL_MS, timeout=self._start_ready_exports)
        self._status.cancelled.connect(lambda: self._deferred_exports.clear())

    @property
    def is_busy(self) -> bool:
        return bool(self._deferred_exports)

    def import_file(self, importer_id: str, path: Path) -> None:
        if (read := IMPORTERS[importer_id].read) is None:
            self._loader.open_paths([], path)
        elif viewport := self._viewports.active:
            self.import_lesions(viewport.stack, partial(read, viewport.stack, path))

    def import_lesions(self, stack: Stack, read: Callable[[], list[Lesion]]) -> None:
        def on_read(lesions: list[Lesion]) -> None:
            if stack.fingerprint not in self._case.stacks:
                self._status.show_message("Nothing was imported, because its case is no longer open.")
                return
            added = self._annotations.store.add_missing(stack.fingerprint, map(Finding, lesions))
            self._status.show_message(f"Imported {format_count(len(added), 'new lesion')}.")
            if added:
                self._annotations.jump_to(added[0].id)

        self._status.run_task("Importing outlines", lambda _: read(), on_read)

    def save_table(self, path: Path) -> None:
        """Write the case's table synchronously, as a napari writer must, and report any missing scores."""
        findings = self._annotations.get_accepted()
        _write_table(ExportContent(findings, []), path)
        self._status.show_message(_describe_export(findings, path, has_scores=True))

    def export_file(self, exporter_id: str, choose_path: Callable[[str | None], Path | None]) -> None:
        """Export to `choose_path(suggested_name)`, which is called only if there is something to export."""
        exporter, findings = EXPORTERS[exporter_id], self._annotations.get_accepted()
        if exporter.scope == "view":
            findings = (
                self._annotations.get_accepted(active.stack) if (active := self._viewports.active) else []
            )
        content = ExportContent(
            findings, list(self._case.stacks.values()), self._models.manifest, self._case.names_shown
        )
        all_stacks, file_name = self._worklist.all_stacks, exporter.file_name
        warnings: list[str] = []

        def write(path: Path, findings: StackFindings, progress: ProgressCallback) -> str:
            if exporter.scope == "worklist":
                findings = self._autosave.collect_findings(
                    prepare_stacks(all_stacks, warnings, progress), warnings.append
                )
            exporter.write(replace(content, findings=findings), path)
            return _describe_export(findings, path, has_scores=exporter.has_scores)

        def start(path: Path) -> None:
            scored = [(stack, self._copy_current_result(stack, finding)) for stack, finding in findings]
            self._status.run_task(
                "Exporting", partial(write, path, scored), partial(self._status.show_warnings, warnings)
            )

        if exporter.scope == "worklist":
            has_content = bool(all_stacks)
        else:
            has_content = bool(findings or (exporter.allows_empty and content.case_stacks))
            file_name = file_name and self._add_case_prefix(file_name)
        if not has_content:
            self._status.show_message(NO_LESIONS_MESSAGE)
        elif path := choose_path(file_name):
            finding_ids = [finding.id for _, finding in findings if exporter.has_scores]
            self._deferred_exports.append((finding_ids, partial(start, path)))
            self._start_ready_exports()
            if self._deferred_exports:
                self._status.show_message("The export will be written when scoring finishes.")
                self._poll_timer.start()

    def _copy_current_result(self, stack: Stack, finding: Finding) -> Finding:
        """Return `finding` with its latest result, unless its lesion or its stack's metadata has changed."""
        current = self._annotations.store.get(finding.id)
        current_stack = self._case.stacks.get(stack.fingerprint, stack)
        if current is None or (current.lesion, current_stack.info) != (finding.lesion, stack.info):
            return finding
        return replace(
            finding, score=current.score, problem=current.problem, out_of_scope=current.out_of_scope
        )

    def _start_ready_exports(self) -> None:
        exports, self._deferred_exports = self._deferred_exports, []
        for finding_ids, start in exports:
            if any(map(self._inference.is_scoring, finding_ids)):
                self._deferred_exports.append((finding_ids, start))
            else:
                start()
        if not self._deferred_exports:
            self._poll_timer.stop()

    def _add_case_prefix(self, file_name: str) -> str:
        """Prefix the patient ID and study date, so that one case's export does not overwrite another's."""
        case = self._worklist.current_case
        parts = (case.patient_id[:40], case.study_date) if case else ()
        return "-".join([*(re.sub(r"\W+", "-", part) for part in parts if part), file_name])


def _describe_export(stack_findings: StackFindings, path: Path, *, has_scores: bool) -> str:
    findings = [finding for _, finding in stack_findings if not finding.candidate]
    message = f"Saved {format_count(len(findings), 'lesion')} to {path}."
    if has_scores and (unscored_count := sum(finding.score is None for finding in findings)):
        message += f" The score is missing for {format_count(unscored_count, 'lesion')}."
    return message
