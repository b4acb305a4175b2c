"""The state that a run's tasks share within one process: plan, inputs, device and checkpoints."""

import zlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from tomolens.core.errors import TrainingError
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import Device, select_device
from tomolens.models.loading import load_model, resolve_backbone_weights
from tomolens.models.model import Model
from tomolens.workflows.datasets.cohort import READ_THREAD_COUNT
from tomolens.workflows.datasets.labelled_lesion import LabelledLesion
from tomolens.workflows.training.inputs import LesionInputs
from tomolens.workflows.training.plan import TrainingPlan
from tomolens.workflows.training.run_directory import RunDirectory

T = TypeVar("T")

_CHUNK_SIZE = 16


class TrainingContext:
    """Pickled as the plan and run directory only: a worker reads the images and selects its own device."""

    def __init__(
        self, plan: TrainingPlan, run_directory: RunDirectory, inputs: list[LesionInputs] | None = None
    ) -> None:
        self.plan, self.settings, self.run_directory = plan, plan.settings, run_directory
        self._inputs = inputs
        self._cache: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple:
        return TrainingContext, (self.plan.remove_identifiers(), self.run_directory)

    @cached_property
    def device(self) -> Device:
        return select_device(self.settings.device)

    @cached_property
    def starting_model(self) -> Model | None:
        """The model whose ensemble members this run fine-tunes."""
        return self.load_source_model(self.settings.start_from) if self.settings.start_from else None

    @property
    def inputs(self) -> list[LesionInputs]:
        def read_inputs(sample: LabelledLesion) -> LesionInputs:
            image = SliceImage.from_stack(sample.stack, sample.lesion.slice)
            return LesionInputs.from_lesion(self.settings, sample, image)

        if self._inputs is None:
            with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
                self._inputs = list(pool.map(read_inputs, self.plan.lesions))
        return self._inputs

    def stack_inputs(self, field_name: Literal["crops", "wide_crop", "patches"]) -> np.ndarray:
        """Stack one field of every lesion's `LesionInputs` along a new first axis."""
        return np.stack([getattr(inputs, field_name) for inputs in self.inputs])

    def get_cached(self, factory: Callable[..., T], *arguments: Hashable) -> T:
        """Return `factory(self, *arguments)` from a cache of one entry, which consecutive tasks share."""
        if (key := (factory, *arguments)) not in self._cache:
            self._cache.clear()
            self._cache[key] = factory(self, *arguments)
        return self._cache[key]

    def set_seed(self, *stable_ids: str) -> int:
        """Seed torch from the run's seed and `stable_ids`, independent of task order, and return the seed."""
        seed = zlib.crc32(repr((self.settings.seed, *stable_ids)).encode()) >> 1
        torch.manual_seed(seed)
        return seed

    def create_backbone(self, name: str) -> Backbone:
        """Return a new backbone with the run's initial weights."""
        self.set_seed(name)
        if self.settings.random_start:
            return Backbone(name, self.device)
        if source_model := self.plan.resolved.find_source_model(name):
            return Backbone(name, self.device, resolve_backbone_weights(*source_model, None)[name])
        return Backbone.from_pretrained(name, self.device)

    def create_member_backbone(self, name: str) -> Backbone:
        if self.starting_model and name in self.starting_model.members:
            return self.starting_model.members[name].backbone.copy_to(self.device)
        return self.create_backbone(name)

    def load_source_model(self, directory: str) -> Model:
        model = load_model(directory, device="cpu")  # only copies of its networks are run
        if model.identity not in [card.identity for card in self.plan.resolved.source_models]:
            raise TrainingError(f"The model at {directory} changed after this run started. Restore it.")
        return model


def map_chunks(
    rows: np.ndarray, function: Callable[[np.ndarray], np.ndarray], progress: ProgressCallback
) -> np.ndarray:
    """Apply `function` to `rows` in chunks, so that the work reports progress and can be cancelled."""
    offsets = iter_with_progress(range(0, len(rows), _CHUNK_SIZE), "", progress)
    results = [function(rows[offset : offset + _CHUNK_SIZE]) for offset in offsets]
    return np.concatenate(results) if results else np.empty(0)
