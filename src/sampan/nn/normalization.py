"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from sampan.core.creation import ones, zeros
from sampan.core.tensor import Tensor
from sampan.ir.dtypes import int64
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.module import Module
from sampan.nn.parameter import Parameter


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(shape)
        self.eps = eps
        self.weight = Parameter(ones(shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(shape)) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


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

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks or input.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: input {describe(input.shape)} must have "
                f"{' or '.join(map(str, self._ranks))} dimensions, and {self.num_features} "
                "channels in dimension 1"
            )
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
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}"
