"""Measure how much the malignancy probability changes under small perturbations of the box or image.

    python research/robustness.py RUN [LESIONS]

RUN is the output directory of `bundle.py`. LESIONS (40) test lesions of each image type are sampled.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import tomolens
from tomolens.workflows.rows import place_rows


def build_perturbations(stack: tomolens.Stack, box: tomolens.Lesion, rng: np.random.Generator) -> dict:
    x_shift, y_shift = rng.choice([-0.1, 0.1], 2) * (box.width, box.height)
    size_change = rng.choice([-0.1, 0.1]) * np.array([box.width, box.height])
    pixels = stack[0]
    return {
        "box moved by a tenth": (stack, replace(box, x=box.x + x_shift, y=box.y + y_shift)),
        "box resized by a tenth": (
            stack,
            tomolens.Lesion(
                0, *((box.x, box.y) - size_change / 2), *np.add((box.width, box.height), size_change)
            ),
        ),
        "imagemirrored": (
            tomolens.Stack.from_array(pixels[:, ::-1], stack.info),
            replace(box, x=pixels.shape[1] - box.x - box.width),
        ),
        "imagedimmed to 70%": (
            tomolens.Stack.from_array(np.rint(0.7 * pixels).astype(np.uint8), stack.info),
            box,
        ),
    }


def main(run_directory: str, lesion_count: str = "40") -> None:
    model = tomolens.load_model(run_directory)
    rows, rng, differences = place_rows(Path(run_directory, "predictions.csv")), np.random.default_rng(0), []
    for image_type in ("dbt", "mammogram"):
        type_rows = [row for row in rows if row.stack.info.image_type == image_type]
        for index in rng.permutation(len(type_rows))[: int(lesion_count)]:
            stack, box = type_rows[index].stack, type_rows[index].finding.lesion
            score = model.classify(stack, box).malignancy
            perturbed_scores = {
                name: model.classify(*arguments)
                for name, arguments in build_perturbations(stack, box, rng).items()
            }
            differences += [
                (image_type, name, abs(perturbed_score.malignancy - score))
                for name, perturbed_score in perturbed_scores.items()
            ]
    table = pd.DataFrame(differences, columns=["type", "change", "move"])
    print(
        table.groupby(["change", "type"])["move"]
        .describe(percentiles=[0.5, 0.9])[["50%", "90%", "max"]]
        .round(3)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
