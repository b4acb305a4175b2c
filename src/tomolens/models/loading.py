"""Loading a saved model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tomolens.core.errors import ModelError, is_out_of_memory
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.card import ModelCard
from tomolens.models.directory import (
    DETECTOR_FILE,
    WEIGHTS_FILE,
    find_model_file,
    read_card,
    require_size_within_limit,
    resolve_model_directory,
)
from tomolens.models.storage import (
    CISTM_PREFIX,
    OOD_DETECTOR_PREFIX,
    QUALITY_PREFIX,
    NamedArrays,
    get_member_prefix,
    read_detector_weights,
    read_weights,
    unpack_arrays,
)

if TYPE_CHECKING:
    from tomolens.models.backends.pretrained import PretrainedWeights
    from tomolens.models.model import Model


def load_model(
    folder: str | Path | None = None,
    *,
    device: str | None = None,
    float32: bool = False,
    progress: ProgressCallback | None = None,
) -> "Model":
    """Load a model. Missing pretrained backbones are downloaded once, and all are verified by checksum.

    Parameters
    ----------
    folder
        A model directory or a training run's directory; by default the bundled model.
    device
        "cuda", "mps" or "cpu"; by default the first of those that is available.
    float32
        Disable half precision, even if the hardware supports it.
    progress
        Called during downloads and for each network; by default a download shows a bar on stderr.

    Raises
    ------
    ModelError
        If the model is missing or damaged, or its backbones cannot be downloaded.
    """
    path = resolve_model_directory(folder)
    card = read_card(path)
    arrays, detector_arrays = read_weights(path, card), read_detector_weights(path, card)

    # Imported here, so that a missing or damaged model is reported without waiting for torch.
    with _pause_garbage_collector():
        from tomolens.models.backends.backbone import Backbone
        from tomolens.models.backends.construction import SkipInitialization
        from tomolens.models.backends.device import select_device
        from tomolens.models.cistm.component import CistmComponent
        from tomolens.models.detection.detector import Detector
        from tomolens.models.detection.network import restore_network
        from tomolens.models.fusion.network import EnsembleMember
        from tomolens.models.model import Model
        from tomolens.models.quality.network import TomoQA
        from tomolens.models.reliability import OutOfDistributionDetector

    selected_device = select_device(device, float32=float32)
    cistm = (
        CistmComponent.from_arrays(unpack_arrays(arrays, CISTM_PREFIX), card.cistm) if card.cistm else None
    )
    pretrained = resolve_backbone_weights(path, card, progress)

    def build_backbone(name: str, is_pretrained: bool, component_arrays: NamedArrays) -> Backbone:
        (progress or ignore_progress)(f"Loading {name}", 0, 1)
        if is_pretrained:
            return Backbone(name, selected_device, pretrained[name])
        with SkipInitialization(sum(array.nbytes for array in component_arrays.values())):
            return Backbone(name, selected_device)

    tomoqa, ood_detector, detector, members = None, None, None, {}
    try:
        if card.detector and detector_arrays is not None:
            network = restore_network(card.detector.settings.backbone, detector_arrays)
            detector = Detector(network, card.detector.settings, selected_device)
        if card.quality:
            component_arrays = unpack_arrays(arrays, QUALITY_PREFIX)
            tomoqa = TomoQA(
                build_backbone(card.quality.backbone, bool(card.quality_checksum), component_arrays),
                card.quality,
            )
            tomoqa.load_arrays(component_arrays)
            ood_detector = OutOfDistributionDetector(unpack_arrays(arrays, OOD_DETECTOR_PREFIX))
        if card.fusion:
            for name, checksum in zip(card.fusion.backbones, card.member_checksums, strict=True):
                component_arrays = unpack_arrays(arrays, get_member_prefix(name))
                members[name] = EnsembleMember(
                    build_backbone(name, bool(checksum), component_arrays), card.fusion.mode
                )
                members[name].load_arrays(component_arrays)
    except (ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        filename = DETECTOR_FILE if card.detector and not detector else WEIGHTS_FILE
        raise ModelError(f"{path / filename} does not match the manifest's networks.") from error
    return Model(card, selected_device, tomoqa, ood_detector, members, cistm, detector)


def get_backbone_filename(name: str) -> str:
    """Return the relative path of a backbone's pretrained weights in an exported model."""
    return f"backbones/{name}.safetensors"


def resolve_backbone_weights(
    directory: Path, card: ModelCard, progress: ProgressCallback | None
) -> dict[str, "PretrainedWeights"]:
    """Return the pretrained weights that `card` requires: exported copies, or else the published files."""
    from tomolens.models.backends.pins import (
        build_mismatch_error,
        fetch_pinned_weights,
        get_pin,
        verify_weights,
    )
    from tomolens.models.backends.pretrained import PretrainedWeights, format_download_remedy

    weights, total_bytes = {}, (directory / WEIGHTS_FILE).stat().st_size
    for name, checksum in card.public_backbones.items():
        exported_file = find_model_file(directory, get_backbone_filename(name))
        pin = get_pin(card, checksum)
        file = exported_file or fetch_pinned_weights(name, checksum, pin, progress)
        total_bytes += file.stat().st_size
        require_size_within_limit(total_bytes, f"The model at {directory}")
        remedy = (
            f"Copy {directory} again, or repeat the export."
            if exported_file
            else format_download_remedy(file)
        )
        if exported_file and not verify_weights(exported_file, checksum, pin):
            raise build_mismatch_error(name, remedy)
        weights[name] = PretrainedWeights(file, checksum, remedy)
    return weights


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Importing torch and timm creates half a million long-lived objects, which it would rescan often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with the next line, this moves them to the oldest generation without a scan
        gc.unfreeze()
        if was_enabled:
            gc.enable()
