import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tomolens

# Isolate the tests, and the processes that they start, from the developer's napari settings.
os.environ["NAPARI_CONFIG"] = ""

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # otherwise the collection after each window traverses every imported library


@pytest.fixture(scope="session", autouse=True)
def _session_data_directory(tmp_path_factory):
    os.environ["TOMOLENS_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """An empty `TOMOLENS_HOME`, which isolates the test from the developer's saved annotations."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TOMOLENS_HOME", str(home))
    return home


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("TOMOLENS_TEST_DATA"):
        pytest.skip("TOMOLENS_TEST_DATA is not set to the directory of real data")
    return Path(os.environ["TOMOLENS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def model():
    model = tomolens.load_model()
    gc.freeze()
    return model
