from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from support.tables import make_score, write_noise_image
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.workflows.classify import classify_rows
from tomolens.workflows.inference.batch import InferenceBatch
from tomolens.workflows.inference.result_cache import ResultCache
from tomolens.workflows.rows import Row


def test_cached_score_is_reused_only_for_an_identical_lesion(tmp_path):
    stack, classified_lesions = read_stack(write_noise_image(tmp_path / "a.png")), []
    model = SimpleNamespace(
        device_name="cpu",
        classify=lambda _, lesion, *__, **___: classified_lesions.append(lesion) or make_score(),
    )
    mask = np.ones((1, 50, 50), bool)
    edited_mask = mask.copy()
    edited_mask[0, 25, 25] = False  # NumPy's `repr` omits this element
    lesion = Lesion(0, 1, 2, 30, 40, outline=Outline(0, 0, 0, mask))
    variants = [
        lesion,
        replace(lesion, x=1.5),
        replace(lesion, subtype="mass"),
        replace(lesion, outline=None),
        replace(lesion, outline=Outline(0, 1, 0, mask)),
        replace(lesion, outline=Outline(0, 0, 0, edited_mask)),
    ]
    for variant in variants * 2:
        batch = InferenceBatch(lambda: model, result_cache=ResultCache("batch", "model"))
        (row,) = classify_rows(batch, [Row(2, {}, stack, Finding(variant))])
        assert row.finding.score == make_score()
    assert classified_lesions == variants
