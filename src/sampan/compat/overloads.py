"""The forms of arithmetic that programs' own optimizers use: old ones, and those on lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import sampan
from sampan import Tensor

# For each operation, how many tensors follow `self`, and the factors that once came before them
_FACTORS = {
    **dict.fromkeys(["add", "sub"], (1, ["alpha"])),
    **dict.fromkeys(["addcdiv", "addcmul"], (2, ["value"])),
    **dict.fromkeys(["addbmm", "addmm", "addmv", "addr", "baddbmm"], (2, ["beta", "alpha"])),
}
_ON_LISTS = """
    abs add addcdiv addcmul ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log1p mul
    neg pow reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc
"""


def _with_leading_factors(name: str, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`x.add_(0.1, y)` is `x.add_(y, alpha=0.1)`."""
    count, factors = _FACTORS[name]

    @functools.wraps(method)
    def either(*arguments: Any, **keywords: Any) -> Tensor:
        if len(arguments) <= 1 + count:
            return method(*arguments, **keywords)
        input, *numbers = arguments[:-count]
        if not isinstance(input, Tensor) and numbers:  # as in `addmm(beta, input, alpha, a, b)`
            input, numbers[0] = numbers[0], input
        if len(numbers) > len(factors) or any(getattr(x, "ndim", 0) for x in numbers):
            raise TypeError(f"{name} takes {1 + count} tensors, not {len(arguments)}")
        named = dict(zip(factors, numbers, strict=False))
        return method(input, *arguments[-count:], **named, **keywords)

    return either


def old_methods() -> dict[str, Callable[..., Tensor]]:
    forms = ((name, name + ending) for name in _FACTORS for ending in ("", "_"))
    return {form: _with_leading_factors(name, getattr(Tensor, form)) for name, form in forms}


def _on_lists(name: str, last: str | None = None) -> Callable[..., Any]:
    """A method on each tensor in turn. Another argument is a list too, or else serves them all.

    `last` is the keyword of a third argument. The compiler joins the calls, as it does any others.
    """

    def on_each(tensors: Sequence[Tensor], *others: Any, **keywords: Any) -> Any:
        columns = [_one_for_each(x, len(tensors)) for x in others]
        results = []
        for tensor, *row in zip(tensors, *columns, strict=True):
            named = {last: row.pop()} if last and len(row) == 3 else {}
            results.append(getattr(tensor, name)(*row, **named, **keywords))
        return tensors if name.endswith("_") else tuple(results)

    return on_each


def _one_for_each(argument: Any, count: int) -> Sequence[Any]:
    if not (isinstance(argument, list | tuple) or getattr(argument, "shape", None)):
        return [argument] * count
    if len(argument) != count:
        raise ValueError(f"_foreach: {count} tensors, but {len(argument)} in another list")
    return list(argument)


def _norms(tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> tuple[Tensor, ...]:
    return tuple(sampan.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors)


_METHODS = {x: x for x in _ON_LISTS.split()} | {"maximum": "clamp_min", "minimum": "clamp_max"}
_FUNCTIONS: dict[str, Any] = {
    **{name: _with_leading_factors(name, getattr(sampan, name)) for name in _FACTORS},
    **{
        f"_foreach_{name}{ending}": _on_lists(method + ending, "value" if "addc" in name else None)
        for name, method in _METHODS.items()
        for ending in ("", "_")
    },
    **{f"_foreach_{name}": _on_lists(name) for name in ("clone", "copy_", "max", "zero_")},
    "_foreach_norm": _norms,
}
functions = SimpleNamespace(**_FUNCTIONS, __all__=list(_FUNCTIONS))
