"""PyTorch's datasets and loader, for programs that are ported from it."""

from sampan.utils.data.datasets import Dataset, IterableDataset, Subset, TensorDataset, random_split
from sampan.utils.data.loader import DataLoader, default_collate

__all__ = [
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "default_collate",
    "random_split",
]
