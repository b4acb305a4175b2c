"""`info`, `distort`, `--help`, and the modules that they import."""

import json
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tomolens
from support.dicom_files import write_duke_download, write_four_view_study
from tomolens.imaging.distortions import DISTORTIONS

SLOW_IMPORTS = {"torch", "timm", "napari", "qtpy", "sklearn", "pandas", "matplotlib"}


def test_info_describes_a_study_without_patient_identifiers(run_cli, tmp_path):
    write_four_view_study(tmp_path / "study")
    text, data = run_cli("info", "study"), run_cli("info", "study", "--json")

    assert (text.exit_status, data.exit_status, text.stderr) == (0, 0, "")
    stacks = {description["view"]: description for description in json.loads(data.stdout)}
    assert set(stacks) == {"lcc", "rcc", "lmlo", "rmlo"}
    assert (stacks["lcc"]["shape"], stacks["lcc"]["spacing_mm"]) == ([5, 256, 200], [1, 0.25, 0.25])
    assert "RMLO, tomosynthesis slices" in text.stdout
    assert not any(identifier in text.stdout + data.stdout for identifier in ("Doe", "Jane", "ID-0042"))


def test_info_lists_the_metadata_that_duke_files_lack(run_cli, tmp_path):
    path = write_duke_download(tmp_path).rotated.path
    (without_view,), (with_view,) = (
        json.loads(run_cli("info", path, "--json", *options).stdout) for options in [(), ("--view", "rmlo")]
    )
    assert {"side", "pixel spacing"} <= set(without_view["unknown"])
    assert (with_view["side"], with_view["spacing_mm"]) == ("r", [None] * 3)


def test_info_reports_an_unreadable_file_and_describes_the_others(run_cli, volume_path, tmp_path):
    (tmp_path / "bad.dcm").write_text("This is no image.")
    result = run_cli("info", tmp_path, "--json")
    assert "bad.dcm" in result.error_message
    assert [description["file"] for description in json.loads(result.stdout)] == [str(volume_path)]


def test_distort_saves_the_slice_in_display_orientation(run_cli, tmp_path):
    rotated = write_duke_download(tmp_path / "download").rotated
    options = ("--view", "rmlo", "--slice", 1, "--kind", "blur", "--level", 15)
    assert run_cli("distort", rotated.path, *options, "--out", "blurred.png").exit_status == 0

    upright = np.clip((rotated.phantom.volume[1] - 256.0) / 511, 0, 1)
    with Image.open(tmp_path / "blurred.png") as saved:
        assert np.abs(np.asarray(saved) - 255 * ndimage.uniform_filter(upright, 15)).max() < 0.51


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--kind", "smudge", "--level", 3), "smudge"),
        (("--kind", "blur", "--level", 1e9), "blur"),
        (("--kind", "gamma", "--level", "nan"), "gamma"),
        (("--kind", "blur", "--level", 3, "--slice", -1), "-1"),
    ],
)
def test_distort_rejects_invalid_options(run_cli, volume_path, tmp_path, options, expected_text):
    assert expected_text in run_cli("distort", volume_path, *options, "--out", "output.png").error_message
    assert not (tmp_path / "output.png").exists()


def test_help_lists_every_distortion(run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli("distort", "--help")
    help_text = capsys.readouterr().out.replace("-\n", "-").replace(" ", "")
    assert all(kind in help_text for kind in DISTORTIONS)


@pytest.mark.slow
def test_version_option_prints_the_installed_version():
    output = subprocess.check_output([sys.executable, "-m", "tomolens", "--version"], text=True)
    assert output.split() == ["tomolens", version("napari-tomolens")]


@pytest.mark.slow
def test_reading_and_describing_import_no_slow_library(volume_path):
    script = f"""
import sys
import tomolens
from tomolens.cli.main import main
assert "numpy" not in sys.modules
tomolens.read_stack(sys.argv[1]).display(2), tomolens.Lesion(0, 1, 1, 5, 5)
assert main(["info", sys.argv[1]]) == 0
assert main(["quality", sys.argv[1], "--model", "nowhere"]) == 1
print(sorted({SLOW_IMPORTS!r} & set(sys.modules)))
"""
    output = subprocess.run(
        [sys.executable, "-c", script, volume_path], capture_output=True, text=True, check=True
    )
    assert output.stdout.splitlines()[-1] == "[]"


def test_unknown_package_attribute_raises_attribute_error():
    assert {"read_stack", "load_model", "Lesion", "CISTM", "view"} <= set(dir(tomolens))
    assert not hasattr(tomolens, "classify")
