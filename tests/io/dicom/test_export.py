"""DICOM reports and presentation states, verified with `read_sr`, highdicom and external validators."""

import itertools
import shutil
import subprocess
from dataclasses import replace

import highdicom
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import dcmread, uid

from support.dicom_files import (
    build_duke_dataset,
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    update_attributes,
    write_dicom,
    write_series,
)
from tomolens import Lesion, Score, Stack, TomoLensError, read_stack
from tomolens.core.errors import ImageError, LesionError, TableError
from tomolens.core.finding import Finding
from tomolens.core.lesion import Outline
from tomolens.io.dicom.header import create_dataset
from tomolens.io.dicom.presentation import write_presentation_states
from tomolens.io.dicom.sr import is_sr, read_sr, write_sr
from tomolens.io.dicom.write import write_volume

pytestmark = pytest.mark.slow

BOX = Lesion(0, 3, 5, 8, 11)
COMPLETE_FINDING = Finding(
    Lesion(
        2, 3.123456789, 5.5, 8.25, 11, "spiculated mass", Outline(1, 6, 4, generate_noise((3, 5, 6)) > 400)
    ),
    label="malignant",
    birads="4B",
    note='  Ünal\'s "<b>左</b>" \\ =1+1\nsecond line',
    link="L1",
    detector_score=0.1 + 0.2,
    score=Score(0.8, "malignant", {"fusion": 0.7, "quality": 0.9}, {"a": 0.7}, "model 1234", ("A caveat.",)),
)


def create_stack(kind, directory):
    if kind == "series":
        return read_stack(write_series(build_slice_series(generate_noise()), directory / "series")[0])
    if kind == "duke":
        volume = generate_noise()
        volume[..., -1] = 0
        return read_stack(
            write_dicom(build_duke_dataset(volume), directory / "duke", uid.JPEG2000Lossless), "rcc"
        )
    if kind == "frames in the mammogram class":
        dataset = build_mammogram(generate_noise()[0], NumberOfFrames=4, PixelData=generate_noise().tobytes())
        return read_stack(write_dicom(dataset, directory / "frames"))
    return read_stack(write_dicom(build_tomosynthesis(generate_noise()), directory / "volume"))


@pytest.fixture(params=["volume", "series", "duke", "frames in the mammogram class"])
def stack(request, tmp_path):
    return create_stack(request.param, tmp_path)


