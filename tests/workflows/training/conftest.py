import pytest

from support import cohort


@pytest.fixture(scope="session")
def cohort_rows(tmp_path_factory):
    return cohort.write_slice_cohort(tmp_path_factory.mktemp("slices"), range(64))


@pytest.fixture
def rows(cohort_rows):
    return cohort_rows[:24].copy()


@pytest.fixture
def unseen_patient_rows(cohort_rows):
    return cohort_rows[24:48].copy()


@pytest.fixture(scope="session")
def volume_rows(tmp_path_factory):
    return cohort.write_linked_volume_cohort(tmp_path_factory.mktemp("volumes"), range(16))


@pytest.fixture(scope="session")
def finished_run(cohort_rows, tmp_path_factory):
    """The directory of a run on `rows`, in two folds and with every comparison. No test may modify it."""
    output_directory = tmp_path_factory.mktemp("finished") / "first"
    changes = {"validation.without_quality": True, "validation.kstm": True, "validation.by": ["site"]}
    rows = cohort_rows[:24].assign(site=["north", "north", "south"] * 8)
    cohort.train_and_read_predictions(rows, output_directory, changes)
    return output_directory


class FakeHub:
    """A fake host of pretrained weights. It serves those of the test backbone only."""

    def __init__(self, directory):
        self.weights_path, self.requests, self.is_reachable = directory / "model.safetensors", [], True

    def find_cached_file(self, repository, filename):
        is_cached = cohort.TEST_BACKBONE in repository and self.weights_path.exists()
        return str(self.weights_path) if is_cached else None

    def download_file(self, source, *_, **__):
        self.requests.append(source)
        if not (self.is_reachable and cohort.TEST_BACKBONE in source):
            raise ConnectionError("no route")
        self.publish_weights(seed=0)
        return str(self.weights_path)

    def publish_weights(self, seed):
        import torch
        from safetensors.torch import save_file

        from tomolens.models.backends.vision_imports import timm

        torch.manual_seed(seed)
        network = timm.create_model(cohort.TEST_BACKBONE, zero_init_last=False)
        save_file(network.state_dict(), self.weights_path)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Isolates a test from the network, and from the weights that are cached on this machine."""
    hub = FakeHub(directory := tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", hub.find_cached_file)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.download_file)
    monkeypatch.setattr("torch.hub.download_url_to_file", hub.download_file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory))
    monkeypatch.setenv("TORCH_HOME", str(directory))
    return hub


@pytest.fixture(autouse=True)
def _isolate_slow_test(request, monkeypatch):
    """Installs the fake hub and disables plots. Unmarked tests train nothing, and must not import torch."""
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("hub")
        # Plotting takes longer than a tiny run. `finished_run` is created earlier, so it has its plots.
        monkeypatch.setattr("tomolens.workflows.evaluation.plots.render_plots", lambda metrics: {})
