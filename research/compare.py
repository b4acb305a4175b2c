"""Print a table of the experiments' AUCs, each compared with its reference.

    python research/compare.py OUT NAME[:REFERENCE] ...

NAME may join several experiments with "+", for the median of their scores. Intervals resample patients.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from tomolens.workflows.evaluation.bootstrap import compute_patient_weights


def read_scores(output_directory: str, name: str) -> pd.DataFrame:
    tables = [pd.read_csv(Path(output_directory, f"{part}.csv")) for part in name.split("+")]
    return tables[0].assign(score=np.median([expit(table["logit"]) for table in tables], axis=0))


def compute_aucs(table: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    """Return the AUC for each row of lesion weights."""
    is_cancer = table["label"].to_numpy()
    wins = (
        np.sign(table["score"].to_numpy()[is_cancer, None] - table["score"].to_numpy()[~is_cancer]) + 1
    ) / 2
    cancer_weights, benign_weights = weights[:, is_cancer], weights[:, ~is_cancer]
    return ((cancer_weights @ wins) * benign_weights).sum(axis=1) / (
        cancer_weights.sum(axis=1) * benign_weights.sum(axis=1)
    )


def main(output_directory: str, *pairs: str) -> None:
    print("| Experiment | Against | AUC | Change (95% interval) |\n| --- | --- | --- | --- |")
    for name, _, reference in (pair.partition(":") for pair in pairs):
        table, change = read_scores(output_directory, name), ""
        auc = roc_auc_score(table["label"], table["score"])
        if reference:
            reference_table, weights = (
                read_scores(output_directory, reference),
                compute_patient_weights(table["patient"].to_numpy()).T[1:].astype(float),
            )
            low, high = np.percentile(
                compute_aucs(table, weights) - compute_aucs(reference_table, weights), [2.5, 97.5]
            )
            difference = auc - roc_auc_score(reference_table["label"], reference_table["score"])
            change = f"{difference:+.3f} ({low:+.3f} to {high:+.3f})"
        print(f"| {name} | {reference} | {auc:.3f} | {change} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
