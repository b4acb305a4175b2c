"""Imports timm and torchvision safely in a process that has an OpenGL window.

They import triton where it is installed, as it is with torch on Linux. Triton's copy of LLVM would
bind to the one that Mesa has loaded for OpenGL, and the process would crash.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module

import torch  # noqa: F401  # first, so that only triton's library is loaded with the flag below

if sys.platform == "linux" and hasattr(os, "RTLD_DEEPBIND"):
    _flags = sys.getdlopenflags()
    sys.setdlopenflags(_flags | os.RTLD_DEEPBIND)
    try:
        with suppress(ImportError):
            import_module("triton")
    finally:
        sys.setdlopenflags(_flags)

import timm
import torchvision

__all__ = ["timm", "torchvision"]
