"""Values pass between tensors and PyTorch's."""

import pytest
import torch

import pullback as pb


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
def test_pytorch_both_ways(name):
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    ours = pb.from_dlpack(theirs)
    assert (ours.dtype, ours.tolist()) == (getattr(pb, name), theirs.tolist())
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.tolist()) == (theirs.dtype, theirs.tolist())
    back.zero_()
    assert ours.tolist() == theirs.tolist()
