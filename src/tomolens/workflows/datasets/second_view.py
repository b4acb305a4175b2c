"""Selection of a linked lesion's second view, shared by batch scoring, training and the viewer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tomolens.core.finding import Finding
from tomolens.core.lesion import Lesion
from tomolens.core.patient_ids import get_base_patient_id
from tomolens.core.stack import Stack

if TYPE_CHECKING:
    from tomolens.workflows.rows import Row


def select_second_view(
    stack: Stack, finding: Finding, patient_findings: Iterable[tuple[Stack, Finding]]
) -> tuple[Stack, Lesion] | None:
    """Return the image and box that are scored together with `finding`, or None if there are none.

    Eligible findings have the same `link` and lie in another image that is not of the opposite breast.
    An accepted finding is never paired with a candidate. The same study is preferred, then another
    projection, then the largest box. The order of `patient_findings` does not affect the result.
    """

    def is_eligible(other_stack: Stack, other: Finding) -> bool:
        return (
            other.link == finding.link
            and other_stack.source is not stack.source
            and {stack.info.side, other_stack.info.side} != {"l", "r"}
            and (finding.candidate or not other.candidate)
        )

    def get_sort_key(view: tuple[Stack, Lesion]) -> tuple:
        info, lesion = view[0].info, view[1]
        return (
            info.study_uid != stack.info.study_uid,
            info.projection == stack.info.projection,
            -lesion.width * lesion.height,
            (info.view or "", lesion.slice, lesion.y, lesion.x, lesion.width, str(info.path)),
        )

    if not finding.link:
        return None
    views = [(image, other.lesion) for image, other in patient_findings if is_eligible(image, other)]
    return min(views, key=get_sort_key, default=None)


def find_second_views(rows: Sequence["Row"]) -> dict[int, tuple[Stack, Lesion]]:
    """Return the second view of each linked row that has one, by row index."""
    linked: defaultdict[tuple[str, str], dict[int, tuple[Stack, Finding]]] = defaultdict(dict)
    for index, row in enumerate(rows):
        if row.stack and row.finding and row.finding.link:
            linked[get_base_patient_id(row.patient_id), row.finding.link][index] = row.stack, row.finding
    return {
        index: second_view
        for group in linked.values()
        for index, (stack, finding) in group.items()
        if (second_view := select_second_view(stack, finding, group.values()))
    }
