"""Collectives through JAX: Gloo between CPUs, and NCCL between GPUs."""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from pullback._base.system import processes
from pullback._cluster import gpus
from pullback._cluster.errors import LostRankError, RankError
from pullback._cluster.launchers import Address, Membership
from pullback._graph.types import Array

# A host that has been silent for so long counts as dead, and JAX then ends every process.
_SILENT_SECONDS = 15
AXIS = "ranks"
COLLECTIVES: dict[str, Callable[..., Any]] = {
    "sum": jax.lax.psum,
    "min": jax.lax.pmin,
    "max": jax.lax.pmax,
    "gather": functools.partial(jax.lax.all_gather, tiled=True),
}

_loss = ""  # What Gloo said when it failed.


def join(own: Membership) -> None:
    """Wait for all ranks. Everything is given, so JAX never asks a cloud where it is."""
    if not jax.distributed.is_initialized():
        _start(own)
    if jax.process_count("cpu") != own.size or jax.process_index("cpu") != own.rank:
        raise RankError(
            f"This is rank {own.rank} of {own.size}, but to JAX it is process "
            f"{jax.process_index('cpu')} of {jax.process_count('cpu')}."
        )
    # Gloo connects at its first use, waits only briefly for that, and prints a line about it.
    with _without_standard_output():
        on_host("gather", np.zeros(1, np.uint8))


def part() -> None:
    jax.distributed.shutdown()


def on_host(kind: str, values: Array) -> Array:
    """Reduce or join one flat array of each rank. All must have one length and dtype."""
    with losing_contact(), jax.enable_x64(True):
        local = jax.device_put(values, jax.local_devices(backend="cpu")[0])
        return np.asarray(on_device(kind, local))


def on_device(kind: str, local: jax.Array) -> jax.Array:
    """The same for an array on a device, where the result stays. It does not wait."""
    (device,) = local.devices()
    sharding, collective = _prepared(kind, device)
    shape = (sharding.num_devices * len(local),)
    whole = jax.make_array_from_single_device_arrays(shape, sharding, [local])
    result: jax.Array = collective(whole).addressable_data(0)
    return result


@contextlib.contextmanager
def losing_contact() -> Iterator[None]:
    """After one failure, try no more: the ranks that are left could wait for each other."""
    global _loss
    if not _loss:
        try:
            yield
            return
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if "Gloo" not in str(error):
                raise
            _loss = str(error)
    raise LostRankError(
        f"Rank {jax.process_index('cpu')} has lost contact with another rank: {_loss}",
        hint="That rank's own output has the cause.",
    )


@functools.cache
def mesh_of(device: Any) -> jax.sharding.Mesh:
    """Each rank takes part with its device of the same local number."""
    number = jax.local_devices(backend=device.client).index(device)
    devices = [
        jax.local_devices(rank, device.client)[number]
        for rank in range(jax.process_count(device.client))
    ]
    return jax.sharding.Mesh(devices, (AXIS,))


@functools.cache
def _prepared(kind: str, device: Any) -> tuple[Any, Any]:
    mesh, split = mesh_of(device), jax.P(AXIS)
    collective = functools.partial(COLLECTIVES[kind], axis_name=AXIS)
    mapped = jax.shard_map(collective, mesh=mesh, in_specs=split, out_specs=split)
    return jax.sharding.NamedSharding(mesh, split), jax.jit(mapped)


def _start(own: Membership) -> None:
    # JAX has no public way to say where Gloo listens, and picks the host name's address.
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax  # type: ignore[attr-defined]

    if xla_bridge.backends_are_initialized():
        raise RankError(
            "JAX was used before the ranks had met.",
            hint="Call pb.distributed.all_reduce(0) before your own JAX code.",
        )
    coordinator, here = _addresses(own)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM.
    jax.config.update("jax_check_proxy_envs", False)
    os.environ["no_grpc_proxy"] = coordinator.host  # noqa: SIM112
    jax.distributed.initialize(
        str(coordinator),
        own.size,
        own.rank,
        local_device_ids=[gpus.number_for(own, os.environ)],
        cluster_detection_method="deactivate",
        coordinator_bind_address=str(coordinator),
        heartbeat_timeout_seconds=_SILENT_SECONDS,
    )
    if ipaddress.ip_address(here).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def cpu_client() -> Any:
        # Gloo's threads would spin, for a tick of the scheduler, on a lock that another holds.
        with processes.starting_batch_threads():
            gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=here)
        return xla_bridge.make_cpu_client(gloo)

    jax.extend.backend.register_backend_factory("cpu", cpu_client, fail_quietly=False)


def _addresses(own: Membership) -> tuple[Address, str]:
    """Return the coordinator's address in numbers, and this host's on the way to it."""
    hint = "Set PULLBACK_COORDINATOR=ADDRESS:PORT, where all hosts can reach rank 0's."
    if own.coordinator is None:
        raise RankError("The launcher does not say where rank 0 is.", hint=hint)
    host, port = own.coordinator
    try:
        # Sorted, so that all ranks choose alike, and IPv4 first.
        family, *_, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This picks a route, and sends nothing.
            here = probe.getsockname()[0]
        if own.rank == 0:  # JAX would crash on an address that is taken, or share it.
            socket.create_server(target, family=family).close()
    except OSError as error:
        raise RankError(
            f"Rank {own.rank} cannot use {own.coordinator} as the coordinator: {error}.", hint=hint
        ) from None
    address = str(target[0])
    is_misnamed = ipaddress.ip_address(address).is_loopback and host not in (address, "localhost")
    if is_misnamed and own.local_size < own.size:
        raise RankError(f"Here {host} means {address}, which no other host can reach.", hint=hint)
    return Address(address, port), here


@contextlib.contextmanager
def _without_standard_output() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
