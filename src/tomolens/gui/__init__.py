"""The napari plugin. No other package imports napari or Qt."""

import sys

if sys.platform == "win32":
    from contextlib import suppress

    # Torch's DLLs can fail to load after Qt's (WinError 1114), so import it first if Qt is not loaded.
    if not any(name.startswith(("PyQt", "PySide")) for name in sys.modules):
        with suppress(ImportError, OSError):  # reported when a model is loaded
            import torch  # noqa: F401
