"""L-BFGS (Nocedal and Wright, Numerical Optimization, algorithms 7.4, 3.5 and 3.6).

It decides on a value after nearly every operation, so its own arithmetic is NumPy's, on the host.
Only the closure is compiled. Its state and its choices are PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sampan.core.autograd import enable_grad, no_grad
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import array_of
from sampan.core.tensor.creation import tensor, zeros_like
from sampan.core.tensor.decorators import widened
from sampan.ir.node import Array
from sampan.optim.optimizer import Optimizer, Params

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of Wolfe's two conditions
_NARROWEST = 1e-9  # a bracket, as a change of any weight
_LEAST_CURVATURE = 1e-10  # of a pair that is worth remembering


class _Point(NamedTuple):
    """On the line that is searched."""

    length: float
    loss: float
    grad: Array
    slope: float


class LBFGS(Optimizer):
    """A quasi-Newton method for whole batches. One `step` calls its closure up to `max_eval` times.

    `line_search_fn` is None, for steps of `lr`, or "strong_wolfe".
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"LBFGS: lr must be a number from 0 up, not {lr!r}")
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(
                f"LBFGS: the only line search is 'strong_wolfe', not {line_search_fn!r}"
            )
        settings = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, settings)

    def add_param_group(self, param_group: Any) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: all parameters must be in one group")
        super().add_param_group(param_group)

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """`closure` clears the gradients, computes them, and returns the loss. So does this."""
        [group], closure = self.param_groups, enable_grad(closure)
        state: dict[str, Any] = self.state[group["params"][0]]
        state.setdefault("n_iter", 0)
        state["func_evals"] = state.get("func_evals", 0) + 1
        last_eval, tolerance = (
            state["func_evals"] - 1 + group["max_eval"],
            group["tolerance_change"],
        )

        def evaluate(length: float) -> _Point:
            self._assign(weights + length * direction)
            loss, grad = float(closure()), self._gradient()
            state["func_evals"] += 1
            return _Point(length, loss, grad, float(grad @ direction))

        first_loss = closure()
        loss, grad = float(first_loss), self._gradient()
        for iteration in range(1, group["max_iter"] + 1):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction, length = _direction(state, grad, group["history_size"]), float(group["lr"])
            if state["n_iter"] == 1:
                length *= min(1.0, 1 / float(np.abs(grad).sum()))
            state.update(d=tensor(direction), t=length, prev_flat_grad=tensor(grad), prev_loss=loss)
            start = _Point(0.0, loss, grad, float(grad @ direction))
            if start.slope > -tolerance:
                break
            weights = _flat(group["params"])
            if group["line_search_fn"]:
                trials, narrowest = (
                    last_eval - state["func_evals"],
                    _NARROWEST / _largest(direction),
                )
                found = _strong_wolfe(evaluate, start, length, trials, narrowest)
                self._assign(weights + found.length * direction)
            elif iteration < group["max_iter"]:
                found = evaluate(length)
            else:  # the next step starts by evaluating it
                self._assign(weights + length * direction)
                break
            state["t"], loss, grad = found.length, found.loss, found.grad
            is_still = _largest(direction) * abs(found.length) <= tolerance
            if state["func_evals"] >= last_eval or is_still or abs(loss - start.loss) < tolerance:
                break
        return first_loss

    def _gradient(self) -> Array:
        grads = (zeros_like(x) if x.grad is None else x.grad for x in self.param_groups[0].params)
        return _flat(x if isinstance(x, Tensor) else x.to_dense() for x in grads)

    def _assign(self, weights: Array) -> None:
        start = 0
        for param in self.param_groups[0].params:
            param.copy_(tensor(weights[start : start + param.numel()].reshape(param.shape)))
            start += param.numel()


def _values(x: Tensor) -> Array:
    return array_of(x, "LBFGS")


def _flat(tensors: Iterable[Tensor]) -> Array:
    return np.concatenate([_values(widened(x)).ravel() for x in tensors])


def _largest(vector: Array) -> float:
    return float(np.abs(vector).max())


def _direction(state: dict[str, Any], grad: Array, history_size: int) -> Array:
    """Remember the last move, and multiply `-grad` by the estimate of the inverse Hessian."""
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
        return -grad
    change, move = grad - _values(state["prev_flat_grad"]), _values(state["d"]) * float(state["t"])
    if (curvature := float(change @ move)) > _LEAST_CURVATURE:
        pair = {"old_dirs": tensor(change), "old_stps": tensor(move), "ro": 1 / curvature}
        state.update({name: [*state[name], x][-history_size:] for name, x in pair.items()})
        state["H_diag"] = curvature / float(change @ change)
    changes, moves = (map(_values, state[name]) for name in ("old_dirs", "old_stps"))
    history = list(zip(changes, moves, map(float, state["ro"]), strict=True))
    direction, shares = -grad, []
    for change, move, scale in reversed(history):
        shares.append(float(move @ direction) * scale)
        direction -= shares[-1] * change
    direction *= float(state["H_diag"])
    for change, move, scale in history:
        direction += (shares.pop() - float(change @ direction) * scale) * move
    return direction


def _strong_wolfe(
    evaluate: Callable[[float], _Point], start: _Point, length: float, trials: int, narrowest: float
) -> _Point:
    """A point where the loss has fallen enough and the slope has flattened, or the best found."""

    def is_too_high(point: _Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.length * start.slope

    def is_flat(point: _Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Go further and further, until such a point must lie between the last two.
    before, point, tried = start, evaluate(length), 0
    while tried < trials:
        if is_too_high(point) or (tried > 1 and point.loss >= before.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        bounds = point.length + (point.length - before.length) / 100, point.length * 10
        before, point, tried = point, evaluate(_cubic_minimum(before, point, *bounds)), tried + 1
    else:
        before = start

    # Narrow that bracket. A second trial in a row that is near an end is moved inwards.
    low, high = (before, point) if before.loss <= point.loss else (point, before)
    was_near_end = False
    for _ in range(tried, trials):
        least, most = sorted((low.length, high.length))
        if most - least < narrowest:
            break
        length, margin = _cubic_minimum(low, high, least, most), (most - least) / 10
        is_near_end = min(most - length, length - least) < margin
        if is_near_end and (was_near_end or not least < length < most):
            length, is_near_end = min(max(length, least + margin), most - margin), False
        point, was_near_end = evaluate(length), is_near_end
        if is_too_high(point) or point.loss >= low.loss:
            low, high = (low, point) if low.loss <= point.loss else (point, low)
        elif is_flat(point):
            return point
        else:
            low, high = point, low if point.slope * (high.length - low.length) >= 0 else high
    return low


def _cubic_minimum(a: _Point, b: _Point, least: float, most: float) -> float:
    """Of the cubic that has the losses and slopes of two points, within bounds."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        share = (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # it has none
        share = math.nan
    if math.isnan(share):
        return (least + most) / 2
    return min(max(b.length - (b.length - a.length) * share, least), most)
