"""Selection of a linked lesion's second view."""

import itertools

import numpy as np

from tomolens import Lesion, Stack
from tomolens.core.finding import Finding
from tomolens.core.stack_info import StackInfo
from tomolens.workflows.datasets.second_view import find_second_views
from tomolens.workflows.rows import Row


def test_second_view_does_not_depend_on_the_order_of_rows():
    lcc, lcc2, lmlo, rmlo = (
        Stack.from_array(np.zeros((40, 40)), StackInfo(side=side, projection=projection))
        for side, projection in [("l", "cc"), ("l", "cc"), ("l", "mlo"), ("r", "mlo")]
    )
    boxes = [(lcc, 5), (lcc, 9), (lcc2, 7), (lmlo, 4), (rmlo, 20)]
    rows = [Row(2, {}, stack, Finding(Lesion(0, 1, 1, size, size), link="L")) for stack, size in boxes]
    rows.append(Row(2, {}, lmlo, Finding(Lesion(0, 1, 1, 30, 30), link="L", candidate=True)))
    for ordered in itertools.permutations(rows):
        sizes = {
            ordered[index].finding.lesion.width: box.width
            for index, (_, box) in find_second_views(ordered).items()
        }
        assert sizes == {5: 4, 9: 4, 7: 4, 4: 9, 30: 9}
