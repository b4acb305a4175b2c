import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save
from sklearn.metrics import roc_auc_score

from tomolens.core.errors import ModelError, TrainingError
from tomolens.core.lesion import Lesion
from tomolens.core.orientation import FLIPS
from tomolens.core.stack import Stack
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.cistm.collection import Collection, build_collection
from tomolens.models.cistm.component import CistmComponent
from tomolens.models.cistm.settings import PAPER_CISTM_SETTINGS, PLAIN_BOX_CISTM_SETTINGS

pytestmark = pytest.mark.slow


def generate_collections(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2 == 1
    pixels = rng.normal(0, 500, (count, 1, 12, 11))
    pixels[labels, :, 3:8, 3:8] += 700
    return [Collection(sample.astype(np.int16)) for sample in pixels], labels, np.arange(count) // 2


@pytest.fixture(scope="module")
def component():
    return CistmComponent.fit(*generate_collections(40), PLAIN_BOX_CISTM_SETTINGS)


def test_scores_are_invariant_to_flips():
    phantom = generate_phantom((8, 400, 320))
    stack, rng = Stack.from_array(phantom.volume), np.random.default_rng(0)
    boxes = [Lesion(3, *rng.uniform((5, 120, 20, 20), (60, 230, 50, 50))) for _ in range(24)]
    collections = [build_collection(stack, box, PLAIN_BOX_CISTM_SETTINGS) for box in boxes]
    bright = np.array([collection.pixels.sum() for collection in collections])
    fitted = CistmComponent.fit(
        collections, bright > np.median(bright), np.arange(24), PLAIN_BOX_CISTM_SETTINGS
    )
    expected = fitted.predict_probabilities(collections)
    assert np.ptp(expected) > 0.1
    for flip in FLIPS[1:]:
        flipped = Stack.from_array(flip.orient_array(phantom.volume))
        moved = [Lesion.from_points(3, flip.map_to_display(box.corners, stack.shape)) for box in boxes]
        scores = fitted.predict_probabilities(
            [build_collection(flipped, box, PLAIN_BOX_CISTM_SETTINGS) for box in moved]
        )
        assert scores == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("kstm", [None, 1, 2, 3])
def test_component_round_trips_through_arrays(kstm):
    settings = PLAIN_BOX_CISTM_SETTINGS.model_copy(update={"starts": 2})
    fitted, (test_collections, labels, _) = (
        CistmComponent.fit(*generate_collections(40), settings, kstm=kstm),
        generate_collections(20, 1),
    )
    restored = CistmComponent.from_arrays(load(save(fitted.to_arrays())), settings)
    assert np.array_equal(
        restored.predict_probabilities(test_collections), fitted.predict_probabilities(test_collections)
    )
    assert roc_auc_score(labels, restored.predict_probabilities(test_collections)) > 0.9
    assert restored.format_summary() == fitted.format_summary()


def test_the_search_reports_progress_and_its_choice():
    stages = set()
    settings = PLAIN_BOX_CISTM_SETTINGS.model_copy(update={"search": True, "C": 3.0, "max_rounds": 2})
    fitted = CistmComponent.fit(
        *generate_collections(18), settings, progress=lambda stage, *_: stages.add(stage)
    )
    assert np.log2(fitted.C) in range(-4, 5)
    assert fitted.format_summary().startswith(f"C {fitted.C:g}, gamma")
    assert stages == {"Searching for C and gamma", "Fitting CISTM"}


def test_every_corrupt_array_is_rejected(component):
    arrays = component.to_arrays()
    for name, array in arrays.items():
        missing = {key: value for key, value in arrays.items() if key != name}
        for corruption in ({}, {name: array * np.nan}, {name: array[None]}, {name: np.repeat(array, 99, -1)}):
            with pytest.raises(ModelError, match="CISTM"):
                CistmComponent.from_arrays(missing | corruption, PLAIN_BOX_CISTM_SETTINGS)
    with pytest.raises(ModelError, match="CISTM"):
        CistmComponent.from_arrays(arrays, PAPER_CISTM_SETTINGS)


def test_too_few_patients_is_a_training_error():
    collections, labels, _ = generate_collections(8)
    with pytest.raises(TrainingError, match="patients"):
        CistmComponent.fit(collections, labels, labels, PLAIN_BOX_CISTM_SETTINGS)


def test_the_settings_load_no_scikit_learn():
    code = "import sys, tomolens.models.cistm.settings; print({'sklearn', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
