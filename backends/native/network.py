"""Connects gloo's mesh over the interface that reaches the other hosts.

Left to itself, gloo binds to what the host's name resolves to. On Debian and Ubuntu that is 127.0.1.1.
"""

import contextlib
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from compmodel import torch_private
from compmodel.errors import SetupError
from compmodel.topology import Topology
from compmodel.waiting import Deadline, pool

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_UNKNOWN = "?"
_REACHING_SECONDS, _SECONDS_FOR_EACH_RANK = 10.0, 0.25
# For gloo's listener, its event loop and whatever the program opens meanwhile.
_SPARE_DESCRIPTORS = 32


def tcp_store_under(store: Any) -> Any:
    """The `TCPStore` that a store is or wraps, or `None`."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def address_towards_store(store: Any) -> str:
    """This host's address on the route to a store's server."""
    server = tcp_store_under(store)
    return _address_towards(server.host) if server else _UNKNOWN


def choose_interface(addresses: list[str], rank: int) -> str | None:
    """The interface for gloo, given each rank's address towards the store. `None` leaves that to gloo's own rules."""
    if os.environ.get(INTERFACE_VARIABLE, "").strip() or _UNKNOWN in addresses:
        return None
    own = addresses[rank]
    # The store's own host may reach it by loopback, and must then find its route to one of the others.
    if _is_loopback(own) and (outside := [address for address in addresses if not _is_loopback(address)]):
        own = _address_towards(outside[0])
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in [a.address.partition("%")[0] for a in found]), None)


def reaching_seconds(topology: Topology) -> float:
    """How long ranks that have met in the store may take to connect."""
    return _REACHING_SECONDS + _SECONDS_FOR_EACH_RANK * topology.world_size


def connect(store: dist.Store, topology: Topology, interface: str | None, seconds: float) -> Any:
    """A gloo process group. If any rank cannot make its own, all raise `SetupError`."""
    rank, size = topology.rank, topology.world_size
    gloo: Any = dist.ProcessGroupGloo
    deadline = Deadline(seconds)
    timeout = timedelta(seconds=min(seconds, 1e8))

    def make() -> Any:
        return gloo(store, rank, size, torch_private.gloo_options(interface, timeout) if interface else timeout)

    def check() -> None:
        if deadline.has_passed():
            raise TimeoutError(f"no connection within {seconds:g} s")
        if store.check(["unconnected"]):
            raise SetupError(store.get("unconnected").decode())

    try:
        _reserve_descriptors(size)
        return pool.start(make).result(check)
    except (OSError, RuntimeError) as error:
        text = str(error)
        if not isinstance(error, SetupError):
            used = interface or os.environ.get(INTERFACE_VARIABLE) or "that of its host's name"
            text = (
                f"rank {rank} met the other ranks in the job's store, but gloo cannot connect it to them by its "
                f"network interface, {used}. On each host, set {INTERFACE_VARIABLE} to an interface that reaches "
                "the others, and let the firewall pass TCP between them. "
                f"This host has: {', '.join(psutil.net_if_addrs())}. ({text.splitlines()[0]})"
            )
        with contextlib.suppress(dist.DistError):
            text = store.compare_set("unconnected", "", text).decode()  # The first to fail knows the cause.
        raise SetupError(text) from None


def _reserve_descriptors(size: int) -> None:
    """gloo takes up to two for each peer as it connects, and aborts the process if it runs out."""
    if hasattr(process := psutil.Process(), "rlimit"):
        needed, (soft, hard) = process.num_fds() + 2 * size + _SPARE_DESCRIPTORS, process.rlimit(psutil.RLIMIT_NOFILE)
        if 0 <= hard < needed:
            raise SetupError(
                f"connecting {size} ranks takes {needed} open files, and the limit is {hard}. Raise `ulimit -n`."
            )
        if 0 <= soft < needed:
            process.rlimit(psutil.RLIMIT_NOFILE, (hard if hard > 0 else needed, hard))


def _address_towards(host: str) -> str:
    # Connecting a datagram socket only looks up the route, and sends nothing.
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0]).partition("%")[0]
    return _UNKNOWN


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
