"""Computing on 16-bit floats without overflowing on the way."""

from __future__ import annotations

import functools
from typing import Any, cast

from sampan.core.aliases import Function
from sampan.core.tensor.base import node_of


def in_float32(function: Function) -> Function:
    """For several steps on a 16-bit tensor, whose sums would overflow or lose their digits.

    If the function has the keyword `dtype`, this converts the tensor to that first.
    """
    takes_dtype = "dtype" in (function.__kwdefaults__ or ())

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_dtype and (dtype := kwargs.pop("dtype", None)) is not None:
            input = input.to(dtype=dtype)
        if not node_of(input).dtype.is_half:
            return function(input, *args, **kwargs)
        return function(input.float(), *args, **kwargs).to(input.dtype)

    return cast("Function", widened)
