"""What `import torchvision` gets. Each part loads when a program first asks for it."""

import sampan

__all__ = ["__version__"]

__version__ = f"0.29.1+sampan.{sampan.__version__}"
