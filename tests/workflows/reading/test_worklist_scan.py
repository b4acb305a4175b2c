"""Cases from a directory, their default images, and the output of `info`."""

import json
import shutil
import subprocess
import sys

import pytest

from support.dicom_files import (
    build_duke_dataset,
    build_mammogram,
    build_tomosynthesis,
    generate_noise,
    get_shared_groups,
    write_dicom,
)
from tomolens import Stack, read_stack
from tomolens.core.errors import ImageError
from tomolens.io.dicom.header import create_dataset
from tomolens.workflows.reading.image_description import describe_images, format_descriptions
from tomolens.workflows.reading.worklist import group_into_cases, is_case_done, scan_worklist, set_case_done

VIEWS = ["rcc", "lcc", "rmlo", "lmlo"]


def test_vendor_study_is_classified_and_thin_slices_are_displayed(tmp_path):
    for view in VIEWS:
        write_dicom(
            build_tomosynthesis(generate_noise(), view, ContentTime="100000"), tmp_path / f"thin {view}"
        )
        slabs = build_tomosynthesis(generate_noise(seed=1), view)
        get_shared_groups(slabs).PixelMeasuresSequence[0].SliceThickness = 6
        write_dicom(slabs, tmp_path / f"slabs {view}")
    write_dicom(
        build_tomosynthesis(generate_noise(seed=2), "lcc", ContentTime="100500"), tmp_path / "thin lcc again"
    )
    spot = build_tomosynthesis(generate_noise(seed=3), "lcc", ContentTime="110000")
    spot.ViewCodeSequence[0].ViewModifierCodeSequence = [
        create_dataset(CodeValue="R-102D7", CodingSchemeDesignator="SRT")
    ]
    write_dicom(spot, tmp_path / "spot")
    write_dicom(
        build_mammogram(generate_noise()[0], ImageType=["DERIVED", "PRIMARY", "", "GENERATED_2D"]),
        tmp_path / "generated",
    )
    write_dicom(build_mammogram(generate_noise()[0]), tmp_path / "plain")
    write_dicom(
        build_mammogram(generate_noise()[0], PresentationIntentType="FOR PROCESSING"), tmp_path / "detector"
    )
    write_dicom(build_tomosynthesis(generate_noise(), "lxccl"), tmp_path / "extra view")

    (case,) = scan_worklist([tmp_path]).cases
    assert [stack.info.path.name for stack in case.select_stacks_to_hang()] == [
        "thin rcc",
        "thin lcc again",
        "thin rmlo",
        "thin lmlo",
    ]
    assert len(set(case.get_stack_titles())) == len(case.stacks) == 14
    assert [title for title in case.get_stack_titles() if title.startswith("LCC")] == [
        "LCC, tomosynthesis slices (2 of 2)",
        "LCC, tomosynthesis slices (1 of 2)",
        "LCC, tomosynthesis slabs",
        "LCC, 2-D mammogram",
        "LCC, synthetic 2-D mammogram",
        "LCC spot compression, tomosynthesis slices",
        "LCC, 2-D mammogram, for processing",
    ]
    assert not any(stack.is_decoded(index) for stack in case.stacks for index in range(len(stack)))


def test_four_duke_views_are_displayed_without_sides(tmp_path):
    for seed, view in enumerate([*VIEWS, "lcc"]):
        write_dicom(build_duke_dataset(generate_noise(seed=seed), view), tmp_path / str(seed))
    (case,) = scan_worklist([tmp_path]).cases
    assert [stack.info.projection for stack in case.select_stacks_to_hang()] == ["cc", "cc", "mlo", "mlo"]


def test_cases_are_sorted_by_patient_and_date(tmp_path):
    studies = [
        ("P10", "20200101", "1.1"),
        ("P2", "20210101", "1.2"),
        ("P2", "20190101", "1.3"),
        ("P3", "", "1.1"),
    ]
    for number, (patient, date, study) in enumerate(studies):
        dataset = build_mammogram(
            generate_noise()[0], PatientID=patient, StudyDate=date, StudyInstanceUID=study
        )
        write_dicom(dataset, tmp_path / str(number))
    cases = scan_worklist([tmp_path]).cases
    expected = [("P2", "2019-01-01"), ("P2", "2021-01-01"), ("P3", ""), ("P10", "2020-01-01")]
    assert [(case.patient_id, case.study_date) for case in cases] == expected
    assert cases[0].patient_name == "Doe Jane"
    assert "Doe" not in repr(cases)


def test_arrays_in_memory_are_separate_cases():
    assert (
        len(group_into_cases([Stack.from_array(generate_noise()), Stack.from_array(generate_noise())])) == 2
    )


def test_completion_survives_a_move_and_stores_no_patient_id(tmp_path, private_home):
    write_dicom(build_mammogram(generate_noise()[0]), tmp_path / "in" / "a")
    write_dicom(build_mammogram(generate_noise()[0], PatientID="other"), tmp_path / "in" / "b")
    set_case_done(scan_worklist([tmp_path / "in"]).cases[0], True)
    cases = scan_worklist([shutil.move(tmp_path / "in", tmp_path / "moved")]).cases
    assert list(map(is_case_done, cases)) == [True, False]
    assert not any("ID-0042" in str(path) for path in private_home.rglob("*"))
    set_case_done(cases[0], False)
    assert not is_case_done(cases[0])


def test_description_lists_unknown_fields_and_no_patient(tmp_path):
    path = write_dicom(build_duke_dataset(generate_noise()), tmp_path / "a.dcm")
    (description,) = describe_images(path)
    assert (description["shape"], description["collection"]) == ([4, 24, 20], "Duke BCS-DBT")
    assert description["unknown"] == ["side", "pixel spacing", "slice spacing"]
    assert describe_images(path, "rcc")[0]["unknown"] == ["pixel spacing", "slice spacing"]
    output = json.dumps(description) + format_descriptions([description])
    assert "side, pixel spacing, slice spacing" in output
    assert "Doe" not in output
    assert "ID-0042" not in output


def test_directory_description_lists_invalid_files(tmp_path):
    write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "good.dcm")
    (tmp_path / "bad.dcm").touch()
    valid, invalid = describe_images(tmp_path)
    assert valid["unknown"] == []
    assert "0.25 x 0.25 mm, from Pixel Spacing" in format_descriptions([valid, invalid])
    assert "bad.dcm" in invalid["problem"]
    with pytest.raises(ImageError, match=r"bad\.dcm"):
        describe_images(tmp_path / "bad.dcm")


def test_description_reports_truncation(tmp_path):
    path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a.dcm")
    path.write_bytes(path.read_bytes()[:-1000])
    assert describe_images(path)[0]["notes"] == list(read_stack(path).info.notes)
    assert "2 of 4" in read_stack(path).info.notes[0]


@pytest.mark.slow
def test_description_imports_no_heavy_library(tmp_path):
    path = write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a.dcm")
    script = (
        f"import sys, {describe_images.__module__} as module; "
        "module.describe_images(sys.argv[1]); print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    heavy_modules = {"torch", "scipy", "pandas", "highdicom", "nibabel", "tifffile", "natsort"}
    assert "pydicom" in process.stdout.split()
    assert not heavy_modules & set(process.stdout.split())
