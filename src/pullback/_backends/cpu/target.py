"""The processor that code is made for."""

import functools
from typing import NamedTuple

from llvmlite import binding

_ARM = "aarch64", "arm64"
_ARM_SERVERS_WITH_PAIRS = {f"neoverse-{core}" for core in ("n2", "n3", "v1", "v2", "v3")}


class Target(NamedTuple):
    triple: str
    processor: str
    features: str
    vector_bytes: int
    registers: int
    has_masks: bool  # Whether part of a vector loads and stores as fast as the whole.
    has_fused_multiply_add: bool
    models_matrix_unit: bool = False  # Whether plain instructions stand in for AMX's, as in tests.

    @property
    def machine(self) -> tuple[str, str, str]:
        return self.triple, self.processor, self.features

    @property
    def cache_bytes(self) -> int:
        """A core's second-level cache, at the small end of processors with such vectors."""
        return 2**20 if self.registers == 32 else 2**19

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)

    @property
    def has_matrix_unit(self) -> bool:
        return self.models_matrix_unit or self._has("+amx-tile", "+amx-bf16", "+avx512f")

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each lane, and so gains.

        Intel's takes longer than two of float32. Only AMD's processors have SSE4a.
        """
        if self.is_arm:
            return self.processor in _ARM_SERVERS_WITH_PAIRS
        return self._has("+avx512bf16", "+avx512vl", "+sse4a")

    def _has(self, *features: str) -> bool:
        return set(features) <= set(self.features.split(","))

    @staticmethod
    def describe(triple: str, processor: str, features: str) -> "Target":
        has = set(features.split(","))
        if triple.startswith(_ARM):
            return Target(triple, processor, features, 16, 32, False, True)
        if {"+avx512f", "+avx512bw", "+avx512vl"} <= has:
            return Target(triple, processor, features, 64, 32, True, True)
        return Target(
            triple, processor, features, 32 if "+avx" in has else 16, 16, False, "+fma" in has
        )


@functools.cache
def host() -> Target:
    features = binding.get_host_cpu_features().flatten()
    return Target.describe(binding.get_process_triple(), binding.get_host_cpu_name(), features)
