"""An export of presentation states leaves no state of deleted lesions, and removes nothing else."""

import pytest
from pydicom import dcmread

from support.dicom_files import build_tomosynthesis, generate_noise, update_attributes, write_dicom
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.io.dicom.presentation import write_presentation_states
from tomolens.io.read import with_view

FINDING = Finding(Lesion(0, 3, 5, 8, 11))


@pytest.fixture
def stacks(tmp_path):
    return [
        read_stack(write_dicom(build_tomosynthesis(generate_noise(), view), tmp_path / view))
        for view in ("lcc", "rcc")
    ]


def test_state_of_image_without_lesions_is_removed(tmp_path, stacks):
    output_directory = tmp_path / "states"
    assert len(write_presentation_states(output_directory, [(stack, FINDING) for stack in stacks])) == 2
    written = write_presentation_states(output_directory, [(stacks[0], FINDING)])
    assert list(output_directory.iterdir()) == written
    assert write_presentation_states(output_directory, [], stacks=stacks) == []
    assert list(output_directory.iterdir()) == []


def test_only_specified_images_are_covered(tmp_path, stacks):
    output_directory = tmp_path / "states"
    kept = write_presentation_states(output_directory, [(stacks[0], FINDING)], stacks=[])
    write_presentation_states(output_directory, [(stacks[1], FINDING)], stacks=[])
    renamed = write_presentation_states(
        output_directory, [(with_view(stacks[1], "rmlo"), FINDING)], stacks=[]
    )
    assert set(output_directory.iterdir()) == {*kept, *renamed}


def test_files_of_other_studies_and_programs_are_kept(tmp_path, stacks):
    output_directory = tmp_path / "states"
    other = read_stack(
        write_dicom(build_tomosynthesis(generate_noise(seed=1), StudyInstanceUID="1.2.9"), tmp_path / "other")
    )
    write_presentation_states(output_directory, [(other, FINDING)])
    (foreign,) = write_presentation_states(output_directory, [(stacks[1], FINDING)])
    update_attributes(dcmread(foreign), Manufacturer="Workstation").save_as(foreign)
    write_dicom(
        build_tomosynthesis(generate_noise(), Manufacturer="TomoLens"),
        output_directory / "presentation-image.dcm",
    )
    (output_directory / "presentation-damaged.dcm").write_bytes(b"damaged")
    existing = set(output_directory.iterdir())
    written = write_presentation_states(output_directory, [(stacks[0], FINDING)])
    assert set(output_directory.iterdir()) == {*existing, *written}
    assert len(existing) == 4
