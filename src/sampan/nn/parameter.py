"""Tensors that a module learns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from sampan.core.autograd import no_grad
from sampan.core.context import TraceError, context
from sampan.core.deferred.tape import current
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import start_on, steps_of, storage_of
from sampan.core.tensor.creation import untouched_zeros
from sampan.core.tensor.gradients import RowGradient
from sampan.ir.primitives.views import EXPAND
from sampan.ir.sizes import Shape, describe, example, numel

# Of a network that settings or a file describe
MAX_WEIGHTS = 2**30  # with Adam they train in 16 GiB
MAX_PARAMETERS = 10_000

initializes = ContextVar("initializes", default=True)
# The parameters that were made within `weight_limit`, and their weights
_made: ContextVar[tuple[int, int] | None] = ContextVar("made", default=None)


class Parameter(Tensor):
    """A leaf tensor, on the memory of `data`, that a `Module` lists among its parameters."""

    _is_parameter = True

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = untouched_zeros((0,)) if data is None else data
        if context.trace:
            raise TraceError("create parameters before calling the static function, not in it")
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, not {type(data).__name__}")
        if any(step.op is EXPAND for step in steps_of(data)):  # which no optimizer could write to
            data = data.detach().clone()
        if (tape := storage_of(data).tape) is not None and not current.tape.depth:
            tape.flush()  # or the first step would differ from the others
        start_on(self, data)
        self.requires_grad_(requires_grad)
        if made := _made.get():
            _made.set((made[0] + 1, made[1] + data.numel()))

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Change the device or dtype of the value and of the gradient."""
        grad = self.grad
        with no_grad():
            if (converted := convert(self)) is not self:
                self.data = converted
            if isinstance(grad, RowGradient):
                self.grad = RowGradient(
                    grad.indices.to(self.device), convert(grad.rows), grad.shape
                )
            elif grad is not None:
                self.grad = convert(grad)


class Buffer(Tensor):
    """Assigning this to an attribute of a module registers its tensor as a buffer."""

    def __init__(self, data: Tensor, *, persistent: bool = True) -> None:
        start_on(self, data)
        self.persistent = persistent


@contextmanager
def uninitialized() -> Iterator[None]:
    """Within this, layers and initializers skip the uniform and normal draws, which are slow.

    It is for building a network whose parameters are about to be overwritten.
    """
    token = initializes.set(False)
    try:
        yield
    finally:
        initializes.reset(token)


@contextmanager
def weight_limit() -> Iterator[None]:
    """Within this, a tensor that would take the new parameters past a limit is not made.

    The system would grant the memory piece by piece, and end the process when it was used.
    """

    def check(shape: Shape) -> None:
        parameters, weights = _made.get() or (0, 0)
        if parameters >= MAX_PARAMETERS:
            raise ValueError(f"the network has {parameters:,} tensors or more; use fewer layers")
        if weights + example(numel(shape)) > MAX_WEIGHTS:
            raise ValueError(
                f"a tensor of the shape {describe(shape)} would take the network past "
                f"{MAX_WEIGHTS:,} weights; make its layers smaller"
            )

    token = _made.set((0, 0))
    previous, context.before_creating = context.before_creating, check
    try:
        yield
    finally:
        context.before_creating = previous
        _made.reset(token)


def blank_parameter(*shape: int) -> Parameter:
    """Zeros for `reset_parameters` to fill, which cost nothing until they are written."""
    return Parameter(untouched_zeros(shape))


class UninitializedParameter(Parameter):
    """A parameter without a shape yet. It stays the same object when it gets one."""

    def __init__(self, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> None:
        self.__class__ = Parameter  # type: ignore[assignment]
        Parameter.__init__(self, untouched_zeros((0,)).to(device, dtype), requires_grad)
        self.__class__ = UninitializedParameter

    def materialize(self, shape: Shape) -> None:
        """Become an ordinary parameter of zeros."""
        self.__class__ = Parameter  # type: ignore[assignment]
        self.data = untouched_zeros(shape).to(self.device, self.dtype)  # type: ignore[arg-type]

    @property
    def shape(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "this parameter of a lazy layer has no shape yet; call the model once first"
        )

    def detach(self) -> Tensor:
        return self

    def __repr__(self) -> str:
        return "<UninitializedParameter>"

    def __reduce__(self) -> tuple[Any, ...]:
        return UninitializedParameter, (self._is_variable, str(self.device), self.dtype)

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.__class__ = Parameter  # type: ignore[assignment]
        try:
            Parameter._convert(self, convert)
        finally:
            self.__class__ = UninitializedParameter
