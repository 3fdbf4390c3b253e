"""The base class of layers and models."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypedDict

from sampan.core.autograd import clear_gradients, no_grad
from sampan.core.context import Watched
from sampan.core.device import Device
from sampan.core.guards import attribute
from sampan.core.tensor import Tensor
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.nn.parameter import Parameter

# Is given each module that this thread calls, and its output
observer: ContextVar[Callable[[Module, Any], None] | None] = ContextVar("observer", default=None)


class LoadReport(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Placement(TypedDict, total=False):
    """The last keyword arguments of every layer that has parameters."""

    device: str | Device | None
    dtype: DType | None


class Module(Watched):
    """Parameters, buffers and other modules as attributes, and a `forward` method."""

    training = True
    # The attributes that hold parameters, buffers and modules. Walking these, rather than all of
    # `vars(self)`, keeps a trace from depending on attributes that it never uses.
    _member_names: tuple[str, ...] = ()
    _transient_names: tuple[str, ...] = ()  # of the buffers that are not saved
    forward: Callable[..., Any]

    def __init__(self) -> None:
        """Optional to call. It makes a layer without settings refuse any that it is given."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.forward(*args, **kwargs)
        if observe := observer.get():
            observe(self, output)
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        is_member = isinstance(value, Parameter | Module)
        if not is_member and value is not None and isinstance(attribute(self, name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and a {type(value).__name__} in its "
                "place would not be learnt; copy_() the values in, or assign an nn.Parameter"
            )
        super().__setattr__(name, value)
        if is_member:
            self._register(name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._member_names = _without(self._member_names, name)
        if name in self._transient_names:
            self._transient_names = _without(self._transient_names, name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the parameters but is not learnt.

        It is saved and loaded with them too, if it is `persistent`.
        """
        self._add_member(name, tensor, Tensor)
        if persistent == (name in self._transient_names):
            others = _without(self._transient_names, name)
            self._transient_names = others if persistent else (*others, name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._add_member(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        self._add_member(name, module, Module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, value) for name, value in self._members() if isinstance(value, Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once."""
        return _distinct((prefix.rstrip("."), module) for prefix, module in self._walk(""))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """The module with a dotted name such as "layer1.0.conv1". The empty name is this one."""
        modules = {prefix.rstrip("."): module for prefix, module in self._walk("")}
        if target not in modules:
            similar = difflib.get_close_matches(target, modules)
            names = ", ".join(similar or [name for name, _ in self.named_children()]) or "none"
            hint = "the nearest names are" if similar else "at the top it has"
            raise AttributeError(f"{type(self).__name__} has no layer {target!r}; {hint} {names}")
        return modules[target]

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Every parameter once, or only this module's own. A shared one goes by its first name."""
        tensors = self._tensors() if recurse else self._own_tensors()
        return _distinct((name, x) for name, x in tensors if isinstance(x, Parameter))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct((name, x) for name, x in self._tensors() if not isinstance(x, Parameter))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter and persistent buffer under all of its names, detached but not copied."""
        return {name: tensor.detach() for name, tensor in self._saved_tensors().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> LoadReport:
        """Copy values in by name. If anything does not fit, nothing changes."""
        own = self._saved_tensors()
        report = LoadReport(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        problems = [f"{name} is missing" for name in report.missing_keys if strict]
        problems += [f"{name} is unexpected" for name in report.unexpected_keys if strict]
        shared = [name for name in own if name in state_dict]
        for name in shared:
            value = state_dict[name]
            if not isinstance(value, Tensor):
                problems.append(f"{name} is a {type(value).__name__}, not a tensor")
            elif value.shape != own[name].shape:
                problems.append(f"{name} has shape {value.shape}, expected {own[name].shape}")
        if problems:
            raise ValueError(f"cannot load into {type(self).__name__}: {'; '.join(problems)}")
        with no_grad():
            for name in shared:
                own[name].copy_(state_dict[name])
        return report

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module below this one, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def to(self, device: str | Device | DType | None = None, dtype: DType | None = None) -> Self:
        """Move to a device or convert the floating-point tensors.

        Parameters stay themselves. Their gradients go along, and an optimizer's state follows.
        """
        if isinstance(device, DType):
            device, dtype = None, device

        def converted(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        buffers: dict[Tensor, Tensor] = {}  # so that one which modules share stays shared
        for module in self.modules():
            for name, tensor in module._own_tensors():
                if isinstance(tensor, Parameter):
                    tensor._convert(converted)
                    continue
                if tensor not in buffers:
                    buffers[tensor] = converted(tensor)
                if buffers[tensor] is not tensor:
                    setattr(module, name, buffers[tensor])
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        return self.to(Device("cuda", device))

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self.named_children())
        inside = "\n" + textwrap.indent(children, "  ") if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"

    def _place(self, placement: Placement) -> None:
        """A constructor's last step."""
        for name in placement.keys() - Placement.__optional_keys__:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        if placement:
            self.to(**placement)

    def _add_member(self, name: str, value: object, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"{type(self).__name__}.{name} must be a {kind.__name__} or None, "
                f"not a {type(value).__name__}"
            )
        setattr(self, name, value)
        self._register(name)

    def _register(self, name: str) -> None:
        if name not in self._member_names:
            self._member_names += (name,)

    def _members(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self._member_names)

    def _walk(self, prefix: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        yield prefix, self
        above += (id(self),)
        for name, child in self.named_children():
            if id(child) not in above:
                yield from child._walk(f"{prefix}{name}.", above)

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._members() if isinstance(value, Tensor)]

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._walk(""):
            yield from ((prefix + name, tensor) for name, tensor in module._own_tensors())

    def _saved_tensors(self) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, module in self._walk("")
            for name, tensor in module._own_tensors()
            if name not in module._transient_names
        }


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in pairs:
        first.setdefault(id(value), (name, value))
    return iter(first.values())
