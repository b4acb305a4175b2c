"""Validate TomoQA's recipe on DBT patients that were used neither to train it nor to select it.

    python research/validate_quality.py DATA OUT

Every second patient, in ID order, was used to select the recipe. Those are the training set, and the others
the test set: once with every distortion, and once with motion blur and low-dose noise left out of training.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import tomolens
from tomolens.imaging.distortions import DISTORTIONS
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.quality.synthetic import create_synthetic_sample
from tomolens.workflows.evaluation.bootstrap import compute_correlations
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.run import train
from tomolens.workflows.training.settings import PRESETS

LEFT_OUT = ("motion", "low-dose")
STRONGEST_PAPER_LEVELS = {"blur": 23, "speckle": 0.2}


def train_quality_model(table: Path, output_path: Path, leave_out: tuple[str, ...]) -> dict:
    changes = {"with_fusion": False, "validation.split_column": "split", "quality.leave_out": leave_out}
    job = Job(data=TrainingData(tables=[table]), settings=PRESETS["best"].changed(changes), out=output_path)
    return train(job, overwrite=True)["tomoqa"]


def format_correlations(metrics: dict) -> str:
    return "; ".join(
        "{} {:.3f} ({:.3f} to {:.3f})".format(name.upper(), metrics[name], *metrics[f"{name}_interval"])
        for name in ("plcc", "srocc")
    )


def format_srocc(correlations) -> str:
    return "SROCC {:.3f} ({:.3f} to {:.3f})".format(correlations.srocc.value, *correlations.srocc.interval)


def score_distorted_slice(model, slice_image: SliceImage, kind: str, level: float) -> float:
    patches, _ = create_synthetic_sample(slice_image, kind, level, model.card.quality)
    return float(model.tomoqa.predict_quality(model.tomoqa.encode_patches(patches))[0])


def main(data_directory: str, output_directory: str) -> None:
    directory, table = Path(data_directory).resolve() / "dbt-slices", Path(output_directory, "split.csv")
    lesions = pd.read_csv(directory / "lesions.csv")
    lesions["file"] = [str(directory / name) for name in lesions["file"]]
    selection_patients = sorted(set(lesions["patient_id"]))[::2]
    lesions["split"] = np.where(lesions["patient_id"].isin(selection_patients), "train", "test")
    table.parent.mkdir(parents=True, exist_ok=True)
    lesions.to_csv(table, index=False)

    full_metrics, partial_metrics = (
        train_quality_model(table, Path(output_directory, "all"), ()),
        train_quality_model(table, Path(output_directory, "left-out"), LEFT_OUT),
    )
    print(
        f"All distortions, {full_metrics['images']} samples of {full_metrics['patients']} patients:",
        format_correlations(full_metrics),
    )
    for kind in DISTORTIONS:
        left_out = f" | left out: {format_correlations(partial_metrics['by_distortion'][kind])}" * (
            kind in LEFT_OUT
        )
        print(f"{kind}: {format_correlations(full_metrics['by_distortion'][kind])}{left_out}")

    model = tomolens.load_model(Path(output_directory, "all"))
    test_rows = lesions[lesions["split"] == "test"].drop_duplicates("file")
    slice_images = [SliceImage.from_stack(tomolens.read_stack(file), 0) for file in test_rows["file"]]
    clean = np.array([score_distorted_slice(model, slice_image, "clean", 0) for slice_image in slice_images])
    print(f"Clean slices: median {np.median(clean):.2f}, from {clean.min():.2f} to {clean.max():.2f}")
    for kind, distortion in DISTORTIONS.items():
        levels = np.linspace(distortion.mildest_level, distortion.strongest_level, 4)
        by_level = np.array(
            [
                [score_distorted_slice(model, slice_image, kind, level) for level in levels]
                for slice_image in slice_images
            ]
        )
        ordered = (np.diff(by_level, axis=1) < 0).all(axis=1)
        print(
            f"{kind}: four levels in order on {ordered.sum()} of {len(ordered)} slices; "
            f"means {by_level.mean(axis=0).round(2)}"
        )
    for kind, level in STRONGEST_PAPER_LEVELS.items():
        drops = clean - [
            score_distorted_slice(model, slice_image, kind, level) for slice_image in slice_images
        ]
        print(f"Drop under {kind} {level}: median {np.median(drops):.2f}, minimum {drops.min():.2f}")

    # The DBT table has no density grade, unlike CBIS, so the fraction of bright tissue is its proxy.
    bright_fractions = [
        np.mean(slice_image.pixels[slice_image.compute_breast_mask()] > 0.35) for slice_image in slice_images
    ]
    print(
        "Clean score against bright tissue:",
        format_srocc(compute_correlations(clean, bright_fractions, test_rows["patient_id"])),
    )
    films = Path(data_directory, "cbis-masses")
    grades = (
        pd.read_csv(films / "mass_case_description_train_set.csv")
        .groupby("patient_id")["breast_density"]
        .first()
    )
    sample = pd.read_csv(films / "lesions.csv").drop_duplicates("patient_id").sample(200, random_state=0)
    scores = [model.quality(tomolens.read_stack(films / name), 0) for name in sample["file"]]
    metrics = compute_correlations(scores, grades[sample["patient_id"]], sample["patient_id"])
    print(f"Films: median {np.median(scores):.2f}; against the density grade:", format_srocc(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
