import numpy as np
import pytest
from llvmlite import binding

import pullback as pb
from pullback import linalg, nn
from pullback._backends import cpu, programs
from pullback._backends.cpu import executable, object_files, threads
from pullback._backends.cpu.machine_code import Function
from pullback._backends.cpu.target import Target
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.types import TensorType

AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl"
# With the number that the ELF standard gives each architecture.
PROCESSORS = {
    "neon": (Target.describe("aarch64-unknown-linux-gnu", "generic", "+neon"), 16, 32, 183),
    "sse": (Target.describe("x86_64-unknown-linux-gnu", "x86-64", "+sse2,-avx"), 16, 16, 62),
    "avx2": (Target.describe("x86_64-unknown-linux-gnu", "haswell", "+avx,+fma"), 32, 16, 62),
    "avx512": (Target.describe("x86_64-unknown-linux-gnu", "skylake-avx512", AVX512), 64, 32, 62),
}


def graph_of_product(rows, length, columns, dtype):
    operands = [
        ops.parameter(type=TensorType(x, dtype)) for x in [(rows, length), (length, columns)]
    ]
    return Graph.between(operands, [ops.matmul(*operands)])


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_gradient_compiles_for_other_processors(name, monkeypatch):
    target, vector_bytes, registers, architecture = PROCESSORS[name]
    assert (target.vector_bytes, target.registers) == (vector_bytes, registers)
    graphs, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda graph, *_: graphs.append(graph) or prepare(graph))
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout())

    def loss(model):
        x = model(pb.ones((5, 9, 9, 3)))
        row = pb.cumulative_sum(pb.top_k(x.reshape(-1), 30).values).astype(pb.float64)
        solution = linalg.solve(linalg.cholesky(pb.eye(30) + row * row[:, None]), row)
        x = x + pb.atan2(pb.tan(solution), 2**row).sum().astype(x.dtype)
        x = nn.attention(x, x, x, x[:, 0] > 0, causal=True, dropout=0.1)
        return nn.cross_entropy(x @ pb.ones((63, 64)) @ pb.ones((5000, 64)).mT, np.arange(5))

    pb.compile(pb.gradient)(loss, model)
    monkeypatch.setattr(
        "pullback._backends.cpu.executable.load",
        lambda texts, *_: dict.fromkeys(texts, Function(1, None)),
    )
    texts = [
        kernel.text for kernel in executable.Executable(graphs[0], target).emitted.kernels.values()
    ]
    assert len(texts) > 10
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for text in [*texts, threads.scheduler_text(target)]:
        compiled = object_files.object_code(text, target.machine)
        assert (compiled[:4], compiled[18]) == (b"\x7fELF", architecture)
