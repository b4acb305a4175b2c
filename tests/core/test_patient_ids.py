from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens.core.patient_ids import get_patient_keys, is_same_patient

PER_IMAGE_FORMATS = [
    "Mass-Training_P_{number:05}_{side}_{view}",
    "Calc-Test_P_{number:05}_{side}_{view}_2",
    "A_{number}_1.{side}_{view}",
    "{number}{side:.1}{view}",
    "case{number}-{view}-{side:.1}-1",
    "P{number}_{side:.1}_DM_{view}",
    "{side:.1}{view}_{number}",
    "{number} {side}",
    "{number}_{view}_1",
    "{side:.1}{number:03}",
    "MRN{number}_{side:.1}_lesion2",
]


@pytest.mark.parametrize("id_format", PER_IMAGE_FORMATS)
@given(numbers=st.lists(st.integers(1, 99_999), min_size=2, max_size=2, unique=True))
def test_per_image_ids_match_only_the_same_patient(id_format, numbers):
    first_id = id_format.format(number=numbers[0], side="LEFT", view="CC")
    assert is_same_patient(first_id, id_format.format(number=numbers[0], side="RIGHT", view="MLO"))
    assert not is_same_patient(first_id, id_format.format(number=numbers[1], side="LEFT", view="CC"))


@pytest.mark.parametrize(
    "patient_ids",
    [
        ["P_00001", "p1", "Mass-Training_P_00001_LEFT_CC", "Calc-Test_P_00001_RIGHT_MLO_1"],
        ["0042", "42.0", "42_LCC", "42_LCC_1", "42_rmlo2", "42-R"],
    ],
)
def test_all_spellings_of_one_patient_match(patient_ids):
    assert all(is_same_patient(*pair) for pair in combinations(patient_ids, 2))


def test_similar_ids_of_different_patients_do_not_match():
    patient_ids = [
        "2019-CC-01",
        "2019-CC-02",
        "S1-R-7",
        "S1-R-8",
        "LCC_1",
        "LCC_2",
        "R12",
        "12",
        "ACC5",
        "A5",
    ]
    assert not [pair for pair in combinations(patient_ids, 2) if is_same_patient(*pair)]
    assert get_patient_keys(" ") == set()
