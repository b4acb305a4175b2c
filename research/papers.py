"""Reproduce the two papers' experiments at a scale for one CPU core, and compare with their claims.

    python research/papers.py DATA OUT

It prints the results in docs/methods.md. OUT receives a run directory per experiment. The same command
resumes an interrupted run, and prints only when all have finished. No setting was tuned on these results.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from public_tables import prepare_public_tables

from tomolens.core.progress import ignore_progress
from tomolens.models.settings import PAPER_BACKBONES
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.training.events import EpochEvent, ProgressEvent
from tomolens.workflows.training.job import Job, TrainingData, read_job
from tomolens.workflows.training.run import train
from tomolens.workflows.training.settings import PRESETS
from tomolens.workflows.training.splits import PatientSplitter

Metrics = dict[str, Any]
TableRow = tuple[str, str, str, str]

# The first paper's Table 5: accuracy with TomoQA, accuracy without, and McNemar's p.
BACKBONE_CLAIMS = {
    "vgg16": (69.57, 65.22, 0.05),
    "resnet50": (73.91, 67.39, 0.05),
    "densenet121": (71.74, 67.39, 0.02),
    "efficientnet": (76.08, 67.39, 0.007),
    "hrnet": (69.57, 65.22, 0.05),
    "coatnet": (71.74, 67.39, 0.02),
    "convnext": (71.74, 63.04, 0.03),
}
ENSEMBLE_CLAIMS = {"mean": 84.78, "median": 86.96}  # its Table 6
# The second paper's Tables 2 and 5.
TENSOR_CLAIMS = {
    "cistm": "AUC 0.802 ± 0.014",
    "kstm1": "AUC 0.790 ± 0.020; p = 0.044",
    "kstm2": "AUC 0.801 ± 0.017; p < 0.0001",
    "kstm3": "AUC 0.707 ± 0.039; p < 0.0001",
}

# Each experiment is the paper preset with these changes.
FUSION = {
    "with_cistm": False,
    "quality.slices": 40,
    "quality.patches": 16,
    "quality.patch_px": 64,
    "quality.epochs": 2,
    "quality.batch": 16,
    "crop.size_px": 128,
    "fusion.backbones": list(BACKBONE_CLAIMS),
    "fusion.frozen": True,
    "validation.folds": 3,
    "validation.without_quality": True,
}
TRANSFER = {
    "with_cistm": False,
    "crop.size_px": 96,
    "fusion.backbones": ["efficientnet"],
    "fusion.epochs": 8,
    "validation.holdout": 0.4,
    "validation.without_quality": True,
}
TENSORS = {
    "with_quality": False,
    "with_fusion": False,
    "validation.holdout": 0.3,
    "validation.repeats": 5,
    "validation.kstm": True,
}
TUNING_FRACTION = 0.8
TRANSFER_PATIENTS = 300


def main(data_directory: str, output_directory: str) -> None:
    directory = Path(output_directory).resolve()
    films, dbt = prepare_public_tables(Path(data_directory), directory)
    fusion = run_experiment(dbt, FUSION, directory / "fusion")
    transfer = run_experiment(
        write_transfer_table(films, dbt),
        TRANSFER | {"quality_from": str(directory / "fusion")},
        directory / "transfer",
    )
    tensors = run_experiment(dbt, TENSORS, directory / "tensors")
    rows = [
        ("Experiment", "The paper's claim", "Measured here (95 % interval)", "Reading"),
        ("---",) * 4,
        *iter_quality_rows(fusion["tomoqa"]),
        *iter_backbone_rows(fusion["tomoqa_effect"]["members"]),
        *iter_ensemble_rows(fusion["parts"]),
        build_effect_row(
            "Mammograms, TomoQA reused from DBT",
            "Accuracy 85.0 % with, 77.1 % without (AlexNet, INbreast)",
            *transfer["tomoqa_effect"]["members"].values(),
        ),
        *iter_tensor_rows(tensors),
    ]
    print(*(f"| {' | '.join(cells)} |" for cells in rows), sep="\n")


def run_experiment(table: Path, changes: dict[str, Any], output_directory: Path) -> Metrics:
    """Return the metrics of one experiment, which is run or resumed unless it has finished."""
    job = Job(
        data=TrainingData(tables=(table,)), settings=PRESETS["paper"].changed(changes), out=output_directory
    )
    if (output_directory / "report.html").exists() and read_job(output_directory) == job:
        return json.loads((output_directory / "metrics.json").read_bytes())
    stages = set()

    def print_stage(event: ProgressEvent | EpochEvent) -> None:
        if isinstance(event, ProgressEvent) and event.fraction and event.stage not in stages:
            stages.add(event.stage)
            print(f"{output_directory.name}: {event.stage}", file=sys.stderr)

    return train(job, on_event=print_stage)


def write_transfer_table(films: Path, dbt: Path) -> Path:
    """Write a table of some of the bundled model's fine-tuning patients, so that the others stay unseen."""
    lesions = load_cohort(TrainingData(tables=(films, dbt)), ignore_progress).lesions
    settings = PRESETS["paper"].changed({"tuning.share": TUNING_FRACTION})
    tuning = PatientSplitter(lesions, np.zeros(len(lesions), bool), settings).reserve_tuning_lesions()
    patients = sorted({lesions[index].patient_id for index in tuning})
    selected_patients = np.random.default_rng(0).choice(patients, TRANSFER_PATIENTS, replace=False)
    rows, table = pd.read_csv(films, dtype=str), films.with_name("transfer.csv")
    rows[rows["patient_id"].isin(selected_patients)].to_csv(table, index=False)
    return table


