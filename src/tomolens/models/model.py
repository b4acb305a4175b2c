"""Inference with a loaded model."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from cachetools import LRUCache

from tomolens.core.errors import ImageError, LesionError, ModelError, OutOfScopeError
from tomolens.core.finding import get_finding_kind
from tomolens.core.lesion import Lesion
from tomolens.core.patient_ids import get_patient_keys
from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.core.score import Aggregate, Score
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.imaging.display_orientation import get_slice_key
from tomolens.imaging.plausibility import find_implausibility
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.device import Device
from tomolens.models.card import DUKE_COLLECTION, ModelCard
from tomolens.models.cistm.collection import build_collection
from tomolens.models.cistm.component import CistmComponent
from tomolens.models.detection.detector import Detector
from tomolens.models.fusion.network import EnsembleMember, stack_flips
from tomolens.models.inputs import (
    clip_scorable_lesion,
    extract_lesion_crops,
    extract_quality_patches,
    require_scorable,
)
from tomolens.models.linked_views import ViewScore, are_views_combinable, combine_views
from tomolens.models.prediction import aggregate_scores, predict_lesion
from tomolens.models.quality.network import TomoQA
from tomolens.models.reliability import OutOfDistributionDetector, QualityEstimate
from tomolens.models.settings import QUALITY_FEATURE_COUNT

_MAX_CACHED_SLICES = 4096  # 3 kB each
_UNRECOGNIZED_NOTE = (
    "The model recognizes no lesion in this box, so it gives no verdict. This does not exclude cancer: "
    "the box may not fit the lesion, or the model may have missed it."
)
_IMPLAUSIBLE_NOTE = (
    "This image does not look like a breast X-ray: {reason}. The model recognizes no lesion in it and gives "
    "no verdict. This does not exclude cancer."
)


class Model:
    """The torch implementation of `LesionClassifier`. Create one with `load_model`.

    A score depends on the displayed image under the file's first window, and not on the user's window or on
    the storage orientation. Calls from several threads are serialized.
    """

    def __init__(
        self,
        card: ModelCard,
        device: Device,
        tomoqa: TomoQA | None,
        ood_detector: OutOfDistributionDetector | None,
        members: dict[str, EnsembleMember],
        cistm: CistmComponent | None,
        detector: Detector | None = None,
    ) -> None:
        self.card, self.identity, self.device = card, card.identity, device
        self.tomoqa, self.members, self.cistm, self.detector = tomoqa, members, cistm, detector
        self._ood_detector = ood_detector
        self._quality_cache: LRUCache[tuple, QualityEstimate] = LRUCache(_MAX_CACHED_SLICES)
        self._implausibility_cache: LRUCache[tuple, str] = LRUCache(_MAX_CACHED_SLICES)
        self._lock = threading.RLock()
        for network in filter(None, (tomoqa, *members.values())):
            network.backbone.freeze()

    @property
    def device_name(self) -> str:
        """The current hardware and precision, and the latest fallback if there was one."""
        return self.device.name

    @property
    def device_notes(self) -> Sequence[str]:
        """One message per fallback to smaller batches or to the CPU."""
        return self.device.notes

    def __repr__(self) -> str:
        return f"<TomoLens model {self.identity} on {self.device_name}>"

    def quality(self, stack: Stack, index: int, progress: ProgressCallback = ignore_progress) -> float:
        """Return TomoQA's score of slice `index`, from 0 to 1. Raises `NoTissueError` for an empty slice."""
        index = stack.resolve_index(index)
        require_scorable(stack)
        with self._lock:
            return self._estimate_quality(stack, index, progress).score

    def classify(
        self,
        stack: Stack,
        lesion: Lesion,
        aggregate: Aggregate | None = None,
        progress: ProgressCallback = ignore_progress,
        partner: tuple[Stack, Lesion] | None = None,
    ) -> Score:
        """Score one lesion.

        Parameters
        ----------
        lesion
            A box in the stored pixels of `stack`. It is clipped if it is partly outside the image.
        aggregate
            "median" or "mean" of the members; by default the one that the model was calibrated with.
        partner
            The same lesion in another view. If that is another projection of the same study, the malignancy
            is from the mean of both views' logits. A CISTM that was trained on linked views also reads it.

        Raises
        ------
        LesionError
            If the box is outside the image or contains no tissue, the model was not trained on this kind of
            finding, or the image must not be scored.
        """
        current_view = self._classify_view(stack, lesion, aggregate, progress, partner)
        if not (
            partner
            and current_view.score.is_lesion_recognized
            and are_views_combinable(stack.info, partner[0].info)
        ):
            return current_view.score
        try:
            other_view = self._classify_view(*partner, aggregate, progress, (stack, lesion))
        except (LesionError, ImageError):
            other_view = None
        return combine_views(self.card.calibration, current_view, other_view)

    def detect_on_slice(self, stack: Stack, index: int) -> list[tuple[Lesion, float]]:
        """Return the candidate boxes of one slice with their detector scores, the highest score first."""
        with self._lock:
            return self._require_detector().detect_on_slice(stack, stack.resolve_index(index))

    def propose_box(self, stack: Stack, index: int, row: float, column: float) -> Lesion | None:
        """Return the box of the lesion at a stored point, or None if the point is not near the breast."""
        with self._lock:
            return self._require_detector().propose_box(stack, stack.resolve_index(index), row, column)

    def extract_crops(self, stack: Stack, lesion: Lesion) -> np.ndarray:
        """Return the members' input: float16 (slices, size, size) crops in display orientation."""
        neighbours = self.card.fusion.neighbours if self.card.fusion and len(stack) > 1 else 0
        slice_image = SliceImage.from_stack(stack, lesion.slice)
        return extract_lesion_crops(stack, slice_image, lesion, self.card.crop, neighbours)

    def score_crops(
        self, stack: Stack, index: int, crops: np.ndarray, progress: ProgressCallback = ignore_progress
    ) -> np.ndarray:
        """Return the ensemble's scores of (count, slices, size, size) `crops` of a slice, without flips."""
        if not self.card.fusion:
            raise ModelError(f"The model {self.card.name} has no fusion ensemble, so it has no heat map.")
        with self._lock:
            quality = self._estimate_quality(stack, index, progress) if self.tomoqa else None
            member_scores = self._score_members(crops[:, None], quality, progress)
        return aggregate_scores(member_scores, self.card.fusion.aggregate)

    def warm_up(self) -> None:
        """Run every network once, so that the first request does not wait for kernel compilation."""
        noise = np.random.default_rng(0).integers(0, 256, (1, 256, 256), dtype=np.uint8)
        self.classify(Stack.from_array(noise), Lesion(0, 0, 0, 256, 256))

    def _classify_view(
        self,
        stack: Stack,
        lesion: Lesion,
        aggregate: Aggregate | None,
        progress: ProgressCallback,
        partner: tuple[Stack, Lesion] | None,
    ) -> ViewScore:
        lesion = clip_scorable_lesion(stack, lesion)
        if (kind := get_finding_kind(lesion.subtype)) and kind not in self.card.kinds:
            raise OutOfScopeError(f"Out of scope: the model was not trained on findings of kind '{kind}'.")
        SliceImage.from_stack(stack, lesion.slice).require_tissue(lesion)
        with self._lock:
            quality = self._estimate_quality(stack, lesion.slice, progress) if self.tomoqa else None
            crops = stack_flips(self.extract_crops(stack, lesion)[None])
            member_scores = self._score_members(crops, quality, progress)[:, 0]
        notes, cistm_score = self._list_image_notes(stack.info), None
        if self.cistm:
            collection = build_collection(stack, lesion, self.cistm.settings, partner)
            [cistm_score] = _require_finite(self.cistm.predict_probabilities([collection]))
            notes += collection.notes
        default_aggregate = self.card.fusion.aggregate if self.card.fusion else aggregate or "median"
        aggregate = aggregate or default_aggregate
        prediction = predict_lesion(
            self.card.calibration,
            stack.info.image_type,
            member_scores=member_scores,
            aggregate=aggregate,
            cistm_score=cistm_score,
            quality=quality,
            ood_detector=self._ood_detector,
            for_processing=stack.info.for_processing,
            acquisition=stack.info.acquisition,
            collection=stack.info.collection,
        )
        lesion_probability, rejection_note = self._verify_lesion(stack, lesion)
        score = Score(
            malignancy=prediction.malignancy,
            verdict="indeterminate" if rejection_note else prediction.verdict,
            component_scores=prediction.component_scores,
            members=dict(zip(self.members, member_scores.tolist(), strict=True)),
            model=self.identity if aggregate == default_aggregate else f"{self.identity}, by {aggregate}",
            notes=tuple(filter(None, [rejection_note, *prediction.warnings, *notes])),
            lesion_probability=lesion_probability,
            is_lesion_recognized=not rejection_note,
        )
        return ViewScore(score, stack.info.image_type, prediction.is_unreliable)

    def _verify_lesion(self, stack: Stack, lesion: Lesion) -> tuple[float | None, str]:
        """Return the lesion probability, and a note that is empty unless no lesion is recognized."""
        if not (self.detector and self.card.detector):
            return None, ""
        with self._lock:
            probability = _require_finite(np.array(self.detector.verify_lesion(stack, lesion))).item()
            if (key := get_slice_key(stack, lesion.slice)) not in self._implausibility_cache:
                displayed = SliceImage.from_stack(stack, lesion.slice).displayed
                self._implausibility_cache[key] = find_implausibility(displayed)
            reason = self._implausibility_cache[key]
        if reason:
            return probability, _IMPLAUSIBLE_NOTE.format(reason=reason)
        threshold = self.card.detector.get_thresholds(stack.info.image_type).lesion
        return probability, _UNRECOGNIZED_NOTE if probability < threshold else ""

    def _require_detector(self) -> Detector:
        if not self.detector:
            raise ModelError(
                f"The model {self.card.name} has no detector. Use the bundled model, or add one with "
                "`tomolens train --task detection --start-from MODEL`."
            )
        return self.detector

    def _list_image_notes(self, info: StackInfo) -> list[str]:
        card = self.card
        notes = ["This image is synthetic: its scores only demonstrate the software."] * info.synthetic
        if info.patient_id and card.find_training_patients(get_patient_keys(info.patient_id)):
            notes.append("The model was trained on a patient with this ID, so the score may be optimistic.")
        elif info.duke and DUKE_COLLECTION in card.public_collections and card.describe_unchecked_overlap():
            notes.append(f"The model was trained on part of {DUKE_COLLECTION}, possibly on this patient.")
        return notes + card.list_acquisition_notes(info) + card.list_score_notes(info.image_type)

    def _estimate_quality(self, stack: Stack, index: int, progress: ProgressCallback) -> QualityEstimate:
        if not ((tomoqa := self.tomoqa) and self.card.quality):
            raise ModelError(
                f"The model {self.card.name} was trained without TomoQA, so it cannot score quality."
            )
        if (key := get_slice_key(stack, index)) not in self._quality_cache:
            progress("Scoring the slice's quality", 0, 1)
            patches = extract_quality_patches(SliceImage.from_stack(stack, index), self.card.quality)
            score, features = self.device.run_with_fallback(
                lambda: tomoqa.predict_quality(tomoqa.encode_patches(patches))
            )
            self._quality_cache[key] = QualityEstimate(
                _require_finite(score.numpy()).item(), features.numpy()
            )
        return self._quality_cache[key]

    def _score_members(
        self, crops: np.ndarray, quality: QualityEstimate | None, progress: ProgressCallback
    ) -> np.ndarray:
        """Return (members, lesions) probabilities for (lesions, flips, slices, size, size) crops."""

        # One transfer to the GPU and one back, so that there is no synchronization between members.
        def run_members() -> np.ndarray:
            images = torch.from_numpy(crops).to(self.device.torch)
            features = torch.from_numpy(quality.features) if quality else torch.zeros(QUALITY_FEATURE_COUNT)
            features = features.to(self.device.torch).expand(len(crops), -1)
            scores = [
                member.predict_probabilities(member.backbone.forward_inference(images), features)
                for member in iter_with_progress(self.members.values(), "Scoring the lesion", progress)
            ]
            return torch.stack(scores).cpu().double().numpy()

        if not self.members:
            return np.empty((0, len(crops)))
        return _require_finite(self.device.run_with_fallback(run_members))


def _require_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ModelError("The model returned NaN or infinity. Its weights are damaged: copy it again.")
    return scores
