"""Running exported networks elsewhere."""

import pytest
from helpers import arrays_in

from sampan import nn


class Function(nn.Module):
    def __init__(self, function, **members):
        self.forward = function
        for name, member in members.items():
            setattr(self, name, member)


_REASON = "ONNX Runtime is the oracle; install the onnx and peers extras"


def runtime_session(model):
    """A function from arrays or tensors to ONNX Runtime's arrays, for a ModelProto or a path."""
    runtime = pytest.importorskip("onnxruntime", reason=_REASON)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if hasattr(model, "graph") else model
    session = runtime.InferenceSession(source, options)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, arrays_in(inputs), strict=True)))


def onnx_runtime(path):
    """The `runtime_session` of a file that passes ONNX's full check."""
    pytest.importorskip("onnx", reason=_REASON).checker.check_model(path, full_check=True)
    return runtime_session(path)
