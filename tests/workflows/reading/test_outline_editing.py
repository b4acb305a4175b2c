from dataclasses import replace
from types import SimpleNamespace

import nibabel
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens import Lesion, Stack, read_stack
from tomolens.core.errors import ImageError, LesionError, NoTissueError
from tomolens.imaging.phantom import generate_phantom
from tomolens.io.read import with_spacing
from tomolens.workflows.reading.outline_editing import (
    build_label_mask,
    edit_outline,
    export_mask,
    extract_mask_lesions,
    import_mask,
    outline_box,
    propose_lesion,
)
from tomolens.workflows.rows import place_rows

SMALL_STACK = Stack.from_array(np.zeros((4, 20, 30), np.uint8))


def create_breast_stack(mass, contrast=60):
    """Noisy tissue with air on its right, brighter where `mass` is."""
    volume = np.random.default_rng(0).normal(100, 8, mass.shape) + contrast * mass
    volume[..., -30:] = 0
    return Stack.from_array(volume.astype(np.uint8))


def create_disc_mask(row, column, radius):
    rows, columns = np.ogrid[:300, :300]
    return np.hypot(rows + 0.5 - row, columns + 0.5 - column) < radius


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@given(st.integers(6, 40), st.integers(0, 200), st.floats(-0.4, 0.4), st.floats(-0.4, 0.4))
@pytest.mark.slow
def test_click_anywhere_in_a_mass_outlines_it_including_at_the_chest_wall(
    radius, column, row_offset, column_offset
):
    mass = create_disc_mask(140, column + radius // 2, radius)[None]
    stack = create_breast_stack(mass)
    lesion = propose_lesion(
        stack, 0, 140 + row_offset * radius, column + radius // 2 + column_offset * radius
    )
    assert compute_dice(build_label_mask(stack, [lesion]) > 0, mass) > 0.85
    assert lesion == lesion.clip_to_shape(stack.shape)


def test_click_keeps_detector_box_only_if_it_contains_the_point():
    mass = create_disc_mask(140, 120, 30)[None]
    stack, box = create_breast_stack(mass), Lesion(0, 80, 100, 80, 80)

    def propose_with(detected_box):
        detector = SimpleNamespace(propose_box=lambda *_: detected_box)
        return propose_lesion(stack, 0, 145, 110, detector=detector)

    lesion = propose_with(box)
    assert replace(lesion, outline=None) == box
    assert compute_dice(build_label_mask(stack, [lesion]) > 0, mass) > 0.9
    assert propose_with(replace(box, x=150)) == propose_with(None) == propose_lesion(stack, 0, 145, 110)


@pytest.mark.slow
def test_outline_tracks_a_mass_across_slices_and_ends_with_it():
    mass = np.zeros((11, 300, 300), bool)
    for index in range(3, 8):
        mass[index] = create_disc_mask(140 + index, 120, 20 - abs(index - 5))
    mass[8:] = create_disc_mask(140, 160, 15)  # another mass, on the next slices
    stack, expected_mask = create_breast_stack(mass), mass & (np.arange(11) < 8)[:, None, None]
    box = Lesion(5, 92, 117, 56, 56, "mass")
    outlined_box = outline_box(stack, box)
    assert replace(outlined_box, outline=None) == box
    for lesion in (propose_lesion(stack, 5, 150, 115), outlined_box):
        assert (lesion.outline.first_slice, len(lesion.outline.mask)) == (3, 5)
        assert compute_dice(build_label_mask(stack, [lesion]) > 0, expected_mask) > 0.9
    assert len(propose_lesion(stack, 5, 150, 115, max_slice_offset=0).outline.mask) == 1


def test_both_phantom_masses_are_outlined():
    phantom = generate_phantom((5, 256, 200))
    for mass in (phantom.smooth, phantom.spiculated):
        centre = mass.corners.mean(axis=0)
        lesion = propose_lesion(Stack.from_array(phantom.volume), mass.slice, *centre + 2)
        assert lesion.outline is not None
        assert np.abs(lesion.corners.mean(axis=0) - centre).max() < 3


def test_uniform_tissue_has_no_outline_and_air_is_rejected():
    stack = create_breast_stack(np.zeros((1, 300, 300)))
    assert propose_lesion(stack, 0, 100, 50) == Lesion(0, 38, 88, 24, 24)
    assert outline_box(stack, Lesion(0, 40, 40, 50, 50)).outline is None
    assert outline_box(stack, Lesion(0, 280, 40, 15, 15)).outline is None
    with pytest.raises(NoTissueError):
        propose_lesion(stack, 0, 100, 290)
    with pytest.raises(LesionError):
        propose_lesion(stack, 0, -1, 50)


@pytest.mark.slow
def test_outlines_of_real_masses_mostly_lie_within_the_radiologists_boxes(shared_data):
    rows = [
        row for row in place_rows(shared_data / "dbt-slices/lesions.csv") if row.cells["subtype"] == "mass"
    ]
    inside = []
    for row in rows[::6]:
        box = row.finding.lesion
        lesion = propose_lesion(row.stack, 0, *box.corners.mean(axis=0))
        proposed_mask, box_mask = (
            build_label_mask(row.stack, [lesion]) > 0,
            build_label_mask(row.stack, [box]) > 0,
        )
        inside.append(
            lesion.outline is not None and (proposed_mask & box_mask).sum() > 0.8 * proposed_mask.sum()
        )
    assert np.mean(inside) >= 0.6


def test_polygon_edits_update_the_outline_and_the_box():
    def create_square(top, left, side):
        return Lesion(0, left, top, side, side).corners

    drawn = edit_outline(SMALL_STACK, Lesion(1, 0, 0, 20, 20, "mass"), 1, create_square(4, 6, 5), add=True)
    assert replace(drawn, outline=None) == Lesion(1, 6, 4, 5, 5, "mass")
    with_margin = replace(drawn, x=4, width=9)
    grown = edit_outline(SMALL_STACK, with_margin, 1, create_square(4, 11, 5), add=True)
    assert (grown.x, grown.width, grown.outline.mask.sum()) == (4, 14, 50)
    deeper = edit_outline(SMALL_STACK, grown, 3, create_square(-2, -2, 4), add=True)
    assert deeper.outline.mask.sum(axis=(1, 2)).tolist() == [50, 0, 4]
    assert edit_outline(SMALL_STACK, deeper, 1, create_square(0, 0, 30), add=False).slice == 3
    with pytest.raises(LesionError):
        edit_outline(SMALL_STACK, grown, 1, create_square(0, 0, 30), add=False)


def create_two_lesion_mask():
    mask = np.zeros(SMALL_STACK.shape, np.uint8)
    mask[0, 2:4, 3:5], mask[1, 1:6, 2:9], mask[3, 10:20, 25:30] = 1, 1, 2
    return mask


def test_labels_and_components_of_a_single_label_become_lesions():
    lesions = extract_mask_lesions(SMALL_STACK, create_two_lesion_mask())
    assert [replace(lesion, outline=None) for lesion in lesions] == [
        Lesion(1, 2, 1, 7, 5),
        Lesion(3, 25, 10, 5, 10),
    ]
    assert extract_mask_lesions(SMALL_STACK, create_two_lesion_mask() > 0) == lesions
    assert extract_mask_lesions(SMALL_STACK, 255.0 * (create_two_lesion_mask() > 0)) == lesions
    assert (build_label_mask(SMALL_STACK, lesions) == create_two_lesion_mask()).all()
    nested = build_label_mask(SMALL_STACK, [Lesion(0, 2, 2, 2, 2), Lesion(0, 0, 0, 9, 9)])
    assert np.bincount(nested.ravel())[1:].tolist() == [4, 77]


@pytest.mark.parametrize(
    ("mask", "expected_text"),
    [
        (np.ones((4, 30, 20)), "4 x 30 x 20.*4 x 20 x 30"),
        (np.zeros(SMALL_STACK.shape), "empty"),
        (np.full(SMALL_STACK.shape, 0.5), r"0\.5"),
        (np.arange(2400).reshape(SMALL_STACK.shape), "255"),
    ],
)
def test_invalid_mask_is_rejected(mask, expected_text):
    with pytest.raises(LesionError, match=expected_text):
        extract_mask_lesions(SMALL_STACK, mask)


@pytest.mark.parametrize("name", ["mask.nii", "mask.nii.gz", "mask.nrrd"])
def test_mask_file_round_trips_with_volume_axis_order(tmp_path, name):
    stack, lesions = (
        with_spacing(SMALL_STACK, (1.5, 0.1, 0.2)),
        extract_mask_lesions(SMALL_STACK, create_two_lesion_mask()),
    )
    export_mask(stack, lesions, path := tmp_path / name)
    assert import_mask(stack, path) == lesions
    file_mask = nrrd.read(str(path))[0] if name.endswith("nrrd") else np.asarray(nibabel.load(path).dataobj)
    assert (file_mask == create_two_lesion_mask().T).all()
    assert read_stack(path).spacing_mm == pytest.approx((1.5, 0.1, 0.2))
    with pytest.raises(LesionError, match=r"4 x 20 x 30.*1 x 20 x 30"):
        import_mask(Stack.from_array(np.zeros((20, 30))), path)


def test_exported_mask_has_the_affine_of_its_volume_and_never_replaces_it(tmp_path):
    affine = np.array([[0, 0.1, 0, 5], [0.1, 0, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(create_two_lesion_mask().T, affine), tmp_path / "volume.nii")
    stack = read_stack(tmp_path / "volume.nii")
    export_mask(stack, [Lesion(0, 1, 2, 3, 4)], tmp_path / "mask.nii.gz")
    assert nibabel.load(tmp_path / "mask.nii.gz").affine == pytest.approx(affine)
    with pytest.raises(ImageError, match=r"volume\.nii"):
        export_mask(stack, [], tmp_path / "volume.nii")
