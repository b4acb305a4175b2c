# The setup that demo.sh and test.sh source. It must run under bash 3.2, the version in macOS.
#
#   PYTHON         the interpreter that creates the environment; by default the first of 3.11 or later
#   TOMOLENS_VENV  the environment's directory; by default .venv in the checkout
#   TOMOLENS_QT    pyqt5 or pyqt6

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${TOMOLENS_VENV:-$root/.venv}"
[[ $venv == /* ]] || venv="$PWD/$venv"

qt=pyqt5
[[ $(uname -sm) != "Linux aarch64" ]] || qt=pyqt6 # PyQt5 has no wheel for it
qt="${TOMOLENS_QT:-$qt}"
export QT_API="$qt"

# Each entry is LIBRARY_OR_PROGRAM:DEBIAN_PACKAGE.
qt_dependencies="
  libGL.so.1:libgl1 libEGL.so.1:libegl1 libGLX_mesa.so.0:libglx-mesa0 libglib-2.0.so.0:libglib2.0-0
  libdbus-1.so.3:libdbus-1-3 libfontconfig.so.1:libfontconfig1 libSM.so.6:libsm6 libXext.so.6:libxext6
  libX11-xcb.so.1:libx11-xcb1 libxkbcommon-x11.so.0:libxkbcommon-x11-0 libxcb-cursor.so.0:libxcb-cursor0
  libxcb-icccm.so.4:libxcb-icccm4 libxcb-image.so.0:libxcb-image0 libxcb-keysyms.so.1:libxcb-keysyms1
  libxcb-randr.so.0:libxcb-randr0 libxcb-render-util.so.0:libxcb-render-util0 libxcb-shape.so.0:libxcb-shape0
  libxcb-xfixes.so.0:libxcb-xfixes0 libxcb-xinerama.so.0:libxcb-xinerama0"

fail() {
  echo "tomolens: $*" >&2
  exit 1
}

apt_install() {
  local sudo=sudo
  ((EUID != 0)) || sudo=
  command -v apt-get >/dev/null || return 1
  echo "Installing $*" >&2
  $sudo apt-get update -qq || true # an unreachable repository must not block the others
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# On Linux, install the packages of the entries that are missing. Fails if they cannot be installed.
install_system_packages() {
  [[ $(uname -s) == Linux ]] || return 0
  local entry libraries missing_packages=
  libraries="$(PATH="$PATH:/sbin:/usr/sbin" ldconfig -p 2>/dev/null || true)"
  for entry in "$@"; do
    [[ $libraries == *"${entry%:*} "* ]] || command -v "${entry%:*}" >/dev/null ||
      missing_packages="$missing_packages ${entry#*:}"
  done
  [[ -z $missing_packages ]] || apt_install $missing_packages || {
    echo "tomolens: could not install these Debian packages:$missing_packages" >&2
    return 1
  }
}

create_environment() {
  local candidate python=
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      python="$candidate"
      break
    fi
  done
  [[ -n $python ]] || fail "Python 3.11 or later is required. Install it, or set PYTHON to its path."
  # Debian and Ubuntu ship ensurepip in a separate package.
  "$python" -c 'import ensurepip' 2>/dev/null ||
    apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')" ||
    fail "$python cannot create a virtual environment: install its venv package."
  "$python" -m venv "$venv"
}

# An editable install holds a copy of these files, so it is stale once any of them changes.
hash_copied_files() {
  (cd "$root" && find pyproject.toml constraints napari.yaml resources -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum)
}

# Usage: install_pinned_packages ENVIRONMENT QT_BINDING PIP_ARGUMENT...
install_pinned_packages() {
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check \
    --constraint "$root/constraints/$2.txt" "${@:3}"
}

# Install the checkout with the extras $1, unless it is up to date, and prepend its programs to PATH.
install_tomolens() {
  local record="$venv/tomolens-installed.txt" expected_record
  expected_record="$root $(hash_copied_files) $1"
  "$venv/bin/python" -c 'import pip' 2>/dev/null || {
    rm -f "$record"
    create_environment
  }
  # The demo's extras are a prefix of the tests' extras, so an install for the tests satisfies both.
  if [[ $(cat "$record" 2>/dev/null) != "$expected_record"* ]]; then
    echo "Installing TomoLens into $venv. The first time takes some minutes, and up to 7 GB for torch." >&2
    rm -f "$record"
    # An isolated build environment would ignore the constraints.
    install_pinned_packages "$venv" "$qt" hatchling editables
    # One resolution, so that torchvision comes with the torch that it was built for.
    install_pinned_packages "$venv" "$qt" --no-build-isolation --editable "$root[$1]"
    "$venv/bin/python" -c 'import torchvision' ||
      fail "torch and torchvision in $venv are incompatible. Delete that directory, then try again."
    echo "$expected_record" >"$record"
  fi
  export PATH="$venv/bin:$PATH"
}

# Install napari with PyQt6 in the environment $1, which imports all other packages from the main one.
install_pyqt6_environment() {
  local directory="$1" packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  cmp -s "$venv/tomolens-installed.txt" "$directory/tomolens-installed.txt" && return
  "$venv/bin/python" -m venv --clear --without-pip "$directory"
  echo "import site; site.addsitedir(r\"$("$venv/bin/python" -c "$packages")\")" \
    >"$("$directory/bin/python" -c "$packages")/shared.pth"
  install_pinned_packages "$directory" pyqt6 "napari[pyqt6]"
  cp "$venv/tomolens-installed.txt" "$directory"
}
