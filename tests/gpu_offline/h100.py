"""XLA's CUDA compiler, aimed at H100s that are described to it. Nothing can run on them."""

import contextlib
import functools
import re
from typing import NamedTuple
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

import pullback as pb
from pullback._backends import programs
from pullback._backends.xla import executable, hardware, settings

MEMORY_BYTES = 85_049_802_752
_DESCRIPTION = f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: {MEMORY_BYTES}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: 9 minor: 0 }}
}}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 minor: 0 }}
"""


@functools.cache
def devices(count=1):
    """Return JAX's devices for `count` H100s in one host."""
    jax.devices()  # This loads the plugin.
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def described(count=1):
    """In this block an `Executable` for `gpu:N` compiles for one of `count` H100s, which it gives.

    JAX's attention asks the driver for cuDNN's version, and gets the described one.
    """
    found = devices(count)
    with (
        mock.patch.object(hardware, "named", lambda name: found[int(name.partition(":")[2])]),
        mock.patch.object(hardware.XlaTarget, "of", lambda name: hardware.XlaTarget("gpu", (9, 0))),
        mock.patch.object(settings, "cached_on_disk", lambda kind: contextlib.nullcontext()),
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 91200),
    ):
        yield found


def last_launch(work):
    """Run `work` on `xla-cpu`, and compile for an H100 the last launch that overwrote its inputs.

    If none did, it is the last launch.
    """
    made, launched = {}, []

    class Recorded(executable.Executable):
        def __init__(self, graph, device, *others):
            super().__init__(graph, device, *others)
            made[self] = graph, "gpu:0", *others

        def __call__(self, inputs):
            launched.append(self)
            return super().__call__(inputs)

    with (
        mock.patch.object(executable, "Executable", Recorded),
        mock.patch.object(programs, "compiled", programs.ProgramCache(native=True)),
        pb.device("xla-cpu"),
    ):
        work()
    last = ([each for each in launched if each.donated] or launched)[-1]
    with described():
        return Optimised(executable.Executable(*made[last]).compiled)


class Instruction(NamedTuple):
    name: str
    type: str  # Such as `bf16[8,128]{1,0}`.
    opcode: str
    operands: list[str]  # Their types.
    text: str

    @property
    def target(self):
        """The library's routine, if this is a custom call."""
        found = re.search(r'custom_call_target="([^"]*)"', self.text)
        return found[1] if found else ""


class Optimised:
    """A program of JAX's as XLA has left it, with the instructions inside of fusions and loops."""

    def __init__(self, compiled):
        self.text, self.memory = compiled.as_text(), compiled.memory_analysis()
        pattern = r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\).*$"
        lines = list(re.finditer(pattern, self.text, re.MULTILINE))
        types = {line[1]: line[2] for line in lines}
        self.instructions = [
            Instruction(
                *line.group(1, 2, 3),
                [types[x] for x in re.findall(r"%([\w.-]+)", line[4])],
                line[0],
            )
            for line in lines
        ]

    def having(self, *opcodes):
        return [each for each in self.instructions if each.opcode in opcodes]

    def calling(self, prefix):
        return [each for each in self.having("custom-call") if each.target.startswith(prefix)]

    @property
    def bytes_on_each_device(self):
        memory = self.memory
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes
