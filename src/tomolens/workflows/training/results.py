"""Conversion of each fold's scores into the predictions table and the saved model's manifest."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from tomolens.core.finding import get_finding_kind
from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE, Calibration, combine_scores
from tomolens.models.card import ModelCard
from tomolens.models.manifest import AucEstimate
from tomolens.models.prediction import aggregate_scores, predict_lesion
from tomolens.models.reliability import OutOfDistributionDetector, QualityEstimate
from tomolens.models.storage import NamedArrays
from tomolens.workflows.evaluation.predictions import RANKING_SCORE, select_scored_rows
from tomolens.workflows.evaluation.summary import summarize_rows
from tomolens.workflows.training.plan import TrainingPlan
from tomolens.workflows.training.splits import Fold, describe_validation
from tomolens.workflows.training.starting_model import add_inherited_calibration, describe_model

_Subset = Literal["validated", "tested"]  # checkpoint keys of the scores of `Fold.validation` and `Fold.test`


@dataclass
class FoldScores:
    """One fold's task results: `quality` (empty without TomoQA), and `results` by predictions column."""

    plan: TrainingPlan
    fold: Fold
    quality: NamedArrays
    results: dict[str, NamedArrays]

    @cached_property
    def calibration(self) -> Calibration:
        plan, indices, resolved = self.plan, self.fold.validation, self.plan.resolved
        scores, fixed_weight = self._get_component_scores("validated"), resolved.inherited_fusion_weight
        calibration = Calibration.fit(
            scores if fixed_weight is None else {"fusion": combine_scores(scores, fixed_weight)},
            plan.labels[indices],
            self._get_image_types(indices),
            plan.patients[indices],
            sensitivity=plan.settings.sensitivity,
            specificity=plan.settings.specificity,
            acquisitions=[plan.lesions[index].stack.info.acquisition for index in indices],
        )
        if fixed_weight is not None:
            calibration = calibration.model_copy(update={"fusion_weight": fixed_weight})
        if not (source := resolved.starting_model):
            return calibration
        return add_inherited_calibration(
            calibration, source.calibration, keep_thresholds=resolved.tunes_heads_only
        )

    @cached_property
    def ood_detector(self) -> OutOfDistributionDetector | None:
        if not self.quality:
            return None
        features, scores = (self.quality[key][self.fold.train] for key in ("features", "scores"))
        return OutOfDistributionDetector.fit(features, scores, self._get_image_types(self.fold.train))

    def build_predictions(self, output_directory: Path) -> pd.DataFrame:
        """Return a row for each test lesion, with the verdict that a model of this fold would give it."""
        test, settings, quality = self.fold.test, self.plan.settings, self.quality
        member_scores, component_scores = (
            self._get_member_scores("tested"),
            self._get_component_scores("tested"),
        )
        predictions = [
            predict_lesion(
                self.calibration,
                self.plan.lesions[index].stack.info.image_type,
                member_scores=member_scores[:, offset] if settings.with_fusion else member_scores,
                aggregate=settings.fusion.aggregate,
                cistm_score=component_scores["cistm"][offset] if settings.with_cistm else None,
                quality=QualityEstimate(quality["scores"][index], quality["features"][index])
                if quality
                else None,
                ood_detector=self.ood_detector,
                acquisition=self.plan.lesions[index].stack.info.acquisition,
                collection=self.plan.lesions[index].stack.info.collection,
            )
            for offset, index in enumerate(test)
        ]
        columns = {
            "malignancy": np.array([prediction.malignancy for prediction in predictions]),
            "verdict": np.array([prediction.verdict for prediction in predictions]),
            RANKING_SCORE: self._compute_ranking_scores(component_scores),
        }
        if quality:
            columns["quality"] = quality["scores"][test]
        if settings.with_fusion:
            columns["fusion"] = component_scores["fusion"]
            columns["fusion_mean"] = aggregate_scores(member_scores, "mean")
            columns["fusion_median"] = aggregate_scores(member_scores, "median")
        columns |= {name: result["tested"] for name, result in self.results.items()}
        user_columns = [*settings.validation.by, *filter(None, [settings.validation.split_column])]
        cells = [
            self.plan.lesions[index].format_prediction_cells(output_directory, user_columns) for index in test
        ]
        return pd.DataFrame(cells).assign(row=test, repeat=self.fold.repeat, fold=self.fold.index, **columns)

    def _compute_ranking_scores(self, component_scores: NamedArrays) -> np.ndarray:
        """Return the test lesions' scores on a scale that all folds share.

        Each fold's calibration has its own slope and intercept, so pooling calibrated scores reorders the
        lesions. A starting model's calibration is the same for all folds, and is the one `evaluate` applies.
        """
        calibration = self.calibration
        if starting_model := self.plan.resolved.starting_model:
            calibration = calibration.model_copy(update={"lines": starting_model.calibration.lines})
        elif len(self.plan.folds) > 1:
            return combine_scores(component_scores, calibration.fusion_weight)
        return calibration.predict_malignancy(component_scores, self._get_image_types(self.fold.test))

    def _get_component_scores(self, subset: _Subset) -> NamedArrays:
        settings, scores = self.plan.settings, {}
        if settings.with_fusion:
            scores["fusion"] = aggregate_scores(self._get_member_scores(subset), settings.fusion.aggregate)
        if settings.with_cistm:
            scores["cistm"] = self.results["cistm"][subset]
        return scores

    def _get_member_scores(self, subset: _Subset) -> np.ndarray:
        """Return probabilities of shape (members, lesions), or (0,) without an ensemble."""
        return np.array([self.results[f"member:{name}"][subset] for name in self.plan.resolved.member_names])

    def _get_image_types(self, indices: np.ndarray) -> list[str | None]:
        return [self.plan.lesions[index].stack.info.image_type for index in indices]


