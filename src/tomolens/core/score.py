"""The result of classifying one lesion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["benign", "indeterminate", "malignant"]
Aggregate = Literal["median", "mean"]

COMPONENT_NAMES = ("fusion", "cistm", "quality")
"""The possible keys of `Score.component_scores`, in the order of output columns."""


@dataclass(frozen=True)
class Score:
    """The scores of a lesion, each from 0 to 1.

    Attributes
    ----------
    malignancy
        Calibrated probability that the lesion is malignant.
    verdict
        The classification of `malignancy` by the model's two thresholds.
    component_scores
        The score of each component, by name. A component that the model lacks has no key.
    members
        The score of each ensemble member, by backbone name.
    model
        The model's name and checksum, followed by the aggregate if it is not the model's default.
    notes
        Warnings about the reliability of this score, as complete sentences.
    lesion_probability
        The detector's probability that the box fits a lesion; None if the model has no detector.
    is_lesion_recognized
        False if the model recognizes no lesion in the box. `verdict` is then "indeterminate", and
        `malignancy`, which assumes a lesion, says nothing about cancer.
    """

    malignancy: float
    verdict: Verdict
    component_scores: Mapping[str, float]
    members: Mapping[str, float]
    model: str
    notes: tuple[str, ...] = ()
    lesion_probability: float | None = None
    is_lesion_recognized: bool = True

    @property
    def numeric_outputs(self) -> dict[str, float]:
        """The malignancy, the component scores and the lesion probability, by output column."""
        outputs = {
            "malignancy": self.malignancy,
            **self.component_scores,
            "lesion_probability": self.lesion_probability,
        }
        return {name: value for name, value in outputs.items() if value is not None}

    @property
    def displayed_outputs(self) -> dict[str, float]:
        """`numeric_outputs` for a reader: without the malignancy scores if no lesion is recognized."""
        hidden_names = () if self.is_lesion_recognized else ("malignancy", "fusion", "cistm")
        return {name: value for name, value in self.numeric_outputs.items() if name not in hidden_names}

    @property
    def fusion(self) -> float | None:
        """The fusion ensemble's score, or None if the model has no ensemble."""
        return self.component_scores.get("fusion")

    @property
    def cistm(self) -> float | None:
        """CISTM's score, or None if the model has no CISTM."""
        return self.component_scores.get("cistm")

    @property
    def quality(self) -> float | None:
        """TomoQA's score for the lesion's slice, or None if the model has no TomoQA."""
        return self.component_scores.get("quality")
