"""Annotations of an image that was re-encoded, or whose series gained or lost a slice."""

import json
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    update_attributes,
    write_dicom,
)
from support.tables import make_score
from tomolens import Lesion, TomoLensError, read_stack
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.core.lesion import Outline
from tomolens.core.stack import Stack
from tomolens.imaging.slice_ids import find_slice, get_slice_id, is_slice_id
from tomolens.io.dicom.source import DicomSource
from tomolens.io.tables.outline_codec import encode_outline
from tomolens.workflows.reading.autosave import Autosave, load_saved_findings, preload_saved_findings
from tomolens.workflows.reading.worklist import group_into_cases, is_case_done, set_case_done

VOLUME = generate_noise((8, 24, 20))

MASK = np.random.default_rng(3).random((3, 5, 4)) < 0.6

LESION = Lesion(4, 2, 3, 4, 5, outline=Outline(3, 3, 2, MASK))

ENCODINGS = {
    "native": (uid.ExplicitVRLittleEndian, {}),
    "big endian": (uid.ExplicitVRBigEndian, {}),
    "deflated": (uid.DeflatedExplicitVRLittleEndian, {}),
    "rle": (uid.RLELossless, {}),
    "j2k": (uid.JPEG2000Lossless, {}),
    "j2k without offsets": (uid.JPEG2000Lossless, {"has_bot": False}),
}


class Session:
    """A finding store with autosave, as in one viewer session."""

    def __init__(self, path):
        self.store, self.errors = FindingStore(), []
        self.autosave = Autosave(self.store, self.errors.append)
        self.autosave.set_model_identity("model one")
        self.open_image(path)

    def open_image(self, path):
        self.stack = self.autosave.attach(read_stack(path))
        self.autosave.flush()

    @property
    def findings(self):
        return self.store.get_findings(self.stack.fingerprint)

    @property
    def is_done(self):
        return is_case_done(group_into_cases([self.stack])[0])

    def annotate_and_complete(self, lesion=LESION):
        self.store.add(self.stack.fingerprint, finding := Finding(lesion, note="spiculated"))
        self.store.record_result(finding.id, lesion, make_score())
        set_case_done(group_into_cases([self.stack])[0], True)
        self.autosave.flush()
        return self.store.get(finding.id)


@pytest.fixture
def open_session():
    sessions = []
    yield lambda path: sessions.append(Session(path)) or sessions[-1]
    for session in sessions:
        session.autosave.close()


def write_encoded(dataset, path, encoding):
    syntax, options = ENCODINGS[encoding]
    return write_dicom(dataset, path, syntax, **options)


def get_outlined_pixels(stack, lesion):
    """Return the stored values under the outline, which renumbering its slices must not change."""
    outline = lesion.outline
    slices, rows, columns = np.nonzero(outline.mask)
    return np.asarray(stack)[
        slices + outline.first_slice, rows + outline.top, columns + outline.left
    ].tolist()


def write_version_1(home, stack, lesion=LESION):
    """Write an annotation file and a done mark in the format of version 1."""
    box = {name: getattr(lesion, name) for name in ("slice", "x", "y", "width", "height")}
    box["outline"] = encode_outline(lesion.outline) if lesion.outline else ""
    content = {
        "version": 1,
        "image": stack.fingerprint,
        "shape": stack.shape,
        "path": str(stack.info.path),
        "traits": {"view": stack.info.view, "image_type": stack.info.image_type},
        "file_view": stack.info.view,
        "findings": {stack.fingerprint: {"place": box, "columns": {"scanner": "S"}}},
    }
    for name in ("work", "done"):
        (home / name).mkdir(parents=True, exist_ok=True)
    (home / "work" / f"{stack.fingerprint}.json").write_text(json.dumps(content))
    (home / "done" / group_into_cases([stack])[0].key).touch()


@pytest.fixture(params=["dicom", "dicom with one uid", "png"])
def write_slices(request, tmp_path):
    """A function that leaves only the given slices of `VOLUME` in a directory, and returns its path."""
    directory = tmp_path / "series"
    directory.mkdir()
    datasets = build_slice_series(VOLUME, **({"SOPInstanceUID": "1.2.3"} if "uid" in request.param else {}))
    is_png = request.param == "png"

    def write_slices(indices):
        paths = [directory / f"slice{index}.{'png' if is_png else 'dcm'}" for index in range(len(VOLUME))]
        for index, path in enumerate(paths):
            if index not in indices:
                path.unlink(missing_ok=True)
            elif is_png and not path.exists():
                path.write_bytes(imagecodecs.png_encode(VOLUME[index]))
            elif not path.exists():
                write_dicom(datasets[index], path)
        return directory if is_png else paths[min(indices)]

    return write_slices


