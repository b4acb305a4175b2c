from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from support.training_driver import PATIENT_COUNT, TrainingPanelDriver
from tomolens.imaging.phantom import generate_phantom


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """One phantom slice for each patient. Two labels are wrong, so every model misclassifies some."""
    directory, rows = tmp_path_factory.mktemp("cohort"), []
    for patient in range(PATIENT_COUNT):
        breast = generate_phantom((5, 256, 200), seed=patient)
        lesion = breast.spiculated if patient % 2 else breast.smooth
        Image.fromarray((breast.volume[lesion.slice] // 4).astype(np.uint8)).save(
            directory / f"{patient}.png"
        )
        box = {name: getattr(lesion, name) for name in ("x", "y", "width", "height")}
        label = "malignant" if (patient % 2 == 1) == (patient > 1) else "benign"
        rows.append({"file": f"{patient}.png", **box, "patient_id": f"P{patient}", "label": label})
    pd.DataFrame(rows).to_csv(directory / "lesions.csv", index=False)
    return directory / "lesions.csv"


class InProcessWorker(nullcontext):
    def __enter__(self):
        return self

    def call(self, function, *arguments, progress):
        return function(*arguments, progress)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def _check_in_this_process(monkeypatch):
    """Avoid importing torch in a new process for each check. Tests of the subprocess override this."""
    monkeypatch.setattr("tomolens.gui.panels.training.controller.WorkerProcess", InProcessWorker)


@pytest.fixture
def training(open_window):
    return TrainingPanelDriver(open_window())
