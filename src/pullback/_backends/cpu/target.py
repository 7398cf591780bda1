"""The processor that code is made for."""

import functools
from typing import NamedTuple

from llvmlite import binding


class Target(NamedTuple):
    triple: str
    processor: str
    features: str
    vector_bytes: int
    registers: int
    has_masks: bool  # Whether part of a vector loads and stores as fast as the whole.
    has_fused_multiply_add: bool

    @property
    def machine(self) -> tuple[str, str, str]:
        return self.triple, self.processor, self.features

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each lane, and so gains.

        Intel's takes longer than two of float32. Only AMD's processors have SSE4a.
        """
        return {"+avx512bf16", "+avx512vl", "+sse4a"} <= set(self.features.split(","))

    @staticmethod
    def describe(triple: str, processor: str, features: str) -> "Target":
        has = set(features.split(","))
        if triple.startswith(("aarch64", "arm64")):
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
