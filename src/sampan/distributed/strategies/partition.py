"""`Partition`: groups of ranks split layers by their features, and the groups split the batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sampan.core.autograd import no_grad
from sampan.core.context import untraced
from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import widened
from sampan.core.tensor.gradients import stored_values
from sampan.core.tensor.recording import recorded
from sampan.distributed.collectives import all_reduce
from sampan.distributed.group import Group
from sampan.distributed.nccl import connect
from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.allreduce import Buckets, average_learnt_, in_common_order
from sampan.distributed.strategies.base import (
    Role,
    Strategy,
    Synchronizer,
    checked_shares,
    require_whole,
)
from sampan.distributed.strategies.split_layers import SplitLayer, SplitRows, choose_layers
from sampan.distributed.strategies.split_tensors import Split, held, require_all_or_none_read
from sampan.nn import FeedForwardNet, Module
from sampan.nn.utils import scale_to_norm_
from sampan.optim import Optimizer, algorithms
from sampan.optim.optimizer import apply_update, parameters_of, start_state


class Partition(Strategy):
    """Each rank of a group of `group_size`, by default all, holds a share of the split layers.

    Those are the Linear, Embedding and convolution layers in the modules named by `split_layers`.
    Without names they are the ones with a `partition_dim` of 1, or if there are none, all.

    `shares` has a number for each group, in proportion to which they take a batch's rows.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        group_size: int | None = None,
        split_layers: Sequence[str] = (),
        shares: Sequence[float] = (),
    ) -> None:
        super().__init__(group or world())
        require_whole("partition", 1, group_size=group_size)
        size = 1 if self.group.size == 1 else group_size or self.group.size
        if self.group.size % size:
            raise ValueError(
                f"partition: {self.group.size} ranks do not make groups of {size}; "
                "choose a group_size that divides their number"
            )
        self.synchronizer = PartitionSynchronizer(
            self.group,
            checked_shares("partition", shares, self.group.size // size, "groups"),
            [split_layers] if isinstance(split_layers, str) else list(split_layers),
        )


class PartitionSynchronizer(Synchronizer):
    """The ranks form a replica for each of `shares`.

    Partners are the ranks of one replica: they share the layers, and have the same rows.
    Teammates hold the same shares of the layers, and have other rows.
    """

    holds_shares = True

    def __init__(self, group: Group, shares: tuple[float, ...], names: list[str]) -> None:
        super().__init__(group)
        size = group.size // len(shares)
        self._shares = shares
        self._names = names
        self._replica, position = divmod(group.rank, size)
        self._partners = group.split(self._replica)
        self.teammates = group.split(position)
        self.evaluation_shares = tuple(share for share in shares for _ in range(size))
        self._is_spread = False

    def start(self, model: Module, optimizer: Optimizer) -> Role:
        self.gather()  # after a run that failed
        for group in (self._partners, self.teammates):
            connect(group, model.parameters())
        layers = choose_layers(model, self._names, self._partners)
        self._splits: dict[Tensor, Split] = {}
        self._methods: list[tuple[Module, str, Callable[..., Any]]] = []  # to stand in for others
        if self._partners.size > 1:
            for layer, cuts in layers.items():
                for x, cut in cuts.parameters.items():
                    if x not in self._splits:
                        self._splits[x] = Split(x, cut)
                # A layer whose weight a tied one has cut in another way gathers it.
                if all(self._splits[x].cut == cut for x, cut in cuts.parameters.items()):
                    shares = {x: self._splits[x].share for x in cuts.parameters}
                    self._methods += [(layer, "forward", SplitLayer(layer, cuts, shares).forward)]
            for net in model.modules():
                if isinstance(net, FeedForwardNet) and type(net).forward is FeedForwardNet.forward:
                    rows = SplitRows(net, self._splits, self._partners)
                    self._methods += [(net, "forward", rows.forward)]
        self._updater = _ShareUpdater(optimizer, self._splits, self._partners)
        self._optimizer = optimizer
        connect(self.group, model.parameters())
        return Role(self.group, self._replica, self._shares)

    def spread(self) -> None:
        for split in self._splits.values():
            split.spread()
        self._updater.spread()
        for module, name, method in self._methods:
            setattr(module, name, method)
        self._is_spread = True

    def held(self, parameter: Tensor) -> Tensor:
        return held(parameter)

    @no_grad()
    def exchange(
        self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor, size_ratio: int
    ) -> Tensor:
        """Partners average what they all computed, so that rounding cannot draw them apart."""
        if self.group.size == 1:
            return loss
        # Partners have the same rows, and so take the same course. One may be waiting for the
        # other in the forward pass, where it has read a value, and so cannot be asked.
        ordered = in_common_order(self.teammates, list(map(held, parameters)), uses)
        shares = {x.share for x in self._splits.values()}
        if self.teammates.size > 1:
            split = [x for x in ordered if x in shares]
            Buckets(self.teammates).sum_gradients(split, loss, size_ratio)
        whole, size = [x for x in ordered if x not in shares], self._partners.size
        _divide_(self.gradients(whole), size)
        return Buckets(self.group).sum_gradients(whole, loss / size, size_ratio * size)

    def pool_faults(self, faults: Tensor) -> Tensor:
        return all_reduce(faults, self._partners)

    def update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        if self._splits:
            self._updater.update(max_grad_norm)
        else:
            super().update(optimizer, max_grad_norm)

    def after_step(self, step: int) -> None:
        for split in self._all_splits():
            split.forget()

    def before_meeting(self) -> None:
        if self._is_spread:
            require_all_or_none_read(self._partners, is_reading=False)

    def gather(self) -> None:
        if not self._is_spread:
            return
        self.before_meeting()
        self._is_spread = False
        for split in self._all_splits():
            split.gather()
        for module, name, _ in self._methods:
            delattr(module, name)
        average_learnt_(self.group, self._optimizer, 1 / self.group.size)

    def _all_splits(self) -> list[Split]:
        return [*self._splits.values(), *self._updater.splits.values()]


class _ShareUpdater:
    """An optimizer's step, made by each rank on its shares of the parameters and of their state."""

    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[Tensor, Split], group: Group
    ) -> None:
        kind = type(optimizer)
        is_built_in = kind.update.__module__ == algorithms.__name__ and kind.step is Optimizer.step
        if not is_built_in and any(x in parameters for x in parameters_of(optimizer)):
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
                start_state(optimizer, x, settings)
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
            apply_update(optimizer, held(x), grad, state, settings | extra)

    def _whole_norm(self, share: Tensor) -> Tensor:
        return all_reduce(share.norm() ** 2, self._group).sqrt()


@recorded
def _divide_(grads: list[Tensor], divisor: int) -> None:
    for grad in grads:
        grad.div_(divisor)
