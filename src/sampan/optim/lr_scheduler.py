"""Learning-rate schedules, with PyTorch's formulas and defaults."""

from __future__ import annotations

import bisect
import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from sampan.core.context import TraceError, context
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
    """A subclass defines `get_lr`, as in PyTorch, or `settings_at`.

    Settings live in tensors, so a compiled training step follows them without a new trace.
    `last_epoch` is the number of steps taken. Give it to go on from the optimizer's loaded rates.
    """

    _is_initial = False  # during the step that the constructor takes
    _has_replaced_loaded_rates = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: last_epoch needs each group's 'initial_lr'; "
                    "load the optimizer's state first"
                )
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._scheduled = ["lr"]  # the names of the settings that this schedule changes
        found = self._rates()
        self._initial_step()
        self._has_replaced_loaded_rates = optimizer._is_loaded and self._rates() != found

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        """The settings, such as "lr", of the optimizer's nth group after `step` steps.

        The group still holds those of the step before, and its first rate as `initial_lr`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define get_lr or settings_at")

    def get_lr(self) -> list[float]:
        """The rate of each group after `last_epoch` steps, which `step` then assigns."""
        rates = []
        for number, group in enumerate(self.optimizer.param_groups):
            others = dict(self.settings_at(self.last_epoch, number))
            rates.append(others.pop("lr", group["lr"]))
            group.update(others)
            self._scheduled += [name for name in others if name not in self._scheduled]
        return rates

    def step(self, epoch: int | None = None) -> None:
        """Advance, or go to `epoch`. Call this after the optimizer's step, uncompiled."""
        _refuse_trace()
        self._step_count += 1
        self._update_lr(epoch)

    def get_last_lr(self) -> list[float]:
        """The rates that this schedule last set."""
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        """The schedule's attributes, a subclass's included. JSON can hold the built-in ones."""
        unsaved = "optimizer", "_is_initial", "_has_replaced_loaded_rates"
        state = {name: _saved(x) for name, x in vars(self).items() if name not in unsaved}
        groups = self.optimizer.param_groups
        return state | {"settings": [{name: x[name] for name in self._scheduled} for x in groups]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. The optimizer's, loaded before or after, has the rates."""
        name, own, state = type(self).__name__, self.state_dict(), dict(state_dict)
        is_brief = "initial_lrs" in state
        if state.keys() - {*own, "initial_lrs"} and own.keys() - state.keys():
            raise ValueError(f"{name}: the saved state is that of another kind of schedule")
        if is_brief:
            state = {key: x for key, x in self._completed(state).items() if key in own}
        saved_settings = state.pop("settings", None)
        if saved_settings and (is_brief or self._has_replaced_loaded_rates):
            saved_settings = _per_group(name, "saved settings", saved_settings, self.optimizer)
            for group, settings in zip(self.optimizer.param_groups, saved_settings, strict=True):
                group.update(settings)
        self._has_replaced_loaded_rates = False
        vars(self).update({key: _restored(vars(self).get(key), x) for key, x in state.items()})

    def _completed(self, brief: dict[str, Any]) -> dict[str, Any]:
        """From the state that version 1 of a checkpoint has, which leaves out the arguments."""
        first_rates = brief.pop("initial_lrs")
        for group, rate in zip(self.optimizer.param_groups, first_rates, strict=False):
            if "max_lr" not in group:  # a cycle's first rate comes from its arguments
                group["initial_lr"] = rate
        return brief | {
            "base_lrs": [group["initial_lr"] for group in self.optimizer.param_groups],
            "_last_lr": [settings["lr"] for settings in brief["settings"]],
            "_step_count": brief["last_epoch"] + 1,
        }

    # The private names from here on are PyTorch's, which its users' subclasses override and call.

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if epoch is not None and hasattr(self, "_get_closed_form_lr"):
            self._assign(self._get_closed_form_lr())
            return
        if epoch == 0 and type(self).get_lr is LRScheduler.get_lr:
            self._assign(self.base_lrs)  # `settings_at` may go on from the rate that it finds
        self._assign(self.get_lr())

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _assign(self, rates: Iterable[float]) -> None:
        rates = _per_group(type(self).__name__, "rates", list(rates), self.optimizer)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _entry(self, name: str, group: int) -> Any:
        """A group's entry in one of the schedule's lists, which a group added later lacks."""
        return _per_group(type(self).__name__, name, getattr(self, name), self.optimizer)[group]


class _Multiplying(LRScheduler):
    """Multiplies whatever rate it finds, so that schedules which step together compound."""

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def _factor_so_far(self, step: int) -> float:
        raise NotImplementedError

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        return {"lr": self.optimizer.param_groups[group]["lr"] * self._factor(step)}

    def _get_closed_form_lr(self) -> list[float]:
        return [rate * self._factor_so_far(self.last_epoch) for rate in self.base_lrs]


class LinearLR(_Multiplying):
    """A warm-up: the rate's factor moves from `start_factor` to `end_factor`, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR: start_factor must be above 0, end_factor at least 0, and both at "
                f"most 1, not {start_factor} and {end_factor}"
            )
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = _steps("LinearLR: total_iters", total_iters, least=0)
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        if step == 0:
            return self.start_factor
        if self._is_initial or step > self.total_iters:
            return 1.0
        return self._level(step) / self._level(step - 1)

    def _factor_so_far(self, step: int) -> float:
        if step == 0:
            return self.start_factor
        if step >= self.total_iters:
            return self.end_factor
        return self._level(step) / self.total_iters

    def _level(self, step: int) -> float:
        return self.start_factor * (self.total_iters - step) + self.end_factor * step


class StepLR(_Multiplying):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = _steps("StepLR: step_size", step_size, least=1)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma if step and step % self.step_size == 0 else 1.0

    def _factor_so_far(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


class MultiStepLR(_Multiplying):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = Counter(
            _steps("MultiStepLR: a milestone", x, least=0) for x in milestones
        )
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** Counter(self.milestones)[step]

    def _factor_so_far(self, step: int) -> float:
        return self.gamma ** sum(x <= step for x in Counter(self.milestones).elements())


class ExponentialLR(_Multiplying):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return 1.0 if self._is_initial else self.gamma

    def _factor_so_far(self, step: int) -> float:
        return self.gamma**step


class CosineAnnealingLR(LRScheduler):
    """The rate follows a cosine down to `eta_min` at step `T_max`, and then rises again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max = _steps("CosineAnnealingLR: T_max", T_max, least=1)
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        rate = self.optimizer.param_groups[group]["lr"]
        if self._is_initial:
            return {"lr": rate}
        before, now = self._height(step - 1), self._height(step)
        if (step - 1) % (2 * self.T_max) == self.T_max:  # at the bottom, nothing is left to scale
            return {"lr": rate + (self._entry("base_lrs", group) - self.eta_min) * now / 2}
        return {"lr": self.eta_min + (rate - self.eta_min) * now / before}

    def _get_closed_form_lr(self) -> list[float]:
        share = self._height(self.last_epoch) / 2
        return [rate * share + self.eta_min * (1 - share) for rate in self.base_lrs]

    def _height(self, step: int) -> float:
        return 1 + math.cos(math.pi * step / self.T_max)


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. Each group may have its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _per_group("LambdaLR", "functions", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        return {"lr": self._entry("base_lrs", group) * self._entry("lr_lambdas", group)(step)}


class SequentialLR(LRScheduler):
    """At each of the `milestones` the next schedule starts, from the optimizer's first rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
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
        self.optimizer = optimizer
        self.last_epoch = last_epoch + 1
        self._schedulers = list(schedulers)
        self._milestones = [_steps("SequentialLR: a milestone", x, least=0) for x in milestones]
        self._scheduled = sorted({name for each in schedulers for name in each._scheduled})
        self._has_replaced_loaded_rates = optimizer._is_loaded
        # Each schedule has taken its first step on being made, which only the first one should.
        self._assign(group["initial_lr"] for group in optimizer.param_groups)
        self._step_back()
        first, _ = self._turn(0)
        first._initial_step()
        self._last_lr = first.get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        """Advance. Call this after the optimizer's step, uncompiled."""
        _refuse_trace()
        self.last_epoch += 1
        schedule, start = self._turn(self.last_epoch)
        if self.last_epoch == start and schedule is not self._schedulers[0]:
            schedule._update_lr(0)
        else:
            schedule.step()
        self._last_lr = schedule.get_last_lr()

    def _update_lr(self, epoch: int | None = None) -> None:
        assert epoch is not None  # only an outer sequence calls this, when this one's turn comes
        schedule, start = self._turn(epoch)
        schedule._update_lr(epoch - start)
        self.last_epoch, self._last_lr = epoch, schedule.get_last_lr()

    def _turn(self, step: int) -> tuple[LRScheduler, int]:
        """The schedule that `step` falls to, and the step at which that starts."""
        turn = bisect.bisect_right(self._milestones, step)
        return self._schedulers[turn], self._milestones[turn - 1] if turn else 0

    def _step_back(self) -> None:
        for schedule in self._schedulers:
            if isinstance(schedule, SequentialLR):
                schedule._step_back()
            else:
                schedule.last_epoch -= 1

    def _completed(self, brief: dict[str, Any]) -> dict[str, Any]:
        step, starts = brief["last_epoch"], [0, *self._milestones]
        parts = [brief | {"last_epoch": max(step - start, -1)} for start in starts]
        return super()._completed(brief) | {"_schedulers": parts}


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
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        last_epoch: int = -1,
    ) -> None:
        peaks = _per_group("OneCycleLR", "rates", max_lr, optimizer)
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
        lows, highs = (
            _per_group("OneCycleLR", "momenta", x, optimizer) for x in (base_momentum, max_momentum)
        )
        if last_epoch == -1:  # otherwise the groups have these from the optimizer's state
            for group, peak, low, high in zip(
                optimizer.param_groups, peaks, lows, highs, strict=True
            ):
                first = peak / div_factor
                group.update(initial_lr=first, max_lr=peak, min_lr=first / final_div_factor)
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        if step > self.total_steps:
            raise ValueError(f"OneCycleLR: the cycle ended after {self.total_steps} steps")
        ends = self.optimizer.param_groups[group]
        if "max_lr" not in ends:
            raise KeyError(
                f"OneCycleLR: group {group} has no 'max_lr'; add groups before the cycle"
            )
        rate = self._along_cycle(step, ends["initial_lr"], ends["max_lr"], ends["min_lr"])
        if not self.cycle_momentum:
            return {"lr": rate}
        high, low = ends["max_momentum"], ends["base_momentum"]
        momentum = self._along_cycle(step, high, low, high)
        betas = ends.get("betas")
        if betas is None:
            return {"lr": rate, "momentum": momentum}
        return {"lr": rate, "betas": (momentum, betas[1])}

    def _along_cycle(self, step: int, first: float, middle: float, last: float) -> float:
        turn, end = self.pct_start * self.total_steps - 1, self.total_steps - 1
        if self.anneal_strategy == "linear" or turn == end:  # a line would go on below zero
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

    best: float
    num_bad_epochs: int
    cooldown_counter: int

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
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.optimizer = optimizer
        self.last_epoch = 0
        self._scheduled = ["lr"]
        self._last_lr = self._rates()
        self._reset()

    @property
    def mode_worse(self) -> float:
        return math.inf if self.mode == "min" else -math.inf

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        rate = self.optimizer.param_groups[group]["lr"]
        lower = max(rate * self.factor, self._entry("min_lrs", group))
        return {"lr": lower if rate - lower > self.eps else rate}

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Advance, given the latest value of the metric, such as a validation loss."""
        _refuse_trace()
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._is_better(value, self.best):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.in_cooldown:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": None if self.best == self.mode_worse else self.best}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.best is None:  # JSON has no infinity
            self.best = self.mode_worse

    def _reset(self) -> None:
        self.best = self.mode_worse
        self.num_bad_epochs = self.cooldown_counter = 0

    def _is_better(self, a: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return a < bar if self.mode == "min" else a > bar

    def _reduce_lr(self, epoch: int) -> None:
        groups = range(len(self.optimizer.param_groups))
        if len(self.min_lrs) != len(groups) and self.default_min_lr is not None:
            self.min_lrs = [self.default_min_lr] * len(groups)
        self._assign(self.settings_at(epoch, group)["lr"] for group in groups)


def _refuse_trace() -> None:
    if context.trace:
        raise TraceError("call a scheduler's step() after the static function, not in it")


def _saved(value: Any) -> Any:
    """An attribute as data. A function has none, and a callable object has its own attributes."""
    if isinstance(value, LRScheduler):
        return value.state_dict()
    if isinstance(value, Counter):
        return list(value.elements())
    if isinstance(value, list):
        return [_saved(each) for each in value]
    if callable(value):
        return {name: _saved(x) for name, x in _attributes(value).items()}
    return value


def _restored(own: Any, saved: Any) -> Any:
    """The attribute that `_saved` gave `saved` for, made from the present one."""
    if isinstance(own, LRScheduler):
        own.load_state_dict(saved)
        return own
    if isinstance(own, Counter):
        return Counter(saved)
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return list(map(_restored, own, saved))
    if callable(own):
        attributes = _attributes(own)
        attributes.update({name: _restored(attributes.get(name), x) for name, x in saved.items()})
        return own
    return copy.copy(saved)


def _attributes(function: Callable[..., Any]) -> dict[str, Any]:
    is_stateless = inspect.isroutine(function) or inspect.isclass(function)
    return {} if is_stateless else getattr(function, "__dict__", {})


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
