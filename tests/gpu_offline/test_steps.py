"""What XLA makes of real training steps for an H100."""

import jax
import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from pullback._backends.xla import settings
from pullback._backends.xla.rules import RULES
from pullback._graph.ops import attention
from tests.gpu_offline import h100

random = np.random.default_rng(0)


class Tagger(nn.Module):
    """Its block has the default dropout, and a mask for the padding."""

    def __init__(self):
        self.embedding, self.head = nn.Embedding(4096, 128), nn.Linear(128, 64)
        self.block = nn.TransformerBlock(128, 2, 256)

    def __call__(self, tokens):
        return self.head(self.block(self.embedding(tokens), mask=(tokens > 0)[:, None, None]))


def mlp():
    return nn.Sequential(
        nn.Linear(256, 256), pb.tanh, nn.Linear(256, 256), pb.tanh, nn.Linear(256, 64)
    )


def cnn():
    first = nn.Conv2d(8, 16, 3), nn.BatchNorm(16), nn.relu, nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(400, 64))


def step_of(model, x, labels_shape, **options):
    batches = [(x, random.integers(64, size=labels_shape))] * 2
    return h100.last_launch(
        lambda: train.Learner(
            model(), optim.Adam(lr=1e-3), nn.cross_entropy, batches, progress=False, **options
        ).fit(epochs=1)
    )


def require_a_lean_step(program):
    assert [each.text for each in program.having("copy") if "copy(%inputs" in each.text] == []
    # All but the batch is weights and Adam's state.
    assert program.memory.alias_size_in_bytes > 0.4 * program.memory.argument_size_in_bytes
    assert not program.having("infeed", "outfeed", "send", "recv", "copy-start")
    assert all(each.target.startswith(("__cudnn$", "__cublas$")) for each in program.calling(""))
    # A scatter that XLA cannot make deterministic otherwise becomes a loop over its updates.
    assert not program.having("while")


def products_of(program):
    libraries = program.calling("__cublas$") + program.calling("__cudnn$conv")
    return program.having("dot") + libraries


def dtypes_of_products(program):
    return {type.partition("[")[0] for each in products_of(program) for type in each.operands[:2]}


def attention_calls(program):
    """Count cuDNN's forward and backward kernels."""
    backward = [each.target.endswith("Backward") for each in program.calling("__cudnn$fmha")]
    return backward.count(False), backward.count(True)


def test_a_step_in_float32_copies_no_weight_and_rounds_no_operand():
    program = step_of(mlp, random.normal(size=(128, 256)).astype("f4"), 128)
    require_a_lean_step(program)
    assert len(products_of(program)) == 8
    assert dtypes_of_products(program) == {"f32"}
    assert all("highest" in each.text.lower() for each in products_of(program))


def test_convolutions_and_their_gradients_go_to_cudnn_as_halves():
    images = random.normal(size=(16, 16, 16, 8)).astype("f4")
    program = step_of(cnn, images, 16, precision="bfloat16")
    require_a_lean_step(program)
    kinds = sorted(each.target.removeprefix("__cudnn$conv") for each in program.calling("__cudnn"))
    assert kinds == ["BackwardFilter", "BackwardFilter", "BackwardInput", "Forward", "Forward"]
    assert dtypes_of_products(program) == {"bf16"}


def test_a_transformer_with_dropout_and_padding_fuses_attention_and_multiplies_halves():
    program = step_of(Tagger, random.integers(4096, size=(16, 96)), (16, 96), precision="bfloat16")
    require_a_lean_step(program)
    assert attention_calls(program) == (1, 1)
    assert dtypes_of_products(program) == {"bf16"}


def attention_step(shape, dtype=pb.bfloat16, layers=1, **options):
    def loss(x, k, v):
        for _ in range(layers):
            x = nn.attention(x, k, v, **options)
        return pb.sin(x).sum()

    def both(*arrays):
        value, pullback = pb.value_with_pullback(loss, *arrays)
        return value, pullback(pb.ones_like(value))

    arrays = [random.normal(size=shape) for _ in range(3)]
    return h100.last_launch(lambda: pb.compile(both)(*(pb.asarray(x, dtype=dtype) for x in arrays)))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(pb.bfloat16, {"causal": True}), (pb.float16, {"mask": random.normal(size=(1, 2, 197, 197))})],
)
def test_attention_runs_once_in_each_direction(dtype, options):
    program = attention_step((2, 2, 197, 64), dtype, **options)
    assert attention_calls(program) == (1, 1)
    assert not products_of(program)


def test_attention_that_cudnn_cannot_take_still_multiplies_halves():
    program = attention_step((2, 2, 64, 36))
    assert len(products_of(program)) == 6
    assert dtypes_of_products(program) == {"bf16"}


def test_no_layer_holds_its_dropout_mask_until_the_backward_pass():
    program = attention_step((1, 2, 1024, 16), layers=3, dropout=0.1)
    assert attention_calls(program) == (3, 3)
    # One layer's bias and its gradient, where a bias for each layer would make four.
    bias_bytes = 2 * (2 * 1024 * 2048)
    assert program.memory.temp_size_in_bytes < 3 * bias_bytes


def test_a_rounding_stays_when_the_value_is_widened_again():
    error = pb.compile(lambda x: x.astype(pb.bfloat16).astype(pb.float32) - x)
    program = h100.last_launch(lambda: np.asarray(error(pb.asarray(np.ones(4096, np.float32)))))
    assert any(each.type.startswith("bf16") for each in program.having("convert"))


@pytest.mark.parametrize("mask_batch", [1, 8])
def test_attention_stays_on_its_own_part_of_a_split_batch(mask_batch):
    def both(seed, *operands):
        y = RULES[attention.attention](*operands, causal=True, scale=0.125)
        return y, RULES[attention.attention_gradients](seed, y, *operands, causal=True, scale=0.125)

    def split(shape, dtype):
        spec = jax.P("ranks") if shape[0] > 1 else jax.P()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    with h100.described(4) as devices, settings.tracing():
        mesh = jax.sharding.Mesh(devices, ("ranks",))
        types = [split((8, 2, 64, 64), pb.bfloat16)] * 4 + [split((mask_batch, 1, 1, 64), bool)]
        compiled = jax.jit(both).lower(*types).compile(settings.compiler_options("gpu"))
    program = h100.Optimised(compiled)
    assert attention_calls(program) == (1, 1)
    assert {each.type[:8] for each in program.calling("__cudnn$fmha")} == {"(bf16[2,"}
    assert not program.having("all-gather-start", "all-reduce-start", "all-to-all")
