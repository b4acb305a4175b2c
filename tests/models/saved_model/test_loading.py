"""Backbones are downloaded from the hub once, or come with an export and need no network."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import tomolens
from support.hub import PRETRAINED_BACKBONE, simulate_unreachable_hub
from support.model_directory import WEIGHTS_FILE, flip_random_bit, get_load_error, score_phantom
from tomolens.cli.main import main
from tomolens.core.errors import Cancelled, ModelError
from tomolens.models.backends.construction import create_network
from tomolens.models.backends.pretrained import fetch_pretrained_weights
from tomolens.models.export import export_model

pytestmark = pytest.mark.slow


def test_weights_are_downloaded_only_once(saved_models, hub):
    expected = score_phantom(saved_models / "model")
    assert hub.requested_paths
    hub.requested_paths.clear()
    assert score_phantom(saved_models / "model") == expected
    assert not hub.requested_paths


def test_an_exported_model_scores_the_same_with_no_network_and_no_cache(
    saved_models, tmp_path, monkeypatch, capsys
):
    expected = score_phantom(saved_models / "model")
    output_directory = tmp_path / "offline model"
    assert main(["export-model", "--model", str(saved_models), "--out", str(output_directory)]) == 0
    licences = (output_directory / "LICENCES.txt").read_text("utf-8")
    assert "CC BY-NC 4.0" in licences
    assert f"huggingface.co/timm/{PRETRAINED_BACKBONE}.r160_in1k; licence apache-2.0" in licences
    assert licences in capsys.readouterr().out
    assert not any(path.is_symlink() for path in output_directory.rglob("*"))
    with simulate_unreachable_hub(monkeypatch, tmp_path / "another empty cache"):
        assert score_phantom(output_directory) == expected
        export_model(output_directory, tmp_path / "exported again")
        assert score_phantom(tmp_path / "exported again") == expected


def test_network_failure_raises_without_retries_and_names_the_remedy(saved_models, tmp_path, monkeypatch):
    sleep_durations = []
    monkeypatch.setattr(time, "sleep", sleep_durations.append)
    with simulate_unreachable_hub(monkeypatch, tmp_path / "empty cache"):
        message = get_load_error(saved_models / "model")
    assert all(value in message for value in (PRETRAINED_BACKBONE, "huggingface.co", "ConnectError"))
    assert "tomolens export-model" in message
    assert not sleep_durations


def test_download_succeeds_after_a_truncated_or_cancelled_one(saved_models, hub, monkeypatch):
    def cancel(stage, done, total):
        if "MB" in stage:
            raise Cancelled

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.raises(Cancelled):
        tomolens.load_model(saved_models / "model", progress=cancel)
    hub.sent_byte_count = hub.content_length // 2
    assert "huggingface.co" in get_load_error(saved_models / "model")
    hub.sent_byte_count = hub.content_length
    assert score_phantom(saved_models / "model") == score_phantom(saved_models / "exported")


def test_download_over_the_size_limit_is_rejected(saved_models, hub):
    hub.content_length = 2**32 + 1
    assert "4 GB" in get_load_error(saved_models / "model")


def test_export_rejects_a_nonempty_destination_and_a_corrupt_source(saved_models, model_directory, tmp_path):
    with pytest.raises(ModelError, match=re.escape(str(model_directory))):
        export_model(saved_models, model_directory)
    flip_random_bit(model_directory / WEIGHTS_FILE, np.random.default_rng(0))
    with pytest.raises(ModelError, match=WEIGHTS_FILE):
        export_model(model_directory, tmp_path / "out")
    (model_directory / WEIGHTS_FILE).unlink()
    with pytest.raises(ModelError, match=WEIGHTS_FILE):
        export_model(model_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_loading_skips_random_initialization():
    weights, state = fetch_pretrained_weights(PRETRAINED_BACKBONE), torch.get_rng_state()
    create_network(PRETRAINED_BACKBONE, weights)
    assert torch.equal(torch.get_rng_state(), state)


def test_scoring_imports_nothing_that_only_training_needs(saved_models):
    code = (
        "import gc, sys, tomolens; tomolens.load_model(sys.argv[1]).warm_up(); "
        "print({'sklearn', 'pandas', 'scipy.stats', 'scipy.optimize'} & set(sys.modules), gc.isenabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, saved_models / "exported"]).split() == [
        b"set()",
        b"True",
    ]
