from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tomolens import Lesion, Score
from tomolens.core.errors import OutOfScopeError
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore

SCORE = Score(0.8, "malignant", {"fusion": 0.8, "cistm": 0.7, "quality": 0.9}, {}, "model")


def build_box(x=0):
    return Lesion(0, x, 0, 10, 10)


def build_store(count):
    store, findings = FindingStore(), [Finding(build_box(x)) for x in range(count)]
    for finding in findings:
        store.add("a", finding)
    return store, findings


def test_stale_result_is_discarded_for_moved_or_removed_box():
    store, (moved, removed) = build_store(2)
    store.update(moved.with_lesion(build_box(50)))
    store.remove(removed.id)
    assert not store.record_result(moved.id, moved.lesion, SCORE)
    assert not store.record_result(removed.id, removed.lesion, SCORE)
    assert [finding.score for finding in store.get_findings()] == [None]


def test_undo_of_move_restores_score_unless_scores_were_cleared():
    store, (finding,) = build_store(1)
    store.record_result(finding.id, finding.lesion, SCORE)
    store.update(replace(store.get(finding.id), lesion=build_box(50)))
    assert store.get(finding.id).score is None
    store.undo()
    assert store.get(finding.id).score == SCORE
    store.redo()
    store.clear_scores()
    store.undo()
    assert store.get(finding.id) == finding


def test_editing_and_undoing_note_keep_result():
    store, (finding,) = build_store(1)
    store.update(replace(finding, note="first"))
    store.record_result(finding.id, finding.lesion, OutOfScopeError("Calcifications."))
    store.update(replace(finding, note="second"))
    store.undo()
    store.undo()
    assert (store.get(finding.id).note, store.get(finding.id).verdict) == ("", "out of scope")


def test_grouped_edits_form_one_undo_step_and_one_notification():
    store, notifications = FindingStore(), []
    unsubscribe = store.subscribe(notifications.append)
    with store.group_undo_steps():
        store.add("a", Finding(build_box()))
        store.add("b", Finding(build_box()))
    unsubscribe()
    store.undo()
    assert notifications == [{"a", "b"}]
    assert (store.get_findings(), store.can_undo, store.can_redo) == ([], False, True)


def test_links_merge_groups_and_dissolve_single_member_groups():
    store, (a, b, c, d) = build_store(4)
    store.link(a.id, b.id)
    store.link(c.id, d.id)
    store.link(b.id, c.id)
    (link,) = {finding.link for finding in store.get_findings()}
    store.unlink(a.id)
    store.remove(b.id)
    assert [finding.link for finding in store.get_findings()] == ["", link, link]
    store.remove(c.id)
    assert [finding.link for finding in store.get_findings()] == ["", ""]


def test_add_missing_skips_duplicates_and_restore_adds_no_undo_step():
    store, saved = FindingStore(), Finding(build_box())
    store.restore("a", [saved])
    assert not store.can_undo
    new_finding = Finding(build_box(5))
    assert store.add_missing("a", [Finding(build_box()), saved.with_lesion(build_box(9)), new_finding]) == [
        new_finding
    ]


@given(st.lists(st.tuples(st.sampled_from(["add", "move", "remove", "link"]), st.integers(0, 99))))
def test_undo_and_redo_visit_every_state(actions):
    store = FindingStore()
    states = [[]]
    for action, number in actions:
        findings = store.get_findings()
        if action == "add" or not findings:
            store.add("ab"[number % 2], Finding(build_box(number)))
        elif action == "move":
            store.update(findings[number % len(findings)].with_lesion(build_box(number)))
        elif action == "remove":
            store.remove(findings[number % len(findings)].id)
        else:
            store.link(findings[0].id, findings[number % len(findings)].id)
        if store.get_findings() != states[-1]:
            states.append(store.get_findings())
    for state in reversed(states[:-1]):
        store.undo()
        assert store.get_findings() == state
    assert not store.can_undo
    for state in states[1:]:
        store.redo()
        assert store.get_findings() == state


def test_import_into_two_cases_is_one_step_and_keeps_both_histories():
    store = FindingStore()
    drawn, first, second, third = (Finding(Lesion(0, x, 0, 5, 5)) for x in range(4))
    store.add("a", drawn)
    with store.group_undo_steps():
        store.add_missing("a", [first])
        store.add_missing("b", [second, third])
    store.update(edited := replace(third, note="edited"))
    store.restrict_undo(["c"])
    assert not store.can_undo
    store.restrict_undo(["a"])
    store.undo()
    assert store.get_findings() == [drawn, edited]  # the later edit in the other case is not lost
    store.undo()
    assert (store.get_findings(), store.can_undo) == ([edited], False)
    store.redo()
    store.redo()
    assert store.get_findings() == [drawn, first, second, edited]
    store.restrict_undo(["b"])
    for _ in range(3):
        store.undo()
    assert (store.get_findings(), store.can_undo) == ([drawn], False)


def test_numbered_images_share_one_sequence_without_undo_steps():
    store, notifications = FindingStore(), []
    store.restore("a", [Finding(build_box(), number=3), Finding(build_box(1))])
    store.restore("b", [Finding(build_box(), number=3)])
    store.restore("c", [Finding(build_box())])
    store.subscribe(notifications.append)
    store.set_numbered_images(["a", "b"])
    assert (notifications, store.can_undo) == ([{"a", "b"}], False)
    store.add("b", Finding(build_box(1)))
    assert [finding.number for finding in store.get_findings()] == [3, 4, 5, 0, 6]
