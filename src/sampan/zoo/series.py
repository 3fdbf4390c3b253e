"""Recurrent networks that read a window of a numeric series."""

from __future__ import annotations

from sampan import nn
from sampan.core.creation import ones, zeros
from sampan.core.tensor import Tensor
from sampan.zoo.language_model import CELLS


class SeriesNetwork(nn.Module):
    """Recurrent layers over a window, and a linear layer on their last output."""

    def __init__(
        self,
        features: int,
        outputs: int,
        hidden_size: int,
        num_layers: int = 1,
        cell: str = "gru",
        dropout: float = 0.0,
    ) -> None:
        self.rnn = CELLS[cell](features, hidden_size, num_layers, batch_first=True, dropout=dropout)
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(hidden_size, outputs)

    def forward(self, windows: Tensor) -> Tensor:
        """(batch, outputs) for windows (batch, time, features)."""
        hidden, _ = self.rnn(windows)
        output: Tensor = self.out(self.drop(hidden[:, -1]))
        return output


class Forecaster(nn.Module):
    """A linear autoregression of each of the first `targets` features, and a learnt correction.

    The linear part follows a series beyond the range that it was trained on, which saturating
    cells cannot. Its weights are buffers, for least squares to fill, and `spread` is the size of
    its errors: the unit of the correction, which starts at zero.
    """

    weight: Tensor
    bias: Tensor
    spread: Tensor

    def __init__(self, correction: SeriesNetwork, window: int, horizon: int, targets: int) -> None:
        self.correction = correction
        for parameter in correction.out.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("weight", zeros(horizon, window, targets))
        self.register_buffer("bias", zeros(horizon, targets))
        self.register_buffer("spread", ones(horizon, targets))

    def forward(self, windows: Tensor) -> Tensor:
        """Forecasts (batch, horizon, targets) for windows (batch, window, features)."""
        horizon, targets = self.bias.shape
        linear = (windows[:, None, :, :targets] * self.weight).sum(2) + self.bias
        correction: Tensor = self.correction(windows)
        return linear + self.spread * correction.reshape(-1, horizon, targets)
