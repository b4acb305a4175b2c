"""A fake hub on loopback that serves one tiny network, and a small model that uses it."""

import hashlib
import json
import os
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import torch
from huggingface_hub import constants
from safetensors.torch import save

from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import select_device
from tomolens.models.backends.lora import LoraAdapters
from tomolens.models.backends.vision_imports import timm
from tomolens.models.card import ModelCard
from tomolens.models.cistm.component import CistmComponent
from tomolens.models.directory import read_card
from tomolens.models.fusion.network import EnsembleMember
from tomolens.models.quality.network import TomoQA
from tomolens.models.reliability import OutOfDistributionDetector
from tomolens.models.settings import QUALITY_FEATURE_COUNT
from tomolens.models.storage import CISTM_PREFIX, OOD_DETECTOR_PREFIX, QUALITY_PREFIX, get_member_prefix

PRETRAINED_BACKBONE, STORED_BACKBONE = "test_resnet", "test_convnext"


class FakeHub(HTTPServer):
    """`sent_byte_count` is the number of bytes of the weights that it sends before disconnecting.

    `commits` maps each commit hash to its weights, oldest first. With `main_only`, it behaves like a mirror
    that serves neither other revisions nor the history.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        torch.manual_seed(0)
        self.weights = save(timm.create_model(PRETRAINED_BACKBONE, zero_init_last=False).state_dict())
        self.commits = {"0" * 40: self.weights}
        self.content_length = self.sent_byte_count = len(self.weights)
        self.main_only = False
        self.requested_paths = []

    def push_commit(self, weights):
        self.commits[f"{len(self.commits):040}"] = weights
        self.content_length = self.sent_byte_count = len(weights)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_weights_headers()

    def do_GET(self):
        if "/commits/" in self.path and not self.server.main_only:
            fields = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
            self.send_response(200)
            self.end_headers()
            commits = [{"id": commit, **fields} for commit in reversed(self.server.commits)]
            self.wfile.write(json.dumps(commits).encode())
        else:
            self.wfile.write(self._send_weights_headers())

    def _send_weights_headers(self):
        """Returns the response body."""
        hub, revision = self.server, self.path.split("/")[-2]
        is_served = revision == "main" or (revision in hub.commits and not hub.main_only)
        if not (self.path.endswith(".safetensors") and is_served):
            self.send_error(404)
            return b""
        hub.requested_paths.append(self.path)
        head = next(reversed(hub.commits))
        commit = head if revision == "main" else revision
        weights = hub.commits[commit]
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(weights).hexdigest())
        self.send_header("Content-Length", str(hub.content_length if commit == head else len(weights)))
        self.end_headers()
        return weights[: hub.sent_byte_count] if commit == head else weights

    def log_message(self, *_):
        pass


def _configure_client(monkeypatch, port, cache):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # The client reads these from the environment when it is imported.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", constants.DEFAULT_DOWNLOAD_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, ",".join(filter(None, ("127.0.0.1", os.environ.get(name)))))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@contextmanager
def serve_fake_hub(monkeypatch, cache):
    with FakeHub() as hub:
        _configure_client(monkeypatch, hub.server_port, cache)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def simulate_unreachable_hub(monkeypatch, cache):
    """Point the client at a port that is bound but does not accept connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        _configure_client(monkeypatch, bound_socket.getsockname()[1], cache)
        yield


def build_small_model():
    """Return the card and arrays of an untrained model with every component. It needs the hub."""
    device, rng, content = select_device("cpu"), np.random.default_rng(0), read_card().model_dump()
    pretrained = Backbone.from_pretrained(PRETRAINED_BACKBONE, device)
    content["detector"] = None
    content["crop"] |= {"size_px": 32}
    content["quality"] |= {"backbone": PRETRAINED_BACKBONE, "patches": 2, "patch_px": 32}
    content["fusion"] |= {"backbones": (PRETRAINED_BACKBONE, STORED_BACKBONE)}
    content["cistm"] |= {"canvas": (8, 8), "max_rounds": 1}
    content["calibration"] |= {"fusion_weight": 0.5}
    checksums = {"quality_checksum": pretrained.checksum, "member_checksums": (pretrained.checksum, None)}
    card = ModelCard.model_validate(content | checksums | {"name": "Small", "random_start": True})

    adapted = Backbone.from_pretrained(PRETRAINED_BACKBONE, device)
    adapted.merge_adapters(LoraAdapters(adapted.network, 2, 0.7).to_arrays())
    networks = {
        QUALITY_PREFIX: TomoQA(pretrained, card.quality),
        get_member_prefix(PRETRAINED_BACKBONE): EnsembleMember(adapted, "concat"),
        get_member_prefix(STORED_BACKBONE): EnsembleMember(Backbone(STORED_BACKBONE, device), "concat"),
    }
    for network in networks.values():
        torch.nn.init.normal_(network.head.output.weight, std=0.01)
    cistm = CistmComponent.fit(
        rng.normal(0, 2000, (12, 1, 8, 8)), np.arange(12) % 2, np.arange(12), card.cistm
    )
    ood_detector = OutOfDistributionDetector.fit(
        rng.normal(size=(4, QUALITY_FEATURE_COUNT)), np.ones(4), ["dbt"] * 4
    )
    components = {prefix: network.to_arrays() for prefix, network in networks.items()}
    return card, components | {CISTM_PREFIX: cistm.to_arrays(), OOD_DETECTOR_PREFIX: ood_detector.arrays}
