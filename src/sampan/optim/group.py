"""A group of parameters with its own settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

from sampan.core.context import Watched, untraced
from sampan.core.creation import zeros
from sampan.core.tensor import Tensor
from sampan.ir import dtypes

# Settings whose term is left out of the update altogether while they are zero
_OPTIONAL_TERMS = ("clip_norm", "momentum", "trust_coefficient", "weight_decay")
_BELOW_ONE = ("betas",)
_UP_TO_ONE = ("alpha", "rho")
# What schedules keep in a group, as in PyTorch. No update reads these.
SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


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


def _number(name: str, number: Any) -> float:
    limit = 1 if name in _BELOW_ONE else float("inf")
    if not isinstance(number, Real) or not 0 <= float(number) < limit:
        raise ValueError(f"{name} must be a number from 0 to below {limit}, not {number!r}")
    if name in _UP_TO_ONE and float(number) > 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {number!r}")
    return float(number)
