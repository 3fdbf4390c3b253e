"""Matrix products."""

from __future__ import annotations

from sampan.core.einsum import contract
from sampan.core.operations import broadcast_shape
from sampan.core.tensor import Tensor
from sampan.formats.onnx.refusals import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.sizes import describe


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = broadcast_shape("matmul", [a.shape[:-2], b.shape[:-2]])
    require_room((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    broadcast: bool = False,  # before opset 7, `c` needed this to broadcast
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input {describe(b.shape)} must be a matrix")
    left = a.transpose(-2, -1) if transA and a.ndim > 1 else a
    y = _scaled(matmul(left, b.T if transB else b), alpha)
    if c is not None and beta:
        y = y + _scaled(c, beta).expand(y.shape)
    return y.to(a.dtype)


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contract(equation, operands, require_room)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
