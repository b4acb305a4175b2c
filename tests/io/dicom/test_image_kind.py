"""The precedence of header evidence over a given image_type, and vendors' encodings of kind and view."""

import io
from contextlib import closing

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from support.dicom_files import (
    build_mammogram,
    build_tomosynthesis,
    generate_noise,
    write_dicom,
    write_series,
)
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.core.stack_info import ImageKind, RefusalCode
from tomolens.io.dicom.header import create_dataset
from tomolens.io.read import find_stacks, is_breast_study, with_image_type
from tomolens.workflows.reading.autosave import Autosave
from tomolens.workflows.reading.image_description import describe_images
from tomolens.workflows.reading.worklist import scan_worklist
from tomolens.workflows.rows import place_rows, write_rows

FRAME = generate_noise()[0]
DEIDENTIFIED = {
    "SOPClassUID": uid.DigitalXRayImageStorageForPresentation,
    **dict.fromkeys(["Modality", "ImageType", "ViewPosition"]),
}
FUJIFILM_VOLUME = {"VolumetricProperties": "VOLUME", "TomoClass": "TOMOSYNTHESIS"}
NO_VIEW = {"ViewPosition": None, "ImageLaterality": None}


def read_info(directory, image_type=None, **attributes):
    return read_stack(
        write_dicom(build_mammogram(FRAME, **attributes), directory / "a"), image_type=image_type
    ).info


def create_slices(volume, **attributes):
    return [
        build_mammogram(frame, **{"InstanceNumber": index + 1} | attributes)
        for index, frame in enumerate(volume)
    ]


@pytest.mark.parametrize(
    ("dataset", "given_type", "expected_type"),
    [
        (build_tomosynthesis(generate_noise()), "mammogram", "dbt"),
        (build_mammogram(FRAME, ImageType=["DERIVED", "PRIMARY", "TOMO"]), "mammogram", "dbt"),
        (build_mammogram(FRAME), "dbt", "mammogram"),
        (build_mammogram(FRAME, SeriesDescription="L CC C-View"), "dbt", "mammogram"),
        (build_mammogram(FRAME, Modality="MR", SOPClassUID=uid.MRImageStorage), "dbt", None),
    ],
)
def test_header_takes_precedence_and_conflict_is_reported(tmp_path, dataset, given_type, expected_type):
    stack = read_stack(write_dicom(dataset, tmp_path / "a"), image_type=given_type)
    assert stack.info.image_type == expected_type
    assert stack.info.notes == (stack.info.image_type_conflict,)
    assert given_type in stack.info.image_type_conflict
    assert with_image_type(stack, given_type).info.notes == stack.info.notes
    if expected_type:
        assert with_image_type(stack, expected_type).info.notes == ()


@pytest.mark.parametrize(("cell", "option"), [("mammogram", None), ("", "mammogram")])
def test_conflict_is_written_to_the_output_table(tmp_path, cell, option):
    write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a.dcm")
    (tmp_path / "t.csv").write_text(f"file,slice,x,y,width,height,image_type\na.dcm,1,2,2,8,8,{cell}\n")
    (row,) = place_rows(tmp_path / "t.csv", image_type=option)
    write_rows([row], output := io.StringIO())
    assert row.stack.info.image_type == "dbt"
    assert "mammogram" in row.stack.info.image_type_conflict
    assert row.stack.info.image_type_conflict in output.getvalue()


def test_volume_file_is_never_a_mammogram(tmp_path):
    nibabel.save(nibabel.Nifti1Image(generate_noise().T, np.eye(4)), tmp_path / "a.nii")
    info = read_stack(tmp_path / "a.nii", image_type="mammogram").info
    assert (info.image_type, len(info.notes)) == ("dbt", 1)


@pytest.mark.parametrize("image_type", ["dbt", "mammogram"])
@pytest.mark.parametrize(
    "attributes",
    [
        DEIDENTIFIED,
        DEIDENTIFIED | {"Modality": "OT", "BodyPartExamined": "UNKNOWN"},
        DEIDENTIFIED | {"Modality": "CR", "SOPClassUID": uid.ComputedRadiographyImageStorage},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        FUJIFILM_VOLUME,
    ],
)
def test_given_type_fills_missing_evidence(tmp_path, attributes, image_type):
    info = read_info(tmp_path, image_type, **attributes)
    assert (info.image_type, info.side, info.refusal_code, info.notes) == (image_type, "l", None, ())


def test_given_type_of_raster_image_can_be_changed(tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "a.png")
    info = with_image_type(read_stack(tmp_path / "a.png", image_type="dbt"), "mammogram").info
    assert (info.image_type, info.kind_description, info.notes) == ("mammogram", "image", ())


