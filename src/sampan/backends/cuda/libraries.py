"""Gives cuDNN's frontend a library that it can work with."""

from __future__ import annotations

import importlib
import os

from sampan.backends.interface import UnusableError

_OLDEST_CUDNN = 91900  # 9.19.0


def load_cudnn() -> None:
    """The frontend would prefer any `libcudnn.so` on the search path to the one beside it.

    The dynamic linker has its own copy of the path, so it still finds one where there is no wheel.
    """
    path = os.environ.pop("LD_LIBRARY_PATH", None)
    try:
        cudnn = importlib.import_module("cudnn")
    finally:
        if path is not None:
            os.environ["LD_LIBRARY_PATH"] = path
    if cudnn.backend_version() < _OLDEST_CUDNN:
        raise UnusableError(f"it is version {cudnn.backend_version_string()}, and 9.19 is needed")
