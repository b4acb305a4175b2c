#!/usr/bin/env bash
# Install TomoLens and run every check and test. Arguments go to pytest, which then runs under one Qt only.
# With --quick first, it runs only the offline tests that need no window and no model.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

install_system_packages $qt_dependencies Xvfb:xvfb git:git || fail "The tests need them."
install_system_packages dciodvfy:dicom3tools dsrdump:dcmtk ||
  echo "tomolens: the tests that validate DICOM with them will be skipped." >&2
install_tomolens "$qt,test"

if [[ -n ${TOMOLENS_TEST_DATA:-} ]]; then
  TOMOLENS_TEST_DATA="$(cd "$TOMOLENS_TEST_DATA" && pwd)"
fi
cd "$root"

# A process for each core, with one thread each for torch and for Mesa. Work stealing gives a process
# a run of neighbouring tests, which share their costly fixtures.
run_tests() {
  local python="$1" qt="$2"
  shift 2
  QT_API="$qt" PYTEST_QT_API="$qt" OMP_NUM_THREADS=1 LP_NUM_THREADS=0 \
    "$python" -P -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
}

if [[ ${1:-} == --quick ]]; then
  run_tests python "$qt" -m "not slow and not gui and not network" "${@:2}"
  exit
fi

ruff check .
ruff format --check .
mypy
lint-imports
npe2 validate napari.yaml
# The backbones are downloaded here, where a slow network cannot run a test out of time.
python -c 'import tomolens; tomolens.load_model(device="cpu")'

[[ $(uname -s) != Linux ]] || export QT_QPA_PLATFORM=xcb
run_tests python "$qt" "$@"
if (($# == 0)) && [[ $qt == pyqt5 ]]; then
  install_pyqt6_environment "$venv/pyqt6"
  # Repeating every GUI test would take too long. These open every panel and use every tool.
  run_tests "$venv/pyqt6/bin/python" pyqt6 tests/gui/test_{reading_scenario,plugin}.py \
    tests/gui/panels/test_lesions.py tests/gui/panels/training/test_setup.py::test_viewer_lesions_source
fi
