import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.dicom_files import write_four_view_study
from support.reading_scenario import SHAPE
from support.viewer_driver import read_csv_rows

pytestmark = [pytest.mark.gui, pytest.mark.slow]


@pytest.mark.network
def test_reading_session_survives_process_kill_and_directory_move(open_window, bundled_model, tmp_path):
    directory, table = tmp_path / "study", tmp_path / "lesions.csv"
    write_four_view_study(directory, SHAPE)
    files = sorted(directory.iterdir())
    command = [sys.executable, "-m", "support.reading_scenario", directory, table]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "saved\n"
        finally:
            process.kill()
    assert sorted(directory.iterdir()) == files

    driver = open_window(shutil.move(directory, tmp_path / "moved"))

    exported = read_csv_rows(table)
    annotations = sorted(driver.session.annotations.listed, key=lambda annotation: annotation.stack.info.view)
    assert [(annotation.stack.info.view, annotation.finding.birads) for annotation in annotations] == [
        ("lcc", ""),
        ("rmlo", "4C"),
    ]
    for row, annotation in zip(exported, annotations, strict=True):
        for name in ("slice", "x", "y", "width", "height"):
            assert getattr(annotation.finding.lesion, name) == pytest.approx(float(row[name]))
        assert annotation.finding.score.malignancy == pytest.approx(float(row["malignancy"]), abs=1e-3)
    assert len(driver.get_panel("Lesions").list) == 2