def iter_quality_rows(tomoqa: Metrics) -> Iterator[TableRow]:
    def format_correlations(component: Metrics) -> str:
        return f"PLCC {format_estimate(component, 'plcc')}, SROCC {format_estimate(component, 'srocc')}"

    def interpret_correlations(component: Metrics) -> str:
        lower_bound = min(component["plcc_interval"][0], component["srocc_interval"][0])
        if lower_bound <= 0:
            return "Not shown to follow the label"
        return "Follows the label" if lower_bound > 0.5 else "Follows it weakly"

    yield (
        "TomoQA, all images",
        "High; its appendix was not at hand",
        format_correlations(tomoqa),
        interpret_correlations(tomoqa),
    )
    for kind in ("blur", "gamma", "speckle"):
        component = tomoqa["by_distortion"][kind]
        yield f"TomoQA, {kind} alone", "", format_correlations(component), interpret_correlations(component)


def iter_backbone_rows(members: Metrics) -> Iterator[TableRow]:
    for name, (fused, plain, p) in BACKBONE_CLAIMS.items():
        claim = f"Accuracy {fused:.1f} % with, {plain:.1f} % without; p < {p}"
        yield build_effect_row(f"{name}, with and without TomoQA", claim, members[PAPER_BACKBONES[name]])


def build_effect_row(experiment: str, claim: str, member: Metrics) -> TableRow:
    measured = (
        f"Accuracy {format_percentage(member, 'accuracy')} with, "
        f"{format_percentage(member, 'baseline_accuracy')} without; "
        f"McNemar p = {member['mcnemar_p']:.2f}. AUC {member['auc']:.2f} with, "
        f"{member['baseline_auc']:.2f} without; "
        f"difference {format_estimate(member, 'auc_difference', '+.2f')}"
    )
    low, high = member["auc_difference_interval"]
    interpretation = (
        "TomoQA raises the AUC" if low > 0 else "TomoQA lowers the AUC" if high < 0 else "No help shown"
    )
    return experiment, claim, measured, interpretation


def iter_ensemble_rows(parts: Metrics) -> Iterator[TableRow]:
    for aggregate, claim in ENSEMBLE_CLAIMS.items():
        component = parts[f"fusion_{aggregate}"]
        measured = (
            f"Accuracy {format_percentage(component, 'accuracy')}; AUC {format_estimate(component, 'auc')}"
        )
        yield f"Ensemble by {aggregate}", f"Accuracy {claim:.1f} %", measured, compare_with_chance(component)


def iter_tensor_rows(metrics: Metrics) -> Iterator[TableRow]:
    methods, cistm = metrics["cistm_against_kstm"]["methods"], metrics["parts"]["cistm"]
    for name, claim in TENSOR_CLAIMS.items():
        method = methods[name]
        measured = "AUC {mean:.2f} ± {deviation:.2f}".format(**method["auc"])
        if name == "cistm":
            measured += " ({:.2f} to {:.2f})".format(*cistm["auc_interval"])
            yield "CISTM, five repeats", claim, measured, compare_with_chance(cistm)
            continue
        test = "no t-test" if method["t_test_p"] is None else f"t-test p = {method['t_test_p']:.2f}"
        measured += f"; CISTM less it {format_estimate(method, 'auc_difference', '+.2f')}; {test}"
        yield f"{name.upper()}, five repeats", claim, measured, "Cannot be tested on single slices"


def compare_with_chance(component: Metrics) -> str:
    return "Better than chance" if component["auc_interval"][0] > 0.5 else "Not shown to beat chance"


def format_estimate(metrics: Metrics, name: str, style: str = ".2f") -> str:
    low, high = metrics[f"{name}_interval"]
    return f"{metrics[name]:{style}} ({low:{style}} to {high:{style}})"


def format_percentage(metrics: Metrics, name: str) -> str:
    low, high = metrics[f"{name}_interval"]
    return f"{100 * metrics[name]:.0f} % ({100 * low:.0f} to {100 * high:.0f})"


if __name__ == "__main__":
    main(*sys.argv[1:])
