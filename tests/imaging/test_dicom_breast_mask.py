"""The breast mask of a DICOM image excludes air and burned-in markers."""

import numpy as np
import pytest

from support.dicom_files import build_mammogram, write_dicom
from tomolens import Lesion, read_stack
from tomolens.core.errors import NoTissueError
from tomolens.imaging.phantom import generate_phantom
from tomolens.imaging.slice_image import SliceImage


@pytest.mark.parametrize(("air_mean", "air_std"), [(0, 0), (120, 0), (60, 25), (200, 15), (200, 40)])
@pytest.mark.parametrize("shape", [(256, 200), (768, 600)])
@pytest.mark.parametrize("inverted", [False, True])
def test_mask_excludes_noisy_air_and_burned_in_marker(tmp_path, air_mean, air_std, shape, inverted):
    clean = generate_phantom((1, *shape)).volume[0]
    frame = np.where(clean > 0, clean, np.random.default_rng(0).normal(air_mean, air_std, shape).clip(0))
    rows, columns = shape
    marker = np.s_[rows // 40 : rows // 10, columns * 7 // 10 : columns * 9 // 10]
    frame[marker] = 1023
    dataset = build_mammogram(
        (1023 - frame if inverted else frame).astype(np.uint16),
        WindowWidth=1024,
        PhotometricInterpretation="MONOCHROME1" if inverted else "MONOCHROME2",
    )
    slice_image = SliceImage.from_stack(read_stack(write_dicom(dataset, tmp_path / "a")), 0)
    mask = slice_image.compute_breast_mask()
    assert not mask[marker].any()
    assert (mask & (clean > 0)).sum() / (mask | (clean > 0)).sum() > 0.96
    with pytest.raises(NoTissueError):
        slice_image.require_tissue(Lesion(0, 0.85 * columns, 0.85 * rows, 20, 20))
