"""These tests need XLA's CUDA plugin on the path, as `make test-gpu-offline` arranges."""

import os

# Whatever runs, runs on the CPU, even where there is a GPU.
os.environ |= {"JAX_PLATFORMS": "cpu", "PULLBACK_DEVICE": "cpu"}
