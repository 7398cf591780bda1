"""PyTorch's modules as ours."""
