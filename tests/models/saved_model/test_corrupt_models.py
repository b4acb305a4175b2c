"""A corrupted model directory raises one clear error and never gives a different score."""

import shutil
from contextlib import suppress

import numpy as np
import pytest

from support.model_directory import (
    BACKBONE_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    flip_random_bit,
    get_load_error,
    mutate_random_field,
    score_phantom,
    truncate_randomly,
)
from tomolens.core.errors import ModelError
from tomolens.models.directory import read_card

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "corrupt", "count"),
    [
        (MANIFEST_FILE, flip_random_bit, 200),
        (MANIFEST_FILE, mutate_random_field, 200),
        (MANIFEST_FILE, truncate_randomly, 20),
        *(
            (name, corrupt, 10)
            for name in (WEIGHTS_FILE, BACKBONE_FILE)
            for corrupt in (flip_random_bit, truncate_randomly)
        ),
    ],
)
def test_corruption_raises_instead_of_changing_a_score(
    saved_models, model_directory, hub, name, corrupt, count
):
    rng, card = np.random.default_rng(0), read_card(model_directory)
    for _ in range(count):
        shutil.copyfile(saved_models / "exported" / name, model_directory / name)
        corrupt(model_directory / name, rng)
        with suppress(ModelError):
            if (
                name == MANIFEST_FILE and read_card(model_directory) == card
            ):  # such as a space that became a tab
                continue
        get_load_error(model_directory)
    assert not hub.requested_paths


def test_a_missing_backbone_is_downloaded_instead(saved_models, model_directory):
    (model_directory / BACKBONE_FILE).unlink()
    assert score_phantom(model_directory) == score_phantom(saved_models / "exported")
