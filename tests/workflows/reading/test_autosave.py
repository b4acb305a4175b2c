"""Autosave and restoration of findings."""

import errno
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import dicom_files
from support.tables import make_score, write_noise_image
from tomolens import Lesion, TomoLensError, read_stack
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.core.lesion import Outline
from tomolens.io.annotations.schema import SCHEMA_VERSION
from tomolens.io.read import with_spacing, with_view
from tomolens.workflows.reading.autosave import Autosave, load_saved_findings

BOX = Lesion(0, 1, 2, 3, 4)

# Schema version 1, which every later release must read.
VERSION_1_CONTENT = {
    "version": 1,
    "shape": [1, 60, 80],
    "traits": {"view": "rcc", "image_type": "dbt", "pixel_aspect": None, "spacing_mm": [None, 0.1, 0.1]},
    "findings": {
        "a": {
            "place": {
                "slice": 0,
                "x": 1,
                "y": 2,
                "width": 3,
                "height": 4,
                "outline": "v1:0:2:1:1:1:1:eJxrAAAAgQCB",
            },
            "subtype": "mass",
            "label": "benign",
            "note": "n",
        }
    },
}


class ReadingSession:
    def __init__(self, path):
        self.store, self.errors = FindingStore(), []
        self.autosave = Autosave(self.store, self.errors.append)
        self.stack = self.autosave.attach(read_stack(path))
        self.autosave.flush()

    def add_finding(self, finding):
        self.store.add(self.stack.fingerprint, finding)
        self.autosave.flush()
        return finding

    def edit_finding(self, id, **changes):
        self.store.update(replace(self.store.get(id), **changes))
        self.autosave.flush()

    def remove_finding(self, id):
        self.store.remove(id)
        self.autosave.flush()


@pytest.fixture
def image(tmp_path):
    return write_noise_image(tmp_path / "a.png")


@pytest.fixture
def open_session(image):
    sessions = []
    yield lambda path=image: sessions.append(ReadingSession(path)) or sessions[-1]
    for session in sessions:
        session.autosave.close()


def get_annotation_file(home):
    (file,) = (home / "work").glob("*.json")
    return file


def test_findings_follow_a_moved_image_and_never_attach_to_another(open_session, image, tmp_path):
    first = open_session()
    lesion = replace(BOX, subtype="mass", outline=Outline(0, 2, 1, np.ones((1, 4, 3), bool)))
    finding = first.add_finding(
        Finding(lesion, label="benign", birads="3", note="乳房", columns={"study_id": "N"})
    )
    first.autosave.update_stack(with_spacing(with_view(first.stack, "rcc"), (None, 0.1, 0.1)))
    first.autosave.close()
    assert list(tmp_path.iterdir()) == [image]

    moved = image.rename(tmp_path / "b.png")
    assert open_session(write_noise_image(image, seed=1)).store.get_findings() == []
    with pytest.raises(TomoLensError, match=re.escape(image.name)):
        load_saved_findings()
    problems = []
    assert (load_saved_findings(None, problems.append), len(problems)) == ([], 1)

    reopened = open_session(moved)
    assert (reopened.store.get_findings(), reopened.store.can_undo) == ([finding], False)
    ((stack, saved),) = load_saved_findings()
    for restored in (stack, reopened.stack):
        assert (restored.info.path, restored.info.view, restored.spacing_mm) == (
            moved,
            "rcc",
            (None, 0.1, 0.1),
        )
    assert saved == finding


WRITER_SCRIPT = """
import os, sys, tomolens
from tomolens.core.finding_store import FindingStore
from tomolens.core.finding import Finding
from tomolens.workflows.reading.autosave import Autosave

autosave = Autosave(store := FindingStore(), print)
stack = autosave.attach(tomolens.read_stack(sys.argv[1]))
print("open", flush=True)
for note in sys.stdin:
    store.add(stack.fingerprint, Finding(tomolens.Lesion(0, 1, 2, 3, 4), note=note.strip()))
    autosave.flush()
"""


@pytest.mark.slow
def test_concurrent_processes_keep_each_others_findings(open_session, image):
    command, pipe = [sys.executable, "-c", WRITER_SCRIPT, image], subprocess.PIPE
    notes = [[f"{prefix}{number}" for number in range(25)] for prefix in "ab"]
    with ExitStack() as exit_stack:
        writers = [
            exit_stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for _ in notes
        ]
        assert [writer.stdout.readline() for writer in writers] == ["open\n"] * 2
        for writer, writer_notes in zip(writers, notes, strict=True):
            writer.stdin.write("\n".join(writer_notes))
            writer.stdin.close()
    assert sorted(finding.note for finding in open_session().store.get_findings()) == sorted(
        notes[0] + notes[1]
    )


