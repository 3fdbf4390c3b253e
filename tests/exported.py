"""Running exported networks elsewhere."""

import pytest

from sampan import nn


class Function(nn.Module):
    def __init__(self, function, **members):
        self.forward = function
        for name, member in members.items():
            setattr(self, name, member)


def onnx_runtime(path):
    """A function from tensors to a list of arrays, for a file that passes ONNX's full check."""
    reason = "ONNX Runtime is the oracle; install the onnx and peers extras"
    pytest.importorskip("onnx", reason=reason).checker.check_model(path, full_check=True)
    runtime = pytest.importorskip("onnxruntime", reason=reason)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, options)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(
        None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)}
    )
