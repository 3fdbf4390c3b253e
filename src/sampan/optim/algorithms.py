"""The update rules, with PyTorch's formulas and defaults where it has them."""

from __future__ import annotations

from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import untouched_zeros, zeros, zeros_like
from sampan.ir import dtypes
from sampan.optim.optimizer import Optimizer, Params, Settings, State, state_dtype, whole_norm


class SGD(Optimizer):
    """Stochastic gradient descent, with plain or Nesterov's momentum."""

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
        return _zero_state(param, "momentum_buffer")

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

    def _moves_every_row(self, settings: Settings) -> bool:
        return settings["momentum"] is not None  # as in PyTorch, it carries all rows on


class Adagrad(Optimizer):
    """Divides each step by the root of the sum of all squared gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        rates = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay}
        super().__init__(
            params, {**rates, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        )

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        state = _zero_state(param, "sum")
        state["sum"].add_(settings["initial_accumulator_value"])
        return state

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _decayed(grad, param, settings)
        rate = settings["lr"] / (1 + (state["step"].add_(1) - 1) * settings["lr_decay"])
        param.sub_(grad / (state["sum"].add_(grad * grad).sqrt() + settings["eps"]), alpha=rate)


class RMSprop(Optimizer):
    """Divides each step by the root of a moving average of the squared gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        terms = {"weight_decay": weight_decay, "momentum": momentum, "centered": bool(centered)}
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps, **terms})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        names = ["square_avg"]
        if settings["momentum"] is not None:
            names.append("momentum_buffer")
        if settings["centered"]:
            names.append("grad_avg")
        return {name: _zeros(param) for name in names}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _decayed(grad, param, settings)
        variance = _average(state["square_avg"], grad * grad, settings["alpha"])
        if settings["centered"]:
            mean = _average(state["grad_avg"], grad, settings["alpha"])
            variance = (variance - mean * mean).clamp(min=0)  # rounding may take it below
        direction = grad / (variance.sqrt() + settings["eps"])
        if settings["momentum"] is not None:
            direction = state["momentum_buffer"].mul_(settings["momentum"]).add_(direction)
        param.sub_(direction, alpha=settings["lr"])


class Adadelta(Optimizer):
    """Scales each step by the ratio of the sizes of recent steps and of recent gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return {"square_avg": _zeros(param), "acc_delta": _zeros(param)}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _decayed(grad, param, settings)
        rho, eps = settings["rho"], settings["eps"]
        square = _average(state["square_avg"], grad * grad, rho)
        delta = ((state["acc_delta"] + eps) / (square + eps)).sqrt() * grad
        _average(state["acc_delta"], delta * delta, rho)
        param.sub_(delta, alpha=settings["lr"])


class Adam(Optimizer):
    """Steps by a moving average of the gradient, over the root of one of its square.

    `amsgrad` takes the largest that the second has been. A step is fused whatever `fused` is.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        fused: bool | None = None,
    ) -> None:
        terms = {"weight_decay": weight_decay, "amsgrad": bool(amsgrad)}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **terms})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        peak = ["max_exp_avg_sq"] if settings["amsgrad"] else []
        return _zero_state(param, "exp_avg", "exp_avg_sq", *peak)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        direction, correction = _adam(_decayed(grad, param, settings), state, settings)
        param.sub_(direction, alpha=settings["lr"] / correction)


class AdamW(Adam):
    """Adam, with the decay applied to the weights rather than added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        if settings["weight_decay"] is not None:
            param.mul_(1 - settings["lr"] * settings["weight_decay"])
        direction, correction = _adam(grad, state, settings)
        param.sub_(direction, alpha=settings["lr"] / correction)


class Adamax(Optimizer):
    """Adam, with a decaying maximum of the gradient's size in place of its second moment."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "exp_avg", "exp_inf")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _decayed(grad, param, settings)
        beta1, beta2 = settings["betas"]
        mean = _average(state["exp_avg"], grad, beta1)
        peak = state["exp_inf"].mul_(beta2).clamp_(min=grad.abs() + settings["eps"])
        param.sub_(mean / peak, alpha=settings["lr"] / (1 - beta1 ** state["step"].add_(1)))


class LARS(Optimizer):
    """SGD with momentum, in which each parameter's rate is scaled by
    `trust_coefficient * |w| / (|g| + weight_decay * |w|)` (You, Gitman and Ginsburg, 2017).

    A `trust_coefficient` of 0 leaves the scaling out, as is usual for biases and norms.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
    ) -> None:
        terms = {"momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **terms, "trust_coefficient": trust_coefficient})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return {} if settings["momentum"] is None else {"momentum_buffer": _zeros(param)}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        rate, trust = settings["lr"], settings["trust_coefficient"]
        if trust is not None:
            size, slope = whole_norm(param, settings), whole_norm(grad, settings)
            rate = rate * _trust_ratio(trust * size, _decayed(slope, size, settings))
        change = _decayed(grad, param, settings) * rate.to(param.dtype)
        if settings["momentum"] is not None:
            change = state["momentum_buffer"].mul_(settings["momentum"]).add_(change)
        param.sub_(change)


class LAMB(Adam):
    """AdamW's step, scaled for each parameter to `lr` times its norm (You et al., 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        direction, correction = _adam(grad, state, settings)
        direction = _decayed(direction / correction, param, settings)
        ratio = _trust_ratio(whole_norm(param, settings), whole_norm(direction, settings))
        param.sub_(direction, alpha=settings["lr"] * ratio)


def _zeros(param: Tensor) -> Tensor:
    if param.device.type == "cpu" and param.dtype is dtypes.float32 and param.is_contiguous():
        return untouched_zeros(param.shape)
    return zeros_like(param, dtype=state_dtype(param))


def _zero_state(param: Tensor, *names: str) -> State:
    step = zeros((), dtype=dtypes.int64, device=param.device)
    return {"step": step} | {name: _zeros(param) for name in names}


def _decayed(grad: Tensor, param: Tensor, settings: Settings) -> Tensor:
    decay = settings["weight_decay"]
    return grad if decay is None else grad.add(param, alpha=decay)


def _average(average: Tensor, value: Tensor, keep: Tensor) -> Tensor:
    """Move an exponential moving average on, in place."""
    return average.mul_(keep).add_(value, alpha=1 - keep)


def _adam(grad: Tensor, state: State, settings: Settings) -> tuple[Tensor, Tensor]:
    """Update Adam's moments. Returns its direction, and the scalar to divide that by."""
    beta1, beta2 = settings["betas"]
    step = state["step"].add_(1)
    mean = state["exp_avg"].add_(grad - state["exp_avg"], alpha=1 - beta1)
    square = _average(state["exp_avg_sq"], grad * grad, beta2)
    if settings["amsgrad"]:
        square = state["max_exp_avg_sq"].clamp_(min=square)
    scale = square.sqrt() * (1 - beta2**step).rsqrt() + settings["eps"]
    return mean / scale, 1 - beta1**step


def _trust_ratio(size: Tensor, step_size: Tensor) -> Tensor:
    """Their ratio; but 1 if either is zero, or a parameter that starts at zero would stay there."""
    return where((size > 0) & (step_size > 0), size / step_size, 1.0)
