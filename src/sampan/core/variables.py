"""Guards on the variables that traced code names, found by reading its bytecode.

Modules and optimizers report the attributes that a trace reads. Globals, enclosing variables and
the attributes of other objects cannot, so `scale` and `config.scale` are looked for in the code:
in the compiled function, in each function that it names, and so on.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from sampan.core.context import Watched
from sampan.core.guards import MISSING, Guard, attribute, attribute_guard
from sampan.core.tensor import Tensor
from sampan.core.trees import fields_of


class _Path(NamedTuple):
    """An expression such as `config.model.scale`."""

    is_global: bool
    variable: str
    attributes: list[str]


def variable_guards(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], known: Iterable[Guard]
) -> list[Guard]:
    """Guards for a call of `function`, and for the functions that the `known` guards hold."""
    search = _Search()
    search.visit(function, args, kwargs)
    for argument in (*args, *kwargs.values()):
        search.visit(argument)
    for guard in known:
        search.visit_contents(guard)
    return list(search.guards.values())


class _Search:
    def __init__(self) -> None:
        self.guards: dict[tuple[int, str], Guard] = {}  # by what holds the variable, and its name
        self._visited: set[tuple[FunctionType, int]] = set()

    def visit(
        self, target: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Guard what `target` names, if it is callable, given the arguments that are known."""
        if isinstance(target, MethodType):
            self.visit(target.__func__, (target.__self__, *args), kwargs)
        elif isinstance(target, functools.partial):
            self.visit(target.func, (*target.args, *args), {**target.keywords, **(kwargs or {})})
        elif callable(target) and not _is_library(target):
            target = inspect.unwrap(target)
            if isinstance(target, FunctionType):
                self._visit_function(target, args, kwargs or {})
            elif isinstance(target, MethodType | functools.partial):
                self.visit(target, args, kwargs)
            elif isinstance(method := type(target).__call__, FunctionType):
                self.visit(method, (target, *args), kwargs)

    def visit_contents(self, guard: Guard) -> None:
        for found in guard.objects():
            self.visit(found, guard.receiver)

    def _visit_function(
        self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        key = function, id(args[0] if args else None)
        if key in self._visited:
            return
        self._visited.add(key)
        code, namespace = function.__code__, function.__globals__
        local = {**dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)), **kwargs}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            fetch = functools.partial(_contents, cell)
            local[name] = self._add(cell, name, Guard(f"the variable {name}", fetch))
        if _package(function) == "sampan":  # its closures may hold the user's values, but no more
            return
        for is_global, name, attributes in _paths(code):
            if not is_global:
                value = local.get(name)
            elif name in namespace:
                fetch = functools.partial(namespace.get, name, MISSING)
                value = self._add(namespace, name, Guard(f"the variable {name}", fetch))
            else:
                continue
            if _is_foreign_random(self._follow(value, attributes)):
                _warn_of_fixed_draws(code, ".".join([name, *attributes]))

    def _follow(self, value: Any, attributes: Sequence[str]) -> Any:
        """Guard each step along `attributes`. Returns the last value that it can reach."""
        for name in attributes:
            if _is_foreign_random(value):
                break
            if isinstance(value, Watched):
                value = attribute(value, name)
            elif _is_plain_object(value):
                value = self._add(value, name, attribute_guard(value, name))
            elif name in (fields := fields_of(value) or {}):  # which its own guard compares
                value = fields[name]
            elif isinstance(value, ModuleType):
                value = vars(value).get(name)
            else:
                break
        return value

    def _add(self, holder: object, name: str, guard: Guard) -> Any:
        """Keep `guard` if it is new. Returns the value that it watches."""
        if self.guards.setdefault((id(holder), name), guard) is guard:
            self.visit_contents(guard)
        return guard.fetch()


def _paths(code: CodeType) -> Iterator[_Path]:
    path = None
    for step in dis.get_instructions(code):
        if path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.attributes.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if path:
                yield path
            is_load = any(f"LOAD_{kind}" in step.opname for kind in ("GLOBAL", "DEREF", "FAST"))
            # From Python 3.13 one instruction may name two variables, and the last is on top.
            name = step.argval[-1] if is_load and isinstance(step.argval, tuple) else step.argval
            path = _Path("GLOBAL" in step.opname, name, []) if is_load else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)


def _is_foreign_random(value: Any) -> bool:
    """Whether `value` is a generator of Python's or NumPy's, or a method of one."""
    owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
    return f"{type(owner).__module__}.".startswith(("random.", "numpy.random."))


def _warn_of_fixed_draws(code: CodeType, expression: str) -> None:
    message = (
        f"{code.co_name} is compiled, so {expression} draws only while it is traced and every "
        "call gets the same values; use sampan.randn and its like, or pass the values in"
    )
    warnings.warn_explicit(message, RuntimeWarning, code.co_filename, code.co_firstlineno)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return MISSING


def _is_plain_object(value: Any) -> bool:
    """Whether `value` has attributes that may change, and that nothing else guards."""
    if isinstance(value, ModuleType):
        return not _is_library(value) and _package(value) != "sampan"
    return hasattr(value, "__dict__") and not isinstance(value, Tensor) and fields_of(value) is None


def _is_library(value: Any) -> bool:
    return _package(value) in sys.stdlib_module_names or _package(value) == "numpy"


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0]