@pytest.mark.slow
def test_kill_during_a_write_leaves_the_old_or_the_new_findings(
    open_session, image, private_home, tmp_path, monkeypatch
):
    """A kill preserves the files' current state, so they are copied at every function call and return."""
    first, snapshots = open_session(), set()
    old = first.add_finding(Finding(BOX, note="old"))
    directory = private_home / "work"

    def take_snapshot(*_):
        files = [entry for entry in os.scandir(directory) if entry.name != "lock"]
        snapshots.add(frozenset((entry.name, Path(entry).read_bytes()) for entry in files))

    threading.setprofile(take_snapshot)
    try:
        second = open_session()
        new = second.add_finding(Finding(BOX, note="new"))
        second.autosave.close()
    finally:
        threading.setprofile(None)
    restored = []
    for number, files in enumerate(snapshots):
        (work := tmp_path / str(number) / "work").mkdir(parents=True)
        for name, content in files:
            (work / name).write_bytes(content)
        monkeypatch.setenv("TOMOLENS_HOME", str(work.parent))
        reopened = open_session()
        restored.append(reopened.store.get_findings())
        reopened.add_finding(Finding(BOX))
        assert (reopened.errors, reopened.autosave.failure_message) == ([], "")
    assert len(restored) >= 4  # before, an empty temporary file, a complete one, and after
    assert [findings for findings in restored if findings != [old]] == [[old, new]]


def test_score_is_not_saved_after_another_window_changes_the_metadata(open_session):
    first, second = open_session(), open_session()
    first.autosave.update_stack(first.stack.with_info(image_type="mammogram"))
    first.autosave.flush()
    second.store.record_result(second.add_finding(Finding(BOX)).id, BOX, make_score())
    second.autosave.flush()
    ((stack, finding),) = load_saved_findings()
    assert (stack.info.image_type, finding.score) == ("mammogram", None)


@pytest.mark.slow
def test_file_corruption_is_reported_or_harmless(open_session, private_home):
    first = open_session()
    lesion = replace(BOX, outline=Outline(0, 2, 1, np.ones((1, 4, 3), bool)))
    first.store.record_result(first.add_finding(Finding(lesion)).id, lesion, make_score())
    first.autosave.update_stack(with_spacing(with_view(first.stack, "rcc"), (None, 0.1, 0.1)))
    first.autosave.close()
    file, rng = get_annotation_file(private_home), np.random.default_rng(0)
    content = file.read_text()
    values = [match.span() for match in re.finditer(r'"[^"]*"|[\d.]+|null|false', content)]
    invalid_values = ["-1", "0", "1e999", "NaN", "99", "null", '"x"', '""', "[]", "[" * 5000]
    corrupt_contents = [
        content[:start] + value + content[end:]
        for start, end in values
        for value in rng.choice(invalid_values, 3)
    ]
    for text in [*corrupt_contents, *(content[:length] for length in rng.integers(len(content), size=10))]:
        file.write_text(text)
        reopened = open_session()
        reopened.autosave.set_model_identity("model one")
        reopened.autosave.close()
        assert len(reopened.errors) <= 1
        assert reopened.errors or len(reopened.store.get_findings()) == 1, text
        for finding in reopened.store.get_findings():
            assert finding.lesion.clip_to_shape(reopened.stack.shape)
            assert finding.score is None or 0 <= finding.score.malignancy <= 1, text


def test_concurrent_windows_merge_their_edits(open_session):
    first = open_session()
    merged, conflicting, removed, edited = (
        first.add_finding(Finding(replace(BOX, x=x))).id for x in range(4)
    )
    second = open_session()
    first.edit_finding(merged, note="one")
    second.edit_finding(merged, birads="4")
    for note in ("first", "final"):
        first.edit_finding(conflicting, note=f"one {note}")
        second.edit_finding(conflicting, note=f"two {note}")
    first.remove_finding(removed)
    second.edit_finding(edited, note="kept")
    first.remove_finding(edited)
    first.add_finding(Finding(replace(BOX, x=4)))
    second.add_finding(Finding(replace(BOX, x=5)))
    assert sorted(
        (finding.lesion.x, finding.note, finding.birads) for finding in open_session().store.get_findings()
    ) == [
        (0, "one", "4"),
        (1, "one final", ""),
        (1, "two final", ""),
        (3, "kept", ""),
        (4, "", ""),
        (5, "", ""),
    ]


