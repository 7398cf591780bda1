import logging

import pytest
import torch

import pullback as pb

# Or pytest gives it a handler, and PyTorch then writes out every step of an export.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def eagerly():
    """Where a test is about rules, and not about kernels, which take longer to compile."""
    with pb.eager():
        yield
