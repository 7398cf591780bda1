"""The layers for sequences in files of weights."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from pullback import nn
from tests.helpers import values_of

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@pytest.mark.parametrize("layout", ["pullback", "torch"])
@pytest.mark.parametrize(
    "make",
    [
        lambda size: nn.GRU(size, 3, num_layers=2, bias=False, bidirectional=True),
        lambda size: nn.TransformerBlock(size, 2, 5),
        lambda size: nn.MultiheadAttention(size, 2, num_kv_heads=1),
    ],
)
def test_loading_sets_the_sizes_of_a_lazy_layer(tmp_path, make, layout):
    sized, lazy = make(4).eval(), make(None).eval()
    nn.save_weights(sized, tmp_path / "weights", layout=layout)
    nn.load_weights(lazy, tmp_path / "weights")
    assert repr(lazy) == repr(sized)
    assert values_of(lazy(X)) == values_of(sized(X))


def test_the_torch_layout_has_pytorchs_names_and_shapes(tmp_path):
    model = {
        "lstm": nn.LSTM(4, 3, bias=False, bidirectional=True),
        "heads": nn.MultiheadAttention(4, 2),
    }
    nn.save_weights(model, tmp_path / "weights", layout="torch")
    assert {name: x.shape for name, x in load_file(tmp_path / "weights").items()} == {
        **{f"lstm.weight_ih_l0{way}": (12, 4) for way in ("", "_reverse")},
        **{f"lstm.weight_hh_l0{way}": (12, 3) for way in ("", "_reverse")},
        "heads.in_proj_weight": (12, 4),
        "heads.in_proj_bias": (12,),
        "heads.out_proj.weight": (4, 4),
        "heads.out_proj.bias": (4,),
    }