def test_deidentified_header_has_unknown_type_and_known_side(tmp_path):
    path = write_dicom(build_mammogram(FRAME, **DEIDENTIFIED), tmp_path / "a")
    (description,) = describe_images(path)
    assert (description["side"], description["image_type"], description["refusal"]) == ("l", None, None)
    assert not is_breast_study(path)
    assert is_breast_study(
        write_dicom(build_mammogram(FRAME, PartialView="NO", **DEIDENTIFIED), tmp_path / "b")
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"BodyPartExamined": "CHEST"},
        {"ViewPosition": "PA"},
        {"StudyDescription": "XR Chest 2 views"},
        {"AnatomicRegionSequence": [create_dataset(CodeValue="72696002")]},
        {"Modality": "US", "BodyPartExamined": "BREAST"},
        {"Modality": "CT", "BodyPartExamined": "BREAST", "SeriesDescription": "100 CC contrast"},
        {"SOPClassUID": uid.MRImageStorage},
    ],
)
def test_evidence_of_other_anatomy_refuses_despite_given_type(tmp_path, attributes):
    assert (
        read_info(tmp_path, "mammogram", **DEIDENTIFIED | attributes).refusal_code is RefusalCode.NON_BREAST
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["DERIVED", "PRIMARY", "", "RECOMBINED"]},
        {"ImageType": ["DERIVED", "PRIMARY", "POST_CONTRAST", "SUBTRACTION"]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "", "HIGH_ENERGY"]},
        {"SeriesDescription": "L CC DES"},
        {"SeriesDescription": "INSIGHT_CEM L-CC"},
    ],
)
def test_contrast_image_is_refused_and_low_energy_image_is_displayed(tmp_path, attributes):
    low_energy = build_mammogram(FRAME, ImageType=["ORIGINAL", "PRIMARY", "", "LOW_ENERGY"])
    low_energy_path = write_dicom(low_energy, tmp_path / "b")
    info = read_info(tmp_path, "mammogram", AcquisitionDateTime="20000101120001", **attributes)
    assert info.refusal_code is RefusalCode.CONTRAST_ENHANCED
    (displayed,) = scan_worklist([tmp_path]).cases[0].select_stacks_to_hang()
    assert (displayed.info.path, displayed.info.refusal_code) == (low_energy_path, None)


@pytest.mark.parametrize(
    ("attributes", "expected_kind"),
    [
        ({"SeriesDescription": "L CC S-View"}, ImageKind.SYNTHETIC_2D),
        ({"SeriesDescription": "V_Preview_LCC"}, ImageKind.SYNTHETIC_2D),
        ({"SeriesDescription": "L CC Intelligent 2D"}, ImageKind.SYNTHETIC_2D),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMO", "LEFT", "INSIGHT_2D"]}, ImageKind.SYNTHETIC_2D),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMO", "LEFT", "INSIGHT_3D"]}, ImageKind.PROJECTIONS),
        ({"SeriesDescription": "L CC Tomosynthesis Projection"}, ImageKind.PROJECTIONS),
        ({"SeriesDescription": "ROUTINE3D_PROJ_LCC"}, ImageKind.PROJECTIONS),
        ({"ImageType": ["DERIVED", "PRIMARY", "VOLUME"], "SeriesDescription": "SLABS"}, ImageKind.SLABS),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMO"], "SeriesDescription": "3DQuorum"}, ImageKind.SLABS),
        (FUJIFILM_VOLUME, ImageKind.UNKNOWN),
        ({"TomoClass": "TOMOSYNTHESIS"}, ImageKind.MAMMOGRAM),
        ({"SeriesDescription": "L CC view"}, ImageKind.MAMMOGRAM),
        ({"SeriesDescription": "Mammographie des seins"}, ImageKind.MAMMOGRAM),
    ],
)
def test_vendor_image_kinds(tmp_path, attributes, expected_kind):
    info = read_info(tmp_path, **attributes)
    assert info.kind is expected_kind
    assert bool(info.refusal_code) == (expected_kind is ImageKind.PROJECTIONS)


@pytest.mark.parametrize(
    "attributes",
    [
        FUJIFILM_VOLUME,
        {"AcquisitionDeviceProcessingDescription": "TOMO L MAMMOGRAPHY,CC"},
        {"SeriesDescription": "ROUTINE3D_VOL_LCC"},
        {"NumberOfTomosynthesisSourceImages": 15},
    ],
)
def test_slices_without_positions_form_one_stack(tmp_path, attributes):
    paths = write_series(create_slices(generate_noise(), **attributes), tmp_path)
    for stack in (read_stack(tmp_path), read_stack(paths[2], image_type="mammogram")):
        np.testing.assert_array_equal(list(stack), generate_noise())
        assert (stack.info.kind, stack.info.image_type) == (ImageKind.SLICES, "dbt")
    assert read_stack(tmp_path).info.notes == ()
    paths[1].unlink()
    assert len(read_stack(tmp_path).info.notes) == 1


