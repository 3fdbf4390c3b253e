"""Layers that take the number of their input's features from their first call, or from loading."""

from __future__ import annotations

from typing import Any, ClassVar

from sampan.core.autograd import at_once
from sampan.core.tensor import Tensor
from sampan.core.tensor.hooks import detach_hooks
from sampan.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from sampan.nn.dense import Linear
from sampan.nn.module import Module, own_tensors
from sampan.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from sampan.nn.parameter import Parameter, UninitializedParameter, uninitialized


class _Lazy(Module):
    """Takes the arguments of its plain layer but the first, and later becomes that layer."""

    cls_to_become: ClassVar[type[Module]]
    _size_name: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Any size will do that the groups divide, as they do the output's channels.
        trial = kwargs.get(
            "out_channels", args[0] if args and self._size_name == "in_channels" else 1
        )
        with uninitialized():
            super().__init__(trial, *args, **kwargs)  # type: ignore[call-arg]
        setattr(self, self._size_name, 0)
        for name, x in own_tensors(self).items():
            if isinstance(x, Parameter):
                setattr(self, name, UninitializedParameter(device=x.device, dtype=x.dtype))
        self.register_forward_pre_hook(_before_call, with_kwargs=True)
        self.register_load_state_dict_pre_hook(_before_loading)

    def has_uninitialized_params(self) -> bool:
        return not getattr(self, self._size_name)

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params() and not any(
            isinstance(x, UninitializedParameter) for x in self.parameters()
        ):
            super().reset_parameters()  # type: ignore[misc]

    def _size_of_input(self, input: Tensor) -> int:
        raise NotImplementedError

    def _size_of_saved(self, weight: Tensor) -> int:
        raise NotImplementedError

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        raise NotImplementedError


class _LazyConv(_Lazy):
    _size_name = "in_channels"

    def _size_of_input(self: Any, input: Tensor) -> int:
        channels: int = input.size(-1 - self._axes)
        if channels % self.groups:
            raise ValueError(
                f"{type(self).__name__}: {self.groups} groups do not divide {channels} channels"
            )
        return channels

    def _size_of_saved(self: Any, weight: Tensor) -> int:
        return int(weight.shape[0] if self.transposed else weight.shape[1] * self.groups)

    def _shape_of(self: Any, name: str, size: int) -> tuple[int, ...]:
        first, second = (size, self.out_channels)[:: 1 if self.transposed else -1]
        return (
            (self.out_channels,)
            if name == "bias"
            else (first, second // self.groups, *self.kernel_size)
        )


class _LazyNorm(_Lazy):
    _size_name = "num_features"

    def _size_of_input(self, input: Tensor) -> int:
        return input.shape[1]

    def _size_of_saved(self, weight: Tensor) -> int:
        return len(weight)

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        return (size,)


class LazyLinear(_Lazy, Linear):
    """`Linear` without `in_features`."""

    cls_to_become = Linear
    _size_name = "in_features"

    def _size_of_input(self, input: Tensor) -> int:
        return input.shape[-1]

    def _size_of_saved(self, weight: Tensor) -> int:
        return weight.shape[1]

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        return (self.out_features,) if name == "bias" else (self.out_features, size)


class LazyConv1d(_LazyConv, Conv1d):
    """`Conv1d` without `in_channels`."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """`Conv2d` without `in_channels`."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """`Conv3d` without `in_channels`."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConv, ConvTranspose1d):
    """`ConvTranspose1d` without `in_channels`."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConv, ConvTranspose2d):
    """`ConvTranspose2d` without `in_channels`."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConv, ConvTranspose3d):
    """`ConvTranspose3d` without `in_channels`."""

    cls_to_become = ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """`BatchNorm1d` without `num_features`."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """`BatchNorm2d` without `num_features`."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """`BatchNorm3d` without `num_features`."""

    cls_to_become = BatchNorm3d


def _before_call(layer: _Lazy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _materialize(layer, layer._size_of_input(args[0] if args else kwargs["input"]))


def _before_loading(layer: _Lazy, state: dict[str, Any], prefix: str, *others: Any) -> None:
    saved = state.get(f"{prefix}weight", state.get(f"{prefix}running_mean"))
    if isinstance(saved, UninitializedParameter):
        raise ValueError(f"{prefix}weight was saved before its lazy layer had been called")
    if saved is not None:
        _materialize(layer, layer._size_of_saved(saved))


def _materialize(layer: _Lazy, size: int) -> None:
    setattr(layer, layer._size_name, size)
    with at_once():
        for name, x in own_tensors(layer).items():
            if isinstance(x, UninitializedParameter):
                x.materialize(layer._shape_of(name, size))
            elif name in ("running_mean", "running_var"):
                x.data = x.new_zeros(size)
        layer.reset_parameters()
    detach_hooks(layer, lambda hook: hook.function in (_before_call, _before_loading))
    if "cls_to_become" in vars(type(layer)):  # a subclass, or a compiled twin, stays what it is
        layer.__class__ = layer.cls_to_become  # type: ignore[assignment]
