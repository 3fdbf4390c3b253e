"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Unpack

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import ones, zeros
from sampan.ir.dtypes import int64
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import Parameter, blank_parameter

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _Norm(Module):
    """A normalisation, after which a scale and a shift may be learnt."""

    weight: Parameter | None
    bias: Parameter | None

    def _add_parameters(self, shape: Sequence[int], **wanted: bool) -> None:
        for name, is_wanted in wanted.items():
            self.register_parameter(name, blank_parameter(*shape) if is_wanted else None)

    def _reset_affine(self) -> None:
        for name, value in (("weight", 1), ("bias", 0)):
            if (parameter := getattr(self, name, None)) is not None:
                init.constant_(parameter, value)


class LayerNorm(_Norm):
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
        self.elementwise_affine = elementwise_affine
        self._add_parameters(shape, weight=elementwise_affine, bias=elementwise_affine and bias)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Set the scale to one and the shift to zero."""
        if self.elementwise_affine:
            self._reset_affine()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(_Norm):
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
        self.elementwise_affine = elementwise_affine
        self._add_parameters(self.normalized_shape, weight=elementwise_affine)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Set the scale to one."""
        if self.elementwise_affine:
            self._reset_affine()

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class GroupNorm(_Norm):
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
        self.affine = affine
        self._add_parameters([num_channels], weight=affine, bias=affine)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Set the scale to one and the shift to zero."""
        if self.affine:
            self._reset_affine()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class _ChannelNorm(_Norm):
    """Normalises each channel of (N, C, ...), and may keep running statistics."""

    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        track_running_stats: bool,
        placement: Placement,
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self._add_parameters([num_features], weight=affine, bias=affine)
        statistics = zeros(num_features), ones(num_features), zeros((), dtype=int64)
        for name, tensor in zip(_STATISTICS, statistics, strict=True):
            self.register_buffer(name, tensor if track_running_stats else None)
        self._place(placement, self.reset_parameters)

    def reset_running_stats(self) -> None:
        """Forget the batches that have been seen."""
        if self.track_running_stats:
            for name, value in zip(_STATISTICS, (0, 1, 0), strict=True):
                init.constant_(getattr(self, name), value)

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set the scale to one and the shift to zero."""
        self.reset_running_stats()
        if self.affine:
            self._reset_affine()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__}: input {describe(input.shape)} must have "
                f"{' or '.join(map(str, self._ranks))} dimensions, with the channels in dimension 1"
            )


class InstanceNormBase(_ChannelNorm):
    _absent_methods = ("_apply_instance_norm", "_get_no_batch_dim", "_handle_no_batch_input")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, placement)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_batched = input.ndim == self._ranks[-1]
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        uses_input = self.training or not self.track_running_stats
        batch = input if is_batched else input.unsqueeze(0)
        output = F.instance_norm(batch, *tensors, uses_input, self.momentum or 0.0, self.eps)
        return output if is_batched else output.squeeze(0)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


class InstanceNorm1d(InstanceNormBase):
    """Normalises each channel of each example of (N, C, L)."""

    _ranks = (2, 3)


class InstanceNorm2d(InstanceNormBase):
    """Normalises each channel of each example of (N, C, H, W)."""

    _ranks = (3, 4)


class InstanceNorm3d(InstanceNormBase):
    """Normalises each channel of each example of (N, C, D, H, W)."""

    _ranks = (4, 5)


class BatchNormBase(_ChannelNorm):
    _is_one_operation = True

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
        super().__init__(num_features, eps, momentum, affine, track_running_stats, placement)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        learns = self.training and not self.frozen
        tracks = learns and self.track_running_stats
        mean, variance = None, None
        if tracks or not learns:
            mean, variance = self.running_mean, self.running_var
        batches = self.num_batches_tracked if tracks else None
        momentum: float | Tensor = 0.0 if self.momentum is None else self.momentum
        if self.momentum is None and batches is not None:
            momentum = 1 / (batches + 1)  # the plain mean of all batches
        uses_batch = learns or (mean is None and variance is None)
        output = F.batch_norm(
            input, mean, variance, self.weight, self.bias, uses_batch, momentum, self.eps
        )
        if batches is not None:
            batches.add_(1)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(BatchNormBase):
    """For (N, C) or (N, C, L). Training on one value a channel is an error."""

    _ranks = (2, 3)


class BatchNorm2d(BatchNormBase):
    """For (N, C, H, W)."""

    _ranks = (4,)


class BatchNorm3d(BatchNormBase):
    """For (N, C, D, H, W)."""

    _ranks = (5,)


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
