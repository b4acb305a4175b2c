"""Compare the scores of the default half-precision path with those of float32.

python research/precision.py TABLE [TABLE...] [--every 1] [--model DIR]
"""

import argparse

import pandas as pd
from sklearn.metrics import roc_auc_score

import tomolens
from tomolens.core.errors import LesionError
from tomolens.core.score import Score
from tomolens.workflows.rows import place_rows


def flatten_score(score: Score) -> dict[str, float]:
    return {"malignancy": score.malignancy, **score.component_scores, **score.members}


def main(tables: list[str], every: int, model_directory: str | None) -> None:
    half_model, float32_model = (
        tomolens.load_model(model_directory),
        tomolens.load_model(model_directory, float32=True),
    )
    print(f"{half_model.device_name} against {float32_model.device_name}")
    for table in tables:
        pairs, labels = [], []
        for row in place_rows(table)[::every]:
            try:
                pairs.append(
                    [model.classify(row.stack, row.finding.lesion) for model in (half_model, float32_model)]
                )
            except LesionError:
                continue
            labels.append(row.finding.label == "malignant")
        first, second = (
            pd.DataFrame(map(flatten_score, side), dtype=float) for side in zip(*pairs, strict=True)
        )
        changed_count = sum(
            half_score.verdict != float32_score.verdict for half_score, float32_score in pairs
        )
        aucs = " and ".join(f"{roc_auc_score(labels, side.malignancy):.4f}" for side in (first, second))
        print(f"\n{table}: {len(pairs)} lesions, {changed_count} verdicts differ, AUC {aucs}")
        print((first - second).abs().quantile([0.5, 0.99, 1]).T.round(4), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", metavar="TABLE", help="of labelled lesions")
    parser.add_argument("--every", type=int, default=1, help="use every Nth row")
    parser.add_argument("--model", dest="model_directory")
    main(**vars(parser.parse_args()))
