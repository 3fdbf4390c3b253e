"""A run that computes nothing, so that a faulty or a monstrous graph is refused as it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sampan.core.autograd import no_grad
from sampan.core.context import TraceError, context
from sampan.core.tensor.base import adopt_node
from sampan.core.trace import Lessons, Trace
from sampan.formats.onnx.graph import Port
from sampan.formats.onnx.refusals import TooLargeError, UnsupportedError, require_room
from sampan.ir import dtypes
from sampan.ir.primitives.external import chained
from sampan.ir.primitives.sources import placeholder


def rehearse(call: Callable[..., object], ports: Sequence[Port]) -> None:
    """Trace `call` as far as it goes, on inputs whose open axes have size one.

    A graph need not work at that size, so a misfit counts only if every axis is fixed.
    """
    forms, is_exact = [], True
    for port in ports:
        if port.shape is None or port.dtype is None:
            return
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
        require_room(shape)
        is_exact &= shape == port.shape
        forms.append((shape, dtypes.from_numpy(port.dtype)))
    trace = Trace(Lessons())
    try:
        with context.inside(trace.scope, trace), chained(in_loop=False), no_grad():
            call(*(adopt_node(placeholder(*form)) for form in forms))
    except TraceError:  # the rest depends on the data
        pass
    except ValueError as error:
        if is_exact or isinstance(error, TooLargeError | UnsupportedError):
            raise
    finally:
        trace.close()
