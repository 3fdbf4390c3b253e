"""The optional dependencies, which are imported only when they are used."""

from __future__ import annotations

import importlib
from typing import Any


def install_advice(extra: str) -> str:
    return f"in a clone of Sampan, run: pip install '.[{extra}]'"


def require(module: str, extra: str, purpose: str) -> Any:
    """`module`, or an ImportError that says what needs it and how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}; {install_advice(extra)}") from error
