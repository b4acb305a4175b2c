"""The command's arguments."""

from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import Any

_OPTIONS: dict[str, dict[str, Any]] = {
    "--paths": {
        "type": Path,
        "metavar": "TABLE",
        "help": "Duke's file-paths table, if it is not in the same directory as the boxes",
    },
    "--view": {"help": "the view of a single file, such as lcc"},
    "--image-type": {"choices": ["dbt", "mammogram"], "help": "for images whose metadata has no type"},
    "--model": {"metavar": "DIR", "help": "a model or run directory; by default the bundled model"},
    "--device": {"help": "cuda, mps or cpu; by default the first that is available"},
    "--float32": {"action": "store_true", "help": "do not use bfloat16, even where the hardware supports it"},
    "--scheduler": {"metavar": "ADDRESS", "help": "run on this Dask scheduler's workers"},
    "--for-processing": {
        "action": "store_true",
        "help": "also score detector data (FOR PROCESSING), which the model was not trained on",
    },
    "--mapping": {
        "type": Path,
        "metavar": "JSON",
        "help": "a file that maps your column names and labels, such as "
        '{"columns": {"x": "Left", "patient_id": "MRN"}, '
        '"labels": {"IDC": "malignant"}, "pathology": {"path": "lab.xlsx", "column": "Histology", '
        '"keys": {"MRN": "Case"}}}',
    },
    "--patient-per-file": {
        "action": "store_true",
        "help": "treat each image without a patient ID as a separate patient",
    },
}
_TABLE_OPTIONS = ("--paths", "--view", "--image-type")


def build_parser(first_argument: str) -> ArgumentParser:
    """Build the parser. Options that are slow to construct are added only if `first_argument` needs them."""
    parser = ArgumentParser(
        prog="tomolens",
        description="Read breast tomosynthesis, and score a lesion's malignancy and the image's quality.",
        epilog="Research use only. This is not a medical device.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=_get_version_text() if first_argument == "--version" else ""
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, module: str, summary: str, image_nargs: str | None, *options: str
    ) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(handler=f"{module}:run_{name.replace('-', '_')}")
        if image_nargs:
            subparser.add_argument(
                "images", metavar="PATH", nargs=image_nargs, type=Path, help="image files or directories"
            )
        for option in options:
            subparser.add_argument(option, **_OPTIONS[option])
        return subparser

    window_options = ("--model", "--device")
    demo = add_command(
        "demo", "window", "Find and score the two masses of a synthetic phantom.", None, *window_options
    )
    demo.add_argument("--no-window", action="store_true", help="print the scores and save an image")
    demo.add_argument(
        "--out", type=Path, default=Path("tomolens-demo.png"), help="the image's path (%(default)s)"
    )

    view = add_command("view", "window", "Open studies in the viewer.", "*", *_TABLE_OPTIONS, *window_options)
    view.add_argument("--boxes", type=Path, metavar="TABLE", help="lesions to show")

    info = add_command("info", "images", "Describe an image and list its missing metadata.", None, "--view")
    info.add_argument("path", metavar="PATH", type=Path)
    info.add_argument("--json", action="store_true", help="print JSON")

    model_options = ("--model", "--device", "--float32", "--scheduler")
    scoring_options = (*model_options, "--for-processing")
    classify = add_command(
        "classify", "scoring", "Score a table's lesions.", "*", *_TABLE_OPTIONS, "--mapping", *scoring_options
    )
    classify.add_argument("--boxes", type=Path, metavar="TABLE", required=True, help="the lesion table")
    classify.add_argument(
        "--aggregate", choices=["median", "mean"], help="how to combine the ensemble members' scores"
    )
    classify.add_argument("--out", type=Path, metavar="CSV", help="by default the table is printed")

    summary = "Find lesions, and score each candidate."
    detect = add_command("detect", "detection", summary, "+", "--view", "--image-type", "--model", "--device")
    detect.add_argument(
        "--threshold",
        type=_parse_threshold,
        metavar="P",
        help="the minimum detector score, by default the model's; 0 keeps each image's ten best candidates",
    )
    detect.add_argument(
        "--format", choices=["tomolens", "dbtex"], default="tomolens", help="the table's format (%(default)s)"
    )
    detect.add_argument("--out", type=Path, metavar="CSV", help="by default the table is printed")

    quality = add_command("quality", "scoring", "Score the quality of every slice.", "+", *scoring_options)
    quality.add_argument("--out", type=Path, metavar="CSV", help="by default the table is printed")

    distort = add_command("distort", "images", "Save one slice with a synthetic distortion.", None, "--view")
    distort.add_argument("path", metavar="PATH", type=Path)
    distort.add_argument(
        "--kind", required=True, help="blur, gamma, speckle, motion, darken, low-dose or pixels"
    )
    distort.add_argument(
        "--level", type=float, required=True, help="the kernel size, gamma or standard deviation"
    )
    distort.add_argument("--slice", type=int, help="zero-based index; by default the middle slice")
    distort.add_argument("--out", type=Path, required=True, metavar="IMAGE")

    cohort_options = (*_TABLE_OPTIONS, "--mapping", "--patient-per-file")
    boxes_options: dict[str, Any] = {
        "type": Path,
        "metavar": "TABLE",
        "action": "append",
        "help": "labelled lesions; may be repeated",
    }
    train = add_command(
        "train",
        "training",
        "Train a model, and evaluate it on held-out patients.",
        "*",
        *cohort_options,
        "--scheduler",
    )
    train.add_argument("--boxes", **boxes_options)
    train.add_argument("--out", type=Path, metavar="DIR", required=True, help="the run directory")
    settings_source = train.add_mutually_exclusive_group()
    settings_source.add_argument("--preset", choices=["quick", "paper", "best"], help="by default quick")
    settings_source.add_argument(
        "--settings", type=Path, metavar="JSON", help="a saved settings file, or a run directory"
    )
    train.add_argument("--skip-bad-rows", action="store_true", help="skip rows that cannot be used")
    train.add_argument("--check", action="store_true", help="only check the inputs and estimate the duration")
    train.add_argument("--overwrite", action="store_true", help="replace an existing model in the directory")
    if first_argument == "train":
        from tomolens.cli.setting_flags import add_setting_flags

        add_setting_flags(train)

    evaluate = add_command(
        "evaluate", "training", "Evaluate a model on labelled lesions.", "*", *cohort_options, *model_options
    )
    evaluate.add_argument("--boxes", required=True, **boxes_options)
    evaluate.add_argument(
        "--task", choices=["classification", "detection"], default="classification", help="what to evaluate"
    )
    for subparser in (train, evaluate):
        subparser.add_argument(
            "--normals",
            type=Path,
            metavar="TABLE",
            action="append",
            help="images without a lesion, for --task detection; may be repeated",
        )
    evaluate.add_argument("--out", type=Path, metavar="DIR", required=True, help="the report directory")
    evaluate.add_argument(
        "--by", action="append", default=[], metavar="COLUMN", help="stratify the results by this column"
    )
    evaluate.add_argument("--against", type=Path, metavar="RUN", help="another run, to compare the AUC with")
    evaluate.add_argument(
        "--include-seen", action="store_true", help="keep patients that the model was trained on"
    )

    summary = "Copy a model with its backbones' weights, for a machine with no network."
    export = add_command("export-model", "models", summary, None, "--model")
    export.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new directory")
    return parser


def _parse_threshold(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (threshold := float(text)) <= 1:
            return threshold
    raise ArgumentTypeError(f"must be a number from 0 to 1, not {text}")


def _get_version_text() -> str:
    from importlib.metadata import version

    return f"tomolens {version('napari-tomolens')}"
