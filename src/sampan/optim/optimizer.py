"""What all optimizers share: groups, state, and the walk over the parameters."""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any, TypeAlias

from sampan.core.autograd import clear_gradients, enable_grad, no_grad
from sampan.core.context import Watched, context, untraced
from sampan.core.deferred.tape import Cause, current
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, storage_of, wrap, write_rows
from sampan.core.tensor.creation import zeros, zeros_like
from sampan.core.tensor.decorators import widened
from sampan.core.tensor.gradients import RowGradient, rows_of
from sampan.core.tensor.recording import recorded
from sampan.ir import dtypes
from sampan.ir.autodiff import last_of_runs
from sampan.ir.dtypes import DType, float32
from sampan.ir.primitives.elementwise import where
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.views import along

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State: TypeAlias = dict[str, Tensor]
Settings: TypeAlias = Mapping[str, Any]

_saved_states: weakref.WeakValueDictionary[int, _SavedState] = weakref.WeakValueDictionary()

# Settings whose term is left out of the update altogether while they are zero
_OPTIONAL_TERMS = ("clip_norm", "momentum", "trust_coefficient", "weight_decay")
_BELOW_ONE = ("betas",)
_UP_TO_ONE = ("alpha", "rho")
# What schedules keep in a group, as in PyTorch. No update reads these.
SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


