"""Learning-rate schedules, with PyTorch's formulas and defaults."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from sampan.optim.optimizer import Optimizer
from sampan.optim.schedule import LRScheduler, per_group, refuse_trace

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "_LRScheduler",
]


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


class ConstantLR(_Multiplying):
    """Holds the rate at `factor` times its own for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"ConstantLR: factor must be from 0 to 1, not {factor}")
        self.factor = factor
        self.total_iters = _steps("ConstantLR: total_iters", total_iters, least=0)
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        if step == 0:
            return self.factor
        return 1 / self.factor if step == self.total_iters and not self._is_initial else 1.0

    def _factor_so_far(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1.0


class PolynomialLR(_Multiplying):
    """The rate falls to zero at `total_iters`, as a `power` of the share of steps that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters = _steps("PolynomialLR: total_iters", total_iters, least=1)
        self.power = power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        if self._is_initial or not 0 < step <= self.total_iters:
            return 1.0
        left = self.total_iters - step
        return math.pow(left / (left + 1), self.power)

    def _factor_so_far(self, step: int) -> float:
        return math.pow(max(1 - step / self.total_iters, 0), self.power)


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


class CosineAnnealingWarmRestarts(LRScheduler):
    """A cosine down to `eta_min` in `T_0` steps, then again, each `T_mult` times as long.

    `step` takes fractions of an epoch too.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0 = self.T_i = _steps("CosineAnnealingWarmRestarts: T_0", T_0, least=1)
        self.T_mult = _steps("CosineAnnealingWarmRestarts: T_mult", T_mult, least=1)
        self.eta_min = eta_min
        self.T_cur: float = last_epoch  # how far it is into the present period, of length `T_i`
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        share = (1 + math.cos(math.pi * self.T_cur / self.T_i)) / 2
        return {"lr": self.eta_min + (self._entry("base_lrs", group) - self.eta_min) * share}

    def _update_lr(self, epoch: float | None = None) -> None:
        if epoch is None:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        elif epoch < 0:
            raise ValueError(f"CosineAnnealingWarmRestarts: the epoch {epoch} is negative")
        else:
            self.T_cur, self.T_i = epoch, self.T_0
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self.last_epoch = math.floor(epoch)
        self._assign(self.get_lr())


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. Each group may have its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group("LambdaLR", "functions", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        return {"lr": self._entry("base_lrs", group) * self._entry("lr_lambdas", group)(step)}


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by `lr_lambda(step)` at every step."""

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        factor = 1.0 if self._is_initial or not step else self._entry("lr_lambdas", group)(step)
        return {"lr": self.optimizer.param_groups[group]["lr"] * factor}


class ChainedScheduler(LRScheduler):
    """Steps all of `schedulers` together, so that their changes compound."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        if not schedulers:
            raise ValueError("ChainedScheduler: needs at least one schedule")
        self.optimizer = optimizer or schedulers[0].optimizer
        _require_joinable("ChainedScheduler", schedulers, self.optimizer)
        self._schedulers = list(schedulers)
        self._scheduled = sorted({name for each in schedulers for name in each._scheduled})
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        """Advance. Call this after the optimizer's step, uncompiled."""
        for schedule in self._schedulers:
            schedule.step()
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        for schedule in self._schedulers:
            schedule._initial_step()
        self._last_lr = self._rates()

    def _update_lr(self, epoch: int | None = None) -> None:
        """A sequence calls this when the chain's turn comes."""
        self._assign(group["initial_lr"] for group in self.optimizer.param_groups)
        self._initial_step()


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
        _require_joinable("SequentialLR", schedulers, optimizer)
        self.optimizer = optimizer
        self.last_epoch = last_epoch + 1
        self._schedulers = list(schedulers)
        self._milestones = [_steps("SequentialLR: a milestone", x, least=0) for x in milestones]
        self._scheduled = sorted({name for each in schedulers for name in each._scheduled})
        self._has_replaced_loaded_rates = optimizer._is_loaded
        # Each schedule has taken its first step on being made, which only the first one should.
        self._assign(group["initial_lr"] for group in optimizer.param_groups)
        _step_back(self)
        first, _ = self._turn(0)
        first._initial_step()
        self._last_lr = first.get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        """Advance. Call this after the optimizer's step, uncompiled."""
        refuse_trace()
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

    def _completed(self, brief: dict[str, Any]) -> dict[str, Any]:
        step, starts = brief["last_epoch"], [0, *self._milestones]
        parts = [brief | {"last_epoch": max(step - start, -1)} for start in starts]
        return super()._completed(brief) | {"_schedulers": parts}


class CyclicLR(LRScheduler):
    """The rate goes up and down between `base_lr` and `max_lr`; the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(
                f"CyclicLR: mode must be 'triangular', 'triangular2' or 'exp_range', not {mode!r}"
            )
        if cycle_momentum:
            _require_momentum("CyclicLR", optimizer)
        lows, self.max_lrs = (
            per_group("CyclicLR", "rates", x, optimizer) for x in (base_lr, max_lr)
        )
        self.base_momentums, self.max_momentums = (
            per_group("CyclicLR", "momenta", x, optimizer) for x in (base_momentum, max_momentum)
        )
        self.total_size = step_size_up + (
            step_size_up if step_size_down is None else step_size_down
        )
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.cycle_momentum = mode, gamma, cycle_momentum
        self._scale_fn_custom = scale_fn
        self.scale_mode = (
            scale_mode if scale_fn else "iterations" if mode == "exp_range" else "cycle"
        )
        if last_epoch == -1:
            for group, low in zip(optimizer.param_groups, lows, strict=True):
                group["lr"] = low
        super().__init__(optimizer, last_epoch)
        self.base_lrs = lows

    def scale_fn(self, x: float) -> float:
        """What shrinks the height, at a cycle's number or at a step."""
        if self._scale_fn_custom:
            return self._scale_fn_custom(x)
        base = {"triangular": 1.0, "triangular2": 0.5, "exp_range": self.gamma}[self.mode]
        return math.pow(base, x - 1 if self.mode == "triangular2" else x)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        cycles, along = divmod(step / self.total_size, 1)
        turn = self.step_ratio
        height = along / turn if along <= turn else (1 - along) / (1 - turn)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else step)
        low, high = self._entry("base_lrs", group), self._entry("max_lrs", group)
        settings = {"lr": low + (high - low) * height}
        if not self.cycle_momentum:
            return settings
        low, high = self.base_momentums[group], self.max_momentums[group]
        momentum = high - (high - low) * height
        return settings | _with_momentum(self.optimizer.param_groups[group], momentum)


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and then falls almost to zero; the momentum does the opposite."""

    three_phase = False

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
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        peaks = per_group("OneCycleLR", "rates", max_lr, optimizer)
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
        if cycle_momentum:
            _require_momentum("OneCycleLR", optimizer)
        self.total_steps = total_steps
        self.pct_start = pct_start
        self.anneal_strategy = anneal_strategy
        self.cycle_momentum = cycle_momentum
        self.three_phase = three_phase
        lows, highs = (
            per_group("OneCycleLR", "momenta", x, optimizer) for x in (base_momentum, max_momentum)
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
        return {"lr": rate} | _with_momentum(ends, self._along_cycle(step, high, low, high))

    def _along_cycle(self, step: int, first: float, middle: float, last: float) -> float:
        turn, end = self.pct_start * self.total_steps - 1, self.total_steps - 1
        if self.anneal_strategy == "linear" or turn == end:  # a line would go on below zero
            step = min(step, end)
        if step < turn:
            return self._anneal(first, middle, step / turn)
        if self.three_phase:  # it falls as it rose, and then on to `last`
            if step < 2 * turn:
                return self._anneal(middle, first, step / turn - 1)
            middle, turn = first, 2 * turn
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
        self.min_lrs = per_group("ReduceLROnPlateau", "lowest rates", min_lr, optimizer)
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
        refuse_trace()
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


_LRScheduler = LRScheduler  # its name before PyTorch 2


def _require_joinable(owner: str, schedulers: Sequence[LRScheduler], optimizer: Optimizer) -> None:
    if any(scheduler.optimizer is not optimizer for scheduler in schedulers):
        raise ValueError(f"{owner}: every schedule must belong to the same optimizer")
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        raise ValueError(f"{owner}: ReduceLROnPlateau needs a metric; step it beside this schedule")


def _step_back(whole: SequentialLR | ChainedScheduler) -> None:
    for schedule in whole._schedulers:
        if isinstance(schedule, SequentialLR | ChainedScheduler):
            _step_back(schedule)
        else:
            schedule.last_epoch -= 1


def _require_momentum(owner: str, optimizer: Optimizer) -> None:
    if not optimizer.defaults.keys() & {"betas", "momentum"}:
        raise ValueError(f"{owner}: this optimizer has no momentum; set cycle_momentum=False")


def _with_momentum(group: Mapping[str, Any], momentum: float) -> dict[str, Any]:
    betas = group.get("betas")
    return {"momentum": momentum} if betas is None else {"betas": (momentum, *betas[1:])}


def _steps(what: str, value: int, least: int) -> int:
    if not value >= least or value % 1:
        raise ValueError(f"{what} must be a whole number, at least {least}, not {value!r}")
    return int(value)
