"""Exporting a model together with its pretrained backbones, for offline use."""

import shutil
from pathlib import Path

from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.models.directory import (
    DETECTOR_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    read_card,
    resolve_model_directory,
)
from tomolens.models.loading import get_backbone_filename, load_model, resolve_backbone_weights
from tomolens.models.storage import replace_directory, require_empty_directory

LICENCES_FILE = "LICENCES.txt"


def export_model(
    model: str | Path | None, output_directory: Path, progress: ProgressCallback | None = None
) -> list[str]:
    """Copy `model`, or the bundled one, into the new `output_directory`. Return the lines to print."""
    source = resolve_model_directory(model)
    card = read_card(source)
    require_empty_directory(output_directory)

    load_model(source, device="cpu", progress=progress)  # a model that fails to load is not exported

    # These import torch.
    from tomolens.models.backends.pins import add_backbone_pins
    from tomolens.models.backends.pretrained import describe_weights_source

    backbones = resolve_backbone_weights(source, card, progress)
    card = add_backbone_pins(card, {name: weights.file for name, weights in backbones.items()})
    licences = [
        f"{card.identity}: {card.licence or 'Its author states no licence.'} {card.credit}".strip(),
        *(f"Backbone {name}: {describe_weights_source(name)}." for name in backbones),
    ]
    files = {WEIGHTS_FILE: source / WEIGHTS_FILE}
    if card.detector:
        files[DETECTOR_FILE] = source / DETECTOR_FILE
    files |= {get_backbone_filename(name): weights.file for name, weights in backbones.items()}
    with replace_directory(output_directory, overwrite=False) as temporary_path:
        # Serialized and not copied, because a format 1 manifest contains patient hashes.
        (temporary_path / MANIFEST_FILE).write_bytes(card.to_json_bytes())
        for name, file in iter_with_progress(files.items(), "Copying the model", progress or ignore_progress):
            (temporary_path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, temporary_path / name)
        (temporary_path / LICENCES_FILE).write_text("\n".join(licences) + "\n", encoding="utf-8")
    return [*licences, f"Exported to {output_directory}. Pass that directory to --model."]