class Optimizer(Watched):
    """A subclass says how to start and how to update one parameter.

    Every group also has the setting "clip_norm". Unless it is 0, each parameter's gradient is
    scaled down to that norm before the update sees it.
    """

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors, not one tensor")
        self.defaults = {"clip_norm": 0.0, **defaults}
        self.param_groups: list[ParameterGroup] = []
        self.state: dict[Tensor, State] = defaultdict(dict)
        self._is_loaded = False
        self._forms: dict[Tensor, object] = {}  # what each state was last made to suit
        items = _listed(params)
        if not items:
            raise ValueError("the optimizer was given no parameters")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_forms": {}}  # which name devices, and the next step finds again

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        """The tensors that `update` needs under these settings, as they are before any step."""
        return {}

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        """Change `param` and `state` in place. Numeric settings arrive as float64 tensors.

        For a sparse gradient, `param` and the state of its shape hold only the rows concerned.
        A 16-bit parameter arrives as a copy in float32, which is rounded afterwards.
        """
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        settings = dict(param_group)
        params = settings.pop("params")
        params = [params] if isinstance(params, Tensor) else _listed(params)
        for name in settings.keys() - {*self.defaults, *SCHEDULE_KEYS}:
            raise TypeError(f"{type(self).__name__} has no setting {name!r}")
        if not all(isinstance(param, Tensor) and param.is_leaf for param in params):
            raise TypeError("an optimizer can update only leaf tensors, such as parameters")
        everything = [*parameters_of(self), *params]
        if len({id(param) for param in everything}) < len(everything):
            raise ValueError(
                "a parameter was given to the optimizer twice; list a shared one once, "
                "as the parameters() of a module that holds all the layers does"
            )
        self.param_groups.append(ParameterGroup(params, self.defaults | settings))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in () if set_to_none else self.param_groups:
            for param in group.params if self._moves_every_row(group.operands) else ():
                if isinstance(param.grad, RowGradient):  # its rows move even if none is looked up
                    param.grad = zeros_like(param)
        clear_gradients(parameters_of(self), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure`, run first, does."""
        loss = None if closure is None else enable_grad(closure)()
        tape = current.tape
        work = [
            (group.operands, {x: grad for x in group.params if (grad := x.grad) is not None})
            for group in self.param_groups
        ]
        with no_grad():
            with untraced() if context.trace else nullcontext():
                for settings, grads in work:
                    self._start(grads, settings)
            for settings, grads in work:
                self._apply_all(grads, settings)
        if not (context.trace or tape.depth):
            tape.flush(Cause.STEP)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, with the parameters numbered in order."""
        numbers = {param: number for number, param in enumerate(parameters_of(self))}
        states = {numbers[param]: _SavedState(state) for param, state in self.state.items()}
        _saved_states.update({id(state): state for state in states.values()})
        return {
            "state": states,
            "param_groups": [
                {**group, "params": [numbers[param] for param in group.params]}
                for group in self.param_groups
            ],
        }

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned. Compiled steps go on with the loaded values."""
        saved_groups, saved_states = state_dict["param_groups"], state_dict["state"]
        if [len(x["params"]) for x in saved_groups] != [len(x.params) for x in self.param_groups]:
            raise ValueError("the saved state has other groups of parameters than this optimizer")
        states: dict[Tensor, State] = {}
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for name in saved.keys() - {*group, *SCHEDULE_KEYS}:
                raise ValueError(f"{type(self).__name__} has no setting {name!r} to load")
            operands = ParameterGroup([], self._settings(group, saved)).operands
            for param, number in zip(group.params, saved["params"], strict=True):
                if number in saved_states:
                    states[param] = saved_states[number]
                    _require_fit(number, states[param], self.initial_state(param, operands))
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if "max_lr" not in group:  # a cycle cannot go on without its first rate
                group.pop("initial_lr", None)
            group.update(self._settings(group, saved))
        states = self._spare_saved_states(states)
        self.state = defaultdict(dict, {x: self._loaded(x, state) for x, state in states.items()})
        self._forms = {}
        self._is_loaded = True

    def _apply_all(self, grads: dict[Tensor, Any], settings: Settings) -> None:
        """Sampan's own rules read nothing of the optimizer, so all their work is one call."""
        states, kind = self.state, type(self)
        is_built_in = kind.update.__module__.startswith("sampan.optim.")
        if context.trace or not is_built_in or "update" in vars(self):
            for param, grad in grads.items():
                self._apply(param, grad, states[param], settings)
        elif grads:
            parts: list[Any] = []
            for param, grad in grads.items():
                given = grad if isinstance(grad, Tensor) else (grad.indices, grad.rows)
                parts += param, given, " ".join(states[param]), *states[param].values()
            _update_all(kind, settings, *parts)

    def _apply(
        self, param: Tensor, grad: Tensor | RowGradient, state: State, settings: Settings
    ) -> None:
        if isinstance(grad, Tensor):
            self._update_in_float32(param, grad, state, settings)
        elif self._moves_every_row(settings):
            self._update_in_float32(param, grad.to_dense(), state, settings)
        else:
            with _only_rows(grad, param, state) as (rows, state_rows):
                self._update_in_float32(rows, grad.rows, state_rows, settings)

    def _moves_every_row(self, settings: Settings) -> bool:
        """Whether a sparse gradient gets the dense update."""
        return False

    def _update_in_float32(
        self, param: Tensor, grad: Tensor, state: State, settings: Settings
    ) -> None:
        wide = widened(param)
        self.update(wide, _clipped(widened(grad), settings), state, settings)
        if wide is not param:
            param.copy_(wide)

    def _settings(self, group: ParameterGroup, saved: Settings) -> Settings:
        names = [*self.defaults, *(name for name in SCHEDULE_KEYS if name in saved)]
        return {name: saved[name] if name in saved else group[name] for name in names}

    def _spare_saved_states(self, loading: dict[Tensor, State]) -> dict[Tensor, State]:
        """Give copies to all that shares a tensor which loading will change, `loading` included."""
        changing = {
            id(x)
            for param, state in self.state.items()
            for name, x in state.items()
            if isinstance(x, Tensor) and loading.get(param, {}).get(name, x) is not x
        }
        loading = {param: dict(state) for param, state in loading.items()}
        for state in [*_saved_states.values(), *loading.values()]:
            state.update({name: x.clone() for name, x in state.items() if id(x) in changing})
        return loading

    def _loaded(self, param: Tensor, saved: Mapping[str, Any]) -> State:
        """A copy of `saved`, in the tensors that `param` already has where there are any."""
        own, loaded = self.state.get(param, {}), {}
        for name, x in saved.items():
            if not isinstance(x, Tensor):
                loaded[name] = copy.deepcopy(x)
            elif isinstance(own.get(name), Tensor):
                loaded[name] = _beside(param, own[name]).copy_(x)
            else:
                loaded[name] = _beside(param, x).clone()
        return loaded

    def _start(self, params: Iterable[Tensor], settings: Settings) -> None:
        """Add what the states lack: all of it at first, and more if a term is switched on.

        If a parameter has gone to another device or dtype, its state follows.
        """
        terms = [name for name, x in settings.items() if x is not None and x is not False]
        states, forms = self.state, self._forms
        for param in params:
            form, kept = (terms, storage_of(param).place, param.dtype), states.get(param)
            if kept is None or forms.get(param) != (*form, kept.keys()):
                with untraced():
                    state = self.initial_state(param, settings) | (kept or {})
                    states[param] = {name: _beside(param, x) for name, x in state.items()}
                forms[param] = *form, set(state)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Of all its groups, in the order in which its state dict numbers them."""
    return [param for group in optimizer.param_groups for param in group.params]


def moves_every_row(optimizer: Optimizer, settings: Settings) -> bool:
    """Whether a sparse gradient gets the dense update under a group's `operands`."""
    return optimizer._moves_every_row(settings)


def start_state(optimizer: Optimizer, param: Tensor, settings: Settings) -> None:
    """The first half of a step, for a caller that goes on with `apply_update`."""
    optimizer._start([param], settings)


def apply_update(
    optimizer: Optimizer,
    param: Tensor,
    grad: Tensor | RowGradient,
    state: State,
    settings: Settings,
) -> None:
    """The second half, on tensors that may be shares of a parameter and of its state."""
    optimizer._apply(param, grad, state, settings)


def state_dtype(param: Tensor) -> DType:
    """In 16 bits, the square of a small gradient would be zero, and so would `eps`."""
    return float32 if param.dtype.is_half else param.dtype


def whole_norm(x: Tensor, settings: Settings) -> Tensor:
    """The norm of a parameter or its like. Where ranks share it out, the settings take it."""
    norm: Tensor = settings.get("whole_norm", Tensor.norm)(x)
    return norm


class ParameterGroup(Watched, MutableMapping[str, Any]):
    """A mapping of "params" and the settings. Assigning a number writes a tensor, so a compiled
    step follows a changing learning rate without being traced again.
    """

    def __init__(self, params: list[Tensor], settings: Mapping[str, Any]) -> None:
        self.params = params
        self.initial_lr: float | None = None  # the entry of that name, once there is one
        # As an update takes them: float64 tensors for numbers, and None for a term left out
        self.operands: dict[str, Any] = {}
        self._settings = dict(settings)
        self._tensors: dict[tuple[str, int], Tensor] = {}
        for name, value in settings.items():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        return self.params if name == "params" else self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._settings])

    def __len__(self) -> int:
        return len(self._settings) + 1

    def __repr__(self) -> str:
        return f"ParameterGroup({len(self.params)} parameters, {self._settings})"

    def __setitem__(self, name: str, value: Any) -> None:
        if name in SCHEDULE_KEYS:
            self._settings = {**self._settings, name: _number(name, value)}
            if name == "initial_lr":
                self.initial_lr = self._settings[name]
            return
        if name not in self._settings:
            raise KeyError(f"there is no setting {name!r}; there are: {', '.join(self._settings)}")
        if name == "betas" and not (isinstance(value, tuple | list) and len(value) == 2):
            raise ValueError(f"betas must be a pair, not {value!r}")
        operand: Any
        if isinstance(self._settings[name], bool):
            value = operand = bool(value)
        elif isinstance(value, tuple | list):
            value = tuple(_number(name, x) for x in value)
            operand = tuple(self._tensor(name, n).fill_(x) for n, x in enumerate(value))
        else:
            value = _number(name, value)
            is_left_out = name in _OPTIONAL_TERMS and value == 0
            operand = None if is_left_out else self._tensor(name, 0).fill_(value)
        self.operands = {**self.operands, name: operand}
        self._settings = {**self._settings, name: value}

    def __delitem__(self, name: str) -> None:
        if name not in SCHEDULE_KEYS or name not in self._settings:
            raise KeyError(f"a group has no {name!r} that it can do without")
        self._settings = {key: x for key, x in self._settings.items() if key != name}

    def _tensor(self, name: str, position: int) -> Tensor:
        with untraced():
            if (name, position) not in self._tensors:
                self._tensors[name, position] = zeros((), dtype=dtypes.float64)
        return self._tensors[name, position]


class _SavedState(dict[str, Any]):
    """One parameter's part of a `state_dict`. It holds the optimizer's own tensors, until loading
    is about to write over them.
    """


@recorded
def _update_all(kind: type[Optimizer], settings: Settings, *parts: Any) -> None:
    """`parts` has each parameter, its gradient, the names in its state, and their tensors."""
    optimizer, remaining = object.__new__(kind), iter(parts)
    for param, grad, names in zip(remaining, remaining, remaining, strict=True):
        state = {name: next(remaining) for name in names.split()}
        whole = grad if isinstance(grad, Tensor) else RowGradient(grad[0], grad[1], param.shape)
        optimizer._apply(param, whole, state, settings)


def _clipped(grad: Tensor, settings: Settings) -> Tensor:
    limit = settings["clip_norm"]
    if limit is None:
        return grad
    scale: Tensor = (limit / whole_norm(grad, settings)).clamp(max=1.0)
    return grad * scale.to(grad.dtype)


def _listed(params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError(
            "an optimizer cannot take a set of parameters: its order changes from run to run, "
            "so saved state would go to the wrong ones; give a list"
        )
    return list(params)


def _beside(param: Tensor, state: Tensor) -> Tensor:
    if not isinstance(state, Tensor):  # a subclass's own count, say
        return state
    return state.to(param.device, state_dtype(param) if state.is_floating_point() else None)


def _require_fit(number: int, saved: State, fresh: State) -> None:
    # Either may have more than the other, if a term was switched on or off before saving.
    if saved.keys() - fresh.keys() and fresh.keys() - saved.keys():
        raise ValueError(
            f"the saved state of parameter {number} holds {', '.join(saved)}, "
            f"but this optimizer needs {', '.join(fresh)}"
        )
    if any(saved[name].shape != fresh[name].shape for name in saved.keys() & fresh.keys()):
        raise ValueError(f"the saved state of parameter {number} has another shape")


def _number(name: str, number: Any) -> float:
    limit = 1 if name in _BELOW_ONE else float("inf")
    if not isinstance(number, Real) or not 0 <= float(number) < limit:
        raise ValueError(f"{name} must be a number from 0 to below {limit}, not {number!r}")
    if name in _UP_TO_ONE and float(number) > 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {number!r}")
    return float(number)


@contextmanager
def _only_rows(
    grad: RowGradient, param: Tensor, state: dict[str, Tensor]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Copies of the rows of `param` and of its state that `grad` names, written back afterwards.

    State of another shape, such as a count of steps, is passed whole. Like the gradient, the copies
    are zero where an index repeats but for its last row, so a norm counts each row once; and that
    last row is the one that stays when they are written in order.
    """
    indices = rows_of(grad).indices
    is_last = along(last_of_runs(indices), 0, grad.rows.shape)
    tables = [param, *(x for x in state.values() if x.shape == param.shape)]
    copies = {x: wrap(where(is_last, GATHER(node_of(x), indices), 0)) for x in tables}
    yield copies[param], {name: copies.get(x, x) for name, x in state.items()}
    for table, rows in copies.items():
        write_rows(table, indices, node_of(rows))
