"""An executable that all ranks launch together, each on its own device."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pullback._backends.xla import hardware, memory, settings
from pullback._backends.xla.executable import Executable
from pullback._cluster import meetings
from pullback._graph.graph import Graph


class Joint(Executable):
    """To a launch it is like any other: it takes and gives the arrays on this rank's device.

    XLA orders its collectives as it likes, so ranks may launch it only if their `digest` is equal.
    """

    def __init__(self, graph: Graph, device: str, successors: Mapping[int, int]) -> None:
        self.graph = self.prepare(graph, device, successors)
        self.mesh = hardware.mesh(device)

    def lower(
        self, function: Callable[..., list[Any]], types: Sequence[Any], shardings: Sequence[Any]
    ) -> None:
        """`function` gives the outputs in `order`. `types` describe all ranks' inputs together."""
        jitted = jax.jit(
            lambda *inputs: [*function(*inputs), jnp.zeros((), bool)],
            out_shardings=[*shardings, jax.sharding.NamedSharding(self.mesh, jax.P())],
            donate_argnums=self.donated,
        )
        with settings.tracing():
            self._types, self._lowered = types, jitted.lower(*types)
        self.digest = hashlib.sha256(self._lowered.as_text().encode()).hexdigest()[:16]

    def compile(self) -> None:
        """Compile it, the first time."""
        if hasattr(self, "compiled"):
            return
        kind = hardware.XlaTarget.of(self.device).kind
        # With the tuning shared out, a rank would wait for ever for one that has a cached copy.
        options = {"xla_gpu_shard_autotuning": False} if kind == "gpu" else {}
        with (
            settings.tracing(),
            settings.cached_on_disk(kind),
            memory.translating_errors(self.device),
        ):
            self.program = self._lowered.compile(options | settings.compiler_options(kind))
        self.compiled = self._run
        del self._lowered

    def _run(self, *parts: Any) -> list[jax.Array]:
        device = hardware.named(self.device)
        arrays = [
            jax.make_array_from_single_device_arrays(
                type.shape,
                type.sharding,
                [part if isinstance(part, jax.Array) else jax.device_put(part, device)],
            )
            for type, part in zip(self._types, parts, strict=True)
        ]
        with meetings.link().losing_contact():
            results = [x.addressable_data(0) for x in self.program(*arrays)]
            if device.platform == "cpu":  # Nothing could overlap it, and Gloo's errors come now.
                results[-1].block_until_ready()
        return results
