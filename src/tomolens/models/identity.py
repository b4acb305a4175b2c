"""The hash in a model's identity, under which scores are saved. It must be the same in every release."""

import hashlib
from collections.abc import Mapping

from pydantic import BaseModel
from pydantic_core import to_json

from tomolens.imaging.crops import CropSettings
from tomolens.models.calibration import Calibration, PlattParameters
from tomolens.models.cistm.settings import CistmSettings
from tomolens.models.settings import FusionSettings, QualitySettings

_MANIFEST_FIELDS = "weights_checksum crop quality quality_checksum fusion member_checksums cistm calibration"
# The settings fields of manifest format 1, in hash order. Do not extend or reorder these lists.
_FORMAT_1_FIELDS: dict[type[BaseModel], str] = {
    CropSettings: "size_px context shape",
    QualitySettings: "backbone frozen statistics patches patch_px recipe leave_out slices copies epochs "
    "batch learning_rate",
    FusionSettings: "backbones frozen mode aggregate quality_weight neighbours balance random_flips "
    "choose_epoch epochs batch learning_rate dropout",
    CistmSettings: "slices canvas fill_canvas spacing_mm outline paired_views search C gamma start starts "
    "max_rounds",
    Calibration: "fusion_weight sensitivity specificity lines",
    PlattParameters: "slope intercept prevalence benign_below malignant_from",
}


def compute_identity_hash(manifest: BaseModel) -> str:
    """Hash the fields of `manifest` that determine a score.

    A settings field added after format 1 is hashed only if it differs from its default. Its default must
    therefore reproduce the behaviour of models that were saved without it.
    """
    content = {name: _select_hashed_values(getattr(manifest, name)) for name in _MANIFEST_FIELDS.split()}
    if detector := getattr(manifest, "detector", None):
        content["detector"] = (detector.weights_checksum, detector.settings.image_px, detector.thresholds)
    return hashlib.sha256(to_json(content)).hexdigest()[:8]


def _select_hashed_values(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _select_hashed_values(item) for key, item in value.items()}
    if not isinstance(value, BaseModel):
        return value
    names = next((text.split() for base, text in _FORMAT_1_FIELDS.items() if isinstance(value, base)), [])
    names += sorted(
        name
        for name, field in type(value).model_fields.items()
        if name not in names and getattr(value, name) != field.get_default(call_default_factory=True)
    )
    return {name: _select_hashed_values(getattr(value, name)) for name in names}
