"""From ONNX to a module."""
