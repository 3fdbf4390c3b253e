"""Products of 16-bit operands. They are the only arithmetic that is not done in float32.

This comes last among the graph's passes, so the others see nothing but float32 products.
"""

from __future__ import annotations

from collections.abc import Sequence

from sampan.compiler.target import HalfProducts
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph, rewrite
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK, CORRELATE
from sampan.ir.primitives.elementwise import CAST, cast
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.scan import RESULT, SCAN, Loop

_PRODUCTS = (MATMUL, CONVOLVE, CONVOLVE_BACK, CORRELATE)
ALL_HALF_PRODUCTS = [(op, dtype) for op in _PRODUCTS for dtype in (dtypes.float16, dtypes.bfloat16)]


def narrow_products(graph: Graph, mixed: DType | None, native: HalfProducts) -> Graph:
    """With a `mixed` type, round the operands and results of all float32 products to it.

    The device's `native` products are given 16-bit operands, the user's own included.
    """
    results: dict[Node, list[Node]] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op is SCAN:
            results[node] = _narrowed_scan(node.with_inputs(inputs), mixed, native)
        elif node.op is RESULT:
            position: int = node.attrs["position"]
            return results[node.inputs[0]][position]
        elif mixed and node.op in _PRODUCTS and node.dtype is dtypes.float32:
            product = _product(node, [_narrowed(x, mixed) for x in inputs], native)
            return cast(product, dtypes.float32)
        elif node.op is CAST and node.dtype.is_half and inputs[0].op in _PRODUCTS:
            operands = [_narrowed(x, node.dtype) for x in inputs[0].inputs]
            if all(map(_is_exact, inputs[0].inputs, operands)):
                return _product(inputs[0], operands, native)
        return None

    return rewrite(graph, rule)


def _product(like: Node, operands: Sequence[Node], native: HalfProducts) -> Node:
    """Calling a primitive widens its operands again."""
    make = like.op.build if (like.op, operands[0].dtype) in native else like.op
    return make(*operands, **like.attrs)


def _narrowed(x: Node, dtype: DType) -> Node:
    """The cast goes before any rearrangement, so that a matrix and its transpose share one."""
    if x.op in (views.RESHAPE, views.PERMUTE):
        return x.op(_narrowed(x.inputs[0], dtype), **x.attrs)
    return x.inputs[0] if x.op is CAST and x.inputs[0].dtype is dtype else cast(x, dtype)


def _is_exact(wide: Node, narrow: Node) -> bool:
    return wide.op is CAST and wide.inputs[0] is narrow


def _narrowed_scan(scan: Node, mixed: DType | None, native: HalfProducts) -> list[Node]:
    """Closing the loop again leaves the casts of its weights outside."""
    loop, stacked = Loop.open(scan)
    outputs = loop.outputs(stacked)
    varying = loop.varying(outputs)
    outside = {x for node in varying for x in node.inputs if x not in varying}
    body = Graph([*outside, *(x for x in outputs if x not in varying)], outputs)
    finals, stacks = loop.close(loop.set_outputs(narrow_products(body, mixed, native).outputs))
    return [*finals, *stacks]
