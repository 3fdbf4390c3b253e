"""ONNX models, read and written."""

from sampan.formats.onnx.exporter.export import export, trace
from sampan.formats.onnx.limits import UnsupportedError
from sampan.formats.onnx.network import OnnxNet, load

__all__ = ["OnnxNet", "UnsupportedError", "export", "load", "trace"]
