"""The volumes, tables and models that the benchmarks use."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
from PIL import Image
from pydicom import FileMetaDataset, uid
from pydicom.encaps import encapsulate

from tomolens import Lesion, Stack, read_stack
from tomolens.core.finding import Finding
from tomolens.imaging.phantom import generate_phantom
from tomolens.io.dicom.write import build_volume_dataset
from tomolens.models.directory import BUNDLED, read_card, resolve_model_directory
from tomolens.models.storage import (
    CISTM_PREFIX,
    OOD_DETECTOR_PREFIX,
    QUALITY_PREFIX,
    get_member_prefix,
    read_weights,
    save_model,
    unpack_arrays,
)
from tomolens.workflows.rows import place_rows

FULL_SHAPE, SMALL_SHAPE = (70, 2457, 1890), (16, 614, 472)
_DISTINCT_FRAME_COUNT = 7  # the outermost frames are repeated, which does not affect decoding time
_REPEAT_COUNT = 3


@dataclass(frozen=True)
class BenchmarkVolume:
    """A JPEG 2000 volume with a lesion."""

    name: str
    source: str
    path: Path
    view: str | None
    lesion: Lesion

    def open_stack(self) -> Stack:
        """Open a new stack, with no decoded frames and no cached scores."""
        return read_stack(self.path, self.view)

    def create_annotations(self, count: int) -> list[tuple[Stack, Finding]]:
        return [(self.open_stack(), Finding(self.lesion))] * count

    @property
    def description(self) -> str:
        return f"{self.source}, {' x '.join(map(str, self.open_stack().shape))}, JPEG 2000"

    @property
    def unclicked_slices(self) -> list[int]:
        return self._nearby_slices[_REPEAT_COUNT : 2 * _REPEAT_COUNT]

    @property
    def clicks(self) -> dict[str, list[Lesion]]:
        """The lesion on slices not yet scored, and then a second box on each of those slices."""
        first = [replace(self.lesion, slice=index) for index in self._nearby_slices[:_REPEAT_COUNT]]
        second = [replace(lesion, width=lesion.width * 0.9, height=lesion.height * 0.9) for lesion in first]
        return {"Click on a new slice": first, "Click on a known slice": second}

    @property
    def _nearby_slices(self) -> list[int]:
        """Slices by distance from the lesion, except the middle slice, which the viewer scores on opening."""
        count = len(self.open_stack())
        indices = set(range(count)) - {count // 2}
        return sorted(indices, key=lambda index: abs(index - self.lesion.slice))


def create_phantom_volume(name: str, shape: tuple[int, int, int], directory: Path) -> BenchmarkVolume:
    phantom, middle = generate_phantom((_DISTINCT_FRAME_COUNT, *shape[1:])), shape[0] // 2
    order = np.clip(np.arange(shape[0]) - middle + phantom.smooth.slice, 0, _DISTINCT_FRAME_COUNT - 1)
    encoded = [
        imagecodecs.jpeg2k_encode(frame, level=0, codecformat="j2k", numthreads=0) for frame in phantom.volume
    ]
    dataset = build_volume_dataset(
        phantom.volume[order], view="lcc", spacing_mm=(1, 0.1, 0.1), description=name
    )
    dataset.add_new("PixelData", "OB", encapsulate([encoded[index] for index in order]))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    dataset.save_as(path := directory / f"{name}.dcm", enforce_file_format=True)
    return BenchmarkVolume(
        name, "the synthetic phantom", path, "lcc", replace(phantom.spiculated, slice=middle)
    )


def select_downloaded_volume(directory: Path) -> BenchmarkVolume:
    """Select the annotated volume whose frame count is closest to the full size."""
    rows = [row for table in sorted(directory.glob("*boxes*.csv")) for row in place_rows(table, [directory])]
    annotations = [(row.stack, row.finding) for row in rows if row.stack and row.finding]
    if not annotations:
        raise SystemExit(f"No table of boxes in {directory} has a row on one of its volumes.")
    stack, finding = min(annotations, key=lambda pair: abs(len(pair[0]) - FULL_SHAPE[0]))
    return BenchmarkVolume(
        "Full size", "a volume of the download", stack.info.path, stack.info.view, finding.lesion
    )


def write_labelled_phantoms(directory: Path, patient_count: int) -> Path:
    """Write a table with a small synthetic image and a box per patient. Every second lesion is malignant."""
    rows = []
    for patient in range(patient_count):
        phantom, path = (
            generate_phantom((3, *SMALL_SHAPE[1:]), seed=patient),
            directory / f"patient-{patient}.png",
        )
        lesion, label = (phantom.spiculated, "malignant") if patient % 2 else (phantom.smooth, "benign")
        Image.fromarray((phantom.volume[lesion.slice] // 4).astype(np.uint8)).save(path)
        box = {name: getattr(lesion, name) for name in ("x", "y", "width", "height")}
        rows.append({"file": path.name, **box, "patient_id": patient, "label": label, "image_type": "dbt"})
    pd.DataFrame(rows).to_csv(table := directory / "labelled.csv", index=False)
    return table


def write_random_weight_model(directory: Path) -> Path:
    """Write the bundled model with random backbone weights, which run at the same speed."""
    from tomolens.models.backends.backbone import Backbone
    from tomolens.models.backends.device import select_device

    card = read_card()
    arrays = read_weights(resolve_model_directory(), card)
    arrays_by_prefix = {
        prefix: unpack_arrays(arrays, prefix) for prefix in (CISTM_PREFIX, OOD_DETECTOR_PREFIX)
    }
    backbones = {get_member_prefix(name): name for name in card.fusion.backbones}
    for prefix, name in {QUALITY_PREFIX: card.quality.backbone, **backbones}.items():
        weights = Backbone(name, select_device("cpu")).state_dict(prefix="backbone.")
        arrays_by_prefix[prefix] = {key: tensor.numpy() for key, tensor in weights.items()}
        arrays_by_prefix[prefix] |= {
            key: array for key, array in unpack_arrays(arrays, prefix).items() if key.startswith("head.")
        }
    overrides = {"quality_checksum": None, "member_checksums": (None,) * len(backbones), "random_start": True}
    save_model(directory, card.model_copy(update=overrides), arrays_by_prefix)
    return directory


@dataclass
class BenchmarkContext:
    """The inputs of one topic. `directory` is temporary."""

    directory: Path
    download: Path | None
    random_weights: bool

    @cached_property
    def model(self) -> str:
        """The path or name of the model to load."""
        return str(write_random_weight_model(self.directory / "model")) if self.random_weights else BUNDLED

    @cached_property
    def full_size(self) -> BenchmarkVolume:
        if self.download:
            return select_downloaded_volume(self.download)
        return create_phantom_volume("Full size", FULL_SHAPE, self.directory)

    @cached_property
    def small(self) -> BenchmarkVolume:
        return create_phantom_volume("Small", SMALL_SHAPE, self.directory)