@pytest.mark.parametrize("has_new_uid", [False, True])
@pytest.mark.parametrize("encoding", sorted(ENCODINGS.keys() - {"j2k"}))
def test_annotations_and_done_mark_survive_lossless_re_encoding(
    open_session, tmp_path, encoding, has_new_uid
):
    dataset = build_tomosynthesis(VOLUME)
    finding = open_session(path := write_encoded(dataset, tmp_path / "a.dcm", "j2k")).annotate_and_complete()
    write_encoded(
        update_attributes(dataset, SOPInstanceUID=uid.generate_uid()) if has_new_uid else dataset,
        path,
        encoding,
    )
    assert [saved for _, saved in load_saved_findings()] == [finding]
    session = open_session(path)
    assert (session.findings, session.errors, session.is_done) == ([finding], [], True)


def test_two_encodings_share_edits_and_deletions(open_session, tmp_path):
    dataset = build_tomosynthesis(VOLUME)
    paths = [write_encoded(dataset, tmp_path / name / "a.dcm", name) for name in ("j2k", "native")]
    session = open_session(paths[0])
    finding = session.annotate_and_complete()
    for path, note in zip([paths[1], paths[0], paths[1]], "abc", strict=True):
        session.open_image(path)
        assert session.findings == session.store.get_findings() == [finding]
        session.store.update(finding := replace(finding, note=note))
    session.autosave.flush()
    assert [saved for _, saved in load_saved_findings(map(read_stack, paths))] == [finding]
    first, second = session.autosave.attach_all([read_stack(path) for path in paths])
    assert (session.store.get_findings(first), session.store.get_findings(second)) == ([finding], [])
    session.store.remove(finding.id)
    session.autosave.flush()
    assert [open_session(path).findings for path in paths] == [[], []]


@pytest.mark.parametrize("changed_slices", [slice(None), 0, 1, 4])
def test_different_images_with_one_uid_share_no_annotations(open_session, tmp_path, changed_slices):
    dataset, volume = build_tomosynthesis(VOLUME), VOLUME.copy()
    finding = open_session(path := write_encoded(dataset, tmp_path / "a.dcm", "j2k")).annotate_and_complete()
    volume[changed_slices, 0, 0] += 1
    other = write_dicom(update_attributes(dataset, PixelData=volume.tobytes()), tmp_path / "b.dcm")
    session = open_session(other)
    assert (session.findings, session.errors) == ([], [])

    original = path.rename(tmp_path / "original.dcm")
    session = open_session(other.rename(path))
    assert (session.findings, len(session.errors), session.is_done) == ([], 1, False)
    assert path.name in session.errors[0]
    set_case_done(group_into_cases([session.stack])[0], True)
    assert session.is_done
    assert open_session(original).findings == [finding]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (range(1, 8), range(8)),
        (range(8), range(2, 8)),
        (range(1, 8), range(7)),
        ([0, 1, 2, 3, 5, 6, 7], range(8)),
    ],
)
def test_finding_stays_on_its_tissue_when_other_slices_change(open_session, write_slices, before, after):
    first = open_session(write_slices(before))
    first.annotate_and_complete()
    expected = first.stack[LESION.slice].tolist(), get_outlined_pixels(first.stack, LESION)
    session = open_session(write_slices(after))
    (finding,) = session.findings
    lesion = finding.lesion
    assert (session.stack[lesion.slice].tolist(), get_outlined_pixels(session.stack, lesion)) == expected
    assert (session.errors, session.is_done) == ([], True)
    assert (finding.score is not None) == (len(before) == len(after))


def test_finding_on_a_missing_slice_is_reported_and_restored_with_it(open_session, write_slices):
    first = open_session(write_slices(range(8)))
    outlined, on_missing = first.annotate_and_complete(), first.annotate_and_complete(Lesion(3, 1, 1, 2, 2))
    session = open_session(write_slices([0, 1, 2, 4, 5, 6, 7]))
    (finding,) = session.findings
    assert finding.lesion == replace(LESION, slice=3, outline=Outline(3, 3, 2, MASK[1:]))
    assert (len(session.errors), session.is_done) == (1, False)
    with pytest.raises(TomoLensError):
        load_saved_findings([session.stack])
    session.store.update(replace(finding, note="edited"))
    session.autosave.close()
    session = open_session(write_slices(range(8)))
    assert [(finding.lesion, finding.note) for finding in session.findings] == [
        (outlined.lesion, "edited"),
        (on_missing.lesion, on_missing.note),
    ]
    assert (session.errors, session.is_done) == ([], True)


