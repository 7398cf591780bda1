"""What XLA makes of a sharded training step for eight H100s."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np

import pullback as pb
from pullback import data, nn, optim, train
from pullback._backends.xla import executable, hardware, partitioned
from pullback.models import _llama
from pullback.models._config import ModelConfig
from pullback.nn._deferred import left_blank
from tests.gpu_offline import h100

RANKS, TOKENS = 8, 4096
LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}


class Found(BaseException):
    pass


def sharded_step(learner, batch_shape):
    """Take the graph of a learner's first step before it runs, and compile it for all ranks."""

    class Stopping(executable.Executable):
        def __init__(self, graph, device, successors):
            if len(successors) > 10:
                raise Found(graph, successors)
            super().__init__(graph, device, successors)

    with mock.patch.object(executable, "Executable", Stopping):
        try:
            learner.fit(steps=1)
        except Found as found:
            graph, successors = found.args
    rows = [n for n, node in enumerate(graph.parameters) if node.shape == batch_shape]
    with contextlib.ExitStack() as stack:
        mesh = jax.sharding.Mesh(stack.enter_context(h100.described(RANKS)), (hardware.RANKS,))
        stack.enter_context(mock.patch.object(hardware, "mesh", lambda name: mesh))
        (step := partitioned.Partitioned(graph, "gpu:0", successors, rows)).compile()
        return h100.Optimised(step.program)


def test_a_step_of_a_7_billion_parameter_llama_fits_eight_h100s():
    """Its weights and Adam's state are never read here, and so take no memory."""
    with pb.device("xla-cpu"):
        with left_blank(pb.float32):
            model = _llama.LlamaForCausalLM(ModelConfig("Llama 2", LLAMA_2_7B, _llama.DEFAULTS))
        model.model.layers = list(map(pb.checkpoint, model.model.layers))
        count = sum(x.size for x in pb.leaves(model).values())
        tokens = np.zeros((RANKS, TOKENS), np.int64)
        batches = data.Loader((tokens, tokens), batch_size=RANKS)
        options = {"precision": "bfloat16", "shard": True, "progress": False}
        learner = train.Learner(model, optim.AdamW(1e-4), nn.cross_entropy, batches, **options)
        program = sharded_step(learner, tokens.shape)

    print(f"{count:,} parameters: {program.bytes_on_each_device / 2**30:.1f} GiB")
    assert count == 6_738_415_616
    assert program.bytes_on_each_device < h100.MEMORY_BYTES
    state = 3 * 4 * count / RANKS  # The weights and two moments, which are all written in place.
    assert state <= program.memory.alias_size_in_bytes <= 1.01 * state
    assert program.calling("__cudnn$fmha")
    # Weights are gathered, as halves but for the table, and gradients scattered. No more moves.
    matrices = [
        x.type for x in program.having("all-gather-start") if re.search(r"\d,\d+\]", x.type)
    ]
    assert sum("f32" in type for type in matrices) == 1 < len(matrices)
    assert program.having("reduce-scatter", "reduce-scatter-start")
    assert not re.search(r" (all-to-all|collective-permute)(-start)?\(", program.text)
