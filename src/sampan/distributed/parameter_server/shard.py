"""`Shard`: one server's pieces of the parameters, and the optimizer that updates them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sampan import optim
from sampan.core.compile import compile as compile_function
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient, stored_values
from sampan.distributed.parameter_server.patches import Patch, summed, union
from sampan.ir.dtypes import float32
from sampan.optim.optimizer import Optimizer, Params

# Their rules look at one element at a time, so they give the same result on any part of a tensor.
ELEMENTWISE = (
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.RMSprop,
)
BUILT_IN: dict[str, Callable[[Params], Optimizer]] = {
    kind.__name__: kind for kind in (*ELEMENTWISE, optim.LAMB, optim.LARS)
}


class Shard:
    """Pieces go by their positions here. The model that they came from is unknown."""

    def __init__(self, values: Sequence[Tensor], optimizer: Optimizer) -> None:
        self.values = values
        self._optimizer = optimizer
        self._dense_step = compile_function(optimizer.step)

    @staticmethod
    def of(description: Mapping[str, Any], own: Optimizer | None) -> Shard:
        """An optimizer that is not built in takes its rule from `own`, the script's."""
        values = description["values"]
        groups = [
            {**group, "params": [values[position] for position in group["params"]]}
            for group in description["optimizer"]["param_groups"]
        ]
        if own is None:
            return Shard(values, BUILT_IN[description["rule"]](groups))
        optimizer = copy.copy(own)
        Optimizer.__init__(optimizer, groups, own.defaults)
        return Shard(values, optimizer)

    def load(self, description: Mapping[str, Any]) -> None:
        for value, given in zip(self.values, description["values"], strict=True):
            value.copy_(given)
        self._optimizer.load_state_dict(description["optimizer"])

    def state(self) -> dict[int, dict[str, Tensor]]:
        state: dict[int, dict[str, Tensor]] = self._optimizer.state_dict()["state"]
        return state

    def summed(self, parts: Sequence[Mapping[int, Patch]]) -> dict[int, Tensor | RowGradient]:
        """The gradient of each piece for which any worker has one."""
        return {
            position: summed(patches, value.shape)
            for position, value in enumerate(self.values)
            if (patches := [part[position] for part in parts if position in part])
        }

    def moved_whole(self) -> set[int]:
        """The pieces of which an update changes every row, whichever rows its gradient has."""
        optimizer = self._optimizer
        groups = [x for x in optimizer.param_groups if optimizer._moves_every_row(x.operands)]
        whole = {value for group in groups for value in group.params}
        return {position for position, value in enumerate(self.values) if value in whole}

    def update(
        self, grads: Mapping[int, Tensor | RowGradient], settings: Sequence[Mapping[str, Any]]
    ) -> None:
        for group, wanted in zip(self._optimizer.param_groups, settings, strict=True):
            for name, value in wanted.items():
                if group[name] != value:
                    group[name] = value
        # The numbers of rows vary in every way, which would mean program after program.
        for kind, step in (Tensor, self._dense_step), (RowGradient, self._optimizer.step):
            for position, grad in grads.items():
                self.values[position].grad = grad if isinstance(grad, kind) else None
            step()
        self._optimizer.zero_grad()


class Changes:
    """What has changed in a shard since some workers last heard from it."""

    def __init__(self) -> None:
        self._whole: set[int] = set()
        self._rows: dict[int, Tensor] = {}

    def note(self, grads: Mapping[int, Tensor | RowGradient], shard: Shard) -> None:
        moved_whole = shard.moved_whole()
        for position, grad in grads.items():
            if isinstance(grad, RowGradient) and position not in moved_whole:
                self._rows[position] = union([self._rows.get(position, grad.indices), grad.indices])
            else:
                self._whole.add(position)

    def take(self, shard: Shard) -> dict[int, Patch]:
        """The present values of all that, which then counts as heard."""
        patches: dict[int, Patch] = {n: (x, shard.values[n][x]) for n, x in self._rows.items()}
        patches |= {position: shard.values[position] for position in self._whole}
        self._whole, self._rows = set(), {}
        return patches


def squared_norm(grads: Mapping[int, Tensor | RowGradient]) -> float:
    stored = [stored_values(grad) for grad in grads.values()]
    return sum(float((x.to(float32) if x.dtype.is_half else x).norm()) ** 2 for x in stored)
