"""Model files: Sampan's own, and those of other systems."""

import importlib
from typing import TYPE_CHECKING

from sampan.formats.snapshot import Snapshot

# Names that load on first use, with their modules
_LAZY = {
    "caffe": "sampan.formats.caffe",
    "load_weights": "sampan.formats.weights.loader",
    "onnx": "sampan.formats.onnx",
    "read_weights": "sampan.formats.weights.readers",
}

if TYPE_CHECKING:
    from sampan.formats import caffe, onnx
    from sampan.formats.weights.loader import load_weights
    from sampan.formats.weights.readers import read_weights
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'sampan.formats' has no attribute {name!r}")
        module = importlib.import_module(_LAZY[name])
        is_submodule = module.__name__ == f"{__name__}.{name}"
        return module if is_submodule else getattr(module, name)


__all__ = ["Snapshot", "caffe", "load_weights", "onnx", "read_weights"]
