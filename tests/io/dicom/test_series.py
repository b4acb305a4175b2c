"""Directories of DICOM files, and single-frame series."""

import shutil

import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file

from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    update_attributes,
    write_dicom,
    write_series,
)
from tomolens import read_stack
from tomolens.core.errors import Cancelled, ImageError
from tomolens.io.read import find_stacks, is_breast_study

CT_CLASS = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "BodyPartExamined": "BREAST"}


@pytest.mark.parametrize("attributes", [{}, CT_CLASS], ids=["MG", "CT"])
def test_slices_are_sorted_along_the_normal(tmp_path, attributes):
    paths = write_series(build_slice_series(generate_noise(), **attributes), tmp_path)
    (tmp_path / "notes.txt").write_text("stray")
    Image.new("L", (8, 8)).save(tmp_path / "thumbnail.png")
    shutil.copy(get_testdata_file("DICOMDIR", download=False), tmp_path)
    result = find_stacks([tmp_path])
    assert (len(result.stacks), result.problems) == (1, [])
    for stack in (result.stacks[0], read_stack(tmp_path), *map(read_stack, paths)):
        np.testing.assert_array_equal(list(stack), generate_noise())
        assert (stack.info.path, stack.info.files) == (paths[0], tuple(paths))
        assert (stack.info.title, stack.info.image_type) == ("LCC, tomosynthesis slices", "dbt")
        assert (stack.spacing_mm, stack.info.refusal_message) == ((1, 0.25, 0.25), "")


def test_each_series_side_and_view_is_a_separate_stack(tmp_path):
    shared_uid = {"SeriesInstanceUID": "1.2.3.9"}
    variants = [shared_uid, shared_uid | {"ImageLaterality": "R"}, shared_uid | {"ViewPosition": "MLO"}, {}]
    for seed, attributes in enumerate(variants):
        write_series(
            build_slice_series(generate_noise(seed=seed), **attributes), tmp_path, prefix=f"S{seed}-"
        )
    stacks = find_stacks([tmp_path]).stacks
    assert [stack.info.view for stack in stacks] == ["lcc", "rcc", "lmlo", "lcc"]
    for seed, stack in enumerate(stacks):
        reopened = read_stack(stack.info.path)
        np.testing.assert_array_equal(list(reopened), generate_noise(seed=seed))
        assert (reopened.info, reopened.fingerprint) == (stack.info, stack.fingerprint)


def test_view_selects_among_series(tmp_path):
    for seed, view in enumerate(["rcc", "lcc", "rmlo"]):
        write_dicom(build_tomosynthesis(generate_noise(seed=seed), view), tmp_path / f"series {seed}" / "IM1")
    write_dicom(build_mammogram(generate_noise()[0]), tmp_path / "2-D")
    with pytest.raises(ImageError, match=r" 4 .*lcc, rcc, rmlo"):
        read_stack(tmp_path)
    np.testing.assert_array_equal(list(read_stack(tmp_path, "lcc")), generate_noise(seed=1))
    with pytest.raises(ImageError, match=r" 4 .*lmlo"):
        read_stack(tmp_path, "lmlo")


def test_view_never_relabels_the_other_breast(tmp_path):
    write_dicom(build_tomosynthesis(generate_noise(), "rcc"), tmp_path / "slices")
    write_dicom(build_mammogram(generate_noise()[0], ImageLaterality="R"), tmp_path / "2-D")
    with pytest.raises(ImageError, match=" lcc"):
        read_stack(tmp_path, "lcc")


def test_duplicate_slices_are_ignored(tmp_path):
    paths = write_series(build_slice_series(generate_noise()), tmp_path)
    copy = shutil.copy(paths[1], tmp_path / "copy")
    np.testing.assert_array_equal(list(read_stack(copy)), generate_noise())


def test_repeated_acquisition_is_a_separate_stack(tmp_path):
    for seed in range(2):
        attributes = {"SeriesInstanceUID": "1.2.3.9", "AcquisitionTime": f"10{seed}000"}
        write_series(build_slice_series(generate_noise(seed=seed), **attributes), tmp_path, prefix=f"{seed}-")
    stacks = find_stacks([tmp_path]).stacks
    np.testing.assert_array_equal(
        [list(stack) for stack in stacks], [generate_noise(seed=0), generate_noise(seed=1)]
    )


def test_repeated_mammograms_are_not_slices(tmp_path):
    write_series([build_mammogram(frame) for frame in generate_noise()], tmp_path)
    assert [stack.shape[0] for stack in find_stacks([tmp_path]).stacks] == [1] * 4


def test_slices_without_positions_are_sorted_by_instance_number(tmp_path):
    datasets = build_slice_series(generate_noise(), ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS"])
    write_series([update_attributes(dataset, ImagePositionPatient=None) for dataset in datasets], tmp_path)
    stack = read_stack(tmp_path)
    np.testing.assert_array_equal(list(stack), generate_noise()[::-1])
    assert stack.spacing_mm[0] is None


def test_missing_slice_is_reported(tmp_path):
    write_series(build_slice_series(generate_noise()), tmp_path)[1].unlink()
    stack = read_stack(tmp_path)
    assert stack.spacing_mm[0] is None
    assert len(stack.info.notes) == 1


def test_duplicate_and_nested_paths_are_scanned_once(tmp_path):
    paths = write_series(build_slice_series(generate_noise()), tmp_path / "series")
    assert len(find_stacks([*paths, tmp_path, tmp_path / "series"]).stacks) == 1
    assert len(find_stacks(paths).stacks) == 1


def test_symbolic_link_cycle_is_followed_once(tmp_path):
    write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a")
    try:
        (tmp_path / "loop").symlink_to(tmp_path, target_is_directory=True)
    except OSError:
        pytest.skip("symbolic links are not permitted")
    assert len(find_stacks([tmp_path]).stacks) == 1


def test_scan_reports_progress_and_can_be_cancelled(tmp_path):
    write_series(build_slice_series(generate_noise()), tmp_path)
    steps = []
    find_stacks(
        [tmp_path], lambda stage, completed_count, total_count: steps.append((completed_count, total_count))
    )
    assert steps[-5:] == [(completed_count, 4) for completed_count in range(5)]

    def cancel_scan(stage, completed_count, total_count):
        if completed_count == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        find_stacks([tmp_path], cancel_scan)


def test_non_image_error_names_the_file(tmp_path):
    assert str(tmp_path) in find_stacks([tmp_path]).problems[0]
    (tmp_path / "empty.dcm").touch()
    (tmp_path / "notes.txt").write_text("stray")
    assert len(find_stacks([tmp_path]).problems) == 1
    for name in ("empty.dcm", "notes.txt", "missing"):
        with pytest.raises(ImageError, match=name):
            read_stack(tmp_path / name)
        assert not is_breast_study(tmp_path / name)
