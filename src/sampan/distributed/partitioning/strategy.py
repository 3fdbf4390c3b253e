"""`Partition`: groups of ranks split layers by their features, and the groups split the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sampan.core.autograd import no_grad
from sampan.core.deferred.calls import recorded
from sampan.core.tensor import Tensor
from sampan.distributed.allreduce import AllReduce, in_common_order
from sampan.distributed.collectives import all_reduce
from sampan.distributed.group import Group
from sampan.distributed.joining import world
from sampan.distributed.nccl import connect
from sampan.distributed.partitioning.layers import SplitLayer, choose_layers
from sampan.distributed.partitioning.roll_call import call_roll
from sampan.distributed.partitioning.rows import SplitRows
from sampan.distributed.partitioning.tensors import Split, held
from sampan.distributed.partitioning.updates import ShareUpdater
from sampan.distributed.strategy import Role, Strategy, checked_shares, require_whole
from sampan.nn import FeedForwardNet, Module
from sampan.optim import Optimizer


class Partition(Strategy):
    """Each rank of a group of `group_size`, by default all, holds a share of the split layers.

    Those are the Linear, Embedding and convolution layers in the modules named by `split_layers`.
    Without names they are the ones with a `partition_dim` of 1, or if there are none, all.

    `shares` has a number for each group, in proportion to which they take a batch's rows.
    """

    _holds_shares = True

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
        self._shares = checked_shares("partition", shares, self.group.size // size, "groups")
        self._names = [split_layers] if isinstance(split_layers, str) else list(split_layers)
        self._replica, position = divmod(self.group.rank, size)
        self._partners = self.group.split(self._replica)  # share the layers, and have the same rows
        self._twins = self.group.split(position)  # have the same shares, and other rows
        self._among_all = AllReduce(group=self.group)
        self._among_twins = AllReduce(group=self._twins)
        self._is_spread = False

    def _evaluation_shares(self) -> tuple[float, ...]:
        return tuple(share for share in self._shares for _ in range(self._partners.size))

    def _start(self, model: Module, optimizer: Optimizer) -> Role:
        self._gather()  # after a run that failed
        for group in (self._partners, self._twins):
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
                    self._methods += [(net, "forward", rows.forward), (net, "_run", rows.run)]
        self._updater = ShareUpdater(optimizer, self._splits, self._partners)
        self._among_all._start(model, optimizer)
        return Role(self.group, self._replica, self._shares)

    def _spread(self) -> None:
        for split in self._splits.values():
            split.spread()
        self._updater.spread()
        for module, name, method in self._methods:
            setattr(module, name, method)
        self._is_spread = True

    def _team(self) -> Group:
        return self._twins

    def _held(self, parameter: Tensor) -> Tensor:
        return held(parameter)

    @no_grad()
    def _exchange(self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor) -> Tensor:
        """Partners average what they all computed, so that rounding cannot draw them apart."""
        size = self._partners.size
        self._among_all.size_ratio = self.size_ratio * size
        self._among_twins.size_ratio = self.size_ratio
        if self.group.size == 1:
            return loss
        # Partners have the same rows, and so take the same course. One may be waiting for the
        # other in the forward pass, where it has read a value, and so cannot be asked.
        ordered = in_common_order(self._twins, list(map(held, parameters)), uses)
        shares = {x.share for x in self._splits.values()}
        if self._twins.size > 1:
            self._among_twins._sum([x for x in ordered if x in shares], loss)
        whole = [x for x in ordered if x not in shares]
        _divide_(self._gradients(whole), size)
        return self._among_all._sum(whole, loss / size)

    def _pool_faults(self, faults: Tensor) -> Tensor:
        return all_reduce(faults, self._partners)

    def _update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        if self._splits:
            self._updater.update(max_grad_norm)
        else:
            super()._update(optimizer, max_grad_norm)

    def _after_step(self, step: int) -> None:
        for split in self._all_splits():
            split.forget()

    def _before_meeting(self) -> None:
        if self._is_spread:
            call_roll(self._partners, is_reading=False)

    def _gather(self) -> None:
        if not self._is_spread:
            return
        self._before_meeting()
        self._is_spread = False
        for split in self._all_splits():
            split.gather()
        for module, name, _ in self._methods:
            delattr(module, name)
        self._among_all._gather()

    def _all_splits(self) -> list[Split]:
        return [*self._splits.values(), *self._updater.splits.values()]


@recorded
def _divide_(grads: list[Tensor], divisor: int) -> None:
    for grad in grads:
        grad.div_(divisor)
