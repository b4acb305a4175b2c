"""The predictions table (predictions.csv): a row for each lesion in each repeat that tested it."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from tomolens.core.errors import TableError
from tomolens.io.tables.sheet import read_sheet, write_sheet
from tomolens.workflows.evaluation.bootstrap import PatientBootstrap

REQUIRED_COLUMNS = ("patient_id", "label", "malignancy")
RANKING_SCORE = "ranking_score"
"""The column of a training run that orders lesions across folds, whose calibrations differ."""


def format_predictions(predictions: pd.DataFrame) -> str:
    cells = predictions.astype(object).where(predictions.notna(), "").map(str)
    write_sheet(text := io.StringIO(), list(cells.columns), cells.to_dict("records"))
    return text.getvalue()


def read_predictions(path: Path) -> pd.DataFrame:
    """Read a predictions.csv, or the one in the directory `path`, as text. Raises `TableError`."""
    path = path / "predictions.csv" if path.is_dir() else path
    sheet = read_sheet(path, lambda names: len({*REQUIRED_COLUMNS} & {*names}))
    if missing := [name for name in REQUIRED_COLUMNS if name not in sheet.columns]:
        raise TableError(f"{path.name} is not a predictions table: it has no column {', '.join(missing)}.")
    return pd.DataFrame([row.cells for row in sheet.rows], columns=sheet.columns)


def select_scored_rows(predictions: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return the labelled rows that have a number in each of `columns`, which become floats.

    Without a `row`, `repeat` or `fold` column, each row is a lesion of one repeat and one fold.
    A patient with several IDs is counted, and resampled, as one.
    """
    defaults = {"row": np.arange(len(predictions)), "repeat": 0, "fold": 0}
    rows = predictions.assign(
        **{name: value for name, value in defaults.items() if name not in predictions},
        **{name: pd.to_numeric(predictions[name], errors="coerce").astype(float) for name in columns},
    )
    if "same_patient_as" in rows:
        canonical_ids = rows["same_patient_as"].fillna("")
        rows["patient_id"] = rows["patient_id"].where(canonical_ids == "", canonical_ids)
    is_usable = rows["label"].isin(["benign", "malignant"]) & np.isfinite(rows[list(columns)]).all(axis=1)
    return rows[is_usable].reset_index(drop=True).astype({"patient_id": str, "row": int})


def get_ranking_scores(rows: pd.DataFrame, column: str = "malignancy") -> pd.Series:
    """Return the values from which the AUC and the ROC curve of `column` are computed."""
    if column == "malignancy" and RANKING_SCORE in rows:
        return pd.to_numeric(rows[RANKING_SCORE], errors="coerce").fillna(rows[column])
    return rows[column]


def create_bootstrap(rows: pd.DataFrame, *, resample: bool = True) -> PatientBootstrap:
    return PatientBootstrap(rows["label"], rows["patient_id"], rows["repeat"], resample=resample)


def find_score_columns(predictions: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """Return the `columns` that contain at least one score."""
    return [name for name in columns if name in predictions and len(select_scored_rows(predictions, name))]
