"""Helpers that score with a saved model and corrupt its files."""

import hashlib
import json
import os
from functools import reduce
from operator import getitem

import pytest

import tomolens
from support.hub import PRETRAINED_BACKBONE
from tomolens.core.errors import ModelError
from tomolens.imaging.phantom import generate_phantom

MANIFEST_FILE, WEIGHTS_FILE, BACKBONE_FILE = (
    "model.json",
    "weights.safetensors",
    f"backbones/{PRETRAINED_BACKBONE}.safetensors",
)
PHANTOM = generate_phantom((1, 200, 160))
REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    0.37,
    1e308,
    10**30,
    float("nan"),
    "",
    "a\nb" * 500,
    "\ud800",
    [],
    [[]],
    {},
    {"a": 1},
]


def score_phantom(directory):
    model = tomolens.load_model(directory, device="cpu", float32=True)
    model.card.to_markdown().encode()
    return model.classify(tomolens.Stack.from_array(PHANTOM.volume), PHANTOM.spiculated)


def get_load_error(directory):
    with pytest.raises(ModelError) as raised:
        score_phantom(directory)
    message = str(raised.value).replace(str(directory), "")
    assert len(message.splitlines()) == 1
    assert len(message) < 350
    return message


def convert_to_format_1(model_directory, patient_hashes=()):
    """Rewrite the card as the first release stored it: with patient hashes, and without backbone pins."""
    manifest = json.loads((model_directory / MANIFEST_FILE).read_bytes())
    for key in ("card_checksum", "backbone_pins", "public_collections", "unchecked_models"):
        del manifest[key]
    manifest |= {"format": 1, "patients": [hashes.model_dump(mode="json") for hashes in patient_hashes]}
    manifest["about"]["sharing"] = "Patients and their images are known by salted hash."
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (model_directory / MANIFEST_FILE).write_text(json.dumps(manifest | {"card_checksum": checksum}))
    return model_directory


def flip_random_bit(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.integers(len(content))] ^= 1 << rng.integers(8)
    path.write_bytes(content)


def truncate_randomly(path, rng):
    os.truncate(path, rng.integers(path.stat().st_size))


def mutate_random_field(path, rng):
    """Delete or rename a random manifest field, or replace its value with one of any type."""

    def list_key_paths(node, parent_keys):
        keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        return [
            key_path
            for key in keys
            for key_path in [(*parent_keys, key), *list_key_paths(node[key], (*parent_keys, key))]
        ]

    manifest = json.loads(path.read_bytes())
    *parent_keys, key = (key_paths := list_key_paths(manifest, ()))[rng.integers(len(key_paths))]
    parent, choice = reduce(getitem, parent_keys, manifest), rng.integers(len(REPLACEMENT_VALUES) + 2)
    if choice < len(REPLACEMENT_VALUES):
        parent[key] = REPLACEMENT_VALUES[choice]
    elif choice == len(REPLACEMENT_VALUES) and isinstance(parent, dict):
        parent["a\nb" * 500] = parent.pop(key)
    else:
        del parent[key]
    path.write_text(json.dumps(manifest))
