"""A run that computes nothing, so that a faulty or a monstrous graph is refused as it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sampan.core.context import TraceError
from sampan.core.trace import dry_run, symbolic_tensor
from sampan.formats.onnx.graph import Port
from sampan.formats.onnx.refusals import TooLargeError, UnsupportedError, require_room
from sampan.ir import dtypes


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
    try:
        with dry_run():
            call(*(symbolic_tensor(*form) for form in forms))
    except TraceError:  # the rest depends on the data
        pass
    except ValueError as error:
        if is_exact or isinstance(error, TooLargeError | UnsupportedError):
            raise
