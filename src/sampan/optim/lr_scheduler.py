"""Learning-rate schedules, with PyTorch's formulas and defaults."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from sampan.core.context import TraceError, context
from sampan.optim.group import ParameterGroup
from sampan.optim.optimizer import Optimizer

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """A subclass gives the optimizer's settings for each step in turn.

    Settings live in tensors, so a compiled training step follows them without a new trace.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.last_epoch = 0  # PyTorch's name for the number of steps taken
        self._scheduled = {"lr"}  # the names of the settings that this schedule changes
        self._move_to(0)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        """The settings, such as "lr", of the optimizer's nth group after `step` steps.

        The group still holds those of the step before, and its first rate as `initial_lr`.
        """
        raise NotImplementedError

    def step(self) -> None:
        """Advance. Call this after the optimizer's step, outside any compiled function."""
        if context.trace:
            raise TraceError("call a scheduler's step() after the compiled function, not in it")
        self._move_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Where the schedule stands, as data that JSON can hold. Its arguments are not included."""
        groups = self.optimizer.param_groups
        return {
            "last_epoch": self.last_epoch,
            "initial_lrs": [group.initial_lr for group in groups],
            "settings": [{name: x[name] for name in sorted(self._scheduled)} for x in groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, whether the optimizer's is loaded before or after."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if state_dict.keys() != self.state_dict().keys():
            raise ValueError(f"{name}: the saved state is that of another kind of schedule")
        saved = _per_group(name, "saved settings", state_dict["settings"], self.optimizer)
        for group, rate, settings in zip(groups, state_dict["initial_lrs"], saved, strict=True):
            group.initial_lr = rate
            self._apply(group, settings)
        self.last_epoch = state_dict["last_epoch"]

    def _move_to(self, step: int) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            if group.initial_lr is None:
                group.initial_lr = group["lr"]
            self._apply(group, self.settings_at(step, number))
        self.last_epoch = step

    def _apply(self, group: ParameterGroup, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            group[name] = value
        self._scheduled.update(settings)


class _Multiplying(LRScheduler):
    """Multiplies whatever rate it finds, so that schedules which step together compound."""

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        return {"lr": self.optimizer.param_groups[group]["lr"] * self._factor(step)}


class LinearLR(_Multiplying):
    """A warm-up: the rate's factor moves from `start_factor` to `end_factor`, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR: start_factor must be above 0, end_factor at least 0, and both at "
                f"most 1, not {start_factor} and {end_factor}"
            )
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = _steps("LinearLR: total_iters", total_iters, least=0)
        super().__init__(optimizer)

    def _factor(self, step: int) -> float:
        if step == 0:
            return self.start_factor
        return self._level(step) / self._level(step - 1) if step <= self.total_iters else 1.0

    def _level(self, step: int) -> float:
        return self.start_factor * (self.total_iters - step) + self.end_factor * step


class StepLR(_Multiplying):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size = _steps("StepLR: step_size", step_size, least=1)
        self.gamma = gamma
        super().__init__(optimizer)

    def _factor(self, step: int) -> float:
        return self.gamma if step and step % self.step_size == 0 else 1.0


class MultiStepLR(_Multiplying):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones = [_steps("MultiStepLR: a milestone", x, least=0) for x in milestones]
        self.gamma = gamma
        super().__init__(optimizer)

    def _factor(self, step: int) -> float:
        return self.gamma ** self.milestones.count(step)


class ExponentialLR(_Multiplying):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = gamma
        super().__init__(optimizer)

    def _factor(self, step: int) -> float:
        return self.gamma if step else 1.0


