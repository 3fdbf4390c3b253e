"""Cases for the sweep against PyTorch, which `test_sweep.py` runs.

A case is a piece of PyTorch code, as text, with the values to try for its variables:

    case("x.median(dim)", x=Values((5,), (3, 4)), dim=[0, -1])

It runs for every combination of those, and of the `dtypes`, once with `torch` as PyTorch and once
as Sampan's stand-in for it. Statements may come before the last line, whose value is the result.
Values, dtypes, gradients and in-place changes must agree, or both sides must raise.

For a layer, `module` is the code that makes it, and the case calls it as `m`. It gets PyTorch's
initial weights, and its gradients and buffers are compared too.
"""

import itertools
from typing import NamedTuple

import numpy as np

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int64")


class Values:
    """A tensor of each of `shapes` in turn, in the case's dtype unless it has its own."""

    def __init__(self, *shapes, low=-3, high=3, dtype=None, make=None):
        """`make(rng, shape)` draws the values, if they are not uniform from `low` to `high`."""
        self.shapes, self._dtype = shapes, dtype
        self._make = make or (lambda rng, shape: rng.uniform(low, high, shape))

    def draw(self, rng, shape, dtype):
        values = np.asarray(self._make(rng, shape))
        dtype = np.dtype(self._dtype or dtype)
        return np.asarray(np.floor(values) if dtype.kind != "f" else values).astype(dtype)


def indices(*shapes, bound, low=0):
    return Values(*shapes, low=low, high=bound, dtype="int64")


def mask(*shapes):
    return Values(*shapes, low=0, high=2, dtype="bool")


class Case(NamedTuple):
    code: str
    variables: dict
    module: str | None
    dtypes: tuple[str, ...]
    gradients: bool  # whether they are compared
    compiles: bool  # false where the shape of a result depends on the values
    tolerance: float | None  # in float32; float64 gets its square

    def combinations(self):
        """Each one's dtype, and its variables, of which tensors are arrays."""
        names, rng = list(self.variables), np.random.default_rng(0)
        choices = [x.shapes if isinstance(x, Values) else x for x in self.variables.values()]
        for dtype, *chosen in itertools.product(self.dtypes, *choices):
            yield (
                dtype,
                {
                    name: source.draw(rng, value, dtype) if isinstance(source, Values) else value
                    for name, source, value in zip(
                        names, self.variables.values(), chosen, strict=True
                    )
                },
            )


def case(
    code, *, module=None, dtypes=FLOATS, gradients=True, compiles=True, tolerance=None, **variables
):
    return Case(code, variables, module, dtypes, gradients, compiles, tolerance)
