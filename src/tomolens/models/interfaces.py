"""Protocols that workflows and the GUI use in place of concrete models. This module imports no torch."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.score import Aggregate, Score
from tomolens.core.stack import Stack
from tomolens.models.card import ModelCard


class LesionClassifier(Protocol):
    """Scores lesions and slices. `tomolens.models.model.Model` documents each member."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def identity(self) -> str: ...

    @property
    def device_name(self) -> str: ...

    @property
    def device_notes(self) -> Sequence[str]: ...

    def quality(self, stack: Stack, index: int, progress: ProgressCallback = ignore_progress) -> float: ...

    def classify(
        self,
        stack: Stack,
        lesion: Lesion,
        aggregate: Aggregate | None = None,
        progress: ProgressCallback = ignore_progress,
        partner: tuple[Stack, Lesion] | None = None,
    ) -> Score: ...

    def extract_crops(self, stack: Stack, lesion: Lesion) -> np.ndarray: ...

    def score_crops(
        self, stack: Stack, index: int, crops: np.ndarray, progress: ProgressCallback = ignore_progress
    ) -> np.ndarray: ...


class LesionDetector(Protocol):
    """Locates lesions. Each method raises `ModelError` if `card.detector` is None."""

    def detect_on_slice(self, stack: Stack, index: int) -> list[tuple[Lesion, float]]: ...

    def propose_box(self, stack: Stack, index: int, row: float, column: float) -> Lesion | None: ...


class LesionModel(LesionClassifier, LesionDetector, Protocol):
    """A whole model, as `load_model` returns it."""


class FeatureExtractor(Protocol):
    """Maps greyscale images to feature vectors."""

    @property
    def feature_count(self) -> int: ...

    def extract_features(self, images: np.ndarray) -> np.ndarray:
        """Return float32 (..., feature_count) features of (..., rows, columns) images."""
