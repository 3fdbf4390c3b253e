"""From a module to ONNX's operators: capture, decomposition, translation, and the file."""
