"""The update rules, with PyTorch's formulas and defaults."""

from __future__ import annotations

from sampan.core.creation import zeros, zeros_like
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.ir import dtypes
from sampan.optim.optimizer import Optimizer, Params, Settings, State


class SGD(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs a momentum and no dampening")
        terms = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **terms, "nesterov": bool(nesterov)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        if settings["momentum"] is None:
            return {}
        return {"step": zeros((), dtype=dtypes.int64), "momentum_buffer": zeros_like(param)}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        direction = _decayed(grad, param, settings)
        momentum = settings["momentum"]
        if momentum is not None:
            share = where(state["step"].add_(1) == 1, 1.0, 1 - settings["dampening"])
            velocity = state["momentum_buffer"].mul_(momentum).add_(direction, alpha=share)
            direction = (
                direction.add(velocity, alpha=momentum) if settings["nesterov"] else velocity
            )
        param.sub_(direction, alpha=settings["lr"])


class Adam(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"Adam: betas must be a pair, not {betas!r}")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        step = zeros((), dtype=dtypes.int64)
        return {"step": step, "exp_avg": zeros_like(param), "exp_avg_sq": zeros_like(param)}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _decayed(grad, param, settings)
        beta1, beta2 = settings["betas"]
        step = state["step"].add_(1)
        mean = state["exp_avg"].add_(grad - state["exp_avg"], alpha=1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).add_(grad * grad, alpha=1 - beta2)
        scale = square.sqrt() * (1 - beta2**step).rsqrt() + settings["eps"]
        param.sub_(mean / scale, alpha=settings["lr"] / (1 - beta1**step))


def _decayed(grad: Tensor, param: Tensor, settings: Settings) -> Tensor:
    decay = settings["weight_decay"]
    return grad if decay is None else grad.add(param, alpha=decay)
