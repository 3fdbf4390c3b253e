"""What all optimizers share: groups, state, and the walk over the parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from sampan.core.autograd import no_grad
from sampan.core.context import Watched, untraced
from sampan.core.tensor import Tensor
from sampan.optim.group import ParameterGroup

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State: TypeAlias = dict[str, Tensor]
Settings: TypeAlias = Mapping[str, Any]


class Optimizer(Watched):
    """A subclass says how to start and how to update one parameter."""

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors, not one tensor")
        self.defaults = dict(defaults)
        self.param_groups: list[ParameterGroup] = []
        self.state: dict[Tensor, State] = {}
        items: list[Any] = list(params)
        if not items:
            raise ValueError("the optimizer was given no parameters")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def initial_state(self, param: Tensor, settings: Settings) -> State:
        """The tensors that `update` needs under these settings, as they are before any step."""
        raise NotImplementedError

    def update(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        """Change `param` and `state` in place. Numeric settings arrive as float64 tensors."""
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
        for param in self._params():
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad.detach().zero_()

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
            self.update(param, grad, self.state[param], settings)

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
        groups = []
        values = {}
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            settings = {name: saved.get(name, group[name]) for name in self.defaults}
            operands = ParameterGroup([], settings).operands
            groups.append(settings)
            for param, number in zip(group.params, saved["params"], strict=True):
                fresh = self.initial_state(param, operands)
                values[param] = {
                    name: saved_states.get(number, {}).get(name, x) for name, x in fresh.items()
                }
                if any(values[param][name].shape != x.shape for name, x in fresh.items()):
                    raise ValueError(f"the saved state of parameter {number} has another shape")
        for group, settings in zip(self.param_groups, groups, strict=True):
            for name, value in settings.items():
                group[name] = value
            for param in group.params:
                self._start(param, group.operands)
                for name, value in values[param].items():
                    self.state[param][name].copy_(value)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group.params]

    def _start(self, param: Tensor, settings: Settings) -> None:
        if not self.state.get(param):
            self.state[param] = self.initial_state(param, settings)
