"""Inference requests, and the task that runs the requests of one volume."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tomolens.core.errors import ImageError, TomoLensError, format_error, is_expected_error
from tomolens.core.score import Score
from tomolens.core.stack import Stack
from tomolens.models.interfaces import LesionClassifier
from tomolens.workflows.execution.prefetch import cache_frame, prefetch_slices
from tomolens.workflows.execution.tasks import EventCallback, Task

Prediction = TypeVar("Prediction", Score, float)
ModelFactory = Callable[[], LesionClassifier]

_MAX_REQUESTS_PER_TASK = 128  # limits what an interruption loses if a table has all its rows on one image
_PREFETCHED_SLICE_COUNT = 2


@dataclass(frozen=True)
class InferenceRequest(ABC, Generic[Prediction]):
    """A request for one prediction on one slice."""

    stack: Stack
    slice_index: int

    @abstractmethod
    def run_inference(self, model: LesionClassifier) -> Prediction: ...

    @abstractmethod
    def get_cache_key(self, get_stack_key: Callable[[Stack], str]) -> tuple:
        """Return every input that determines the prediction, except the model, as plain values."""


@dataclass(frozen=True)
class InferenceResults(Generic[Prediction]):
    """The prediction or error of each request, and the device in use after the last request."""

    predictions: list[Prediction | TomoLensError]
    device_name: str = ""


@dataclass(frozen=True)
class VolumeTask(Task[ModelFactory, InferenceResults[Prediction]]):
    """Runs requests on one image, in slice order. Each event is the number of completed requests."""

    requests: Sequence[InferenceRequest[Prediction]]

    def run(self, shared: ModelFactory, emit_event: EventCallback) -> InferenceResults[Prediction]:
        predictions: list[Prediction | TomoLensError] = []
        with prefetch_slices([(request.stack, request.slice_index) for request in self.requests]) as advance:
            advance(0)
            model = shared()
            for index, request in enumerate(self.requests):
                emit_event(index)
                advance(index)
                predictions.append(_run_request(request, model))
        return InferenceResults(predictions, model.device_name)

    def prepare(self) -> None:
        for request in self.requests[:_PREFETCHED_SLICE_COUNT]:
            cache_frame(request.stack, request.slice_index)

    def handle_image_error(self, error: ImageError) -> InferenceResults[Prediction]:
        return InferenceResults([error] * len(self.requests))


def group_by_volume(requests: Sequence[InferenceRequest], indices: Iterable[int]) -> Iterator[list[int]]:
    """Split the `indices` of `requests` into tasks by image and slice, so that no frame is decoded twice."""
    groups: dict[Stack, list[int]] = {request.stack: [] for request in requests}
    for index in sorted(indices, key=lambda index: requests[index].slice_index):
        groups[requests[index].stack].append(index)
    for group in groups.values():
        for offset in range(0, len(group), _MAX_REQUESTS_PER_TASK):
            yield group[offset : offset + _MAX_REQUESTS_PER_TASK]


def _run_request(
    request: InferenceRequest[Prediction], model: LesionClassifier
) -> Prediction | TomoLensError:
    try:
        return request.run_inference(model)
    except Exception as error:
        if not is_expected_error(error):
            raise
        # A new exception has no traceback, which would keep the slice's pixels in memory.
        return (type(error) if isinstance(error, TomoLensError) else TomoLensError)(format_error(error))
