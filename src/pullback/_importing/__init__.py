"""What the importers of ONNX and of PyTorch share."""
