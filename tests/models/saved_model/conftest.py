import shutil

import pytest

from support.hub import build_small_model, serve_fake_hub
from tomolens.models.export import export_model
from tomolens.models.storage import save_model


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """A read-only directory with `model`, as training saves it, and its export `exported`."""
    root = tmp_path_factory.mktemp("saved")
    with pytest.MonkeyPatch.context() as patch, serve_fake_hub(patch, root / "cache"):
        save_model(root / "model", *build_small_model())
        export_model(root / "model", root / "exported")
    return root


@pytest.fixture(autouse=True)
def hub(saved_models, tmp_path, monkeypatch):
    with serve_fake_hub(monkeypatch, tmp_path / "empty cache") as hub:
        yield hub


@pytest.fixture
def model_directory(saved_models, tmp_path):
    return shutil.copytree(saved_models / "exported", tmp_path / "model")
