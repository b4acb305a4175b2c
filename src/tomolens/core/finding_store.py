"""The in-memory store of findings, with undo and redo."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tomolens.core.finding import Finding, compute_finding_numbers
from tomolens.core.lesion import Lesion
from tomolens.core.score import Score

Listener = Callable[[set[str]], None]


@dataclass(frozen=True)
class _Entry:
    image_id: str
    finding: Finding
    sort_index: int  # undoing a removal restores the finding's position in the list


_Step = dict[str, _Entry | None]
"""The entry to store under each finding ID; None removes the finding."""


class FindingStore:
    """Findings grouped by image ID, which is a `Stack.fingerprint`. The store is not thread-safe.

    An unknown finding ID raises `KeyError`, except in `get` and `record_result`, which asynchronous
    callers use after the finding may have been removed.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._ids_by_image: dict[str, set[str]] = {}
        self._last_sort_index = 0
        self._undo_stack: list[_Step] = []
        self._redo_stack: list[_Step] = []
        self._open_step: _Step | None = None
        self._coalesced_step: _Step | None = None
        self._undo_image_ids: frozenset[str] | None = None
        self._numbered_image_ids: frozenset[str] = frozenset()
        self._listeners: list[Listener] = []

    def get_findings(self, image_id: str | None = None) -> list[Finding]:
        """Return the findings of one image, or of all images, in insertion order."""
        ids = self._entries if image_id is None else self._ids_by_image.get(image_id, set())
        return [entry.finding for entry in self._sort_entries(ids)]

    def get(self, id: str) -> Finding | None:
        entry = self._entries.get(id)
        return entry.finding if entry else None

    def get_image_id(self, id: str) -> str:
        return self._entries[id].image_id

    def add(self, image_id: str, finding: Finding) -> None:
        if finding.id in self._entries:
            raise ValueError(f"A finding with id {finding.id!r} already exists. Use update() to change it.")
        self._edit_entry(finding.id, self._create_entry(image_id, finding))

    def add_missing(self, image_id: str, findings: Iterable[Finding]) -> list[Finding]:
        """Add and return the findings whose ID and box are both new, so that imports are idempotent."""
        existing_boxes = {_get_box_coordinates(finding.lesion) for finding in self.get_findings(image_id)}
        new_findings = [
            finding
            for finding in findings
            if finding.id not in self._entries and _get_box_coordinates(finding.lesion) not in existing_boxes
        ]
        with self.group_undo_steps():
            for finding in new_findings:
                self.add(image_id, finding)
        return new_findings

    def restore(self, image_id: str, findings: Iterable[Finding]) -> None:
        """Add saved findings without an undo step. Findings that are already present are unchanged."""
        missing = (finding for finding in findings if finding.id not in self._entries)
        self._apply_and_notify({finding.id: self._create_entry(image_id, finding) for finding in missing})

    def unload(self, image_id: str) -> None:
        """Discard an image's findings and their undo history. This is the inverse of `restore`."""
        ids = self._ids_by_image.get(image_id, set()).copy()
        for step in (*self._undo_stack, *self._redo_stack):
            ids.update(id for id, entry in step.items() if entry and entry.image_id == image_id)
        for history in (self._undo_stack, self._redo_stack):
            steps = ({id: entry for id, entry in step.items() if id not in ids} for step in history)
            history[:] = filter(None, steps)
        self._apply_and_notify(dict.fromkeys(ids))

    def update(self, finding: Finding) -> None:
        """Replace the finding that has the same ID. Its result is kept only if its lesion is unchanged."""
        entry = self._entries[finding.id]
        finding = replace(_copy_result(finding, entry.finding), number=entry.finding.number)
        self._edit_entry(finding.id, replace(entry, finding=finding))

    def update_coalesced(self, finding: Finding) -> None:
        """Like `update`, but consecutive calls for one finding, such as keystrokes, form one undo step."""
        history = self._undo_stack
        continued_step = history[-1] if history and history[-1] is self._coalesced_step else None
        step_count = len(history)
        self.update(finding)
        if len(history) > step_count:
            if continued_step and finding.id in continued_step:
                history.pop()
            self._coalesced_step = history[-1]

    def remove(self, id: str) -> None:
        with self.group_undo_steps():
            self.unlink(id)
            self._edit_entry(id, None)

    def link(self, id_a: str, id_b: str) -> None:
        """Link two findings and their linked findings as one lesion, and fill in empty BI-RADS and labels."""
        first, second = self._entries[id_a].finding, self._entries[id_b].finding
        if id_a == id_b:
            return
        # The prefix keeps a spreadsheet from parsing the link as a number.
        link = first.link or second.link or f"L{uuid.uuid4().hex[:8]}"
        group = [first, second, *self._get_linked_findings(first), *self._get_linked_findings(second)]
        birads = next((finding.birads for finding in group if finding.birads), "")
        label = next((finding.label for finding in group if finding.label), None)
        with self.group_undo_steps():
            for finding in group:
                self.update(
                    replace(finding, link=link, birads=finding.birads or birads, label=finding.label or label)
                )

    def unlink(self, id: str) -> None:
        """Remove a finding from its link group, and dissolve the group if only one finding remains."""
        finding = self._entries[id].finding
        linked_findings = self._get_linked_findings(finding)
        with self.group_undo_steps():
            for unlinked in (finding, *linked_findings) if len(linked_findings) == 1 else (finding,):
                self.update(replace(unlinked, link=""))

    def set_numbered_images(self, image_ids: Iterable[str]) -> None:
        """Number the findings of `image_ids` as one sequence, now and after every change. Not undoable."""
        self._numbered_image_ids = frozenset(image_ids)
        self._notify_listeners({})

    def record_result(self, id: str, requested_lesion: Lesion, result: Score | Exception | None) -> bool:
        """Store an inference result. Return False instead if the lesion has since changed or been removed."""
        entry = self._entries.get(id)
        if entry is None or entry.finding.lesion != requested_lesion:
            return False
        self._apply_and_notify({id: replace(entry, finding=entry.finding.with_result(result))})
        return True

    def clear_scores(self, image_id: str | None = None, *, finding_id: str | None = None) -> None:
        """Discard the results of one finding, one image or all images, also in the undo history."""

        def clear_results(step: Mapping[str, _Entry | None]) -> _Step:
            return {
                id: replace(entry, finding=entry.finding.with_result(None))
                for id, entry in step.items()
                if entry and image_id in (None, entry.image_id) and finding_id in (None, id)
            }

        for step in (*self._undo_stack, *self._redo_stack, self._open_step or {}):
            step.update(clear_results(step))
        self._apply_and_notify(clear_results(self._entries))

    @contextmanager
    def group_undo_steps(self) -> Iterator[None]:
        """Combine the edits in this context into one undo step and one notification."""
        if self._open_step is not None:
            yield
            return
        step = self._open_step = {}
        try:
            yield
        finally:
            self._open_step = None
            if step := {id: previous for id, previous in step.items() if previous != self._entries.get(id)}:
                self._undo_stack.append(step)
                self._redo_stack.clear()
                self._notify_listeners(step)

    @property
    def can_undo(self) -> bool:
        return self._find_step(self._undo_stack) is not None

    @property
    def can_redo(self) -> bool:
        return self._find_step(self._redo_stack) is not None

    def undo(self) -> None:
        self._replay_step(self._undo_stack, self._redo_stack)

    def redo(self) -> None:
        self._replay_step(self._redo_stack, self._undo_stack)

    def restrict_undo(self, image_ids: Iterable[str] | None) -> None:
        """Limit undo and redo to steps that change one of `image_ids`. Other steps stay in the history."""
        self._undo_image_ids = None if image_ids is None else frozenset(image_ids)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with the IDs of the changed images. Return a function that unsubscribes it."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def _create_entry(self, image_id: str, finding: Finding) -> _Entry:
        self._last_sort_index += 1
        return _Entry(image_id, finding, self._last_sort_index)

    def _sort_entries(self, ids: Iterable[str]) -> list[_Entry]:
        return sorted((self._entries[id] for id in ids), key=lambda entry: entry.sort_index)

    def _get_linked_findings(self, finding: Finding) -> list[Finding]:
        candidates = self.get_findings() if finding.link else []
        return [other for other in candidates if other.link == finding.link and other.id != finding.id]

    def _edit_entry(self, id: str, entry: _Entry | None) -> None:
        with self.group_undo_steps():
            assert self._open_step is not None
            self._open_step.setdefault(id, self._apply_step({id: entry})[id])

    def _apply_step(self, step: _Step) -> _Step:
        """Apply `step` and return its inverse."""
        inverse = {id: self._entries.pop(id, None) for id in step}
        for id, entry in step.items():
            if previous := inverse[id]:
                self._ids_by_image[previous.image_id].remove(id)
            if entry:
                self._entries[id] = entry
                self._ids_by_image.setdefault(entry.image_id, set()).add(id)
        return inverse

    def _apply_and_notify(self, step: _Step) -> None:
        self._notify_listeners(self._apply_step(step))

    def _find_step(self, history: list[_Step]) -> int | None:
        """Return the index of the latest step that `restrict_undo` allows."""
        image_ids = self._undo_image_ids
        for index in reversed(range(len(history))):
            entries = (entry or self._entries.get(id) for id, entry in history[index].items())
            if image_ids is None or any(entry and entry.image_id in image_ids for entry in entries):
                return index
        return None

    def _replay_step(self, source: list[_Step], target: list[_Step]) -> None:
        """Apply the latest allowed step of `source`, and push its inverse onto `target`."""
        if (index := self._find_step(source)) is None:
            return
        step = source.pop(index)
        # A finding that a later step changed, in another case, keeps that change until it is undone there.
        if deferred_ids := step.keys() & {id for later_step in source[index:] for id in later_step}:
            source.insert(index, {id: step.pop(id) for id in deferred_ids})
        for id, entry in step.items():
            current = self.get(id)
            if entry and current and current.lesion == entry.finding.lesion:  # undoing a note keeps the score
                step[id] = replace(entry, finding=_copy_result(entry.finding, current))
        target.append(self._apply_step(step))
        self._notify_listeners(target[-1])

    def _notify_listeners(self, previous_entries: _Step) -> None:
        """Renumber the findings, and report the images that differ from `previous_entries`."""
        pairs = ((previous, self._entries.get(id)) for id, previous in previous_entries.items())
        image_ids = {entry.image_id for pair in pairs if pair[0] != pair[1] for entry in pair if entry}
        entries = self._sort_entries(
            id for image_id in self._numbered_image_ids for id in self._ids_by_image.get(image_id, ())
        )
        numbers = compute_finding_numbers([entry.finding for entry in entries])
        for entry, number in zip(entries, numbers, strict=True):
            if number != entry.finding.number:
                finding = replace(entry.finding, number=number)
                self._entries[finding.id] = replace(entry, finding=finding)
                image_ids.add(entry.image_id)
        for listener in list(self._listeners) if image_ids else ():
            listener(image_ids)


def _get_box_coordinates(lesion: Lesion) -> tuple[float, ...]:
    return tuple(round(value, 2) for value in (lesion.slice, lesion.x, lesion.y, lesion.width, lesion.height))


def _copy_result(target: Finding, source: Finding) -> Finding:
    """Return `target` with the result of `source`, or with no result if their lesions differ."""
    source = source.with_lesion(target.lesion)
    return replace(target, score=source.score, problem=source.problem, out_of_scope=source.out_of_scope)
