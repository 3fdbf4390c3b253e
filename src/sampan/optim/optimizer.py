"""What all optimizers share: groups, state, and the walk over the parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from sampan.core.autograd import clear_gradients, no_grad
from sampan.core.context import Watched, untraced
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.optim.group import ParameterGroup
from sampan.optim.sparse import only_rows

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State: TypeAlias = dict[str, Tensor]
Settings: TypeAlias = Mapping[str, Any]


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
        self.state: dict[Tensor, State] = {}
        self._forms: dict[Tensor, object] = {}  # what each state was last made to suit
        items: list[Any] = list(params)
        if not items:
            raise ValueError("the optimizer was given no parameters")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        """The tensors that `update` needs under these settings, as they are before any step."""
        raise NotImplementedError

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        """Change `param` and `state` in place. Numeric settings arrive as float64 tensors.

        For a sparse gradient, `param` and the state of its shape hold only the rows concerned.
        """
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        settings = dict(param_group)
        params = settings.pop("params")
        params = [params] if isinstance(params, Tensor) else list(params)
        for name in settings.keys() - self.defaults.keys():
            raise TypeError(f"{type(self).__name__} has no setting {name!r}")
        if not all(isinstance(param, Tensor) and param.is_leaf for param in params):
            raise TypeError("an optimizer can update only leaf tensors, such as parameters")
        everything = [*self._params(), *params]
        if len({id(param) for param in everything}) < len(everything):
            raise ValueError("a parameter was given to the optimizer twice")
        self.param_groups.append(ParameterGroup(params, self.defaults | settings))

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._params(), set_to_none)

    @no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient."""
        work = [
            (param, param.grad, group.operands)
            for group in self.param_groups
            for param in group.params
            if param.grad is not None
        ]
        with untraced():
            for param, _, settings in work:
                self._start(param, settings)
        for param, grad, settings in work:
            self._apply(param, grad, self.state[param], settings)

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, with the parameters numbered in order."""
        numbers = {param: number for number, param in enumerate(self._params())}
        return {
            "state": {numbers[param]: dict(state) for param, state in self.state.items()},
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
            for name in saved.keys() - group.keys():
                raise ValueError(f"{type(self).__name__} has no setting {name!r} to load")
            operands = ParameterGroup([], self._settings(group, saved)).operands
            for param, number in zip(group.params, saved["params"], strict=True):
                if number in saved_states:
                    states[param] = saved_states[number]
                    _require_fit(number, states[param], self.initial_state(param, operands))
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for name, value in self._settings(group, saved).items():
                group[name] = value
        self.state = {param: self._loaded(param, state) for param, state in states.items()}
        self._forms = {}

    def _apply(
        self, param: Tensor, grad: Tensor | RowGradient, state: State, settings: Settings
    ) -> None:
        if isinstance(grad, RowGradient):
            with only_rows(grad, param, state) as (rows, state_rows):
                self.update(rows, _clipped(grad.rows, settings), state_rows, settings)
        else:
            self.update(param, _clipped(grad, settings), state, settings)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group.params]

    def _settings(self, group: ParameterGroup, saved: Settings) -> Settings:
        return {name: saved.get(name, group[name]) for name in self.defaults}

    def _loaded(self, param: Tensor, saved: State) -> State:
        """A copy of `saved`, in the tensors that `param` already has where there are any."""
        own = self.state.get(param, {})
        return {
            name: own[name].copy_(x) if name in own else _beside(param, x).clone()
            for name, x in saved.items()
        }

    def _start(self, param: Tensor, settings: Settings) -> None:
        """Add what the state lacks: all of it at first, and more if a term is switched on.

        If the parameter has gone to another device or dtype, its state follows.
        """
        terms = [name for name, x in settings.items() if x is not None and x is not False]
        form = terms, param.device, param.dtype
        if param not in self.state or self._forms.get(param) != form:
            kept = {name: _beside(param, x) for name, x in self.state.get(param, {}).items()}
            self.state[param] = self.initial_state(param, settings) | kept
            self._forms[param] = form


def whole_norm(x: Tensor, settings: Settings) -> Tensor:
    """The norm of a parameter or its like. Where ranks share it out, the settings take it."""
    norm: Tensor = settings.get("whole_norm", Tensor.norm)(x)
    return norm


def _clipped(grad: Tensor, settings: Settings) -> Tensor:
    limit = settings["clip_norm"]
    if limit is None:
        return grad
    scale: Tensor = (limit / whole_norm(grad, settings)).clamp(max=1.0)
    return grad * scale.to(grad.dtype)


def _beside(param: Tensor, state: Tensor) -> Tensor:
    return state.to(param.device, param.dtype if state.is_floating_point() else None)


def _require_fit(number: int, saved: State, fresh: State) -> None:
    # Either may have more than the other, if a term was switched on or off before saving.
    if saved.keys() - fresh.keys() and fresh.keys() - saved.keys():
        raise ValueError(
            f"the saved state of parameter {number} holds {', '.join(saved)}, "
            f"but this optimizer needs {', '.join(fresh)}"
        )
    if any(saved[name].shape != fresh[name].shape for name in saved.keys() & fresh.keys()):
        raise ValueError(f"the saved state of parameter {number} has another shape")
