"""The two public lesion tables that the bundled model is trained on."""

from pathlib import Path

import pandas as pd

_DESCRIPTOR_COLUMNS = {"mass shape": "shape", "mass margins": "margins", "assessment": "assessment"}


def prepare_public_tables(data_directory: Path, output_directory: Path) -> list[Path]:
    """Return the paths of the CBIS-DDSM table, joined with its descriptors, and of the Duke table."""
    directory = data_directory.resolve() / "cbis-masses"
    lesions = pd.read_csv(directory / "lesions.csv", dtype=str)
    cases = pd.read_csv(directory / "mass_case_description_train_set.csv", dtype=str).rename(
        columns=_DESCRIPTOR_COLUMNS
    )
    cases["view"] = (cases["left or right breast"].str[0] + cases["image view"]).str.lower()
    cases["label"] = cases["pathology"].str.split("_").str[0].str.lower()
    key = ["patient_id", "view", "label"]
    # A box has no mass number, so it gets a descriptor only if all masses in its image agree.
    descriptors = cases.groupby(key)[[*_DESCRIPTOR_COLUMNS.values()]].agg(
        lambda cells: cells.iloc[0] if cells.nunique() == 1 else ""
    )
    joined = lesions.join(descriptors, on=key).assign(
        file=[str(directory / name) for name in lesions["file"]]
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    joined.to_csv(output_directory / "cbis-masses.csv", index=False)
    return [output_directory / "cbis-masses.csv", data_directory.resolve() / "dbt-slices" / "lesions.csv"]
