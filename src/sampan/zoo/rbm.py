"""The restricted Boltzmann machine."""

from __future__ import annotations

from sampan import nn
from sampan.core.autograd import no_grad
from sampan.core.creation import bernoulli, randn, zeros
from sampan.core.tensor import Tensor
from sampan.nn import functional as F

_INITIAL_SPREAD = 0.1


class RBM(nn.Module):
    """Binary visible and hidden units, with the energy `-(h W v + b v + c h)`.

    Inputs are (batch, visible), with values from 0 to 1 that count as probabilities.
    """

    def __init__(self, visible: int, hidden: int) -> None:
        self.weight = nn.Parameter(randn(hidden, visible) * _INITIAL_SPREAD)
        self.visible_bias = nn.Parameter(zeros(visible))
        self.hidden_bias = nn.Parameter(zeros(hidden))

    def forward(self, visible: Tensor) -> Tensor:
        """The probability (batch, hidden) that each hidden unit is on."""
        return F.linear(visible, self.weight, self.hidden_bias).sigmoid()

    def reconstruct(self, hidden: Tensor) -> Tensor:
        """The probability (batch, visible) that each visible unit is on."""
        return (hidden @ self.weight + self.visible_bias).sigmoid()

    def free_energy(self, visible: Tensor) -> Tensor:
        """The negative log-probability (batch,) of each input, up to a constant."""
        activations = F.linear(visible, self.weight, self.hidden_bias)
        return -(visible * self.visible_bias).sum(1) - F.softplus(activations).sum(1)

    def contrastive_divergence(self, visible: Tensor, steps: int = 1) -> Tensor:
        """A loss whose gradient is that of CD-k, for a chain of `steps` Gibbs steps.

        It is the mean free energy of the inputs less that of the chain's ends, which are held
        fixed. The chain samples the hidden units, and keeps the visible units' probabilities.
        """
        if steps < 1:
            raise ValueError(f"RBM: contrastive divergence needs 1 step or more, not {steps}")
        end = visible
        with no_grad():
            for _ in range(steps):
                end = self.reconstruct(bernoulli(self(end)))
        return (self.free_energy(visible) - self.free_energy(end)).mean()