def test_undo_is_saved_and_reattaching_restores_nothing(open_session):
    first = open_session()
    first.add_finding(Finding(BOX))
    first.store.undo()
    first.autosave.attach(first.stack)
    first.autosave.flush()
    assert first.store.get_findings() == open_session().store.get_findings() == []


def test_score_is_restored_only_for_the_same_model_and_box(open_session):
    first = open_session()
    kept, moved = first.add_finding(Finding(BOX)), first.add_finding(Finding(BOX))
    for finding in (kept, moved):
        first.store.record_result(finding.id, BOX, make_score(notes=("One slice.",)))
    first.edit_finding(moved.id, lesion=replace(BOX, x=9))
    reopened = open_session()
    reopened.autosave.set_model_identity("another")
    assert [finding.score for finding in reopened.store.get_findings()] == [None, None]
    reopened.autosave.set_model_identity("model one")
    assert [finding.score for finding in reopened.store.get_findings()] == [
        make_score(notes=("One slice.",)),
        None,
    ]


def test_changing_the_model_clears_its_scores_but_keeps_them_on_disk(open_session):
    first = open_session()
    first.store.record_result(first.add_finding(Finding(BOX)).id, BOX, make_score())
    first.autosave.flush()
    first.autosave.set_model_identity("another")
    first.autosave.flush()
    assert first.store.get_findings()[0].score is None
    reopened = open_session()
    reopened.autosave.set_model_identity("model one")
    assert reopened.store.get_findings()[0].score == make_score()


def test_view_override_is_restored_and_no_patient_name_is_saved(open_session, tmp_path, private_home):
    path = dicom_files.write_dicom(
        dicom_files.build_tomosynthesis(dicom_files.generate_noise()), tmp_path / "a.dcm"
    )
    first = open_session(path)
    first.autosave.update_stack(with_view(first.stack, "rcc"))
    names = dict.fromkeys(
        ["Patient's Name", "Surname", "Pt Name", "pat_name", "Nachname", "DOB", "x7"], "Doe"
    )
    required_columns = {"patient_id": "P1", "source_table": "lesions.csv", "source_line": "7"}
    first.add_finding(Finding(BOX, columns=names | required_columns))
    reopened = open_session(path)
    assert (reopened.stack.info.view, reopened.store.get_findings()[0].columns) == ("rcc", required_columns)
    assert "Doe" not in get_annotation_file(private_home).read_text()


def test_version_1_opens_and_a_newer_version_is_not_modified(open_session, image, private_home):
    open_session().add_finding(Finding(BOX))
    file = get_annotation_file(private_home)
    file.write_text(json.dumps(VERSION_1_CONTENT | {"image": file.stem}))
    lesion = replace(BOX, subtype="mass", outline=Outline(0, 2, 1, np.ones((1, 1, 1), bool)))
    assert open_session().store.get_findings() == [Finding(lesion, "a", "benign", note="n")]
    file.write_text(newer_content := json.dumps({"version": SCHEMA_VERSION + 1}))
    reopened = open_session()
    reopened.add_finding(Finding(BOX))
    assert file.read_text() == newer_content
    assert [file.name in message for message in (*reopened.errors, reopened.autosave.failure_message)] == [
        True,
        True,
    ]


def test_corrupt_file_is_kept_and_saving_continues(open_session, private_home):
    open_session().add_finding(Finding(BOX))
    get_annotation_file(private_home).write_text('{"version": 1, "fi')
    reopened = open_session()
    finding = reopened.add_finding(Finding(BOX, note="new"))
    assert [get_annotation_file(private_home).stem in error for error in reopened.errors] == [True]
    assert open_session().store.get_findings() == [finding]
    assert len(list((private_home / "work").glob("*.damaged-*"))) == 1


def test_full_disk_is_reported_and_no_finding_is_lost(open_session, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = open_session()
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        findings = [first.add_finding(Finding(BOX)), first.add_finding(Finding(BOX))]
    assert "No space left" in first.autosave.failure_message
    first.autosave.close()
    assert open_session().store.get_findings() == findings


def test_edit_does_not_block_on_the_disk(open_session, monkeypatch):
    first, release_event, waits = open_session(), threading.Event(), []
    monkeypatch.setattr("os.fsync", lambda descriptor: waits.append(release_event.wait(20)))
    for _ in range(3):
        first.store.add(first.stack.fingerprint, Finding(BOX))
    release_event.set()
    first.autosave.flush()
    assert set(waits) == {True}
