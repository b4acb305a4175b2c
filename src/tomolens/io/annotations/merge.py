"""A three-way merge of one window's edits into saved findings that other windows may have changed."""

import uuid

from tomolens.io.annotations.schema import SavedFinding, SavedFindings


def merge_edits(
    stored: SavedFindings, before: SavedFindings, after: SavedFindings, copy_ids: dict[str, str]
) -> dict[str, SavedFinding]:
    """Return `stored` with the changes from `before` to `after`. All three use the same slice indices.

    If two windows change the same field, the later window's finding is stored as a copy. `copy_ids` maps
    that window's IDs to those of its copies, and is updated in place.
    """
    findings = dict(stored)
    for finding_id in before.keys() - after.keys():
        theirs = findings.get(stored_id := copy_ids.get(finding_id, finding_id))
        if theirs and not theirs.list_differences(before[finding_id]):
            del findings[stored_id]
    for finding_id, ours in after.items():
        theirs, base = findings.get(stored_id := copy_ids.get(finding_id, finding_id)), before.get(finding_id)
        if theirs is None and base and not ours.list_differences(base):
            continue  # another window removed it
        if (merged := _merge_finding(base, ours, theirs) if theirs else ours) is None:
            stored_id = copy_ids[finding_id] = uuid.uuid4().hex
        findings[stored_id] = merged or ours
    return findings


def _merge_finding(
    base: SavedFinding | None, ours: SavedFinding, theirs: SavedFinding
) -> SavedFinding | None:
    """Return None if both sides changed one field to different values."""
    differing = ours.list_differences(theirs)
    our_edits, their_edits = (side.list_differences(base) if base else differing for side in (ours, theirs))
    if differing & our_edits & their_edits:
        return None
    merged = theirs.model_copy(update={name: getattr(ours, name) for name in our_edits})
    unmoved = (side for side in (ours, theirs) if not side.list_differences(merged) & {"place", "subtype"})
    score = next((side.score for side in unmoved if side.score), None)
    return merged.model_copy(update={"score": score, "number": ours.number or theirs.number})
