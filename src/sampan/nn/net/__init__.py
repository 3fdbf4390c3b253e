"""Networks that are described by data."""

from sampan.nn.net.network import FeedForwardNet

__all__ = ["FeedForwardNet"]
