"""Classification of the image kinds that a scanner exports, and the refusal to score some of them."""

import numpy as np
import pytest
from pydicom import uid

from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    get_shared_groups,
    write_dicom,
    write_series,
)
from tomolens import read_stack
from tomolens.core.errors import ImageError
from tomolens.core.stack_info import RefusalCode
from tomolens.io.dicom.header import create_dataset
from tomolens.io.dicom.write import write_volume
from tomolens.io.read import allowing_for_processing, find_stacks, is_breast_study

FRAME = generate_noise()[0]
GENERATED = ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]


def test_hologic_private_capture_is_rejected(tmp_path):
    dataset = build_mammogram(FRAME, SOPClassUID=uid.SecondaryCaptureImageStorage)
    private_item = create_dataset()
    private_item.private_block(0x7E01, "HOLOGIC, Inc.", create=True).add_new(0x12, "OB", bytes(1000))
    dataset.private_block(0x7E01, "HOLOGIC, Inc.", create=True).add_new(0x10, "SQ", [private_item])
    path = write_dicom(dataset, tmp_path / "capture.dcm")
    with pytest.raises(ImageError, match=r"capture\.dcm.*Hologic"):
        read_stack(path)
    result = find_stacks([tmp_path])
    assert not result.stacks
    assert "Hologic" in result.problems[0]
    assert is_breast_study(path)  # otherwise another reader would display its single frame


def test_projections_open_but_are_not_scored(tmp_path):
    write_dicom(
        build_tomosynthesis(
            generate_noise(), SOPClassUID=uid.BreastProjectionXRayImageStorageForPresentation
        ),
        tmp_path / "a",
    )
    angles = [
        build_mammogram(frame, ImageType=["ORIGINAL", "PRIMARY", "TOMO_PROJ"], InstanceNumber=number)
        for number, frame in enumerate(generate_noise())
    ]
    write_series(angles, tmp_path)
    stacks = find_stacks([tmp_path]).stacks
    assert len(stacks) == 2
    for stack in stacks:
        np.testing.assert_array_equal(list(stack), generate_noise())
        assert (stack.info.kind_description, stack.spacing_mm[0]) == ("raw projections", None)
        assert stack.info.refusal_code is RefusalCode.PROJECTIONS


@pytest.mark.parametrize(
    ("dataset", "expected_description"),
    [
        (build_mammogram(FRAME), "2-D mammogram"),
        (build_mammogram(FRAME, ImageType=GENERATED), "synthetic 2-D mammogram"),
        (build_mammogram(FRAME, SeriesDescription="L CC C-View"), "synthetic 2-D mammogram"),
        (build_tomosynthesis(FRAME[None], ImageType=GENERATED), "synthetic 2-D mammogram"),
    ],
)
def test_mammogram_is_a_single_slice_stack(tmp_path, dataset, expected_description):
    stack = read_stack(write_dicom(dataset, tmp_path / "a"))
    assert (len(stack), stack.info.kind_description, stack.info.image_type) == (
        1,
        expected_description,
        "mammogram",
    )
    assert not stack.info.refusal_message
    assert not stack.info.synthetic


@pytest.mark.parametrize(
    ("attributes", "kind"),
    [
        ({"ImageType": ["DERIVED", "PRIMARY", "POST_CONTRAST", "SUBTRACTION"]}, "contrast-enhanced"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "POST_CONTRAST", "", "HIGH_ENERGY"]}, "contrast-enhanced"),
        ({"ViewCodeSequence": [create_dataset(CodeValue="127457009")]}, "specimen"),
    ],
)
def test_contrast_and_specimen_images_are_labelled_and_refused(tmp_path, attributes, kind):
    dataset = build_mammogram(FRAME, PresentationIntentType="FOR PROCESSING", **attributes)
    stack = allowing_for_processing(read_stack(write_dicom(dataset, tmp_path / "a")))
    assert kind in stack.info.title
    assert stack.info.refusal_code is RefusalCode[kind.upper().replace("-", "_")]


