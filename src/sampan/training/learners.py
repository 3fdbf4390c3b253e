"""What a run changes in its modules and parameters that no other `state_dict` holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sampan.core.autograd import no_grad
from sampan.core.tensor import Tensor
from sampan.nn import Module
from sampan.optim import Optimizer


class Learners:
    """The modules' modes, which parameters are frozen, and those that only the optimizer has."""

    def __init__(self, modules: Mapping[str, Module], optimizer: Optimizer) -> None:
        self._roots = modules
        self._optimizer = optimizer

    def loose_parameters(self) -> dict[str, Tensor]:
        owned = set(self._owned_parameters().values())
        learnt = self._optimizer._params()
        return {f"optimizer.{number}": x for number, x in enumerate(learnt) if x not in owned}

    def state_dict(self) -> dict[str, Any]:
        return {
            "loose": self.loose_parameters(),
            "frozen": [name for name, x in self.parameters().items() if not x.requires_grad],
            "evaluating": [name for name, x in self.modules().items() if not x.training],
        }

    @no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self.loose_parameters().items():
            parameter.copy_(state["loose"][name])
        for name, parameter in self.parameters().items():
            parameter.requires_grad_(name not in state["frozen"])
        for name, module in self.modules().items():
            module.training = name not in state["evaluating"]

    def parameters(self) -> dict[str, Tensor]:
        return self._owned_parameters() | self.loose_parameters()

    def _owned_parameters(self) -> dict[str, Tensor]:
        roots = self._roots.items()
        return {f"{key}.{name}": x for key, root in roots for name, x in root.named_parameters()}

    def modules(self) -> dict[str, Module]:
        roots = self._roots.items()
        return {f"{key}.{name}": x for key, root in roots for name, x in root.named_modules()}
