"""The schema of `model.json`. Field names are stored keys and must not be renamed."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    StringConstraints,
    field_serializer,
    field_validator,
    model_validator,
)

from tomolens.imaging.crops import CropSettings
from tomolens.models.calibration import CalibratedImageType, Calibration
from tomolens.models.cistm.settings import CistmSettings
from tomolens.models.detection.manifest import DetectorManifest
from tomolens.models.identity import compute_identity_hash
from tomolens.models.settings import FusionSettings, QualitySettings, Settings

FORMAT_VERSION = 2
CHECKSUM_KEY = "card_checksum"

_MAX_ANCESTORS = 100  # each has its own salt, so every queried patient ID is hashed once per ancestor
_FORMAT_1_HASH_NOTICE = "Patients and their images are known by salted hash."


def replace_control_characters(text: str) -> str:
    """Replace unprintable characters with spaces, because untrusted text reaches terminals and tables."""
    return "".join(character if character.isprintable() else " " for character in text)


def compute_manifest_checksum(content: JsonValue) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


PrintableText = Annotated[str, AfterValidator(replace_control_characters)]
Checksum = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
Fraction = Annotated[float, Field(ge=0, le=1)]


class AucEstimate(Settings):
    """The AUC on held-out patients, with a patient-level 95 % confidence interval."""

    auc: Fraction
    interval: tuple[Fraction, Fraction]
    lesions: NonNegativeInt
    patients: NonNegativeInt


class PatientHashes(Settings):
    """Salted hashes of training patient IDs and images. Private: short IDs can be enumerated from them."""

    salt: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
    hashes: tuple[str, ...] = ()

    def compute_hash(self, patient_id: str) -> str:
        normalized_id = patient_id.strip().casefold().encode(errors="replace")
        return hashlib.pbkdf2_hmac("sha256", normalized_id, bytes.fromhex(self.salt), 1000, dklen=8).hex()

    def find_matches(self, patient_ids: set[str]) -> set[str]:
        hashes = set(self.hashes)
        return {patient_id for patient_id in patient_ids if self.compute_hash(patient_id) in hashes}

    def with_patients(self, patient_ids: set[str]) -> Self:
        hashes = sorted({*self.hashes, *map(self.compute_hash, patient_ids)})
        return self.model_copy(update={"hashes": tuple(hashes)})


class PatientHashesFile(Settings):
    """The schema of `patient-hashes.json`. `model_hash` is the identity hash of the model it belongs to."""

    model_hash: str
    patients: tuple[PatientHashes, ...] = Field(max_length=_MAX_ANCESTORS)


class BackbonePin(Settings):
    """The hub commit of a backbone's pretrained weights, if known, and the checksum of their tensors."""

    revision: Annotated[str, StringConstraints(pattern="^[0-9a-f]{40}$")] | None
    tensor_checksum: Checksum


