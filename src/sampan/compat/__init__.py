"""Running PyTorch programs unchanged: `import torch` and `import torchvision` get Sampan."""

from sampan.compat.runner import enable, run

__all__ = ["enable", "run"]
