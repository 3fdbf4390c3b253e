"""The settings that loading a checkpoint would overwrite, and which of them the user has changed.

A schedule or a callback changes settings too. So a checkpoint holds them as the run began and as
they last were, and a resumed run's setting counts as changed only if it is neither.
"""

from __future__ import annotations

import copy
import functools
import json
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import TensorShape
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from sampan.training.batches import Loss, digest, kind_of
from sampan.training.state import Trainables

_Values: TypeAlias = dict[str, dict[str, Any]]  # by owner, and then by name

# How a run in this process left them, which may be later than its last checkpoint
_left: weakref.WeakKeyDictionary[Optimizer, tuple[Path, _Values]] = weakref.WeakKeyDictionary()
_COPIED_RATES = ("base_lrs", "_last_lr")  # which a schedule has from the optimizer
_STEADY_CALLBACKS = ("EarlyStopping", "LearningCurve", "TensorBoard")  # they change no setting

_MOST_CHANGES = 5  # named in one message
_LONGEST_VALUE = 60  # of a value that a message quotes


class Settings:
    """Those of the loss, the schedule, the optimizer's groups and the modules of one run."""

    def __init__(
        self,
        out: Path,
        trainables: Trainables,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        loss: Loss,
    ) -> None:
        self._out = out.resolve()
        self._trainables = trainables
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._loss = loss
        self._began = self._current()
        self._first_attributes = self._attributes()
        self._first_loose = [digest([x.detach()]) for x in trainables.loose_parameters().values()]
        self._changes: list[dict[str, Any]] = []  # for each group of the optimizer

    def state_dict(self) -> dict[str, Any]:
        first = self._first_attributes
        moved = {k: (first[k], x) for k, x in self._attributes().items() if first.get(k, x) != x}
        return {
            "began": self._began,
            "latest": self._current(),
            "groups": self._groups(),
            "loose": self._first_loose,
            "attributes": moved,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """After `reconcile`, and after the optimizer and the schedule have been loaded."""
        for group, changes in zip(self._optimizer.param_groups, self._changes, strict=True):
            for name, value in changes.items():
                group[name] = value
        modules = self._trainables.modules()
        for (module, name), (first, latest) in state.get("attributes", {}).items():
            if self._first_attributes.get((module, name), latest) == first:
                setattr(modules[module], name, latest)

    def remember(self) -> None:
        """After a run that made steps."""
        _left[self._optimizer] = self._out, self._current()

    def reconcile(self, state: dict[str, Any]) -> None:
        """Make a checkpoint's `state` load as this run asks, or refuse."""
        saved = state["settings"] = state.get("settings") or self._inferred(state)
        loose = saved.get("loose", [])
        if loose != self._first_loose and sorted(loose) == sorted(self._first_loose):
            raise ValueError(
                "the optimizer's parameters that are in no module have changed their order; "
                "undo that, or choose another directory"
            )
        self._match_groups(state["optimizer"]["param_groups"], saved["groups"])
        began, latest = saved["began"], saved["latest"]
        out, left = _left.get(self._optimizer, (None, {}))
        before = began | left if out == self._out else began
        before = before | {"training": began["training"]}  # `fit` puts the modes back at its end
        changes = {
            owner: {
                name: value
                for name, value in values.items()
                if value not in (x.get(owner, {}).get(name, value) for x in (before, latest))
            }
            for owner, values in self._began.items()
        }
        for name in list(changes["loss"]):
            if began["loss"].get(name) != latest["loss"].get(name):  # the run's own state
                del changes["loss"][name]

        is_scheduled = not isinstance(self._scheduler, ReduceLROnPlateau | None)
        groups = [f"optimizer.{number}" for number in range(len(saved["groups"]))]
        fixed = [x for x in ("loss", "scheduler", *groups * is_scheduled) if changes.get(x)]
        require_same(
            {owner: {name: before[owner][name] for name in changes[owner]} for owner in fixed},
            {owner: changes[owner] for owner in fixed},
        )
        self._changes = [changes.get(owner, {}) for owner in groups]
        for key, owner in ("frozen", "requires_grad"), ("evaluating", "training"):
            flags = dict.fromkeys(state["learners"][key], False) | changes[owner]
            state["learners"][key] = [name for name, is_on in flags.items() if not is_on]
        self._began = {x: y | began.get(x, {}) | changes[x] for x, y in self._began.items()}

    def _attributes(self) -> dict[tuple[str, str], Any]:
        """The modules' plain ones, such as a rate that a callback anneals or a count of calls."""
        return {
            (key, name): copy.copy(value)
            for key, module in self._trainables.modules().items()
            for name, value in (_users_numbers(module) | _plain_attributes(module)).items()
        }

    def _current(self) -> _Values:
        values = {
            "loss": dict(_describe_loss(self._loss)),
            "scheduler": dict(_entries(vars(self._scheduler) if self._scheduler else {}, "")),
            "requires_grad": {k: x.requires_grad for k, x in self._trainables.parameters().items()},
            "training": {name: x.training for name, x in self._trainables.modules().items()},
        }
        for number, group in enumerate(self._optimizer.param_groups):
            values[f"optimizer.{number}"] = _plain_settings(group)
        return dict(json.loads(json.dumps(values)))

    def _groups(self) -> list[list[str]]:
        names = {x: name for name, x in self._trainables.parameters().items()}
        return [[names[x] for x in group.params] for group in self._optimizer.param_groups]

    def _match_groups(self, groups: list[dict[str, Any]], saved_names: list[list[str]]) -> None:
        """Renumber the saved `groups`, so that each parameter gets the state of its own name."""
        parameters, own = self._trainables.parameters(), self._groups()
        added = saved_names[len(own) :]  # by a callback
        if all(name in parameters for names in added for name in names):
            own += added
        require_same(*(_group_of_each(x) for x in (saved_names, own)))
        for names in added:
            self._optimizer.add_param_group({"params": [parameters[name] for name in names]})
        for group, saved, names in zip(groups, saved_names, own, strict=True):
            numbers = dict(zip(saved, group["params"], strict=True))
            group["params"] = [numbers[name] for name in names]

    def _inferred(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """As much as can be told from a checkpoint without settings, as version 0.1 wrote them.

        A group that has its parameters in the model's order had them in the saved model's order.
        """
        groups, order = state["optimizer"]["param_groups"], list(self._trainables.parameters())
        saved_order = [f"{key}.{name}" for key in ("model", "loss") for name in state.get(key, ())]
        places = {name: n for n, name in enumerate(dict.fromkeys([*saved_order, *order]))}
        names = [
            sorted(x, key=places.__getitem__) if x == sorted(x, key=order.index) else x
            for x in self._groups()
        ]
        if [len(x["params"]) for x in groups] != list(map(len, names)):
            raise ValueError("the saved state has other groups of parameters than this optimizer")
        began: _Values = {"loss": {}, "training": {}}
        callbacks = [key.split(".")[1] for key in state if key.startswith("callback.")]
        if set(callbacks) <= set(_STEADY_CALLBACKS):
            for key, owner in ("frozen", "requires_grad"), ("evaluating", "training"):
                began[owner] = {x: x not in state["learners"][key] for x in self._began[owner]}
            for number, group in enumerate(groups):
                began[f"optimizer.{number}"] = _plain_settings(group)
        for number, rate in enumerate(state.get("scheduler", {}).get("initial_lrs", ())):
            unscheduled = began.get(f"optimizer.{number}", {}).items()
            moved = state["scheduler"]["settings"][number]
            kept = {name: x for name, x in unscheduled if name not in moved}
            is_cycle = "max_lr" in self._optimizer.param_groups[number]  # which ignored that rate
            began[f"optimizer.{number}"] = kept if is_cycle else kept | {"initial_lr": rate}
        return {"began": began, "latest": began, "groups": names}


def require_same(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse to resume, naming what differs."""
    changes = list(_changes(saved, current, ()))
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
    if changes:
        raise ValueError(f"{'; '.join(changes)}; undo that, or choose another directory")


def _group_of_each(groups: list[list[str]]) -> dict[str, str]:
    return {name: f"in the optimizer's group {n}" for n, x in enumerate(groups) for name in x}


def _plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: x for name, x in group.items() if name != "params" and _is_plain(x)}
    return dict(json.loads(json.dumps(settings)))


def _describe_loss(loss: Loss) -> Iterator[tuple[str, Any]]:
    """The code of a function is not compared: the new one is simply used."""
    kind = kind_of(loss)
    kind = kind if hasattr(kind, "__name__") else type(kind)
    is_private = kind.__module__.startswith(("sampan.tasks.", "sampan.zoo."))
    keywords = loss.keywords if isinstance(loss, functools.partial) else {}
    bound = [f"{name}={x}" for name, x in _entries(dict(sorted(keywords.items())), "")]
    if not is_private:  # a task compares its own settings, and may rename its code
        yield "kind", f"{kind.__name__}({', '.join(bound)})"
    if isinstance(loss, Module):
        yield from _entries(_plain_attributes(loss) | dict(loss.named_buffers()), "")


def _plain_attributes(module: Module) -> dict[str, Any]:
    public = ((k, x) for k, x in vars(module).items() if k[0] != "_" and k != "training")
    return {name: value for name, value in public if _is_plain(value)}


def _users_numbers(module: Module) -> dict[str, Any]:
    """Those of a class from outside Sampan, even if they are private or begin as the class's."""
    classes = [x for x in type(module).__mro__[-2::-1] if not x.__module__.startswith("sampan.")]
    values = {k: x for each in (*classes, module) for k, x in vars(each).items()} if classes else {}
    numbers = ((k, x) for k, x in values.items() if type(x) in (int, float, bool))
    return {name: x for name, x in numbers if name != "training" and not name.endswith("__")}


def _entries(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Those that can be compared, with the schedules within a schedule."""
    for name, value in values.items():
        if name in _COPIED_RATES:
            continue
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", f"the values {digest([value.detach()])}"
        elif _is_plain(value):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping) and _is_plain(list(value.items())):
            yield f"{prefix}{name}", sorted(value.items(), key=repr)
        elif isinstance(value, LRScheduler):
            yield f"{prefix}{name}", type(value).__name__
            yield from _entries(vars(value), f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            yield from _entries(dict(enumerate(value)), f"{prefix}{name}.")


def _is_plain(value: Any) -> bool:
    """Text that may be a path is left out, as a checkpoint holds none."""
    if type(value) in (list, tuple, TensorShape):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return "/" not in value and "\\" not in value
    return value is None or isinstance(value, int | float)


def _changes(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), (*path, key))
    elif old != new:
        name = ".".join(path)
        before, after = ("absent" if value is None else str(value) for value in (old, new))
        is_brief = max(len(before), len(after)) <= _LONGEST_VALUE
        yield f"{name} was {before}, and is now {after}" if is_brief else f"{name} has changed"