@pytest.mark.parametrize("frame_count", [1, 8])
@pytest.mark.parametrize(
    ("before", "after"),
    [("native", "j2k"), ("native", "rle"), ("j2k", "j2k without offsets"), ("j2k without offsets", "j2k")],
)
def test_version_1_file_migrates_after_re_encoding(
    open_session, private_home, tmp_path, before, after, frame_count
):
    dataset = build_tomosynthesis(VOLUME) if frame_count > 1 else build_mammogram(VOLUME[0])
    lesion = LESION if frame_count > 1 else Lesion(0, 1, 2, 3, 4)
    write_version_1(
        private_home, read_stack(path := write_encoded(dataset, tmp_path / "a.dcm", before)), lesion
    )
    for encoding in (after, "big endian"):  # the second needs the slice IDs that the first opening added
        session = open_session(write_encoded(dataset, path, encoding))
        assert [(finding.lesion, finding.columns) for finding in session.findings] == [
            (lesion, {"scanner": "S"})
        ]
        assert (session.errors, session.is_done) == ([], True)


def test_version_1_file_migrates_after_a_slice_is_added(open_session, private_home, write_slices):
    write_version_1(private_home, stack := read_stack(write_slices([1, 2, 3, 4, 6, 7])))
    expected = get_outlined_pixels(stack, LESION)
    session = open_session(write_slices(range(8)))
    assert [get_outlined_pixels(session.stack, finding.lesion) for finding in session.findings] == [expected]


def test_unprovable_version_1_file_is_reported_until_its_image_is_opened(
    open_session, private_home, tmp_path
):
    dataset = build_tomosynthesis(VOLUME)
    write_version_1(private_home, read_stack(path := write_encoded(dataset, tmp_path / "a.dcm", "j2k")))
    original = path.rename(tmp_path / "original.dcm")
    assert not is_case_done(group_into_cases([read_stack(write_dicom(dataset, path))])[0])
    session = open_session(path)
    assert (session.findings, len(session.errors), session.is_done) == ([], 1, False)
    open_session(original)
    session = open_session(path)
    assert ([finding.lesion for finding in session.findings], session.errors, session.is_done) == (
        [LESION],
        [],
        True,
    )


def test_version_1_file_is_found_from_a_copy_while_the_original_exists(open_session, private_home, tmp_path):
    dataset = build_tomosynthesis(VOLUME)
    write_version_1(private_home, read_stack(write_encoded(dataset, tmp_path / "a.dcm", "j2k")))
    assert (
        open_session(write_dicom(build_tomosynthesis(VOLUME[::-1]), tmp_path / "other" / "a.dcm")).findings
        == []
    )
    session = open_session(write_dicom(dataset, tmp_path / "copy" / "b.dcm"))
    assert ([finding.lesion for finding in session.findings], session.errors) == ([LESION], [])


def test_annotations_of_single_files_merge_into_their_series(open_session, private_home, tmp_path):
    paths = [
        write_dicom(dataset, tmp_path / f"{index}.dcm")
        for index, dataset in enumerate(build_slice_series(VOLUME))
    ]
    instances = read_stack(paths[0]).source.instances
    for index in (2, 5):
        single = Stack(DicomSource([instances[index]]), instances[index].info)
        write_version_1(private_home, single, Lesion(0, index, 2, 3, 4))
    session = open_session(paths[0])
    assert [(finding.lesion.slice, finding.lesion.x) for finding in session.findings] == [(2, 2), (5, 5)]
    session.store.remove(session.findings[0].id)
    session.autosave.flush()
    assert [finding.lesion.slice for _, finding in load_saved_findings()] == [5]


def test_opening_decodes_only_a_sample_and_only_after_re_encoding(open_session, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tomolens.io.annotations.slice_mapping._SAMPLE_PIXELS", 1
    )  # as for a full-size volume
    dataset = build_tomosynthesis(generate_noise((30, 24, 20)))
    open_session(path := write_encoded(dataset, tmp_path / "a.dcm", "j2k")).annotate_and_complete()
    unrelated = write_dicom(build_tomosynthesis(generate_noise((30, 24, 20), seed=1)), tmp_path / "b.dcm")
    decoded_counts = []
    for image_path in (path, unrelated, write_dicom(dataset, tmp_path / "copy.dcm")):
        preload_saved_findings(stack := read_stack(image_path))
        decoded_counts.append(sum(map(stack.is_decoded, range(30))))
    assert decoded_counts == [0, 0, 3 + len(MASK)]


def test_slice_id_follows_the_pixels_and_selects_among_equal_slices():
    stack = Stack.from_array(VOLUME)
    slice_ids = [get_slice_id(stack, index) for index in range(len(VOLUME))]
    assert all(map(is_slice_id, slice_ids))
    order = np.random.default_rng(0).permutation(len(VOLUME))[:-2].tolist()
    shuffled = Stack.from_array(VOLUME[order].astype(">i4"))
    expected = [order.index(index) if index in order else None for index in range(len(VOLUME))]
    assert [find_slice(shuffled, slice_id, index) for index, slice_id in enumerate(slice_ids)] == expected
    repeated = Stack.from_array(VOLUME[[0, 0, 0]])
    assert find_slice(repeated, get_slice_id(repeated, 2), 0) == 2
