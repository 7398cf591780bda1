"""`device=` in the functions that make tensors."""

import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize(
    "call",
    [
        "asarray([1, 2]",
        "asarray(x",
        "from_dlpack(np.ones(2)",
        "astype(x, pb.int8",
        "astype(x, x.dtype, copy=False",
        "arange(1, 4",
        "linspace(0, 1, 3",
        "eye(2",
        "full(2, 7",
        "full_like(x, 7",
        *(f"{name}(2" for name in ("zeros", "ones", "empty")),
        *(f"{name}_like(x" for name in ("zeros", "ones", "empty")),
    ],
)
def test_device_argument_overrides_the_scope(call):
    names = {"pb": pb, "np": np, "x": pb.ones(2)}
    here, there = (eval(f"pb.{call}, device={device!r})", names) for device in (None, "cpu"))
    assert (here.device, there.device) == ("xla-cpu:0", "cpu")
    assert here.tolist() == there.tolist()


def test_tensor_made_like_another_follows_it_at_each_replay():
    @pb.compile
    def made(x):
        return pb.zeros_like(x), pb.full_like(x, 2), pb.arange(2, device=x.device)

    for device in ("cpu", "xla-cpu:0"):
        assert {each.device for each in made(pb.ones(2).to_device(device))} == {device}
