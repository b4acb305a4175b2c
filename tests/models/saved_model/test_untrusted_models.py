"""An untrusted model directory with valid checksums gives a score or one clear error."""

import hashlib
import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors import numpy as safetensors
from safetensors import torch as torch_safetensors

from support.hub import PRETRAINED_BACKBONE, STORED_BACKBONE
from support.model_directory import (
    BACKBONE_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    get_load_error,
    mutate_random_field,
    score_phantom,
)
from tomolens.core.errors import ModelError, OutOfScopeError
from tomolens.models.directory import read_card
from tomolens.models.storage import read_weights

pytestmark = pytest.mark.slow


def update_checksum(model_directory):
    manifest = json.loads((model_directory / MANIFEST_FILE).read_bytes())
    manifest.pop("card_checksum", None)
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (model_directory / MANIFEST_FILE).write_text(json.dumps(manifest | {"card_checksum": checksum}))


def edit_manifest(section=None, **values):
    def corrupt(model_directory):
        manifest = json.loads((model_directory / MANIFEST_FILE).read_bytes())
        (manifest[section] if section else manifest).update(values)
        (model_directory / MANIFEST_FILE).write_text(json.dumps(manifest))
        update_checksum(model_directory)

    return corrupt


def replace_file(name, build_content):
    def corrupt(model_directory):
        old_checksum = hashlib.sha256((model_directory / name).read_bytes()).hexdigest()
        (model_directory / name).write_bytes(
            new_content := build_content(safetensors.load((model_directory / name).read_bytes()))
        )
        (model_directory / MANIFEST_FILE).write_text(
            (model_directory / MANIFEST_FILE)
            .read_text()
            .replace(old_checksum, hashlib.sha256(new_content).hexdigest())
        )
        update_checksum(model_directory)

    return corrupt


def edit_arrays(prefix, change, name=WEIGHTS_FILE):
    """`change` returns None to drop an array."""

    def build_content(arrays):
        arrays |= {key: change(array) for key, array in arrays.items() if key.startswith(prefix)}
        return safetensors.save({key: array for key, array in arrays.items() if array is not None})

    return replace_file(name, build_content)


def replace_member(name):
    return edit_manifest("fusion", backbones=[PRETRAINED_BACKBONE, name])


def add_huge_backbone(model_directory):
    shutil.copyfile(
        model_directory / BACKBONE_FILE,
        model_directory / "backbones" / "vit_gigantic_patch14_224.safetensors",
    )
    edit_manifest("quality", backbone="vit_gigantic_patch14_224")(model_directory)


def resize_file(name, size):
    return lambda model_directory: os.truncate(model_directory / name, size)


PICKLE = b"\x80\x04N."
BFLOAT16 = torch_safetensors.save({"a": torch.ones(1).bfloat16()})
CORRUPTIONS = {
    "no manifest": (lambda directory: (directory / MANIFEST_FILE).unlink(), MANIFEST_FILE),
    "no weights": (lambda directory: (directory / WEIGHTS_FILE).unlink(), WEIGHTS_FILE),
    "list as manifest": (lambda directory: (directory / MANIFEST_FILE).write_text("[]"), MANIFEST_FILE),
    "deep nesting": (lambda directory: (directory / MANIFEST_FILE).write_text("[" * 10**5), MANIFEST_FILE),
    "newer format": (edit_manifest(format=99), "format 99"),
    "no TomoQA": (edit_manifest(quality=None), "TomoQA"),
    "two checksums": (edit_manifest(quality_checksum="0" * 64), PRETRAINED_BACKBONE),
    "other fusion mode": (edit_manifest("fusion", mode="sum"), WEIGHTS_FILE),
    "other network": (replace_member("test_vit"), WEIGHTS_FILE),
    "unknown network": (replace_member("no_such_net"), "no_such_net"),
    "path as backbone": (replace_member("../outside"), "backbones"),
    "directory as backbone": (replace_member("local-dir:outside"), "backbones"),
    "repository as backbone": (replace_member("hf-hub:someone/outside"), "backbones"),
    "extra field": (edit_manifest(weights="../outside"), "weights"),
    "pickled weights": (replace_file(WEIGHTS_FILE, lambda _: PICKLE), WEIGHTS_FILE),
    "pickled backbone": (replace_file(BACKBONE_FILE, lambda _: PICKLE), PRETRAINED_BACKBONE),
    "bfloat16": (replace_file(WEIGHTS_FILE, lambda _: BFLOAT16), WEIGHTS_FILE),
    "incomplete backbone": (edit_arrays("layer2", lambda _: None, BACKBONE_FILE), PRETRAINED_BACKBONE),
    "no member": (edit_arrays(f"member:{STORED_BACKBONE}", lambda _: None), WEIGHTS_FILE),
    "no CISTM": (edit_arrays("cistm", lambda _: None), "CISTM"),
    "huge network": (replace_member("vit_gigantic_patch14_224"), WEIGHTS_FILE),
    "huge backbone": (add_huge_backbone, "vit_gigantic_patch14_224"),
    "huge crop": (edit_manifest("crop", size_px=10**5), "size_px"),
    "huge collection": (edit_manifest("cistm", slices=128, canvas=[2048, 2048]), "200,000,000"),
    "too many patches": (edit_manifest("quality", patches=10**9), "patches"),
    "too many ancestors": (edit_manifest(patients=[{"salt": f"{n:032}"} for n in range(101)]), "101"),
    "huge manifest": (resize_file(MANIFEST_FILE, 2**23 + 1), "8 MB"),
    "too many values": (edit_manifest(member_checksums=[0] * 250_000), "250,000"),
}
if sys.platform != "win32":  # sparse files use no disk space elsewhere
    CORRUPTIONS |= {
        f"huge {name}": (resize_file(name, 2**32 + 1), "4 GB") for name in (WEIGHTS_FILE, BACKBONE_FILE)
    }


