"""Models with one layer of latent factors: matrix factorization, and the RBM."""

from __future__ import annotations

from sampan import nn
from sampan.core.autograd import no_grad
from sampan.core.random import bernoulli, randn
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros
from sampan.ir.dtypes import int64
from sampan.nn import functional as F

_FACTOR_SPREAD = 0.02  # enough to break the symmetry; an id that is seldom seen keeps this noise

_RBM_SPREAD = 0.1


class MatrixFactorization(nn.Module):
    """A user's bias, an item's bias and the product of their vectors.

    A table's row is a bias and then `factors` numbers. Row 0, for an unknown id, starts at zero.
    Gradients are sparse, so a step's cost does not grow with the tables. The buffer `rated` has
    room to keep who has rated what, as `user * items + item` in rising order.
    """

    rated: Tensor

    def __init__(self, users: int, items: int, factors: int, rated: int = 0) -> None:
        self.users = _table(users, factors)
        self.items = _table(items, factors)
        self.register_buffer("rated", zeros(rated, dtype=int64))

    def forward(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (batch,), and for a penalty the user's and item's rows (batch, 1 + factors)."""
        user, item = self.users(users), self.items(items)
        return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1), user, item

    def score_all(self, users: Tensor) -> Tensor:
        """Scores (batch, items) of every item."""
        user, items = self.users(users), self.items.weight
        scores: Tensor = user[:, :1] + items[:, 0] + user[:, 1:] @ items[:, 1:].T
        return scores


class RBM(nn.Module):
    """Binary visible and hidden units, with the energy `-(h W v + b v + c h)`.

    Inputs are (batch, visible), with values from 0 to 1 that count as probabilities.
    """

    def __init__(self, visible: int, hidden: int) -> None:
        self.weight = nn.Parameter(randn(hidden, visible) * _RBM_SPREAD)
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


@no_grad()
def _table(rows: int, factors: int) -> nn.Embedding:
    table = nn.Embedding(rows, 1 + factors, sparse=True)
    table.weight.mul_(_FACTOR_SPREAD)
    table.weight[0] = 0
    table.weight[:, 0] = 0
    return table
