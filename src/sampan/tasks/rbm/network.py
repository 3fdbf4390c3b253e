"""The machine as the `Trainer` sees it: from pixels to a loss."""

from __future__ import annotations

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.zoo.latent_factors import RBM


class Reconstruction(nn.Module):
    """Its methods take uint8 pixels (batch, channels, height, width)."""

    def __init__(self, visible: int, hidden: int, gibbs_steps: int) -> None:
        self.rbm = RBM(visible, hidden)
        self.gibbs_steps = gibbs_steps

    def forward(self, pixels: Tensor) -> Tensor:
        """Each image's summed squared error, after a pass up and down without sampling."""
        return (self.rbm.reconstruct(self.hidden(pixels)) - _visible(pixels)).square().sum(1)

    def hidden(self, pixels: Tensor) -> Tensor:
        probabilities: Tensor = self.rbm(_visible(pixels))
        return probabilities

    def loss(self, errors: Tensor, pixels: Tensor) -> Tensor:
        """It has the mean error as its value, and contrastive divergence as its gradient.

        The divergence's own value wanders about zero, and says nothing of progress.
        """
        error = errors.mean().detach()
        if not self.training:
            return error
        divergence = self.rbm.contrastive_divergence(_visible(pixels), self.gibbs_steps)
        return error + (divergence - divergence.detach())


def _visible(pixels: Tensor) -> Tensor:
    return pixels.flatten(1).float() / 255
