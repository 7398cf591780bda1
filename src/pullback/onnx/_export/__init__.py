"""From a function or a module to ONNX."""
