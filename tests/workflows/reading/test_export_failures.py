"""Every export reports one error and loses nothing on a full disk, a read-only directory or an image."""

import errno
import os
import shutil
import signal
from contextlib import contextmanager

import nibabel
import nrrd
import numpy as np
import pytest

from support.dicom_files import build_tomosynthesis, generate_noise, write_dicom
from support.tables import write_noise_image
from tomolens import Lesion, TomoLensError, read_stack
from tomolens.core.errors import format_error
from tomolens.core.finding import Finding
from tomolens.io.dicom.presentation import write_presentation_states
from tomolens.io.dicom.sr import write_sr
from tomolens.workflows.inference.distortion_preview import write_distorted_slice
from tomolens.workflows.reading.case_report import write_case_report
from tomolens.workflows.reading.outline_editing import export_mask
from tomolens.workflows.reading.table_export import export_table

BOX = Lesion(1, 3, 5, 8, 11)
EXPORTS = {
    "table.csv": export_table,
    "report.html": lambda annotations, path: write_case_report(annotations, path, model_lines=[]),
    "report.dcm": lambda annotations, path: write_sr(path, annotations),
    "states": lambda annotations, path: write_presentation_states(path.parent, annotations),
    "mask.nii.gz": lambda annotations, path: export_mask(annotations[0][0], [BOX], path),
    "mask.nrrd": lambda annotations, path: export_mask(annotations[0][0], [BOX], path),
    "distorted.png": lambda annotations, path: write_distorted_slice(annotations[0][0], 0, "blur", 3, path),
}


@pytest.fixture
def annotations(tmp_path):
    return [
        (read_stack(write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "image")), Finding(BOX))
    ]


@contextmanager
def simulate_full_disk(directory):
    """Make the operating system reject any write beyond the first 40 bytes of a file."""
    resource = pytest.importorskip("resource")
    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def make_read_only(directory):
    if not hasattr(os, "geteuid") or os.geteuid() == 0:
        pytest.skip("directory permissions do not apply to root or on Windows")
    directory.chmod(0o500)
    try:
        yield
    finally:
        directory.chmod(0o700)


def snapshot_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("inject_failure", "error_code"), [(simulate_full_disk, errno.EFBIG), (make_read_only, errno.EACCES)]
)
@pytest.mark.parametrize("name", EXPORTS)
def test_failed_export_reports_the_cause_and_keeps_the_previous_file(
    tmp_path, annotations, name, inject_failure, error_code
):
    directory = tmp_path / "out"
    for _ in range(2):
        EXPORTS[name](annotations, directory / name)
    before = snapshot_directory(directory)
    with pytest.raises(OSError) as raised, inject_failure(directory):  # noqa: PT011
        EXPORTS[name](annotations, directory / name)
    assert snapshot_directory(directory) == before
    assert os.strerror(error_code) in format_error(raised.value)
    assert str(directory / next(iter(before))) in format_error(raised.value)


@pytest.mark.parametrize("name", [name for name in EXPORTS if name != "states"])
def test_export_never_replaces_a_user_image(tmp_path, annotations, name):
    directory = tmp_path / "images"
    write_noise_image(directory / "a.png")
    nibabel.save(nibabel.Nifti1Image(generate_noise(), np.eye(4)), directory / "a.nii.gz")
    nrrd.write(str(directory / "a.nrrd"), generate_noise())
    shutil.copy(tmp_path / "image", directory / "a.dcm")
    before = snapshot_directory(directory)
    for image in before:
        with pytest.raises(TomoLensError):
            EXPORTS[name](annotations, directory / image)
    assert snapshot_directory(directory) == before
