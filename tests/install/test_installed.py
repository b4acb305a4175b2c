"""TomoLens as a user installs it, used from outside the checkout."""

import ast
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_command(*command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment that shares this one's libraries, but not its `.pth` files or the checkout."""

    def __init__(self, directory, source):
        self.directory = directory
        venv.create(directory, symlinks=os.name == "posix")
        paths = sysconfig.get_paths("venv", vars={"base": str(directory)})
        self.scripts_directory, self.packages = Path(paths["scripts"]), Path(paths["purelib"])
        site_directories = [path for path in sys.path if Path(path).name == "site-packages"]
        (self.packages / "shared.pth").write_text("\n".join(site_directories), encoding="utf-8")
        offline_flags = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        self.run("python", "-m", "pip", "install", *offline_flags, "--ignore-installed", source)

    def run(self, program, *arguments):
        return run_command(self.scripts_directory / program, *arguments, directory=self.directory)


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """`build` creates the wheel from the sdist, so this detects a file that is missing from either."""
    dist = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, ROOT, directory=dist)
    return Environment(tmp_path_factory.mktemp("wheel"), next(dist.glob("*.whl")))


@pytest.fixture(scope="module")
def git_environment(tmp_path_factory):
    """An installation of HEAD, without uncommitted changes."""
    if not (ROOT / ".git").exists():
        pytest.skip("the checkout is not a git repository")
    return Environment(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}")


@pytest.fixture(params=["wheel_environment", "git_environment"])
def installed(request):
    return request.getfixturevalue(request.param)


def list_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix() for path in files if not path.name.startswith(".")}


def test_wheel_contains_every_file(wheel_environment):
    resources = wheel_environment.packages / "tomolens_resources"
    assert list_files(wheel_environment.packages / "tomolens") == list_files(ROOT / "src" / "tomolens")
    assert list_files(resources) == list_files(ROOT / "resources") | {"napari.yaml"}


@pytest.mark.network
def test_demo_scores_both_masses(wheel_environment):
    output = wheel_environment.run("tomolens", "demo", "--no-window")
    assert output.count("mass: malignancy") == 2
    assert (wheel_environment.directory / "tomolens-demo.png").exists()


def test_napari_discovers_plugin_and_imports_its_contributions(installed):
    script = """
import napari, npe2, tomolens, tomolens_resources
plugins = npe2.PluginManager.instance()
plugins.discover()
plugins["napari-tomolens"].validate_imports()
layers = napari.components.ViewerModel().open_sample("napari-tomolens", "phantom")
print(tomolens.__file__, tomolens_resources.__file__, layers[0].ndim, sep="\\n")
"""
    *files, dimensions = installed.run("python", "-c", script).splitlines()
    assert [Path(file).parents[1].resolve() for file in files] == [installed.packages.resolve()] * 2
    assert dimensions == "3"


def iter_imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_declared_dependencies_match_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["cluster"]
    names = {name for file in (ROOT / "src").rglob("*.py") for name in iter_imported_packages(file)}
    distributions = packages_distributions()
    imported = {distributions[name][0] for name in names - {"tomolens", *sys.stdlib_module_names}}
    assert set(map(canonicalize_name, imported)) == {
        canonicalize_name(Requirement(line).name) for line in declared
    }
