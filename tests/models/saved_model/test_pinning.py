"""A model loads after the hub's `main` has moved or its weights file has been saved again."""

import shutil

import pytest
from huggingface_hub import constants
from safetensors.torch import load, save

from support.hub import PRETRAINED_BACKBONE, simulate_unreachable_hub
from support.model_directory import convert_to_format_1, get_load_error, score_phantom
from tomolens.models.backends import pins
from tomolens.models.backends.pretrained import download_weights, find_cached_weights
from tomolens.models.directory import read_card
from tomolens.models.export import export_model

pytestmark = pytest.mark.slow


def retrain_weights(weights):
    return save({name: tensor + 1 for name, tensor in load(weights).items()})


def resave_weights(weights):
    return save(load(weights), metadata={"saved": "again"})


@pytest.fixture(scope="module")
def expected_score(saved_models):
    return score_phantom(saved_models / "exported")


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def saved_directory(request, saved_models, tmp_path):
    directory = shutil.copytree(saved_models / "model", tmp_path / "saved")
    return convert_to_format_1(directory) if request.param == 1 else directory


def test_bundled_model_pins_every_backbone():
    card = read_card()
    assert all(card.backbone_pins[checksum].revision for checksum in card.public_backbones.values())


def test_saved_model_downloads_its_pinned_revision(saved_models, hub):
    score_phantom(saved_models / "model")
    assert {path.split("/")[-2] for path in hub.requested_paths} == set(hub.commits)
    assert find_cached_weights(PRETRAINED_BACKBONE)


@pytest.mark.parametrize("change", [retrain_weights, resave_weights])
def test_model_loads_online_and_offline_after_main_moves(
    saved_directory, hub, change, expected_score, monkeypatch
):
    hub.push_commit(change(hub.weights))
    assert score_phantom(saved_directory) == expected_score
    download_weights(
        PRETRAINED_BACKBONE, None, None
    )  # as another program does, which moves the cache's `main`
    with simulate_unreachable_hub(monkeypatch, constants.HF_HUB_CACHE):
        assert score_phantom(saved_directory) == expected_score


def test_resaved_file_from_a_main_only_mirror_loads_and_exports(saved_models, hub, expected_score, tmp_path):
    hub.push_commit(resave_weights(hub.weights))
    hub.main_only = True
    export_model(saved_models / "model", tmp_path / "exported")
    hub.requested_paths.clear()
    assert score_phantom(saved_models / "model") == score_phantom(tmp_path / "exported") == expected_score
    assert not hub.requested_paths


def test_format_1_model_uses_the_bundled_pins(saved_models, hub, expected_score, tmp_path, monkeypatch):
    directory = convert_to_format_1(shutil.copytree(saved_models / "model", tmp_path / "saved"))
    monkeypatch.setattr(pins, "read_card", lambda: read_card(saved_models))
    hub.push_commit(resave_weights(hub.weights))
    hub.main_only = True
    assert score_phantom(directory) == expected_score


def test_other_tensors_are_rejected(saved_directory, hub):
    hub.push_commit(retrain_weights(hub.weights))
    hub.main_only = True
    assert PRETRAINED_BACKBONE in get_load_error(saved_directory)


def test_export_has_pins_and_keeps_the_identity(saved_models, saved_directory, tmp_path):
    export_model(saved_directory, tmp_path / "exported")
    exported, original = read_card(tmp_path / "exported"), read_card(saved_models)
    assert (exported.identity, exported.backbone_pins) == (original.identity, original.backbone_pins)


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_survives_a_very_large_timeout(saved_models, hub, expected_score, monkeypatch, name):
    monkeypatch.setattr(constants, name, 1_500_000_000)
    assert score_phantom(saved_models / "model") == expected_score
    assert hub.requested_paths
    assert getattr(constants, name) == 1_500_000_000
