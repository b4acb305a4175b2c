"""Properties of the bundled model that do not depend on its exact scores."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import tomolens
from tomolens.imaging.distortions import apply_distortion
from tomolens.imaging.patches import convert_to_uint8
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.directory import read_card, resolve_model_directory
from tomolens.workflows.inference.occlusion_map import compute_occlusion_map
from tomolens.workflows.rows import place_rows
from tomolens.workflows.training.settings import PRESETS


@pytest.fixture(scope="module")
def phantom():
    return generate_phantom((3, 800, 620))


def create_stack(volume):
    return tomolens.Stack.from_array(np.clip((volume.astype(int) - 256) // 2, 0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def real_lesions(shared_data):
    rows = place_rows(shared_data / "dbt-slices" / "lesions.csv")[::18]
    return [(row.stack, row.finding.lesion) for row in rows]


def distort_stack(stack, kind, level):
    return tomolens.Stack.from_array(
        convert_to_uint8(apply_distortion(stack.apply_window(0), kind, level)), stack.info
    )


def test_bundled_model_is_the_best_preset_trained_on_real_data_within_50_mb():
    card, best = read_card(), PRESETS["best"]
    assert (card.crop, card.quality, card.fusion, card.cistm) == (
        best.crop,
        best.quality,
        best.fusion,
        best.cistm,
    )
    assert len({name.partition("_")[0] for name in card.fusion.backbones}) >= 3
    assert card.fusion.mode != "none"
    assert not card.random_start
    assert not card.synthetic_data
    assert "non-commercial" in card.licence
    assert set(card.results) == {"dbt", "mammogram"}
    assert sum(file.stat().st_size for file in resolve_model_directory().iterdir()) < 50e6


@pytest.mark.parametrize("is_deleted", [False, True])
def test_corrupt_or_missing_detector_weights_are_rejected(tmp_path, is_deleted):
    path = shutil.copytree(resolve_model_directory(), tmp_path / "model") / "detector.safetensors"
    if is_deleted:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(tomolens.TomoLensError, match=path.name):
        tomolens.load_model(path.parent)


def test_manual_states_the_measured_auc(pytestconfig):
    for page in ("README.md", "docs/model-card.md"):
        text = (pytestconfig.rootpath / page).read_text(encoding="utf-8")
        for result in read_card().results.values():
            assert "{:.2f} ({:.2f} to {:.2f})".format(result.auc, *result.interval) in text
        for result in read_card().detector.results.values():
            [point] = (point for point in result.sensitivities if point.false_marks_per_image == 1)
            assert "{:.2f} ({:.2f} to {:.2f})".format(point.sensitivity, *point.interval) in text


@pytest.mark.network
@pytest.mark.slow
def test_spiculated_mass_scores_higher_than_smooth_mass_in_any_orientation(model, phantom):
    stack, rotated = create_stack(phantom.volume), create_stack(phantom.volume[:, ::-1, ::-1])
    smooth, spiculated = (model.classify(stack, lesion) for lesion in (phantom.smooth, phantom.spiculated))
    assert spiculated.fusion > smooth.fusion + 0.2
    box = phantom.spiculated
    box = replace(box, x=620 - box.x - box.width, y=800 - box.y - box.height)
    assert model.classify(rotated, box).malignancy == pytest.approx(spiculated.malignancy, abs=0.01)


@pytest.mark.network
@pytest.mark.slow
def test_occlusion_map_peaks_on_the_lesion(model, phantom):
    occlusion_map = compute_occlusion_map(model, create_stack(phantom.volume), phantom.spiculated)
    row, column = np.unravel_index(np.abs(occlusion_map.values).argmax(), occlusion_map.values.shape)
    x = occlusion_map.box.x + occlusion_map.box.width * column / occlusion_map.values.shape[1]
    y = occlusion_map.box.y + occlusion_map.box.height * row / occlusion_map.values.shape[0]
    assert 0 < x - phantom.spiculated.x < phantom.spiculated.width
    assert 0 < y - phantom.spiculated.y < phantom.spiculated.height


@pytest.mark.network
@pytest.mark.slow
def test_out_of_distribution_image_is_indeterminate(model):
    rows, columns = np.indices((600, 600))
    squares = (60 + 180 * ((rows // 9 + columns // 9) % 2)) * (columns < 450)
    board = tomolens.Stack.from_array(squares.astype(np.uint8))
    score = model.classify(board.with_info(image_type="mammogram"), tomolens.Lesion(0, 200, 200, 100, 100))
    assert score.verdict == "indeterminate"
    assert any("unlike" in note for note in score.notes)


@pytest.mark.network
@pytest.mark.slow
def test_quality_note_is_given_for_mammograms_only(model, phantom):
    stack = create_stack(phantom.volume)
    for image_type, has_note in (("mammogram", True), ("dbt", False)):
        notes = model.classify(stack.with_info(image_type=image_type), phantom.smooth).notes
        assert any("TomoQA" in note for note in notes) == has_note


@pytest.mark.parametrize(("kind", "level"), [("blur", 23), ("speckle", 0.2)])
@pytest.mark.network
@pytest.mark.slow
def test_strong_distortion_lowers_quality_and_adds_a_warning(model, real_lesions, kind, level):
    pairs = [
        (model.classify(stack, box), model.classify(distort_stack(stack, kind, level), box))
        for stack, box in real_lesions
    ]
    assert np.median([clean.quality - distorted.quality for clean, distorted in pairs]) >= 0.3
    for clean, distorted in pairs:
        assert not any("quality" in note for note in clean.notes)
        assert any("weakens the score" in note for note in set(distorted.notes) - set(clean.notes))
        assert distorted.verdict == "indeterminate"