@pytest.mark.parametrize(("corrupt", "named_value"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_invalid_model_raises_one_error_and_downloads_nothing(model_directory, hub, corrupt, named_value):
    corrupt(model_directory)
    message = get_load_error(model_directory)
    assert named_value in message
    assert "outside" not in message
    assert not hub.requested_paths


def test_control_characters_are_replaced(model_directory):
    edit_manifest(name="A\x1b[2J\nB\ud800", licence="Свободно\x07")(model_directory)
    manifest = read_card(model_directory)
    assert (manifest.name, manifest.licence) == ("A [2J B ", "Свободно ")


def test_any_manifest_mutation_gives_a_probability_or_an_error(saved_models, model_directory):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(120):
        shutil.copyfile(saved_models / "exported" / MANIFEST_FILE, model_directory / MANIFEST_FILE)
        mutate_random_field(model_directory / MANIFEST_FILE, rng)
        update_checksum(model_directory)
        try:
            outcomes.add(0 <= score_phantom(model_directory).malignancy <= 1)
        except (ModelError, OutOfScopeError) as error:
            outcomes.add(f"{len(str(error).splitlines())} line")
    assert outcomes == {True, "1 line"}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda array: np.full(array.shape, np.nan, np.float32), id="NaN"),
        pytest.param(lambda array: array[None], id="extra axis"),
        pytest.param(lambda array: array.ravel()[:0], id="empty"),
        pytest.param(lambda array: array.astype(np.int8), id="integers"),
        pytest.param(lambda array: array.astype(np.complex64), id="complex"),
    ],
)
def test_array_with_invalid_shape_dtype_or_values_is_rejected(saved_models, model_directory, change):
    rng, names = np.random.default_rng(0), sorted(read_weights(model_directory, read_card(model_directory)))
    for prefix in (
        "quality",
        "familiarity",
        "cistm",
        f"member:{PRETRAINED_BACKBONE}/adapters",
        f"member:{STORED_BACKBONE}",
    ):
        for name in (MANIFEST_FILE, WEIGHTS_FILE):
            shutil.copyfile(saved_models / "exported" / name, model_directory / name)
        edit_arrays(rng.choice([name for name in names if name.startswith(prefix)]), change)(model_directory)
        get_load_error(model_directory)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege there")
@pytest.mark.parametrize("name", [MANIFEST_FILE, WEIGHTS_FILE, BACKBONE_FILE, "backbones", ""])
def test_link_to_outside_the_directory_is_rejected(model_directory, tmp_path, name):
    (run := tmp_path / "run").mkdir()
    inside = model_directory.rename(run / "model") / name
    inside.symlink_to(inside.rename(tmp_path / "elsewhere"))
    assert all(value in get_load_error(run) for value in ("link", name))
