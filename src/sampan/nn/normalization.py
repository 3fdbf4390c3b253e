"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Unpack

from sampan.core.creation import ones, zeros
from sampan.core.tensor import Tensor
from sampan.ir.dtypes import int64
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import Parameter


class LayerNorm(Module):
    """`F.layer_norm` as a layer, which learns a scale and a shift for each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        self.normalized_shape = shape = _as_tuple(normalized_shape)
        self.eps = eps
        self.weight = Parameter(ones(shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(shape)) if elementwise_affine and bias else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """`F.rms_norm` as a layer, which learns a scale for each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        self.normalized_shape = _as_tuple(normalized_shape)
        self.eps = eps
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class GroupNorm(Module):
    """`F.group_norm` as a layer, which learns a scale and a shift for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_groups} groups do not divide {num_channels} channels"
            )
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.weight = Parameter(ones(num_channels)) if affine else None
        self.bias = Parameter(zeros(num_channels)) if affine else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class InstanceNorm2d(Module):
    """Normalises each channel of each image of (N, C, H, W). It keeps no running statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        _check_channels(self, input, (4,), self.num_features)
        return F.group_norm(input, self.num_features, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        frozen: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        if frozen and not track_running_stats:
            raise ValueError(f"{type(self).__name__}: frozen needs track_running_stats")
        self.frozen = frozen  # the running statistics are used, unchanged, in training too
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.running_mean: Tensor | None = None
        self.running_var: Tensor | None = None
        self.num_batches_tracked: Tensor | None = None
        if track_running_stats:
            self.register_buffer("running_mean", zeros(num_features))
            self.register_buffer("running_var", ones(num_features))
            self.register_buffer("num_batches_tracked", zeros((), dtype=int64))
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        _check_channels(self, input, self._ranks, self.num_features)
        learns = self.training and not self.frozen
        batches = self.num_batches_tracked if learns else None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and batches is not None:
            momentum = 1 / (batches + 1)  # the plain mean of all batches
        statistics = self.running_mean, self.running_var
        uses_batch = learns or self.running_mean is None
        output = F.batch_norm(
            input, *statistics, self.weight, self.bias, uses_batch, momentum, self.eps
        )
        if batches is not None:
            batches.add_(1)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """For (N, C) or (N, C, L). Training on one value a channel is an error."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """For (N, C, H, W)."""

    _ranks = (4,)


class LocalResponseNorm(Module):
    """`F.local_response_norm` as a layer."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}"


def _as_tuple(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def _check_channels(layer: Module, input: Tensor, ranks: Sequence[int], channels: int) -> None:
    if input.ndim not in ranks or input.shape[1] != channels:
        raise ValueError(
            f"{type(layer).__name__}: input {describe(input.shape)} must have "
            f"{' or '.join(map(str, ranks))} dimensions, and {channels} channels in dimension 1"
        )
