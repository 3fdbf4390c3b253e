"""The update rules, with PyTorch's formulas and defaults where it has them.

`foreach`, `capturable` and `fused` choose among PyTorch's implementations, and change nothing here.
"""

from __future__ import annotations

from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full, untouched_zeros, zeros_like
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
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs a momentum and no dampening")
        terms = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        flags = _flags(maximize, differentiable, nesterov=nesterov)
        super().__init__(params, {"lr": lr, **terms, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        if settings["momentum"] is None:
            return {}
        return _zero_state(param, "momentum_buffer")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        direction = _gradient(param, grad, settings)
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
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        rates = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay}
        terms = {"initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, {**rates, **terms, **_flags(maximize, differentiable)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        state = _zero_state(param, "sum")
        state["sum"].add_(settings["initial_accumulator_value"])
        return state

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _gradient(param, grad, settings)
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
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        terms = {"weight_decay": weight_decay, "momentum": momentum}
        flags = _flags(maximize, differentiable, centered=centered)
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps, **terms, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        names = ["square_avg"]
        if settings["momentum"] is not None:
            names.append("momentum_buffer")
        if settings["centered"]:
            names.append("grad_avg")
        return _zero_state(param, *names)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _gradient(param, grad, settings)
        state["step"].add_(1)  # PyTorch loads no state without it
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
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        terms = {"rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **terms, **_flags(maximize, differentiable)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "square_avg", "acc_delta")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _gradient(param, grad, settings)
        state["step"].add_(1)  # PyTorch loads no state without it
        rho, eps = settings["rho"], settings["eps"]
        square = _average(state["square_avg"], grad * grad, rho)
        delta = ((state["acc_delta"] + eps) / (square + eps)).sqrt() * grad
        _average(state["acc_delta"], delta * delta, rho)
        param.sub_(delta, alpha=settings["lr"])


class Adam(Optimizer):
    """Steps by a moving average of the gradient, over the root of one of its square.

    `amsgrad` takes the largest that the second has been.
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
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        terms = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = _flags(
            maximize, differentiable, amsgrad=amsgrad, decoupled_weight_decay=decoupled_weight_decay
        )
        super().__init__(params, {"lr": lr, **terms, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        peak = ["max_exp_avg_sq"] if settings["amsgrad"] else []
        return _zero_state(param, "exp_avg", "exp_avg_sq", *peak)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        direction, correction = _adam(_gradient(param, grad, settings), state, settings)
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
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        flags = _flags(maximize, differentiable, decoupled_weight_decay=True)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **flags)

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        # A state loaded from Adam must not make it Adam.
        super().update(param, grad, state, {**settings, "decoupled_weight_decay": True})


class Adamax(Optimizer):
    """Adam, with a decaying maximum of the gradient's size in place of its second moment."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        terms = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **terms, **_flags(maximize, differentiable)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "exp_avg", "exp_inf")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _gradient(param, grad, settings)
        beta1, beta2 = settings["betas"]
        mean = _average(state["exp_avg"], grad, beta1)
        peak = state["exp_inf"].mul_(beta2).clamp_(min=grad.abs() + settings["eps"])
        param.sub_(mean / peak, alpha=settings["lr"] / (1 - beta1 ** state["step"].add_(1)))


class NAdam(Optimizer):
    """Adam with Nesterov's momentum, which `momentum_decay` warms up (Dozat, 2016)."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        terms = {"weight_decay": weight_decay, "momentum_decay": momentum_decay}
        flags = _flags(maximize, differentiable, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **terms, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "exp_avg", "exp_avg_sq") | {"mu_product": _scalar(param, 1)}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad = _gradient(param, grad, settings)
        (beta1, beta2), step = settings["betas"], state["step"].add_(1)
        now, ahead = (
            beta1 * (1 - 0.96 ** (x * settings["momentum_decay"]) / 2) for x in (step, step + 1)
        )
        product = state["mu_product"].mul_(now)
        mean, square = _moments(grad, state, settings)
        blend = grad * ((1 - now) / (1 - product)) + mean * (ahead / (1 - product * ahead))
        scale = (square / (1 - beta2**step)).sqrt() + settings["eps"]
        param.sub_(blend / scale, alpha=settings["lr"])


class RAdam(Optimizer):
    """Adam, with plain momentum until the second moment can be trusted (Liu et al., 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        flags = _flags(maximize, differentiable, decoupled_weight_decay=decoupled_weight_decay)
        terms = {"eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, "betas": betas, **terms, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "exp_avg", "exp_avg_sq")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        (beta1, beta2), step = settings["betas"], state["step"].add_(1)
        mean, square = _moments(_gradient(param, grad, settings), state, settings)
        # The length of the plain average that is like the second moment: at last, and now
        limit, correction = 2 / (1 - beta2) - 1, 1 - beta2**step
        length = limit - 2 * step * beta2**step / correction
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        adapted = mean / (square.sqrt() + settings["eps"]) * (ratio * correction).sqrt()
        param.sub_(where(length > 5, adapted, mean), alpha=settings["lr"] / (1 - beta1**step))


class SparseAdam(Optimizer):
    """Adam, with `eps` added before the bias is corrected. Every optimizer takes sparse rows."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **_flags(maximize)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        return _zero_state(param, "exp_avg", "exp_avg_sq")

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        (beta1, beta2), step = settings["betas"], state["step"].add_(1)
        mean, square = _moments(_gradient(param, grad, settings), state, settings)
        rate = settings["lr"] * (1 - beta2**step).sqrt() / (1 - beta1**step)
        param.sub_(mean / (square.sqrt() + settings["eps"]), alpha=rate)


class Rprop(Optimizer):
    """Each element has a step size, which grows while its gradient keeps its sign."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop: etas must be a factor below 1 and one above, not {etas}")
        flags = _flags(maximize, differentiable)
        super().__init__(params, {"lr": lr, "etas": etas, "step_sizes": step_sizes, **flags})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        state = _zero_state(param, "prev", "step_size")
        state["step_size"].add_(settings["lr"])
        return state

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad, (shrink, grow) = _gradient(param, grad, settings), settings["etas"]
        state["step"].add_(1)
        trend, size = grad * state["prev"], state["step_size"]
        size.copy_(where(trend > 0, size * grow, where(trend < 0, size * shrink, size)))
        size.clamp_(*settings["step_sizes"])
        param.sub_(state["prev"].copy_(where(trend < 0, 0.0, grad)).sign() * size)


class ASGD(Optimizer):
    """SGD at a falling rate. From step `t0` on, the state "ax" is the mean of the weights."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        terms = {"lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **terms, **_flags(maximize, differentiable)})

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        rates = {"eta": _scalar(param, 0).add_(settings["lr"]), "mu": _scalar(param, 1)}
        return _zero_state(param, "ax") | rates

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        grad, step = _gradient(param, grad, settings), state["step"].add_(1)
        rate, share, mean = state["eta"], state["mu"], state["ax"]
        param.mul_(1 - settings["lambd"] * rate).sub_(grad, alpha=rate)
        mean.copy_(where(share == 1, param, mean.add(param - mean, alpha=share)))
        slowing = (1 + settings["lambd"] * settings["lr"] * step) ** settings["alpha"]
        rate.copy_(settings["lr"] / slowing)
        share.copy_(1 / (step - settings["t0"]).clamp(min=1))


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
        direction, correction = _adam(-grad if settings.get("maximize") else grad, state, settings)
        direction = _decayed(direction / correction, param, settings)
        ratio = _trust_ratio(whole_norm(param, settings), whole_norm(direction, settings))
        param.sub_(direction, alpha=settings["lr"] * ratio)


def _flags(maximize: bool, differentiable: bool = False, **others: bool) -> dict[str, bool]:
    if differentiable:
        raise ValueError(
            "differentiable=True: no gradient flows through an optimizer's step; "
            "write the update out, from autograd.grad(create_graph=True)"
        )
    return {name: bool(x) for name, x in {**others, "maximize": maximize}.items()}


def _zeros(param: Tensor) -> Tensor:
    if param.device.type == "cpu" and param.dtype is dtypes.float32 and param.is_contiguous():
        return untouched_zeros(param.shape)
    return zeros_like(param, dtype=state_dtype(param))


def _scalar(param: Tensor, value: float) -> Tensor:
    return full((), value, dtype=state_dtype(param), device=param.device)


def _zero_state(param: Tensor, *names: str) -> State:
    """The count of steps is a float, as PyTorch needs it to be on a GPU."""
    return {"step": _scalar(param, 0)} | {name: _zeros(param) for name in names}


def _gradient(param: Tensor, grad: Tensor, settings: Settings) -> Tensor:
    """The gradient to descend, with the weight decay. If that is decoupled, `param` decays here."""
    grad, decay = -grad if settings.get("maximize") else grad, settings.get("weight_decay")
    if decay is None:
        return grad
    if not settings.get("decoupled_weight_decay"):
        return grad.add(param, alpha=decay)
    param.mul_(1 - settings["lr"] * decay)
    return grad


def _decayed(grad: Tensor, param: Tensor, settings: Settings) -> Tensor:
    decay = settings["weight_decay"]
    return grad if decay is None else grad.add(param, alpha=decay)


def _average(average: Tensor, value: Tensor, keep: Tensor) -> Tensor:
    """Move an exponential moving average on, in place."""
    return average.mul_(keep).add_(value, alpha=1 - keep)


def _moments(grad: Tensor, state: State, settings: Settings) -> tuple[Tensor, Tensor]:
    """Move on the averages of the gradient and of its square."""
    beta1, beta2 = settings["betas"]
    mean = state["exp_avg"].add_(grad - state["exp_avg"], alpha=1 - beta1)
    return mean, _average(state["exp_avg_sq"], grad * grad, beta2)


def _adam(grad: Tensor, state: State, settings: Settings) -> tuple[Tensor, Tensor]:
    """Update Adam's moments. Returns its direction, and the scalar to divide that by."""
    beta1, beta2 = settings["betas"]
    step = state["step"].add_(1)
    mean, square = _moments(grad, state, settings)
    if settings["amsgrad"]:
        square = state["max_exp_avg_sq"].clamp_(min=square)
    scale = square.sqrt() * (1 - beta2**step).rsqrt() + settings["eps"]
    return mean / scale, 1 - beta1**step


def _trust_ratio(size: Tensor, step_size: Tensor) -> Tensor:
    """Their ratio; but 1 if either is zero, or a parameter that starts at zero would stay there."""
    return where((size > 0) & (step_size > 0), size / step_size, 1.0)
