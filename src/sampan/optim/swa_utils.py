"""Averaging a model's weights while it trains, plainly (SWA) or exponentially (EMA)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from sampan.core.autograd import no_grad
from sampan.core.device import Device
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.nn.module import Module
from sampan.nn.normalization import BatchNormBase
from sampan.optim.optimizer import Optimizer
from sampan.optim.schedule import LRScheduler, per_group

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# Each takes the averages, the present values, and how many have been averaged.
Average: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
AverageInPlace: TypeAlias = Callable[[list[Tensor], list[Tensor], Any], None]


def get_swa_avg_fn() -> Average:
    """The plain mean."""
    return _mean


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """A moving average that keeps the share `decay` at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"the decay of a moving average must be from 0 to 1, not {decay}")
    return lambda average, value, count: average + (value - average) * (1 - decay)


def get_swa_multi_avg_fn() -> AverageInPlace:
    """`get_swa_avg_fn`, in place on lists of tensors."""
    return _in_place(_mean)


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """`get_ema_avg_fn`, in place on lists of tensors."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model`, whose parameters `update_parameters` averages: by default, plainly.

    Buffers are averaged too with `use_buffers`, and otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: str | Device | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model)
        if device is not None:
            self.module.to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.use_buffers = use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        averages, given = (
            [*x.parameters(), *(x.buffers() if self.use_buffers else ())]
            for x in (self.module, model)
        )
        values = [x.detach().to(own.device) for own, x in zip(averages, given, strict=True)]
        update = self.multi_avg_fn or _in_place(self.avg_fn or _mean)
        (update if self.n_averaged else _in_place(_latest))(averages, values, self.n_averaged)
        if not self.use_buffers:
            for own, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
                own.copy_(buffer)
        self.n_averaged.add_(1)


class SWALR(LRScheduler):
    """Moves the rate from what it finds to `swa_lr` in `anneal_epochs` steps, and holds it."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                f"SWALR: anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}"
            )
        if anneal_epochs < 0:
            raise ValueError(f"SWALR: anneal_epochs cannot be negative, as {anneal_epochs} is")
        rates = per_group("SWALR", "rates", swa_lr, optimizer)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs = anneal_epochs
        self._anneal_strategy = anneal_strategy
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        settings, step = self.optimizer.param_groups[group], self._step_count - 1
        if step >= self.anneal_epochs:
            return {"lr": settings["swa_lr"]}
        kept = self._remaining(step) / self._remaining(max(step - 1, 0))
        return {"lr": settings["swa_lr"] + (settings["lr"] - settings["swa_lr"]) * kept}

    def _remaining(self, step: int) -> float:
        done = step / self.anneal_epochs
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: str | Device | None = None) -> None:
    """Give the batch norms the mean statistics of one pass. A batch's first item is the input."""
    momenta = {x: x.momentum for x in model.modules() if isinstance(x, BatchNormBase)}
    if not momenta:
        return
    was_training = model.training
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


def _mean(average: Tensor, value: Tensor, count: Tensor | int) -> Tensor:
    return average + (value - average) / (count + 1)


def _latest(average: Tensor, value: Tensor, count: Any) -> Tensor:
    return value


def _in_place(function: Average) -> AverageInPlace:
    @no_grad()
    def update(averages: list[Tensor], values: list[Tensor], count: Any) -> None:
        for average, value in zip(averages, values, strict=True):
            average.copy_(function(average, value, count))

    return update
