"""NumPy's names for arguments, which PyTorch takes beside its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_OURS = {"axis": "dim", "keepdims": "keepdim"}


def numpy_names(function: Function) -> Function:
    """Lets `function` take `axis` for `dim`, and `keepdims` for `keepdim`."""

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        for theirs, ours in _OURS.items():
            if theirs in kwargs:
                if ours in kwargs:
                    raise TypeError(f"{function.__name__}: give {ours} or {theirs}, not both")
                kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return cast("Function", renamed)
