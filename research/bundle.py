"""Rebuild the bundled model (classifier, then detector) from the public lesion tables.

    python research/bundle.py DATA OUT

DATA contains `cbis-masses/`, `dbt-slices/` and `dbt-normal/`. OUT receives the run and its report; a stopped
run resumes.
"""

import shutil
import sys
from pathlib import Path

import bundle_detector
from public_tables import prepare_public_tables

from tomolens.cli.main import main as tomolens
from tomolens.models.card import DUKE_COLLECTION, ModelCard
from tomolens.models.directory import MANIFEST_FILE, read_card
from tomolens.models.storage import save_patient_hashes

LICENCE = "CC BY-NC 4.0: for non-commercial use only."
CREDIT = (
    "Trained on Duke's BCS-DBT (Buda et al. 2021, doi:10.7937/e4wt-cd02; CC BY-NC 4.0) "
    "and CBIS-DDSM (Lee et al. 2017, doi:10.7937/K9/TCIA.2016.7O02S9CY; CC BY 3.0)."
)


def record_collections(card: ModelCard) -> ModelCard:
    """Name the collections, and restrict the mammogram calibration to film, which JPEG files cannot state."""
    content = card.model_dump() | {"public_collections": (DUKE_COLLECTION, "CBIS-DDSM")}
    content["calibration"]["lines"]["mammogram"] |= {"acquisitions": ("film",), "collection": "CBIS-DDSM"}
    return ModelCard.model_validate(content | {"patients": card.patients})


def main(data_directory: str, output_directory: str) -> int:
    table_options = [
        f"--boxes={table}" for table in prepare_public_tables(Path(data_directory), Path(output_directory))
    ]
    metadata_options = ["--name=TomoLens", f"--licence={LICENCE}", f"--credit={CREDIT}"]
    status = tomolens(
        [
            "train",
            *table_options,
            "--preset=best",
            "--validation-without-quality",
            *metadata_options,
            f"--out={output_directory}",
        ]
    )
    if not status:
        bundled_directory = Path(__file__).parent.parent / "resources" / "model"
        shutil.copytree(Path(output_directory, "model"), bundled_directory, dirs_exist_ok=True)
        card = record_collections(read_card(output_directory))
        (bundled_directory / MANIFEST_FILE).write_bytes(card.to_json_bytes())
        save_patient_hashes(bundled_directory.parent, card)
        bundle_detector.main(data_directory, str(Path(output_directory, "detector")))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
