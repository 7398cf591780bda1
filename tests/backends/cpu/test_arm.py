"""Arm's products of bfloat16 pairs, under emulation.

On Debian that takes `qemu-user`, `gcc-aarch64-linux-gnu` and `libc6-dev-arm64-cross`.
"""

import shutil
import subprocess

import numpy as np
import pytest
from llvmlite import binding

import pullback as pb
from pullback._backends import cpu
from pullback._backends.cpu import object_files, pipeline
from pullback._backends.cpu.code import ENTRY_POINT
from pullback._backends.cpu.machine_code import Function
from pullback._backends.cpu.target import Target
from tests.backends.cpu.test_targets import graph_of_product

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
GRAVITON_3 = Target.describe("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon")
# It reads the inputs, calls each kernel for all of its units, and writes the output.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
typedef void Kernel(char **bases, long *places, long begin, long end, char *scratch);
Kernel {names};
int main(void) {{
    long sizes[] = {{{sizes}}};
    char *bases[4], *scratch = aligned_alloc(64, 1 << 22);
    for (int n = 0; n < 4; n++) bases[n] = aligned_alloc(64, sizes[n] + 64);
    for (int n = 1; n < 3; n++) fread(bases[n], 1, sizes[n], stdin);
    {calls}
    fwrite(bases[3], 1, sizes[3], stdout);
}}
"""


def emulated(executable, left, right, output_bytes, folder):
    entries, calls = executable.emitted.schedule.entries, []
    kernels = [executable.emitted.kernels[entry.kernel] for entry in entries]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for n, kernel in enumerate(kernels):
        places = np.array(executable.table.places(n, len(kernel.arguments)))
        text = kernel.text.replace(ENTRY_POINT, f"kernel{n}")
        (folder / f"{n}.o").write_bytes(object_files.object_code(text, GRAVITON_3.machine))
        numbers = ", ".join(map(str, places.ravel()))
        calls.append(f"kernel{n}(bases, (long[]){{{numbers}}}, 0, {kernel.units}, scratch);")
    source = DRIVER.format(
        names=", ".join(f"kernel{n}" for n in range(len(kernels))),
        sizes=", ".join(
            map(str, [executable.arena_bytes, left.nbytes, right.nbytes, output_bytes])
        ),
        calls="\n".join(calls),
    )
    (folder / "main.c").write_text(source)
    subprocess.run([COMPILER, "-static", "-o", "main", *folder.iterdir()], cwd=folder, check=True)
    command, inputs = [EMULATOR, "-cpu", "max", folder / "main"], left.tobytes() + right.tobytes()
    return subprocess.run(command, input=inputs, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, EMULATOR])), reason="It needs an emulator."
)
@pytest.mark.parametrize(("rows", "length", "columns"), [(33, 67, 45), (40, 600, 2), (5, 801, 701)])
def test_pairs_of_whole_numbers_are_summed_exactly(rows, length, columns, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    left, right = (random.integers(-9, 10, x) for x in [(rows, length), (length, columns)])
    expected, left, right = (x.astype(pb.bfloat16) for x in (left @ right, left, right))
    graph = graph_of_product(rows, length, columns, pb.bfloat16)
    monkeypatch.setattr(
        "pullback._backends.cpu.executable.load",
        lambda texts, *_: dict.fromkeys(texts, Function(1, None)),
    )
    monkeypatch.setattr(pipeline, "in_chunks", lambda steps, *_: steps)
    executable = cpu.Executable(graph, GRAVITON_3)
    assert any("bfdot" in kernel.text for kernel in executable.emitted.kernels.values())
    found = np.frombuffer(emulated(executable, left, right, expected.nbytes, tmp_path), pb.bfloat16)
    np.testing.assert_array_equal(found.reshape(rows, columns), expected)
