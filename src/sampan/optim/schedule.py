"""What all schedules share: stepping, and saving and loading their state."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sampan.core.context import TraceError, context
from sampan.optim.optimizer import Optimizer

# What PyTorch saves of a schedule besides its arguments and its progress
_PYTORCHS_OWN = (
    *("_anneal_func_type", "_get_lr_called_within_step", "_is_initial", "_schedule_phases"),
    *("mode_worse", "use_beta1", "verbose"),
)


class LRScheduler:
    """A subclass defines `get_lr`, as in PyTorch, or `settings_at`.

    Settings live in tensors, so a compiled training step follows them without a new trace.
    `last_epoch` is the number of steps taken. Give it to go on from the optimizer's loaded rates.
    """

    _is_initial = False  # during the step that the constructor takes
    _has_replaced_loaded_rates = False
    _get_lr_called_within_step = True  # which schedules that were copied from PyTorch's look at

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
        refuse_trace()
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
        name, own = type(self).__name__, self.state_dict()
        state = {key: x for key, x in state_dict.items() if key in own or key not in _PYTORCHS_OWN}
        is_brief = "initial_lrs" in state
        if state.keys() - {*own, "initial_lrs"} and own.keys() - state.keys():
            raise ValueError(f"{name}: the saved state is that of another kind of schedule")
        if is_brief:
            state = {key: x for key, x in self._completed(state).items() if key in own}
        saved_settings = state.pop("settings", None)
        if saved_settings and (is_brief or self._has_replaced_loaded_rates):
            saved_settings = per_group(name, "saved settings", saved_settings, self.optimizer)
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
        rates = per_group(type(self).__name__, "rates", list(rates), self.optimizer)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _entry(self, name: str, group: int) -> Any:
        """A group's entry in one of the schedule's lists, which a group added later lacks."""
        return per_group(type(self).__name__, name, getattr(self, name), self.optimizer)[group]


def refuse_trace() -> None:
    if context.trace:
        raise TraceError("call a scheduler's step() after the static function, not in it")


def _saved(value: Any) -> Any:
    """An attribute as data. A function has none, and a callable object has its own attributes."""
    if isinstance(value, LRScheduler):
        return value.state_dict()
    if isinstance(value, Counter):
        return dict(value)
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
        # JSON turns keys into text, and earlier checkpoints list the elements.
        is_counted = isinstance(saved, Mapping)
        return Counter({int(key): x for key, x in saved.items()} if is_counted else saved)
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return list(map(_restored, own, saved))
    if callable(own):
        attributes, saved = _attributes(own), saved or {}
        attributes.update({name: _restored(attributes.get(name), x) for name, x in saved.items()})
        return own
    return copy.copy(saved)


def _attributes(function: Callable[..., Any]) -> dict[str, Any]:
    is_stateless = inspect.isroutine(function) or inspect.isclass(function)
    return {} if is_stateless else getattr(function, "__dict__", {})


def per_group(owner: str, what: str, value: Any, optimizer: Optimizer) -> list[Any]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{owner}: got {len(values)} {what} for {groups} groups")
    return values