class ModelManifest(Settings):
    """A model's architectures, preprocessing, calibration, results and licence. It has no path or patient ID.

    Attributes
    ----------
    quality_checksum, member_checksums
        SHA-256 of each backbone's pretrained weights file at training time; None if the model stores all
        weights of that backbone.
    backbone_pins
        The revision and tensor checksum for each of those file checksums. Format 1 has none.
    kinds
        The finding kinds in the training data.
    patients
        One hash set for this run and one per ancestor model. It is never serialized: `read_card` fills it
        from the run directory, or from a format 1 manifest.
    unchecked_models
        Identities of the ancestor models whose patient hashes were unavailable.
    public_collections
        Names of the public collections that this model or an ancestor was trained on.
    """

    format: Literal[1, 2] = 2
    name: PrintableText
    licence: PrintableText
    credit: PrintableText
    weights_checksum: Checksum = "0" * 64
    crop: CropSettings
    quality: QualitySettings | None
    quality_checksum: Checksum | None
    quality_types: tuple[CalibratedImageType, ...]
    fusion: FusionSettings | None
    member_checksums: tuple[Checksum | None, ...]
    cistm: CistmSettings | None
    detector: DetectorManifest | None = None
    calibration: Calibration
    kinds: tuple[PrintableText, ...]
    random_start: bool
    synthetic_data: bool
    validation: PrintableText
    results: dict[CalibratedImageType, AucEstimate]
    about: dict[str, JsonValue]
    patients: tuple[PatientHashes, ...] = Field((), repr=False)
    unchecked_models: tuple[PrintableText, ...] = ()
    public_collections: tuple[PrintableText, ...] = ()
    backbone_pins: dict[Checksum, BackbonePin] = Field(default_factory=dict)

    @field_serializer("patients")
    def _omit_patients(self, _: tuple[PatientHashes, ...]) -> tuple[()]:
        return ()

    @field_validator("patients")
    @classmethod
    def _deduplicate_patients(cls, hash_sets: tuple[PatientHashes, ...]) -> tuple[PatientHashes, ...]:
        if len(unique_sets := tuple(dict.fromkeys(hash_sets))) > _MAX_ANCESTORS:
            raise ValueError(f"{len(unique_sets)} ancestor models exceed the limit of {_MAX_ANCESTORS}")
        return unique_sets

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        if not (self.fusion or self.cistm):
            raise ValueError("at least one of fusion and cistm is required")
        if len(self.member_checksums) != (len(self.fusion.backbones) if self.fusion else 0):
            raise ValueError("member_checksums and fusion.backbones differ in length")
        if self.fusion and self.fusion.mode != "none" and not self.quality:
            raise ValueError(f"fusion.mode is '{self.fusion.mode}', which requires TomoQA")
        for name, checksum in self._list_backbones():
            if checksum not in (None, self.public_backbones.get(name)):
                raise ValueError(f"the backbone {name} has two different checksums")
        return self

    @property
    def identity(self) -> str:
        """The name, and a hash of the fields that determine a score."""
        return f"{self.name} {compute_identity_hash(self)}"

    @property
    def public_backbones(self) -> dict[str, str]:
        """The file checksum of each backbone whose pretrained weights are required, by name."""
        return {name: checksum for name, checksum in self._list_backbones() if checksum}

    def _list_backbones(self) -> list[tuple[str, str | None]]:
        members = zip(self.fusion.backbones if self.fusion else (), self.member_checksums, strict=True)
        return [*([(self.quality.backbone, self.quality_checksum)] if self.quality else []), *members]

    def to_json_bytes(self) -> bytes:
        """Serialize with a checksum, because one corrupt calibration digit would change every score."""
        content = self.model_copy(update={"format": FORMAT_VERSION}).model_dump(mode="json")
        if isinstance(sharing := content["about"].get("sharing"), str):
            content["about"]["sharing"] = sharing.replace(_FORMAT_1_HASH_NOTICE, "").strip()
        return json.dumps(content | {CHECKSUM_KEY: compute_manifest_checksum(content)}, indent=1).encode()

    def record_lineage(self, patient_ids: set[str], ancestors: Sequence["ModelManifest"]) -> Self:
        """Return a copy with hashes of `patient_ids`, and the hashes, collections and pins of `ancestors`."""
        patients = [PatientHashes(salt=secrets.token_hex(16)).with_patients(patient_ids)]
        unchecked_models, collections, pins = (
            set[str](),
            set(self.public_collections),
            dict[str, BackbonePin](),
        )
        for ancestor in ancestors:
            patients += ancestor.patients
            unchecked_models.update(ancestor.unchecked_models if ancestor.patients else [ancestor.identity])
            collections.update(ancestor.public_collections)
            pins |= ancestor.backbone_pins
        lineage = {
            "patients": patients,
            "unchecked_models": sorted(unchecked_models),
            "public_collections": sorted(collections),
            "backbone_pins": {key: pin for key, pin in pins.items() if key in self.public_backbones.values()},
        }
        return self.model_validate(dict(self) | lineage)

    def find_training_patients(self, patient_ids: set[str]) -> set[str]:
        """Return those of `patient_ids` that match a hash. See `ModelCard.describe_unchecked_overlap`."""
        return set().union(*(hash_set.find_matches(patient_ids) for hash_set in self.patients))