def create_manifest(
    plan: TrainingPlan,
    name: str,
    calibration: Calibration,
    predictions: pd.DataFrame,
    quality_checksum: str | None,
    member_checksums: list[str | None],
) -> ModelCard:
    settings, sources = plan.settings, plan.resolved.source_models
    starting_model, quality_source = plan.resolved.starting_model, plan.resolved.quality_source
    samples = [plan.lesions[index] for index in plan.folds[-1].train]
    kinds = {get_finding_kind(sample.lesion.subtype) or "mass" for sample in samples}
    image_types = np.array([sample.stack.info.image_type or UNKNOWN_IMAGE_TYPE for sample in plan.lesions])
    distorted_types = tuple(np.unique(image_types[plan.distortion_indices]).tolist())
    has_synthetic_data = any(sample.stack.info.synthetic for sample in samples)

    def append_inherited(text: str, inherited: list[str]) -> str:
        return " ".join(
            [text, *(f"It builds on another model: {item}" for item in inherited if item)]
        ).strip()

    return ModelCard(
        name=name,
        licence=append_inherited(settings.licence, [card.licence for card in sources]),
        credit=append_inherited(settings.credit, [card.credit for card in sources]),
        crop=settings.crop,
        quality=settings.quality if settings.with_quality else None,
        quality_checksum=quality_checksum,
        quality_types=quality_source.quality_types if quality_source else distorted_types,
        fusion=settings.fusion if settings.with_fusion else None,
        member_checksums=tuple(member_checksums),
        cistm=settings.cistm if settings.with_cistm else None,
        detector=starting_model.detector if starting_model else None,
        calibration=calibration,
        kinds=tuple(sorted(kinds.union(starting_model.kinds if starting_model else ()))),
        random_start=settings.random_start or any(card.random_start for card in sources),
        synthetic_data=has_synthetic_data or any(card.synthetic_data for card in sources),
        validation=describe_validation(settings),
        results=_estimate_auc_by_type(select_scored_rows(predictions, "malignancy"), image_types),
        about={
            "lesions": len(samples),
            "malignant": sum(sample.malignant for sample in samples),
            "patients": len(set(plan.patients[plan.folds[-1].train])),
            "seed": settings.seed,
            "builds_on": [card.identity for card in sources],
            **({"started_from": describe_model(starting_model)} if starting_model else {}),
            **({"inherited_calibrations": [*types]} if (types := plan.resolved.inherited_types) else {}),
            "sharing": "CISTM's support vectors are projections of training lesions." * settings.with_cistm,
        },
    ).record_lineage(set().union(*(sample.identity_keys for sample in samples)), sources)


def _estimate_auc_by_type(rows: pd.DataFrame, image_types: np.ndarray) -> dict:
    summaries = {key: summarize_rows(group) for key, group in rows.groupby(image_types[rows["row"]])}
    return {
        image_type: AucEstimate(
            auc=auc.value, interval=auc.interval, lesions=summary.lesions, patients=summary.patients
        )
        for image_type, summary in summaries.items()
        if (auc := summary.metrics.auc).value is not None and auc.interval
    }
