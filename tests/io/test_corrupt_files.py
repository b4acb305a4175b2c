"""Files that are truncated, corrupt, moved or replaced."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from pydicom import dcmread, uid

from support.dicom_files import (
    ENCODERS,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    update_attributes,
    write_dicom,
    write_series,
)
from support.file_mutations import FILE_TYPES, iter_mutation_results
from tomolens import read_stack
from tomolens.core.errors import ImageError
from tomolens.io.files import FileSnapshot, translate_read_errors
from tomolens.io.read import find_stacks

SYNTAXES = [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, *ENCODERS]
parametrize_syntax = pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)


@parametrize_syntax
@pytest.mark.parametrize("offset_table", [True, False])
def test_truncated_file_loses_only_its_last_frames(tmp_path, syntax, offset_table):
    path = write_dicom(
        build_tomosynthesis(generate_noise()), tmp_path / "cut.dcm", syntax, has_bot=offset_table
    )
    path.write_bytes(path.read_bytes()[:-1250])
    stack = read_stack(path)
    np.testing.assert_array_equal([stack[0], stack[1]], generate_noise()[:2])
    for index in (2, 3):
        with pytest.raises(ImageError, match=rf"Frame {index + 1} of 4 in cut\.dcm"):
            stack[index]


@pytest.mark.parametrize("layout", [{}, {"has_bot": False}, {"has_bot": False, "fragments_per_frame": 2}])
def test_corrupt_frame_preserves_other_indices(tmp_path, layout):
    path = write_dicom(
        build_tomosynthesis(generate_noise()), tmp_path / "bad.dcm", uid.JPEG2000Lossless, **layout
    )
    start = bytes(ENCODERS[uid.JPEG2000Lossless](generate_noise()[1]))[:300]
    path.write_bytes(path.read_bytes().replace(start, bytes(300)))
    stack = read_stack(path)
    with pytest.raises(ImageError, match=r"Frame 2 of 4 in bad\.dcm"):
        stack[1]
    np.testing.assert_array_equal([stack[0], stack[2], stack[3]], generate_noise()[[0, 2, 3]])


def test_truncation_to_one_fragment_per_frame_preserves_indices(tmp_path):
    layout = {"has_bot": False, "fragments_per_frame": 2}
    path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a", uid.JPEG2000Lossless, **layout)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(ENCODERS[uid.JPEG2000Lossless](generate_noise()[2])[:300]) - 8])
    stack = read_stack(path)
    np.testing.assert_array_equal([stack[0], stack[1]], generate_noise()[:2])
    with pytest.raises(ImageError, match="3 of 4"):
        stack[2]


def test_slice_with_truncated_header_is_reported(tmp_path):
    paths = write_series(build_slice_series(generate_noise()), tmp_path)
    paths[0].write_bytes(paths[0].read_bytes()[:400])
    for stack in (read_stack(tmp_path), read_stack(paths[1])):
        np.testing.assert_array_equal(list(stack), generate_noise()[1:])
        assert stack.info.notes[0].startswith(paths[0].name)


def test_truncated_slice_keeps_its_index(tmp_path):
    paths = write_series(build_slice_series(generate_noise()), tmp_path)
    paths[1].write_bytes(paths[1].read_bytes()[:-100])
    stack = read_stack(tmp_path)
    with pytest.raises(ImageError, match=paths[1].name):
        stack[1]
    np.testing.assert_array_equal(stack[2], generate_noise()[2])


def test_invalid_file_does_not_block_its_directory(tmp_path):
    intact_path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "whole")
    (tmp_path / "stub").write_bytes(intact_path.read_bytes()[:500])
    result = find_stacks([tmp_path])
    assert [stack.info.path for stack in result.stacks] == [intact_path]
    assert ["stub" in problem for problem in result.problems] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_TYPES)
def test_mutation_gives_a_valid_result_or_a_clean_error(tmp_path, name):
    regression_seeds = {
        "mammogram.dcm": [774, 1103],
        "duke.dcm": [1019],
        "a.nrrd": [1019],
        "tiled.tif": [84, 94, 195],
    }
    outcomes = [
        outcome
        for _, outcome in iter_mutation_results(tmp_path, name, [*range(28), *regression_seeds.get(name, [])])
    ]
    messages = [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert messages
    assert all(message.isprintable() and "Doe" not in message for message in messages)


def test_wrong_frame_size_is_rejected(tmp_path):
    for attributes in ({"Columns": 19}, {"Rows": 25}):
        with pytest.raises(ImageError, match="Rows and Columns"):
            read_stack(write_dicom(build_tomosynthesis(generate_noise(), **attributes), tmp_path / "a"))


def test_trailing_padding_is_not_a_frame(tmp_path):
    dataset = build_tomosynthesis(generate_noise(), NumberOfFrames=5, DataSetTrailingPadding=bytes(2000))
    stack = read_stack(write_dicom(dataset, tmp_path / "a"))
    assert ["4 of 5" in note for note in stack.info.notes] == [True]
    with pytest.raises(ImageError, match="Frame 5 of 5"):
        stack[4]


def test_write_during_read_is_detected(tmp_path):
    file = FileSnapshot.from_path(write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a"))
    with pytest.raises(ImageError, match="changed"), translate_read_errors(file.path), file.open():
        file.path.write_bytes(b"another")


def test_file_is_not_held_open_and_deletion_is_reported(tmp_path):
    path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "gone.dcm", uid.JPEG2000Lossless)
    stack = read_stack(path)
    first = stack.display(0)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    path.unlink()
    with pytest.raises(ImageError, match=r"Frame 2 of 4 in gone\.dcm"):
        stack[1]
    np.testing.assert_array_equal(stack.display(0), first)


def test_replaced_file_is_detected(tmp_path):
    path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a")
    stack = read_stack(path)
    stack[0]
    write_dicom(build_tomosynthesis(generate_noise(seed=1)), tmp_path / "b").replace(path)
    for access in (lambda: stack[1], lambda: stack.fingerprint):
        with pytest.raises(ImageError, match="changed"):
            access()
    np.testing.assert_array_equal(read_stack(path)[1], generate_noise(seed=1)[1])


@parametrize_syntax
def test_frames_can_be_read_concurrently(tmp_path, syntax):
    stack = read_stack(write_dicom(build_tomosynthesis(generate_noise((12, 24, 20))), tmp_path / "a", syntax))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(stack.__getitem__, range(12))), generate_noise((12, 24, 20))
        )


def test_fingerprint_depends_on_uid_and_pixels_only(tmp_path):
    volume = generate_noise((4, 400, 400))
    dataset = build_tomosynthesis(volume)
    fingerprint = read_stack(write_dicom(dataset, tmp_path / "a")).fingerprint
    assert read_stack(shutil.move(tmp_path / "a", tmp_path / "moved")).fingerprint == fingerprint
    assert (
        read_stack(
            write_dicom(update_attributes(dataset, PatientName="Wed^Jane"), tmp_path / "b")
        ).fingerprint
        == fingerprint
    )
    duplicate = update_attributes(dcmread(tmp_path / "b"), SOPInstanceUID="1.2.3")
    assert read_stack(write_dicom(duplicate, tmp_path / "c")).fingerprint != fingerprint
    volume[2, 123, 321] ^= 1
    assert (
        read_stack(
            write_dicom(update_attributes(dataset, PixelData=volume.tobytes()), tmp_path / "d")
        ).fingerprint
        != fingerprint
    )


def test_compressed_fingerprint_covers_one_frame_and_all_lengths(tmp_path):
    def compute_fingerprint(volume, **attributes):
        dataset = build_tomosynthesis(volume, SOPInstanceUID="1.2.3", **attributes)
        return read_stack(write_dicom(dataset, tmp_path / "a", uid.JPEG2000Lossless)).fingerprint

    volumes = [generate_noise() for _ in range(5)]
    volumes[1][2, 0, 0] ^= 1
    for volume, index in zip(volumes[2:], (0, 1, 3), strict=True):
        volume[index, 5:15, 5:15] = 700
    assert len(set(map(compute_fingerprint, volumes))) == 5
    assert compute_fingerprint(volumes[0], PatientName="Wed^Jane Mary") == compute_fingerprint(volumes[0])


def test_fingerprint_is_stable_across_releases(tmp_path):
    dataset = build_tomosynthesis(np.arange(24, dtype=np.uint16).reshape(2, 3, 4), SOPInstanceUID="1.2.3")
    assert read_stack(write_dicom(dataset, tmp_path / "a")).fingerprint == "6f579ae019d349707f981fda05cfe8f6"
