"""`DistributedDataParallel`, `DataParallel` and `SyncBatchNorm`.

Their exchanges are Sampan's own collectives, so the work around them stays compiled.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Unpack

from sampan.compat.collectives import ProcessGroup, broadcast, is_initialized, resolved
from sampan.core.autograd import is_grad_enabled, no_grad
from sampan.core.deferred.tape import current
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full, zeros, zeros_like
from sampan.core.tensor.gradients import backward_listeners, stored_values
from sampan.core.tensor.recording import recorded
from sampan.core.trees import flatten, unflatten
from sampan.distributed.collectives import all_reduce, replicated, start_sum
from sampan.distributed.group import Group, ranks_unlike_first
from sampan.distributed.nccl import connect
from sampan.distributed.strategies.allreduce import Buckets, in_common_order
from sampan.ir import dtypes
from sampan.nn import Module
from sampan.nn.module import Placement
from sampan.nn.normalization import BatchNormBase

__all__ = ["DataParallel", "DistributedDataParallel", "SyncBatchNorm"]


class DataParallel(Module):
    """Runs `module` on the whole batch, on the one device where it is."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        if device_ids is not None and len(device_ids) > 1:
            raise NotImplementedError(
                "DataParallel: Sampan's has one device, so it takes no more device_ids; "
                "use DistributedDataParallel, with `sampan run --workers N`"
            )
        self.module = module
        self.device_ids, self.output_device, self.dim = list(device_ids or ()), output_device, dim

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call_on_its_device(self.module, args, kwargs)


class DistributedDataParallel(Module):
    """Keeps a module alike on all workers, by averaging its gradients at the end of `backward`.

    `bucket_cap_mb` and `gradient_as_bucket_view` change no result, and Sampan chooses for itself.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        self.module = module
        self.device_ids, self.output_device, self.dim = device_ids, output_device, dim
        self.broadcast_buffers, self.process_group = broadcast_buffers, process_group
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.require_backward_grad_sync = True
        self._names = {x: name for name, x in module.named_parameters()}
        self._is_reached = False  # by the backward pass that is under way
        self._has_stepped = False  # since the buffers were last made alike
        group = resolved(process_group)
        current.tape.flush()
        connect(group.members, module.parameters())
        if init_sync:
            self._copy_first_workers(group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        group = resolved(self.process_group).members
        if self._has_stepped and self.broadcast_buffers:
            _take_first_workers(list(self.module.buffers()), group)
        self._has_stepped = False
        if group.size > 1 and self.require_backward_grad_sync and is_grad_enabled():
            _awaiting_backward[id(self)] = self
        return _call_on_its_device(self.module, args, kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of the forward passes within are kept, and averaged with the next ones."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _copy_first_workers(self, group: ProcessGroup) -> None:
        tensors = [*self._names, *(self.module.buffers() if self.broadcast_buffers else ())]
        forms = repr([(x.shape, x.dtype) for x in tensors]).encode()
        if unlike := ranks_unlike_first(group.members, hashlib.sha256(forms).hexdigest()):
            raise RuntimeError(
                f"DistributedDataParallel: the model of rank {group.ranks[unlike[0]]} has other "
                f"shapes or dtypes than that of rank {group.ranks[0]}; build the same on all"
            )
        for tensor in tensors:
            broadcast(tensor, group.ranks[0], group)

    @no_grad()
    def _average_gradients(self) -> None:
        group = resolved(self.process_group).members
        learnt = [x for x in self._names if x.requires_grad]
        if self.find_unused_parameters or self.static_graph:
            if current.tape.effects:  # another worker may be waiting for those, and not come here
                current.tape.flush()
            in_common_order(group, learnt, range(len(learnt)))  # for the gradients that it adds
        elif unused := [self._names[x] for x in learnt if x.grad is None]:
            raise RuntimeError(
                f"DistributedDataParallel: {unused[0]} got no gradient; use it in the loss, "
                "freeze it, or give find_unused_parameters=True"
            )
        learnt = [x for x in reversed(learnt) if x.grad is not None]  # as backward finishes them
        _divide([stored_values(x.grad) for x in learnt], group.size)  # type: ignore[arg-type]
        Buckets(group).sum_gradients(learnt, zeros(()), group.size)
        self._has_stepped = True


# In the order of their forward passes, which all workers share
_awaiting_backward: weakref.WeakValueDictionary[int, DistributedDataParallel]
_awaiting_backward = weakref.WeakValueDictionary()


def _after_backward(leaves: Collection[Any]) -> None:
    """A pass within another, as a checkpoint's may be, leaves the averaging to the outer one."""
    for key, model in list(_awaiting_backward.items()):
        model._is_reached = model._is_reached or any(x in model._names for x in leaves)
        if model._is_reached and not current.tape.in_hand:
            del _awaiting_backward[key]
            model._is_reached = False
            model._average_gradients()


backward_listeners.append(_after_backward)


@recorded
def _divide(tensors: list[Tensor], divisor: int) -> None:
    for tensor in tensors:
        tensor.div_(divisor)


@no_grad()
def _take_first_workers(tensors: Sequence[Tensor], group: Group) -> None:
    """A broadcast that can be compiled: a sum to which the other workers add zeros."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[dtypes.uint8 if tensor.dtype is dtypes.bool_ else tensor.dtype].append(tensor)
    for dtype, alike in by_dtype.items():
        terms = [(zeros_like(x) if group.rank else x).to(dtype) for x in alike]
        for tensor, first in zip(alike, start_sum(terms, group).wait(), strict=True):
            tensor.copy_(first)


def _call_on_its_device(module: Module, args: Any, kwargs: Any) -> Any:
    """PyTorch's wrappers move the inputs to the GPU, and programs rely on that."""
    first = next(module.parameters(), None)
    if first is not None and first.device.type != "cpu":
        tensors, structure = flatten((args, kwargs))
        args, kwargs = unflatten(structure, [x.to(first.device) for x in tensors])
    return module(*args, **kwargs)


class SyncBatchNorm(BatchNormBase):
    """Batch normalisation by the statistics of all workers' batches together."""

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **placement)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Module, process_group: ProcessGroup | None = None
    ) -> Module:
        """`module`, with one of these in place of each batch norm, on the same tensors."""
        if isinstance(module, BatchNormBase):
            converted = object.__new__(cls)
            vars(converted).update(vars(module), process_group=process_group)
            module = converted
        for name, child in list(module.named_children()):
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module

    def forward(self, input: Tensor) -> Tensor:
        group = resolved(self.process_group).members if is_initialized() else Group()
        if group.size == 1 or not self.training or self.frozen:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.float() if input.dtype.is_half else input
        axes, shape = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        own_count = full((1,), x.numel() // x.shape[1], dtype=x.dtype, device=x.device)
        sums = _summed(cat([x.sum(axes), own_count]), group)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        centred = x - mean.view(shape)
        variance = _summed((centred * centred).sum(axes), group) / count
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        output = centred * (variance + self.eps).rsqrt().view(shape)
        if self.weight is not None:
            output = output * self.weight.view(shape)
        if self.bias is not None:
            output = output + self.bias.view(shape)
        return output.to(input.dtype)

    @no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches: Any = self.num_batches_tracked
        momentum = 1 / (batches + 1) if self.momentum is None else self.momentum
        for running, value in (self.running_mean, mean), (self.running_var, variance):
            assert running is not None
            running.add_(((value - running) * momentum).to(running.dtype))
        batches.add_(1)


def _summed(x: Tensor, group: Group) -> Tensor:
    """Each worker has a loss of its own, so the gradients of the sum are summed too."""
    return replicated(all_reduce(x, group), group)