class CosineAnnealingLR(LRScheduler):
    """The rate follows a cosine down to `eta_min` at step `T_max`, and then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = _steps("CosineAnnealingLR: T_max", T_max, least=1)
        self.eta_min = eta_min
        super().__init__(optimizer)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        settings = self.optimizer.param_groups[group]
        if step == 0:
            return {"lr": settings["lr"]}
        before, now = (1 + math.cos(math.pi * n / self.T_max) for n in (step - 1, step))
        if (step - 1) % (2 * self.T_max) == self.T_max:  # at the bottom, nothing is left to scale
            assert settings.initial_lr is not None
            return {"lr": settings["lr"] + (settings.initial_lr - self.eta_min) * now / 2}
        return {"lr": self.eta_min + (settings["lr"] - self.eta_min) * now / before}


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. Each group may have its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        self.lr_lambdas = _per_group("LambdaLR", "functions", lr_lambda, optimizer)
        super().__init__(optimizer)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        return {"lr": self.optimizer.param_groups[group].initial_lr * self.lr_lambdas[group](step)}


class SequentialLR(LRScheduler):
    """At each of the `milestones` the next schedule starts, from the optimizer's first rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
            raise ValueError(
                "SequentialLR: needs one milestone between each two schedules, in rising order, "
                f"but got {list(milestones)} for {len(schedulers)} schedules"
            )
        if any(scheduler.optimizer is not optimizer for scheduler in schedulers):
            raise ValueError("SequentialLR: every schedule must belong to the same optimizer")
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise ValueError(
                "SequentialLR: ReduceLROnPlateau needs a metric; step it beside this schedule"
            )
        self.schedulers = list(schedulers)
        self.milestones = [_steps("SequentialLR: a milestone", x, least=0) for x in milestones]
        super().__init__(optimizer)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        turn = bisect.bisect_right(self.milestones, step)
        start = self.milestones[turn - 1] if turn else 0
        if step == start:
            settings = self.optimizer.param_groups[group]
            settings["lr"] = settings.initial_lr
        return self.schedulers[turn].settings_at(step - start, group)


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and then falls almost to zero; the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        self.max_lrs = _per_group("OneCycleLR", "rates", max_lr, optimizer)
        if total_steps is None and epochs is not None and steps_per_epoch is not None:
            total_steps = epochs * steps_per_epoch
        elif total_steps is None or (epochs, steps_per_epoch) != (None, None):
            raise TypeError("OneCycleLR: give either total_steps, or epochs and steps_per_epoch")
        if total_steps < 1:
            raise ValueError(f"OneCycleLR: total_steps must be positive, not {total_steps}")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"OneCycleLR: pct_start must be from 0 to 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                f"OneCycleLR: anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}"
            )
        if cycle_momentum and not optimizer.defaults.keys() & {"betas", "momentum"}:
            raise ValueError("OneCycleLR: this optimizer has no momentum; set cycle_momentum=False")
        self.total_steps = total_steps
        self.pct_start = pct_start
        self.anneal_strategy = anneal_strategy
        self.cycle_momentum = cycle_momentum
        self.base_momentum = base_momentum
        self.max_momentum = max_momentum
        self.div_factor = div_factor
        self.final_div_factor = final_div_factor
        super().__init__(optimizer)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        if step > self.total_steps:
            raise ValueError(f"OneCycleLR: the cycle ended after {self.total_steps} steps")
        peak = self.max_lrs[group]
        first = peak / self.div_factor
        rate = self._along_cycle(step, first, peak, first / self.final_div_factor)
        if not self.cycle_momentum:
            return {"lr": rate}
        momentum = self._along_cycle(step, self.max_momentum, self.base_momentum, self.max_momentum)
        betas = self.optimizer.param_groups[group].get("betas")
        if betas is None:
            return {"lr": rate, "momentum": momentum}
        return {"lr": rate, "betas": (momentum, betas[1])}

    def _along_cycle(self, step: int, first: float, middle: float, last: float) -> float:
        turn, end = self.pct_start * self.total_steps - 1, self.total_steps - 1
        step = min(step, end)
        if step < turn:
            return self._anneal(first, middle, step / turn)
        return self._anneal(middle, last, (step - turn) / (end - turn) if step > turn else 0.0)

    def _anneal(self, start: float, stop: float, fraction: float) -> float:
        remaining = 1 - fraction
        if self.anneal_strategy == "cos":
            remaining = (1 + math.cos(math.pi * fraction)) / 2
        return stop + (start - stop) * remaining


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` after more than `patience` steps without a better metric."""

    _PROGRESS = ("best", "num_bad_epochs", "cooldown_counter")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"ReduceLROnPlateau: mode must be 'min' or 'max', not {mode!r}")
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(
                f"ReduceLROnPlateau: threshold_mode must be 'rel' or 'abs', not {threshold_mode!r}"
            )
        if not 0 <= factor < 1:
            raise ValueError(f"ReduceLROnPlateau: factor must be from 0 to below 1, not {factor}")
        self.mode = mode
        self.factor = factor
        self.patience = patience
        self.threshold = threshold
        self.threshold_mode = threshold_mode
        self.cooldown = cooldown
        self.min_lrs = _per_group("ReduceLROnPlateau", "lowest rates", min_lr, optimizer)
        self.eps = eps
        self.best: float | None = None
        self.num_bad_epochs = 0
        self.cooldown_counter = 0
        super().__init__(optimizer)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        rate = self.optimizer.param_groups[group]["lr"]
        lower = max(rate * self.factor, self.min_lrs[group])
        is_due = self.num_bad_epochs > self.patience and rate - lower > self.eps
        return {"lr": lower if is_due else rate}

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Advance, given the latest value of the metric, such as a validation loss."""
        value = float(metrics)
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        super().step()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {name: getattr(self, name) for name in self._PROGRESS}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        vars(self).update({name: state_dict[name] for name in self._PROGRESS})

    def _improves(self, value: float) -> bool:
        if self.best is None:
            return math.isfinite(value)
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return value < self.best - margin if self.mode == "min" else value > self.best + margin


def _per_group(owner: str, what: str, value: Any, optimizer: Optimizer) -> list[Any]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{owner}: got {len(values)} {what} for {groups} groups")
    return values


def _steps(what: str, value: int, least: int) -> int:
    if not value >= least or value % 1:
        raise ValueError(f"{what} must be a whole number, at least {least}, not {value!r}")
    return int(value)