def run_tool(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed (Debian: dicom3tools and dcmtk)")
    process = subprocess.run([tool, *arguments], capture_output=True, text=True, errors="replace")
    return process.returncode, (process.stdout + process.stderr).splitlines()


def list_validation_errors(path):
    status, lines = run_tool("dciodvfy", path)
    return [line for line in lines if line.startswith("Error")] + [status] * bool(status)


def read_referenced_frame(reference, stack):
    """Return the frame that `reference` identifies, using only pydicom."""
    for dataset in map(dcmread, stack.info.files or [stack.info.path]):
        if dataset.SOPInstanceUID == reference.ReferencedSOPInstanceUID:
            frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
            assert ("ReferencedFrameNumber" in reference) == (len(frames) > 1)
            return frames[reference.get("ReferencedFrameNumber", 1) - 1]


def test_report_round_trips_findings(stack, tmp_path):
    findings = [COMPLETE_FINDING, Finding(BOX), Finding(replace(BOX, slice=3), label="benign", link="L1")]
    stack_findings = [(stack, finding) for finding in [*findings, Finding(BOX, candidate=True)]]
    assert write_sr(tmp_path / "sr.dcm", stack_findings) == 3
    assert is_sr(tmp_path / "sr.dcm")
    assert not is_sr(stack.info.path)
    imported = read_sr(tmp_path / "sr.dcm", [read_stack(stack.info.path)])
    assert [replace(entry, id="") for _, entry in imported] == [
        replace(entry, id="", score=None) for entry in findings
    ]
    assert {(entry.info.view, entry.orientation) for entry, _ in imported} == {
        (stack.info.view, stack.orientation)
    }


@pytest.mark.parametrize(
    "text", ["a\tb \x00\x1b$B\x85 ", " ", "مرحبا\r\n\\", '{"121106": "x"}', "\ud800🙂\n"]
)
def test_any_note_is_valid_text_and_round_trips(tmp_path, text):
    stack = create_stack("volume", tmp_path)
    write_sr(tmp_path / "sr.dcm", [(stack, Finding(replace(BOX, subtype=text), note=text, link=text))])
    ((_, imported),) = read_sr(tmp_path / "sr.dcm", [stack])
    assert (imported.note, imported.link, imported.lesion.subtype) == (text, text, text)
    written = [
        entry.value for entry in dcmread(tmp_path / "sr.dcm").iterall() if entry.keyword == "TextValue"
    ]
    assert all(line.isprintable() for value in written for line in value.split("\r\n"))


def test_report_references_frame_and_stored_coordinates(stack, tmp_path):
    write_sr(tmp_path / "sr.dcm", [(stack, Finding(replace(BOX, slice=1)))])
    report = highdicom.sr.srread(tmp_path / "sr.dcm")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert (report.PatientID, report.StudyInstanceUID) == ("ID-0042", stack.info.study_uid)
    (group,) = report.content.get_planar_roi_measurement_groups()
    assert group.roi.value.tolist() == [[3, 5], [11, 5], [11, 16], [3, 16], [3, 5]]
    np.testing.assert_array_equal(
        read_referenced_frame(group.roi.ContentSequence[0].ReferencedSOPSequence[0], stack), stack[1]
    )
    millimetres = [entry.value for entry in group.get_measurements() if entry.unit.value == "mm"]
    assert millimetres == ([2, 2.75] if stack.spacing_mm[1] else [])


def test_state_references_frame_and_stored_coordinates(stack, tmp_path):
    (path,) = write_presentation_states(tmp_path / "out", [(stack, Finding(replace(BOX, slice=1)))])
    (annotation,) = dcmread(path).GraphicAnnotationSequence
    (box,) = annotation.GraphicObjectSequence
    assert (box.GraphicAnnotationUnits, box.GraphicData) == ("PIXEL", [3, 5, 11, 5, 11, 16, 3, 16, 3, 5])
    np.testing.assert_array_equal(
        read_referenced_frame(annotation.ReferencedImageSequence[0], stack), stack[1]
    )


def test_any_box_round_trips_exactly(tmp_path):
    stack = create_stack("duke", tmp_path)
    boxes = st.builds(Lesion, st.integers(0, 3), *[st.floats(0, 9)] * 2, *[st.floats(1e-3, 10)] * 2)

    @settings(max_examples=10)
    @given(st.lists(boxes, min_size=1, max_size=3))
    def check_round_trip(lesions):
        write_sr(tmp_path / "sr.dcm", [(stack, Finding(lesion)) for lesion in lesions])
        assert [finding.lesion for _, finding in read_sr(tmp_path / "sr.dcm", [stack])] == lesions

    check_round_trip()


def test_box_keeps_its_frame_when_series_loses_a_file(tmp_path):
    stack = create_stack("series", tmp_path)
    write_sr(tmp_path / "sr.dcm", [(stack, COMPLETE_FINDING)])
    stack.info.files[0].unlink()
    ((remaining_stack, finding),) = read_sr(tmp_path / "sr.dcm", [read_stack(tmp_path / "series")])
    np.testing.assert_array_equal(remaining_stack[finding.lesion.slice], generate_noise()[2])
    assert finding.lesion.outline is None


def test_report_is_not_imported_onto_another_image(tmp_path):
    stack = create_stack("volume", tmp_path)
    write_sr(tmp_path / "sr.dcm", [(stack, COMPLETE_FINDING)])
    other = build_tomosynthesis(generate_noise(seed=1))
    with pytest.raises(TableError, match=r"sr\.dcm"):
        read_sr(tmp_path / "sr.dcm", [read_stack(write_dicom(other, tmp_path / "other"))])
    update_attributes(other, SOPInstanceUID=dcmread(stack.info.path).SOPInstanceUID)
    with pytest.raises(TableError, match=r"sr\.dcm.*UID"):
        read_sr(tmp_path / "sr.dcm", [stack, read_stack(write_dicom(other, tmp_path / "same uid"))])


def test_truncated_report_is_rejected(tmp_path):
    stack = create_stack("volume", tmp_path)
    write_sr(tmp_path / "sr.dcm", [(stack, COMPLETE_FINDING), (stack, COMPLETE_FINDING)])
    data = (tmp_path / "sr.dcm").read_bytes()
    for length in range(100, len(data), 397):
        (tmp_path / "cut.dcm").write_bytes(data[:length])
        with pytest.raises(TomoLensError, match=r"cut\.dcm"):
            read_sr(tmp_path / "cut.dcm", [stack])


def test_character_set_and_nonconformant_header_are_exported(tmp_path):
    dataset = build_mammogram(
        generate_noise()[0], SpecificCharacterSet="ISO_IR 100", PatientName="Müller", PatientSex="U"
    )
    path = write_dicom(dataset, tmp_path / "a")
    path.write_bytes(path.read_bytes().replace(b"20000101", b"01/01/00"))
    stack_findings = [(read_stack(path), Finding(BOX, note="左"))]
    write_sr(tmp_path / "sr.dcm", stack_findings)
    for path in (tmp_path / "sr.dcm", *write_presentation_states(tmp_path, stack_findings)):
        assert dcmread(path).PatientName == "Müller"


@pytest.mark.parametrize("export", [write_sr, write_presentation_states])
def test_unreferenceable_findings_are_rejected_without_output(tmp_path, export):
    stack, output_path = create_stack("volume", tmp_path), tmp_path / "out"
    shared_uid_stack = read_stack(
        write_series(build_slice_series(generate_noise(), SOPInstanceUID="1.2"), tmp_path / "series")[0]
    )
    for second, error, pattern in [
        ((Stack.from_array(generate_noise()), Finding(BOX)), ImageError, "DICOM"),
        ((shared_uid_stack, Finding(BOX)), ImageError, "SOP Instance UID"),
        ((stack, Finding(replace(BOX, x=500))), LesionError, "Lesion 2"),
    ]:
        with pytest.raises(error, match=pattern):
            export(output_path, [(stack, Finding(BOX)), second])
    with pytest.raises(LesionError):
        export(output_path, [(stack, Finding(BOX, candidate=True))])
    assert not output_path.exists()


def test_report_rejects_several_patients(tmp_path):
    other = read_stack(
        write_dicom(build_tomosynthesis(generate_noise(seed=1), PatientID="other"), tmp_path / "other")
    )
    with pytest.raises(LesionError):
        write_sr(
            tmp_path / "sr.dcm",
            [(create_stack("volume", tmp_path), COMPLETE_FINDING), (other, COMPLETE_FINDING)],
        )


@pytest.mark.parametrize("kind", ["volume", "series", "duke"])
def test_external_validators_accept_exports(tmp_path, kind):
    stack = create_stack(kind, tmp_path)
    stack_findings = [(stack, COMPLETE_FINDING), (stack, Finding(replace(BOX, x=-2)))]
    write_sr(tmp_path / "sr.dcm", stack_findings)
    (state,) = write_presentation_states(tmp_path, stack_findings)
    assert list_validation_errors(tmp_path / "sr.dcm") == list_validation_errors(state) == []
    assert run_tool("dsrdump", tmp_path / "sr.dcm")[0] == 0
    assert "Test passed" in " ".join(run_tool("dcmpschk", state)[1])


def test_external_validators_accept_exports_of_real_header(tmp_path, shared_data):
    stack_findings = [(read_stack(shared_data / "dicom" / "DBT-P00853_jpeg2k_3d.dcm"), COMPLETE_FINDING)]
    write_sr(tmp_path / "sr.dcm", stack_findings)
    assert (
        list_validation_errors(tmp_path / "sr.dcm")
        == list_validation_errors(*write_presentation_states(tmp_path, stack_findings))
        == []
    )


def test_validator_accepts_written_volume_and_rejects_invalid_one(tmp_path):
    write_volume(
        tmp_path / "a.dcm", generate_noise(), view="rmlo", spacing_mm=(1, 0.1, 0.1), description="Phantom"
    )
    assert list_validation_errors(tmp_path / "a.dcm") == []
    assert list_validation_errors(
        write_dicom(build_tomosynthesis(generate_noise(), Modality=None), tmp_path / "b.dcm")
    )


def build_voi_table():
    table = create_dataset()
    table.add_new("LUTDescriptor", "US", [1024, 0, 16])
    table.add_new("LUTData", "OW", (np.linspace(0, 1, 1024) ** 2 * 65535).astype("<u2").tobytes())
    return [table]


@pytest.mark.parametrize(
    "attributes",
    [
        *(
            {"PatientOrientation": list(letters[::step])}
            for *letters, step in itertools.product("AP", "LR", [1, -1])
        ),
        {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE", "WindowCenter": 300},
        {"RescaleSlope": 2, "RescaleIntercept": -300},
        {"WindowCenter": None, "WindowWidth": None},
        {"VOILUTSequence": build_voi_table()},
    ],
)
def test_dcmtk_rendering_matches_display(tmp_path, attributes):
    stack = read_stack(
        write_dicom(build_mammogram(generate_noise()[0], InstanceNumber=1, **attributes), tmp_path / "a.dcm")
    )
    (state,) = write_presentation_states(tmp_path, [(stack, Finding(BOX))])
    assert list_validation_errors(state) == []
    status, lines = run_tool("dcmp2pgm", "--pstate", state, stack.info.path, tmp_path / "shown.pgm")
    assert status == 0, lines
    with Image.open(tmp_path / "shown.pgm") as rendered:
        np.testing.assert_allclose(np.asarray(rendered) / 255, stack.display(0), atol=0.01)


def test_state_has_per_slice_windows(tmp_path):
    dataset = build_tomosynthesis(generate_noise())
    dataset.PerFrameFunctionalGroupsSequence[2].FrameVOILUTSequence = [
        create_dataset(WindowCenter=700, WindowWidth=90)
    ]
    (state,) = write_presentation_states(
        tmp_path, [(read_stack(write_dicom(dataset, tmp_path / "a")), COMPLETE_FINDING)]
    )
    windows = dcmread(state).SoftcopyVOILUTSequence
    frames = {entry.WindowCenter: entry.ReferencedImageSequence[0].ReferencedFrameNumber for entry in windows}
    assert frames == {512: [1, 2, 4], 700: 3}
