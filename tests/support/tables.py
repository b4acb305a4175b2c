"""Small images and tables for the tests of lesion tables."""

import csv

import numpy as np
from PIL import Image

from tomolens import Score


def write_noise_image(path, shape=(60, 80), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(50, 200, shape, dtype=np.uint8)).save(path)
    return path


def write_table(path, *lines, encoding="utf-8"):
    path.write_bytes(("\n".join(lines) + "\n").encode(encoding))
    return path


def read_table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def make_score(malignancy=0.8, model="model one", notes=()):
    return Score(
        malignancy,
        "malignant" if malignancy > 0.5 else "benign",
        {"fusion": 0.7, "quality": 0.9},
        {"a": 0.7},
        model,
        notes,
    )
