"""An optimizer's step, made by each rank on its shares of the parameters and of their state."""

from __future__ import annotations

from collections.abc import Mapping

from sampan.core.autograd import no_grad
from sampan.core.context import untraced
from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.halves import widened
from sampan.core.tensor.sparse import stored_values
from sampan.distributed.collectives import all_reduce
from sampan.distributed.group import Group
from sampan.distributed.partitioning.tensors import Split, held
from sampan.nn.utils import scale_to_norm_
from sampan.optim import Optimizer, algorithms


class ShareUpdater:
    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[Tensor, Split], group: Group
    ) -> None:
        kind = type(optimizer)
        is_built_in = kind.update.__module__ == algorithms.__name__ and kind.step is Optimizer.step
        if not is_built_in and any(x in parameters for x in optimizer._params()):
            raise ValueError(
                f"partition: {kind.__name__} has an update or step of its own, which may need a "
                "whole parameter; use a built-in optimizer, or the strategy 'allreduce'"
            )
        self.splits: dict[Tensor, Split] = {}  # of the optimizer's state
        self._optimizer = optimizer
        self._parameters = parameters
        self._group = group

    def spread(self) -> None:
        """Split the state that is whole. A tensor keeps the share that it had."""
        splits = {}
        for parameter, state in self._optimizer.state.items():
            for x in state.values():
                if parameter in self._parameters and x.shape == parameter.shape:
                    splits[x] = self.splits.get(x) or Split(x, self._parameters[parameter].cut)
                    if held(x) is x:
                        splits[x].spread()
        self.splits = splits

    @no_grad()
    def update(self, max_grad_norm: float | None) -> None:
        optimizer = self._optimizer
        work = [
            (x, grad, group.operands)
            for group in optimizer.param_groups
            for x in group.params
            if (grad := held(x).grad) is not None
        ]
        with untraced():
            for x, _, settings in work:
                optimizer._start([x], settings)
            self.spread()
        if max_grad_norm is not None and work:
            grads = {x: stored_values(grad) for x, grad, _ in work}
            sizes = {x: widened(grad).norm() for x, grad in grads.items()}
            norms = [size for x, size in sizes.items() if x not in self._parameters]
            if parts := [size for x, size in sizes.items() if x in self._parameters]:
                norms.append(self._whole_norm(stack(parts)))
            scale_to_norm_(grads.values(), stack(norms).norm(), max_grad_norm)
        for x, grad, settings in work:
            state = {name: held(tensor) for name, tensor in optimizer.state[x].items()}
            extra = {"whole_norm": self._whole_norm} if x in self._parameters else {}
            optimizer._apply(held(x), grad, state, settings | extra)

    def _whole_norm(self, share: Tensor) -> Tensor:
        return all_reduce(share.norm() ** 2, self._group).sqrt()