def test_full_view_is_preferred_to_biopsy_view(tmp_path):
    write_dicom(build_mammogram(FRAME, ImageType=["DERIVED", "PRIMARY", "STEREO_MINUS"]), tmp_path / "a")
    low_energy_path = write_dicom(
        build_mammogram(FRAME, ImageType=["DERIVED", "PRIMARY", "", "", "LOW_ENERGY"]), tmp_path / "b"
    )
    assert (read_stack(tmp_path).info.path, read_stack(low_energy_path).info.refusal_message) == (
        low_energy_path,
        "",
    )


def test_slabs_are_detected_by_thickness_or_image_type(tmp_path):
    thick = build_tomosynthesis(generate_noise())
    get_shared_groups(thick).PixelMeasuresSequence[0].SliceThickness = 10
    typed = build_tomosynthesis(
        generate_noise(), ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "MAXIMUM"]
    )
    for name, dataset in [("thick", thick), ("typed", typed)]:
        assert (
            read_stack(write_dicom(dataset, tmp_path / name)).info.kind_description == "tomosynthesis slabs"
        )


@pytest.mark.parametrize(
    "attributes",
    [
        {"PresentationIntentType": "FOR PROCESSING"},
        {"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing},
    ],
)
def test_for_presentation_is_preferred_to_for_processing(tmp_path, attributes):
    info = read_stack(write_dicom(build_mammogram(FRAME, **attributes), tmp_path / "a")).info
    assert info.title == "LCC, 2-D mammogram, for processing"
    assert info.refusal_code is RefusalCode.FOR_PROCESSING
    presentation_path = write_dicom(build_mammogram(FRAME), tmp_path / "b")
    assert read_stack(tmp_path).info.path == presentation_path


@pytest.mark.parametrize(
    ("sop_class", "modality", "body_part"),
    [
        (uid.CTImageStorage, "CT", "HEAD"),
        (uid.CTImageStorage, "CT", "BREAST"),
        (uid.MRImageStorage, "MR", "BREAST"),
    ],
)
def test_non_breast_dicom_opens_but_is_refused(tmp_path, sop_class, modality, body_part):
    attributes = {
        "SOPClassUID": sop_class,
        "Modality": modality,
        "BodyPartExamined": body_part,
        "ViewPosition": None,
    }
    paths = write_series(build_slice_series(generate_noise(), **attributes), tmp_path)
    stack = read_stack(tmp_path)
    np.testing.assert_array_equal(list(stack), generate_noise())
    assert stack.info.refusal_code is RefusalCode.NON_BREAST
    assert modality in stack.info.refusal_message
    assert not is_breast_study(paths[0])
    assert not is_breast_study(tmp_path)


def test_written_volume_round_trips_as_synthetic(tmp_path):
    path = tmp_path / "deep" / "down" / "phantom.dcm"
    write_volume(path, generate_noise(), view="rmlo", spacing_mm=(1.5, 0.1, 1 / 3), description="Phantom")
    stack = read_stack(str(path))
    np.testing.assert_array_equal(stack.orientation.orient_array(np.array(list(stack))), generate_noise())
    assert (stack.info.view, stack.info.synthetic) == ("rmlo", True)
    assert stack.spacing_mm == pytest.approx((1.5, 0.1, 1 / 3), abs=1e-4)
    assert is_breast_study(path)
    assert is_breast_study(tmp_path)


def test_nonconformant_header_opens_without_warning(tmp_path):
    dataset = build_mammogram(
        FRAME, SpecificCharacterSet="ISO_IR 100", PixelSpacing=["0.25", "0.25"], InstanceNumber=77
    )
    path = write_dicom(dataset, tmp_path / "a")
    replacements = {
        b"ISO_IR 100": b"ISO-IR-999",
        b"1.2.3.1": b"1.02.x1",
        b"0.25\\0.25": b"0,25\\0,25",
        b"\x0077": b"\x00x7",
    }
    for valid_bytes, invalid_bytes in replacements.items():
        assert valid_bytes in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(valid_bytes, invalid_bytes, 1))
    stack = read_stack(path)
    np.testing.assert_array_equal(stack[0], FRAME)
    assert stack.spacing_mm == (None, None, None)
