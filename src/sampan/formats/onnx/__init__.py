"""ONNX models, read and written."""

from sampan.formats.onnx.exporting import export, trace
from sampan.formats.onnx.network import OnnxNet, load
from sampan.formats.onnx.refusals import UnsupportedError

__all__ = ["OnnxNet", "UnsupportedError", "export", "load", "trace"]
