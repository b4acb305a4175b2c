"""A model without networks, whose calls a test can block, count and distinguish."""

import threading
import zlib
from types import SimpleNamespace

import numpy as np

from tomolens.core.errors import OutOfScopeError
from tomolens.core.progress import ignore_progress
from tomolens.core.score import Score
from tomolens.imaging.crops import CropSettings
from tomolens.imaging.slice_image import SliceImage


def compute_fake_score(frame, box, info, model, aggregate):
    """Hash the pixels, box, image metadata, model and aggregate into a score from 0 to 1."""
    key = repr((np.round(box, 3).astype(float).tolist(), info.image_type, info.spacing_mm, model, aggregate))
    return zlib.crc32(frame.tobytes() + key.encode()) / 2**32


class FakeModel:
    """Implements `LesionModel`. Calls block while `release_event` is clear.

    `card.detector` is None until `add_detector` is called.
    """

    device_name = "CPU"
    device_notes = ()

    def __init__(self, name="fake"):
        self.identity = name
        self.card = SimpleNamespace(
            get_quality_note=lambda image_type: "",
            name=name,
            identity=name,
            calibration=SimpleNamespace(fusion_weight=1.0),
            licence="CC0",
            crop=CropSettings(),
            describe_calibration=lambda image_type: f"Calibrated for no {image_type}.",
            fusion=SimpleNamespace(aggregate="median"),
            cistm=None,
            detector=None,
            headline=lambda: ["AUC not measured"],
            list_limitations=lambda: ["This is a fake model."],
            to_markdown=lambda: f"# {name}",
            quality=None,
        )
        self.release_event = threading.Event()
        self.release_event.set()
        self.calls = []
        self.threads = set()
        self.error = None
        self.partners = {}
        self.detections = {}
        self.detection_permits = threading.Semaphore(2**30)
        self.is_lesion_recognized = True

    def add_detector(self, detections, threshold=0.5):
        """Detect the (lesion, score) pairs that `detections` lists for each view."""
        self.detections = detections
        self.card.detector = SimpleNamespace(get_thresholds=lambda _: SimpleNamespace(candidate=threshold))

    def detect_on_slice(self, stack, index):
        """Each call acquires one of `detection_permits`."""
        self.calls.append(("detect", (stack.fingerprint, index)))
        self.detection_permits.acquire()
        return [hit for hit in self.detections.get(stack.info.view, ()) if hit[0].slice == index]

    def propose_box(self, stack, index, row, column):
        self.calls.append(("propose", index))
        boxes = [box for box, _ in self.detections.get(stack.info.view, ()) if box.slice == index]
        return min(boxes, key=lambda box: np.hypot(*box.corners.mean(axis=0) - (row, column)), default=None)

    def compute_expected_score(self, stack, lesion, aggregate="median"):
        box = lesion.x, lesion.y, lesion.width, lesion.height
        return compute_fake_score(stack[lesion.slice], box, stack.info, self.identity, aggregate)

    def quality(self, stack, index, progress=ignore_progress):
        self._record_call("quality", index, progress)
        return self.compute_quality(stack.apply_window(index))

    def compute_quality(self, pixels):
        return float(np.clip(20 * np.abs(np.diff(pixels)).mean(), 0, 1))

    def classify(self, stack, lesion, aggregate=None, progress=ignore_progress, partner=None):
        self._record_call("classify", lesion, ignore_progress)  # not cancellable, like a forward pass
        self.partners[lesion] = partner and partner[1]
        if self.error:
            raise self.error
        if lesion.subtype == "calcifications":
            raise OutOfScopeError("The model never learned calcifications.")
        SliceImage.from_stack(stack, lesion.slice).require_tissue(lesion)
        value = self.compute_expected_score(stack, lesion, aggregate)
        verdict = "benign" if value < 0.3 else "malignant" if value >= 0.7 else "indeterminate"
        quality = self.compute_quality(stack.apply_window(lesion.slice))
        name = self.identity if aggregate in (None, "median") else f"{self.identity}, by {aggregate}"
        components = {"fusion": value, "cistm": value, "quality": quality}
        return Score(
            value,
            verdict if self.is_lesion_recognized else "indeterminate",
            components,
            dict.fromkeys("abc", value),
            name,
            lesion_probability=(0.9 if self.is_lesion_recognized else 0.04) if self.card.detector else None,
            is_lesion_recognized=self.is_lesion_recognized,
        )

    def extract_crops(self, stack, lesion):
        return stack.apply_window(lesion.slice)[None, 8:22, 8:22]

    def score_crops(self, stack, index, crops, progress=ignore_progress):
        return crops.mean(axis=(1, 2, 3))

    def _record_call(self, method, argument, progress):
        self.calls.append((method, argument))
        self.threads.add(threading.current_thread())
        while not self.release_event.wait(0.005):
            progress("Waiting", 0, 0)