def test_repeated_exposure_of_combined_acquisition_is_not_a_volume(tmp_path):
    write_series(create_slices(generate_noise()[:2], TomoClass="TOMOSYNTHESIS"), tmp_path)
    assert [stack.info.kind for stack in find_stacks([tmp_path]).stacks] == [ImageKind.MAMMOGRAM] * 2


@pytest.mark.parametrize("is_concatenation", [False, True])
def test_two_acquisitions_in_one_series_are_not_interleaved(tmp_path, is_concatenation):
    for seed in range(2):
        datasets = create_slices(generate_noise(seed=seed), **FUJIFILM_VOLUME)
        for index, dataset in enumerate(datasets):
            if is_concatenation:
                dataset.ConcatenationUID, dataset.InConcatenationNumber = f"1.2.{seed}", index + 1
                dataset.InstanceNumber = 1
            else:
                dataset.AcquisitionTime = f"10{seed}000"
        write_series(datasets, tmp_path, prefix=f"{seed}-")
    stacks = find_stacks([tmp_path]).stacks
    np.testing.assert_array_equal(
        [list(stack) for stack in stacks], [generate_noise(seed=0), generate_noise(seed=1)]
    )


@pytest.mark.parametrize(
    ("attributes", "expected_view"),
    [
        *(({"ViewPosition": label}, "lcc") for label in ("LCC", "LEFT CC", "L_CC")),
        *(({"ViewPosition": view.upper()}, view) for view in ("rmlo", "lmlo", "lml", "llm", "rxccl", "llmo")),
        ({"AcquisitionDeviceProcessingDescription": "R MAMMOGRAPHY,MLO"}, "rmlo"),
        ({"SeriesDescription": "ROUTINE3D_VOL_RMLO"}, "rmlo"),
        ({"ProtocolName": "R ML Combo"}, "rml"),
        (
            {"Laterality": "R", "ViewCodeSequence": [create_dataset(CodeMeaning="medio-lateral oblique")]},
            "rmlo",
        ),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "RIGHT"], "ViewPosition": "CC"}, "rcc"),
        ({"BodyPartExamined": "LEFT BREAST", "PatientOrientation": "MLO"}, "lmlo"),
        ({"ImageLaterality": "L", "ViewPosition": "CC", "SeriesDescription": "R MLO"}, "lcc"),
        ({"ImageLaterality": "L", "SeriesDescription": "CC and MLO"}, None),
        ({"ImageLaterality": "L", "SeriesDescription": "ISO 100 ML"}, None),
        ({"SeriesDescription": "RCC LCC"}, None),
    ],
)
def test_nonstandard_view_encodings(tmp_path, attributes, expected_view):
    info = read_info(tmp_path, **NO_VIEW | attributes)
    assert (info.view, info.modifiers) == (expected_view, ())


@pytest.mark.parametrize(
    ("attributes", "expected_modifier"),
    [
        ({"PaddleDescription": "10CM SPOT"}, "spot compression"),
        ({"PaddleDescription": "7.5cm_SPT"}, "spot compression"),
        ({"ViewPosition": "CC SPOT"}, "spot compression"),
        ({"SeriesDescription": "L SCC"}, "spot compression"),
        ({"ViewModifierCodeSequence": [create_dataset(CodeValue="R-102D7")]}, "spot compression"),
        ({"ViewPosition": "LMCC"}, "magnification"),
        ({"PaddleDescription": "15CM MAG"}, "magnification"),
        ({"EstimatedRadiographicMagnificationFactor": 1.8}, "magnification"),
        ({"DistanceSourceToDetector": 660, "DistanceSourceToPatient": 440}, "magnification"),
        ({"ViewPosition": "CCID"}, "implant displaced"),
    ],
)
def test_modified_view_does_not_replace_full_view(tmp_path, attributes, expected_modifier):
    full_view = build_mammogram(
        FRAME, EstimatedRadiographicMagnificationFactor=1.07, SeriesDescription="IMAGE"
    )
    full_view_path = write_dicom(full_view, tmp_path / "b")
    info = read_info(tmp_path, AcquisitionDateTime="20000101120001", **attributes)
    assert (info.view, info.modifiers) == ("lcc", (expected_modifier,))
    assert [stack.info.path for stack in scan_worklist([tmp_path]).cases[0].select_stacks_to_hang()] == [
        full_view_path
    ]


def test_saved_type_fills_missing_evidence_after_reopening(tmp_path):
    path = write_dicom(build_mammogram(FRAME, SOPClassUID=uid.SecondaryCaptureImageStorage), tmp_path / "a")
    for given_type in ("dbt", None):
        store, errors = FindingStore(), []
        with closing(Autosave(store, errors.append)) as autosave:
            stack = autosave.attach(read_stack(path, image_type=given_type))
            store.add(stack.fingerprint, Finding(Lesion(0, 1, 2, 3, 4)))
        assert (stack.info.image_type, errors) == ("dbt", [])
