"""Learning-rate schedules, with PyTorch's formulas and defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sampan.core.context import TraceError, context
from sampan.optim.optimizer import Optimizer

__all__ = ["LRScheduler", "OneCycleLR"]


class LRScheduler:
    """A subclass gives the optimizer's settings as a function of the number of steps taken.

    Settings live in tensors, so a compiled training step follows them without a new trace.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._move_to(0)

    def settings_at(self, step: int, group: int) -> dict[str, Any]:
        """The settings, such as "lr", of the optimizer's nth group after `step` steps."""
        raise NotImplementedError

    def step(self) -> None:
        """Advance. Call this after the optimizer's step, outside any compiled function."""
        if context.trace:
            raise TraceError("call a scheduler's step() after the compiled function, not in it")
        self._move_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._move_to(state_dict["last_epoch"])

    def _move_to(self, step: int) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            for name, value in self.settings_at(step, number).items():
                group[name] = value
        self.last_epoch = step  # PyTorch's name for the number of steps taken


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and then falls almost to zero; the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        groups = len(optimizer.param_groups)
        self.max_lrs = list(max_lr) if isinstance(max_lr, Sequence) else [max_lr] * groups
        if len(self.max_lrs) != groups:
            raise ValueError(f"OneCycleLR: got {len(self.max_lrs)} rates for {groups} groups")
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
