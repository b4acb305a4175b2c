"""Concurrent writers to one model directory leave one complete model."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from support.model_directory import score_phantom
from tomolens.core.errors import ModelError
from tomolens.models.directory import read_card
from tomolens.models.export import export_model
from tomolens.models.storage import read_weights, save_model

pytestmark = pytest.mark.slow


def test_one_of_two_concurrent_exports_succeeds(saved_models, tmp_path):
    output_directory, barrier = tmp_path / "exports" / "model", Barrier(2, timeout=60)

    def wait_for_other_export(stage, *_):
        if stage.startswith("Loading"):  # both have found the directory unused by now
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(export_model, saved_models / "exported", output_directory, wait_for_other_export)
            for _ in range(2)
        ]
    [error] = filter(None, (future.exception() for future in futures))
    assert isinstance(error, ModelError)
    assert str(output_directory) in str(error)
    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert score_phantom(output_directory) == score_phantom(saved_models / "exported")


def test_concurrent_saves_leave_a_complete_model(saved_models, tmp_path):
    card, directory = read_card(saved_models), tmp_path / "run" / "model"

    def save_value(value):
        return save_model(directory, card, {"part": {"value": np.full(1000, value)}})

    with ThreadPoolExecutor(4) as pool:
        cards = list(pool.map(save_value, range(12)))
    saved_card = read_card(directory)
    assert saved_card == cards[read_weights(directory, saved_card)["part/value"][0]]
    assert list(directory.parent.iterdir()) == [directory]
