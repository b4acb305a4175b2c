#!/usr/bin/env bash
# Install TomoLens and run its demo. Arguments go to `tomolens demo`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# Without a display the demo does not use Qt, so avoid a sudo prompt for its libraries.
if [[ -n ${DISPLAY:-}${WAYLAND_DISPLAY:-} ]] || ((EUID == 0)); then
  install_system_packages $qt_dependencies || echo "tomolens: the window may not open; --no-window needs none." >&2
fi
install_tomolens "$qt"
exec tomolens demo "$@"
