"""Matrix factorization, for predicting ratings."""

from __future__ import annotations

from sampan import nn
from sampan.core.autograd import no_grad
from sampan.core.creation import zeros
from sampan.core.tensor import Tensor
from sampan.ir.dtypes import int64

_INITIAL_SPREAD = 0.02  # enough to break the symmetry; an id that is seldom seen keeps this noise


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


@no_grad()
def _table(rows: int, factors: int) -> nn.Embedding:
    table = nn.Embedding(rows, 1 + factors, sparse=True)
    table.weight.mul_(_INITIAL_SPREAD)
    table.weight[0] = 0
    table.weight[:, 0] = 0
    return table
