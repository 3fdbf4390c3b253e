"""PyTorch's `utils`, of which only `data` is here."""

from sampan.utils import data as data
