"""Patient ID hashes stay in the run directory."""

import json
import shutil
import stat
import sys

import numpy as np
import pytest

import tomolens
from support.model_directory import MANIFEST_FILE, PHANTOM, convert_to_format_1
from tomolens.models.directory import PATIENT_HASHES_FILE, read_card, resolve_model_directory
from tomolens.models.export import export_model
from tomolens.models.storage import read_weights, save_model, save_patient_hashes, unpack_arrays

pytestmark = pytest.mark.slow

QUERIED_IDS = {"1001", "1002"}


@pytest.fixture
def run_directory(saved_models, tmp_path):
    card = read_card(saved_models)
    arrays = read_weights(saved_models / "model", card)
    components = {prefix: unpack_arrays(arrays, prefix) for prefix in {name.split("/")[0] for name in arrays}}
    card = save_model(tmp_path / "run" / "model", card.record_lineage({"1001"}, []), components)
    save_patient_hashes(tmp_path / "run", card)
    return tmp_path / "run"


def assert_shareable(directory, patient_hashes):
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    for secret in (patient_hashes.salt, *patient_hashes.hashes, "salted hash"):
        assert secret.encode() not in content
    card = read_card(directory)
    assert not card.find_training_patients(QUERIED_IDS)
    assert card.identity in card.describe_unchecked_overlap()


def test_run_directory_identifies_training_patients(run_directory):
    for path in (run_directory, run_directory / "model"):
        assert read_card(path).find_training_patients(QUERIED_IDS) == {"1001"}
        assert not read_card(path).describe_unchecked_overlap()
    if sys.platform != "win32":
        assert stat.S_IMODE((run_directory / PATIENT_HASHES_FILE).stat().st_mode) == 0o600


def test_copied_and_exported_models_have_no_hashes(run_directory, tmp_path):
    [patient_hashes] = read_card(run_directory).patients
    assert_shareable(shutil.copytree(run_directory / "model", tmp_path / "copied"), patient_hashes)
    export_model(run_directory, tmp_path / "exported")
    assert_shareable(tmp_path / "exported", patient_hashes)


def test_format_1_hashes_are_read_and_stripped_on_export(run_directory, tmp_path):
    card = read_card(run_directory)
    directory = convert_to_format_1(shutil.copytree(run_directory / "model", tmp_path / "old"), card.patients)
    assert read_card(directory).find_training_patients(QUERIED_IDS) == {"1001"}
    export_model(directory, tmp_path / "exported")
    assert_shareable(tmp_path / "exported", card.patients[0])
    assert read_card(tmp_path / "exported").identity == card.identity


def test_hashes_of_another_model_or_a_damaged_file_are_reported_as_unchecked(run_directory):
    save_model(run_directory / "other", read_card(run_directory), {"part": {"value": np.ones(1)}})
    assert read_card(run_directory / "other").describe_unchecked_overlap()
    (run_directory / PATIENT_HASHES_FILE).write_text("{")
    assert read_card(run_directory).describe_unchecked_overlap()


def test_lineage_inherits_hashes_and_names_unchecked_models(run_directory, tmp_path):
    ancestor, bundled = (
        read_card(run_directory),
        read_card(shutil.copytree(resolve_model_directory(), tmp_path / "copied")),
    )
    card = ancestor.record_lineage({"1002"}, [ancestor, bundled])
    assert card.find_training_patients(QUERIED_IDS) == QUERIED_IDS
    assert card.unchecked_models == (bundled.identity,)
    assert bundled.identity in card.describe_unchecked_overlap()


def test_bundled_hashes_are_outside_the_model_directory(tmp_path):
    assert json.loads((resolve_model_directory() / MANIFEST_FILE).read_bytes())["patients"] == []
    assert read_card().find_training_patients({"P_00001", "1001"}) == {"P_00001"}
    assert not read_card().describe_unchecked_overlap()
    copied_directory = shutil.copytree(resolve_model_directory(), tmp_path / "copied")
    assert_shareable(copied_directory, read_card().patients[0])
    card = read_card(copied_directory)
    assert all(name in card.describe_unchecked_overlap() for name in ("BCS-DBT", "CBIS-DDSM"))
    assert "Overlap" in card.to_markdown()


def test_score_of_a_duke_volume_names_the_collection(saved_models):
    model, stack = tomolens.load_model(saved_models / "exported"), tomolens.Stack.from_array(PHANTOM.volume)
    for is_duke in (True, False):
        notes = model.classify(stack.with_info(duke=is_duke), PHANTOM.spiculated).notes
        assert any("BCS-DBT" in note for note in notes) == is_duke
