"""Resumable batch inference, with one task per volume, in this process or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tomolens.core.errors import LesionError, ModelError, TomoLensError, format_error
from tomolens.core.frame_source import MAX_CACHE_BYTES, limit_frame_cache
from tomolens.core.progress import ProgressCallback
from tomolens.models import loading
from tomolens.models.directory import read_card, resolve_model_directory
from tomolens.models.interfaces import LesionClassifier
from tomolens.workflows.execution.executors import open_executor
from tomolens.workflows.execution.prefetch import BATCH_CACHE_BYTES
from tomolens.workflows.execution.provenance import compute_digest, get_build_id
from tomolens.workflows.execution.tasks import LOCAL_EXECUTOR, Executor
from tomolens.workflows.inference.requests import (
    InferenceRequest,
    ModelFactory,
    Prediction,
    VolumeTask,
    group_by_volume,
)
from tomolens.workflows.inference.result_cache import CacheEntry, ResultCache

MessageCallback = Callable[[str], None]
"""Receives a message for the user."""


def ignore_message(message: str) -> None:
    """Do nothing. This is the default `MessageCallback`."""


@dataclass(frozen=True)
class InferenceOptions:
    """The arguments of `load_model`, and the address of a Dask scheduler."""

    model: str | Path | None = None
    device: str | None = None
    float32: bool = False
    scheduler: str | None = None


DEFAULT_INFERENCE_OPTIONS = InferenceOptions()


@dataclass
class InferenceBatch:
    """Runs inference requests. Create one with `open_resumable_batch`, or with `from_model`.

    Attributes
    ----------
    device_names
        The devices that have produced predictions.
    is_complete
        Whether no request has failed for a possibly temporary reason, such as an unreadable file.
    """

    get_model: ModelFactory
    executor: Executor = LOCAL_EXECUTOR
    result_cache: ResultCache | None = None
    on_message: MessageCallback = ignore_message
    device_names: set[str] = field(default_factory=set)
    is_complete: bool = True

    @staticmethod
    def from_model(model: "LesionClassifier | InferenceBatch") -> "InferenceBatch":
        return model if isinstance(model, InferenceBatch) else InferenceBatch(lambda: model)

    def run_requests(
        self, requests: Sequence[InferenceRequest[Prediction]], stage: str, progress: ProgressCallback
    ) -> list[Prediction | TomoLensError]:
        """Return the prediction or the error of each request, in order."""
        keys = self.result_cache.compute_keys(requests) if self.result_cache else []
        predictions = self._load_cached_predictions(keys)
        uncached_indices = [index for index in range(len(requests)) if index not in predictions]
        groups = list(group_by_volume(requests, uncached_indices))
        tasks = [VolumeTask([requests[index] for index in group]) for group in groups]
        partial_counts: dict[int, int] = {}

        def handle_event(task_index: int, completed_count: int) -> None:
            partial_counts[task_index] = completed_count
            progress(stage, len(predictions) + sum(partial_counts.values()), len(requests))

        for task_index, result in self.executor.map(self.get_model, tasks, handle_event):
            task_predictions = dict(zip(groups[task_index], result.predictions, strict=True))
            self._cache_predictions(task_predictions, keys, result.device_name)
            self._report_device(result.device_name)
            predictions |= task_predictions
            partial_counts.pop(task_index, None)
            progress(stage, len(predictions) + sum(partial_counts.values()), len(requests))
        return [predictions[index] for index in range(len(requests))]

    def _load_cached_predictions(self, keys: list[str]) -> dict[int, Any]:
        entries = self.result_cache.read_entries() if self.result_cache else []
        entries_by_key = {key: entry for entry in entries for key in entry.predictions}
        cache_hits = {index: entries_by_key[key] for index, key in enumerate(keys) if key in entries_by_key}
        if cache_hits:
            self.on_message(f"Resuming: {len(cache_hits):,} of {len(keys):,} are already scored.")
        for entry in cache_hits.values():
            self._report_device(entry.device_name)
        return {index: entry.predictions[keys[index]] for index, entry in cache_hits.items()}

    def _cache_predictions(self, predictions: dict[int, Any], keys: list[str], device_name: str) -> None:
        errors = {index: value for index, value in predictions.items() if isinstance(value, Exception)}
        self.is_complete &= all(isinstance(error, LesionError) for error in errors.values())
        if self.result_cache and len(errors) < len(predictions):
            successes = {keys[index]: value for index, value in predictions.items() if index not in errors}
            try:
                self.result_cache.append_entry(CacheEntry(successes, device_name))
            except OSError as error:
                self.on_message(f"Scoring continues, but cannot resume if interrupted. {format_error(error)}")
                self.result_cache = None

    def _report_device(self, device_name: str) -> None:
        if device_name and device_name not in self.device_names:
            self.device_names.add(device_name)
            self.on_message(f"Device: {device_name}.")


@contextmanager
def open_resumable_batch(
    name: object, options: InferenceOptions, progress: ProgressCallback, on_message: MessageCallback
) -> Iterator[InferenceBatch]:
    """Yield a batch that resumes an interrupted batch with the same `name`.

    Write the results inside the `with` block, because the result cache is deleted when it exits. The model
    is loaded only in a process that has a request to run.
    """
    directory = resolve_model_directory(options.model).absolute()
    card = read_card(directory)
    card_digest = compute_digest(card.model_dump_json())
    model_key = compute_digest(get_build_id(), card_digest, options.device, options.float32)
    result_cache = ResultCache(name, model_key)
    # The bundled model has a different path on each machine.
    loader = _ModelLoader(
        None if directory == resolve_model_directory() else directory,
        card.identity,
        card_digest,
        options,
        progress,
    )
    limit_frame_cache(BATCH_CACHE_BYTES)
    try:
        with open_executor(options.scheduler) as executor:
            yield (batch := InferenceBatch(loader, executor, result_cache, on_message))
    finally:
        limit_frame_cache(MAX_CACHE_BYTES)
    if batch.is_complete:
        result_cache.delete_file()


@dataclass
class _ModelLoader:
    """Loads the model on first use. It is sent to workers, so it omits the card and its patient ID hashes."""

    directory: Path | None
    identity: str
    card_digest: str
    options: InferenceOptions
    progress: ProgressCallback | None = None
    model: LesionClassifier | None = None

    def __call__(self) -> LesionClassifier:
        if not self.model:
            card = read_card(self.directory)
            if compute_digest(card.model_dump_json()) != self.card_digest:
                raise ModelError(
                    f"The model at {resolve_model_directory(self.directory)} is {card.identity}, but "
                    f"{self.identity} was expected. Use the same model on every machine."
                )
            self.model = loading.load_model(
                self.directory,
                device=self.options.device,
                float32=self.options.float32,
                progress=self.progress,
            )
        return self.model

    def __reduce__(self) -> tuple:
        return _ModelLoader, (self.directory, self.identity, self.card_digest, self.options)
