"""C for the transforms of Winograd's method, which winograd.h applies down and across a tile."""

from __future__ import annotations

import functools

import numpy as np

from sampan.compiler.render import block
from sampan.compiler.winograd import backward_axis, forward_axis
from sampan.ir.node import Array, Primitive
from sampan.ir.primitives.convolution import CONVOLVE_BACK, CORRELATE, Windows


@functools.cache
def define_transforms(op: Primitive, windows: Windows, tile: tuple[int, int]) -> str:
    """Those of the `source` and the `factor` that it meets, and the one that gives the `result`."""
    make_axis = backward_axis if op is CONVOLVE_BACK else forward_axis
    lines = [f"enum {{ IS_BACKWARD = {int(op is CONVOLVE_BACK)} }};"]
    for way, window, size in zip(("down", "across"), windows, tile, strict=True):
        axis = make_axis(window, size)
        factor, result = axis.filter, axis.result
        if op is CORRELATE:  # the windows' gradients go in, and the taps' come out
            factor, result = result, factor
        constants = {
            "points": len(axis.source),
            "source": axis.source.shape[1],
            "factor": factor.shape[1],
            "result": result.shape[1],
            "first": axis.first,
            "step": axis.step,
            "outputs": axis.result.shape[1],
            "taps": axis.filter.shape[1],
            "anchors": len(axis.anchors()),
        }
        listed = ", ".join(f"{name}_{way} = {value}" for name, value in constants.items())
        lines.append(f"enum {{ {listed.upper()} }};")
        lines.append(_table(f"reads_{way}", axis.reads()))
        lines.append(_table(f"anchor_{way}", np.array(axis.anchors())))
        for role, matrix in (("source", axis.source), ("factor", factor), ("result", result.T)):
            header = f"INLINE void {role}_{way}(vector *out, const vector *in)"
            lines += block(header, _multiply(matrix))
    return "\n".join(lines)


def _table(name: str, values: Array) -> str:
    sizes = "".join(f"[{size}]" for size in values.shape)
    braced = str(values.tolist()).replace("[", "{").replace("]", "}")
    return f"static const int {name.upper()}{sizes} = {braced};"


def _multiply(matrix: Array) -> list[str]:
    """Statements for `out = matrix @ in`. Two rows or columns that differ only in their signs are
    worked out together, from half their sum and half their difference.
    """
    lines, matrix = [], matrix.copy()
    names = [f"in[{n}]" for n in range(matrix.shape[1])]
    for n in _mirrored(matrix.T):
        a, b = names[n : n + 2]
        lines.append(f"const vector sum{n} = {a} + {b}, difference{n} = {a} - {b};")
        names[n : n + 2] = f"sum{n}", f"difference{n}"
        matrix[:, n], matrix[:, n + 1] = _halves(*matrix.T[n : n + 2])
    results = [_combination(row, names) for row in matrix]
    for n in _mirrored(matrix):
        even, odd = (_combination(half, names) for half in _halves(*matrix[n : n + 2]))
        lines.append(f"const vector even{n} = {even}, odd{n} = {odd};")
        results[n : n + 2] = f"even{n} + odd{n}", f"even{n} - odd{n}"
    return lines + [f"out[{n}] = {result};" for n, result in enumerate(results)]


def _mirrored(rows: Array) -> list[int]:
    """The first of each pair of neighbours that agree in some signs and in all magnitudes."""
    found: list[int] = []
    for n in range(len(rows) - 1):
        is_pair = np.array_equal(abs(rows[n]), abs(rows[n + 1]))
        if is_pair and n - 1 not in found and all(x.any() for x in _halves(*rows[n : n + 2])):
            found.append(n)
    return found


def _halves(first: Array, second: Array) -> tuple[Array, Array]:
    return (first + second) / 2, (first - second) / 2


def _combination(factors: Array, names: list[str]) -> str:
    """A term that needs no multiplication comes first, so that each other is one multiply-add."""
    terms = sorted(zip(factors, names, strict=True), key=lambda term: term[0] != 1)
    return " ".join(_term(*term) for term in terms if term[0]).removeprefix("+ ")


def _term(factor: float, name: str) -> str:
    product = name if abs(factor) == 1 else f"{abs(factor):#.9g}f * {name}"
    return f"{'+' if factor > 0 else '-'} {product}"
