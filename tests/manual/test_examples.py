"""Run each page's examples unchanged and in order, on synthetic files.

For speed, the phantom is small, each preset trains tiny networks, and a tiny model replaces the bundled one.
"""

import json
import runpy
import shutil
import sys
from contextlib import closing
from pathlib import Path

import napari
import pandas as pd
import pytest
from distributed.cli import dask_scheduler, dask_worker

import tomolens
from support import cohort
from support.cluster import LocalDaskCluster
from support.dicom_files import (
    SMALL_SHAPE,
    build_tomosynthesis,
    write_dicom,
    write_duke_download,
    write_four_view_study,
)
from support.fake_detector import MANIFEST, BlobDetector
from support.manual import PAGES, ROOT, get_code_blocks, parse_commands
from support.viewer_driver import ViewerDriver
from tomolens.cli.main import main
from tomolens.gui.controllers import models
from tomolens.imaging.phantom import generate_phantom
from tomolens.models import loading
from tomolens.workflows.reading import demo
from tomolens.workflows.rows import Row, problem_lines
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.settings import PRESETS

pytestmark = [pytest.mark.slow, pytest.mark.gui]

# These scripts need hours or real data, or measure time. Importing them still detects missing names.
IMPORT_ONLY_SCRIPTS = ("research/", "benchmarks/speed")


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the files that the examples refer to."""
    directory = tmp_path_factory.mktemp("manual")
    for name in ("volume.dcm", "lcc.dcm"):
        write_dicom(build_tomosynthesis(generate_phantom(SMALL_SHAPE).volume), directory / name)
    write_four_view_study(directory / "study")
    write_duke_download(directory / "duke")
    rows = cohort.write_slice_cohort(directory, range(32))
    rows["file"] = [Path(file).name for file in rows.file]
    cohort.write_cohort_table(rows[:24], directory / "labelled.csv")
    cohort.write_cohort_table(rows[24:], directory / "other-site.csv")
    for name in ("dbt-slices", "cbis-masses"):
        cohort.write_cohort_table(
            rows.assign(file="../../" + rows.file), directory / "DATA" / name / "lesions.csv"
        )
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    cohort.train_and_read_predictions(cohort.write_slice_cohort(directory, range(32, 56)), directory / "run")
    model = loading.load_model(directory / "run")
    model.card, model.detector = model.card.model_copy(update={"detector": MANIFEST}), BlobDetector()
    return model


def write_lesion_table(page):
    """Write the `lesions.csv` that the examples on `page` expect."""
    rows, box = pd.read_csv("labelled.csv"), generate_phantom(SMALL_SHAPE).spiculated
    if page.name == "reference.md":
        coordinates = {name: getattr(box, name) for name in ("slice", "x", "y", "width", "height")}
        rows = pd.DataFrame([{"file": "volume.dcm", **coordinates}])
    elif page.name == "cluster.md":
        rows = rows[:2]  # the worker scores them with the bundled model
    elif page.name == "tables.md":
        histology = rows.pop("label").map({"malignant": "IDC", "benign": "fibroadenoma"})
        pd.DataFrame({"MRN": rows.patient_id, "Breast": "L", "Histology": histology}).to_excel("lab.xlsx")
        rows = rows.rename(columns={"x": "Left", "y": "Top", "patient_id": "Case"}).assign(Side="L")
    rows.to_csv("lesions.csv", index=False)


@pytest.fixture
def window_findings(qapp, model, monkeypatch):
    """Replace the event loop with a function that records the findings of the idle window and closes it."""
    findings_by_window = []

    def wait_and_close():
        driver = ViewerDriver(napari.current_viewer())
        try:
            driver.wait_until_idle()
            assert driver.session.viewports.all
            assert not driver.session.status.is_warning, driver.message
            findings_by_window.append(driver.findings)
        finally:
            driver.viewer.close()

    monkeypatch.setattr(napari, "run", wait_and_close)
    monkeypatch.setattr(models, "load_model_in_subprocess", lambda *_, **__: model)
    return findings_by_window


@pytest.fixture
def small_models(model, monkeypatch):
    load_model = loading.load_model

    def load_tiny_model(directory=None, **options):
        return load_model(directory, **options) if directory else model

    for module in (tomolens, loading):  # the package caches the function that it exports
        monkeypatch.setattr(module, "load_model", load_tiny_model)
    monkeypatch.setattr(demo, "generate_phantom", lambda: generate_phantom(SMALL_SHAPE))
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, PRESETS["quick"].changed(cohort.TINY_SETTINGS))


@pytest.fixture
def scheduler(tmp_path_factory):
    """The address of a local cluster, which replaces the address in the manual."""
    with closing(LocalDaskCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster.ensure_workers(1).address


@pytest.fixture
def run_command(window_findings, capsys, monkeypatch, request):
    def run_tomolens(*arguments):
        if "--scheduler" in arguments:
            address_index = arguments.index("--scheduler") + 1
            arguments = (
                *arguments[:address_index],
                request.getfixturevalue("scheduler"),
                *arguments[address_index + 1 :],
            )
        window_findings.clear()
        assert main(arguments) == 0, capsys.readouterr().err
        if arguments[0] == "view" or arguments == ("demo",):
            (findings,) = window_findings
            assert bool(findings) == ("--boxes" in arguments or arguments == ("demo",))
            assert all(bool(finding.score) == (arguments == ("demo",)) for finding in findings)
        elif "--out" in arguments and "--check" not in arguments:
            assert Path(arguments[arguments.index("--out") + 1]).exists()
        else:
            assert capsys.readouterr().out

    def run_python(script, *arguments):
        path = ROOT / script
        monkeypatch.syspath_prepend(path if path.is_dir() else path.parent)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(
            str(path), run_name="imported" if script.startswith(IMPORT_ONLY_SCRIPTS) else "__main__"
        )
        assert script.startswith(IMPORT_ONLY_SCRIPTS) or capsys.readouterr().out

    def parse_dask(role, *arguments):
        """Parse the command without running it, because it would listen on the network."""
        {"scheduler": dask_scheduler, "worker": dask_worker}[role].main.make_context(role, list(arguments))

    def check_script_exists(script, *_):
        assert (ROOT / script).is_file()  # these scripts create the environment that the tests run in

    def dispatch_command(arguments):
        program, *program_arguments = arguments[1:] if "=" in arguments[0] else arguments
        capsys.readouterr()
        runners = {
            "tomolens": run_tomolens,
            "python": run_python,
            "dask": parse_dask,
            "bash": check_script_exists,
        }
        runners[program](*program_arguments)

    return dispatch_command


def build_page_parameter(page):
    marks = [pytest.mark.network] if page.name == "cluster.md" else []  # its worker loads the bundled model
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [build_page_parameter(page) for page in PAGES if get_code_blocks(page)])
def test_page_examples_run(page, example_directory, run_command, small_models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "page"))
    write_lesion_table(page)
    namespace = {}
    for language, text in get_code_blocks(page):
        if language == "sh":
            for arguments in parse_commands(text):
                run_command(arguments)
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "json":
            Job.model_validate(json.loads(text))
        else:
            assert language in ("csv", "powershell", "text"), f"Name the language of this block: {text}"
    list_items = (item for value in namespace.values() if isinstance(value, list) for item in value)
    assert problem_lines([item for item in list_items if isinstance(item, Row)]) == []
