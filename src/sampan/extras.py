"""The optional dependencies, which are imported only when they are used."""

from __future__ import annotations

import importlib
import re
from typing import Any


def install_advice(extra: str) -> str:
    """The command names the extra's own packages, so it needs no clone and no index with Sampan.

    Call it only when the advice is due: reading the installed metadata takes 30 ms.
    """
    from importlib import metadata

    try:
        requirements = metadata.requires("sampan") or []
    except metadata.PackageNotFoundError:  # it runs from a clone's source
        requirements = []
    marker = re.compile(f"(;| and) extra == '{extra}'$")
    packages = [marker.sub("", x) for x in requirements if marker.search(x)] or [f".[{extra}]"]
    return f"install the {extra} extra: pip install " + " ".join(f'"{x}"' for x in packages)


def require(module: str, extra: str, purpose: str) -> Any:
    """`module`, or an ImportError that says what needs it and how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}; {install_advice(extra)}") from error
