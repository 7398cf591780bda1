import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close, assert_equal, place, values_of


def test_embedding_looks_up_rows_and_adds_up_their_gradients():
    layer, tokens = nn.Embedding(5, 3), np.array([[4, 0], [4, 2]], np.uint8)
    assert_equal(layer(tokens), np.asarray(layer.weight)[tokens])
    assert pb.gradient(lambda m: m(tokens).sum(), layer).weight[:, 0].tolist() == [1, 0, 1, 0, 2]


def test_padding_row_is_zero_and_stays_so():
    layer = nn.Embedding(3, 2, padding_idx=-1)
    assert layer([2]).tolist() == [[0, 0]]
    assert pb.gradient(lambda m: m([2, 1]).sum(), layer).weight[:, 0].tolist() == [0, 1, 0]


def test_attend_is_a_head_tied_to_the_table():
    layer = nn.Embedding(4, 3)
    weight = np.asarray(layer.weight)
    assert_close(layer.attend(layer([1, 2])), weight[1:3] @ weight.T)
    gradient = pb.gradient(lambda m: m.attend(m(1))[3], layer).weight
    assert_close(gradient, [[0] * 3, weight[3], [0] * 3, weight[1]])


@pytest.mark.parametrize("token", [5, -1])
def test_token_out_of_range_names_itself_and_the_line_and_changes_no_weight(token):
    layer, optimizer = nn.Embedding(5, 3), optim.SGD(lr=0.1)
    before, line = values_of(layer), place(4)

    @pb.compile
    def step(tokens):
        optimizer.update(layer, pb.gradient(lambda m: m(tokens).sum(), layer))

    with pytest.raises(IndexError, match=f"(?is)token {token} .*{line}"):
        step(pb.asarray([0, token]))
    assert values_of(layer) == before


def test_tokens_must_be_integers():
    with pytest.raises(pb.DtypeError, match="token"):
        nn.Embedding(5, 3)([0.5])
