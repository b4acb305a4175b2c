"""Write the version 1 fixtures. Run it with commit d74378a's `src` and `tests` on PYTHONPATH.

Usage: python write_fixtures.py OUTPUT_DIRECTORY

The stored formats hold absolute paths, so the archive is only valid for the OUTPUT_DIRECTORY that
`expected.json` records. All images are synthetic, and the model has random starting weights.
"""

import dataclasses
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import tomolens
from support import cohort, dicom_files
from tomolens.core.book import LesionBook
from tomolens.core.errors import Cancelled
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.core.phantom import phantom
from tomolens.io.dicom.sr import write_sr
from tomolens.io.read import with_spacing
from tomolens.workflows import worklist
from tomolens.workflows.export import export_table
from tomolens.workflows.reading import Autosave
from tomolens.workflows.training.events import Epoch
from tomolens.workflows.training.run import train

root = Path(sys.argv[1])
os.environ["TOMOLENS_HOME"] = str(root / "home")
(root / "images").mkdir(parents=True)
rows = cohort.slices(root / "images", range(24))
train(cohort.job_of(rows, root / "finished"))


def cancel_in_second_fold(event):
    if isinstance(event, Epoch) and (event.curve, event.part, event.epoch) == (cohort.NETWORK, "fold 2", 2):
        raise Cancelled


with suppress(Cancelled):
    train(cohort.job_of(rows, root / "unfinished"), listen=cancel_in_second_fold)

breast = phantom(dicom_files.SMALL)
(root / "study").mkdir()
stack = tomolens.read_stack(
    dicom_files.write(dicom_files.tomosynthesis(breast.volume), root / "study/lcc.dcm")
)
stack = with_spacing(stack, (1.0, 0.25, 0.25))
mask = np.tri(9, 12, 2, dtype=bool)[None].repeat(2, axis=0)
outline = Outline(breast.smooth.slice, int(breast.smooth.y) + 2, int(breast.smooth.x) + 2, mask)
lesions = [dataclasses.replace(breast.smooth, subtype="mass", outline=outline), breast.spiculated]
model = tomolens.load_model(root / "finished", device="cpu", float32=True)
scores = [model.classify(stack, lesion) for lesion in lesions]
findings = [
    Finding(lesions[0], label="benign", birads="3", note="Stable", score=scores[0], number=1),
    Finding(lesions[1], label="malignant", birads="4C", score=scores[1], number=2),
]
store = LesionBook()
autosave = Autosave(store, sys.exit)
autosave.attach(stack)
store.add_new(stack.fingerprint, findings)
autosave.close()
worklist.set_done(worklist.scan([root / "study"]).cases[0], True)
export_table([(stack, finding) for finding in findings], root / "lesions.csv")
write_sr(root / "report.dcm", [(stack, finding) for finding in findings])

expected = {
    "root": str(root),
    "model_identity": model.identity,
    "scores": [dataclasses.asdict(score) for score in scores],
    "boxes": [[lesion.slice, lesion.x, lesion.y, lesion.width, lesion.height] for lesion in lesions],
    "outline_origin": [outline.first_slice, outline.top, outline.left],
}
(root / "expected.json").write_text(json.dumps(expected, indent=1))
for name in ("report.html", "metrics.json"):
    (root / "finished" / name).unlink()
shutil.make_archive(str(root.with_name("version_1")), "xztar", root)
