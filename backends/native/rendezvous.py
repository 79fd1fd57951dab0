"""How the ranks of the native backend find each other, through one of torch's key-value stores."""

import functools
import os
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch.distributed as dist

from compmodel import limits, torch_private
from compmodel.errors import CollectiveTimeout, PeerError, RanksError, SetupError
from compmodel.reporting import call_site, name_ranks
from compmodel.topology import Launch, Topology
from compmodel.waiting import Deadline, wait

from .network import address_towards_store, choose_interface

# How often the processes of this host are counted. By the first time, the launcher has long started them all.
_COUNT_SECONDS = 1.0
# Only torchrun's agent sets this one. Many tools set the others.
_AGENTS_MARK = "TORCHELASTIC_ERROR_FILE"
# Kept for the life of the process. Were rank 0 to stop and restart its server, a peer could reach the old one.
_stores: dict[tuple[int, str], dist.Store] = {}


def meet(launch: Launch, timeout: float) -> tuple[dist.Store, str | None]:
    """Wait for every rank. Returns a store with nothing in it from any earlier start, and gloo's interface, if any."""
    rank, size = launch.topology.rank, launch.topology.world_size
    if size == 1:
        return dist.HashStore(), None
    opened = _open_store(launch, timeout)
    store = dist.PrefixStore("compmodel", opened)
    try:
        token, addresses = _Meeting(store, launch.topology, timeout).hold(address_towards_store(opened))
    except dist.DistError as error:
        raise SetupError(f"rank {rank} lost the job's store while joining. Has rank 0 ended? ({error})") from None
    return dist.PrefixStore(token, store), choose_interface(addresses, rank)


class _Meeting:
    """Rank 0 posts a fresh token, the others sign a list under it, and rank 0 posts the list when it is full.

    The store may outlive a `finalize` or a torchrun restart. A count of restarts would not tell old keys from new,
    because the agents of different nodes do not keep the same count. So a rank believes only a list with its own nonce.
    Each rank makes a few requests for each poll, however many ranks there are.
    """

    def __init__(self, store: Any, topology: Topology, timeout: float) -> None:
        self._store, self._rank, self._size = store, topology.rank, topology.world_size
        self._local_ranks = topology.nproc_per_node or 0
        self._next_count = _COUNT_SECONDS
        self._deadline = Deadline(timeout)
        self._nonce, self._token = secrets.token_hex(8), ""

    def hold(self, address: str) -> tuple[str, list[str]]:
        """The token, and every rank's address."""
        store, line = self._store, f"{self._rank} {self._nonce} {address}\n"

        def sign(token: str) -> None:
            self._token = token
            store.append(f"{token}/signed", line)

        def is_on_full_list() -> bool:
            if store.check(["token"]) and (token := store.get("token").decode()) != self._token:
                sign(token)
            return store.check([f"{self._token}/full"]) and line in store.get(f"{self._token}/full").decode()

        if self._rank == 0:
            sign(self._nonce)
            store.set("token", self._token)
            self._wait_for(lambda: len(self._signed("signed")) == self._size)
            store.set(f"{self._token}/full", store.get(f"{self._token}/signed"))
        else:
            self._wait_for(is_on_full_list)
        return self._token, [address for _, address in sorted(self._signed("full").items())]

    def _signed(self, name: str) -> dict[int, str]:
        lines = (line.split(" ") for line in self._store.get(f"{self._token}/{name}").decode().splitlines())
        return {int(rank): address for rank, _, address in lines}

    def _late(self) -> list[int]:
        """A token whose list is full is an old one, and rank 0 has yet to come."""
        return sorted(set(range(self._size)) - self._signed("signed").keys() if self._token else ()) or [0]

    def _wait_for(self, done: Callable[[], bool]) -> None:
        deadline = self._deadline

        def check() -> None:
            if deadline.has_passed():
                raise self._error(CollectiveTimeout, self._late(), f" within {deadline.timeout:g} s")
            if deadline.waited > self._next_count:
                self._next_count += _COUNT_SECONDS
                if _some_have_exited(self._local_ranks):
                    raise self._error(PeerError, self._late(), ", and a rank on this host has exited")
            if deadline.should_warn():
                deadline.warn(self._rank, call_site(), f"{name_ranks(self._late())} to join")

        # Polled, because the store's own wait holds back Ctrl-C and cannot say who is missing.
        wait(done, check, pause=limits.CHECK_SECONDS)

    def _error(self, kind: type[RanksError], late: list[int], how: str) -> RanksError:
        return kind(
            f"{name_ranks(late)} did not join{how}. Every rank must call cm.initialize or a collective.\n"
            f"  rank {self._rank} was joining at {call_site()}",
            ranks=late,
        )


def _some_have_exited(local_ranks: int) -> bool:
    """Whether torchrun started this very process, and now has fewer than `local_ranks` of them.

    A rank that exits without ever joining leaves no trace in the store.
    """
    try:
        this = psutil.Process()
        agent = this.parent()
        if agent is None or _AGENTS_MARK not in this.environ() or _AGENTS_MARK in agent.environ():
            return False
        if not any(word in " ".join(agent.cmdline()) for word in ("torchrun", "torch.distributed", "accelerate")):
            return False
        return sum(child.status() != psutil.STATUS_ZOMBIE for child in agent.children()) < local_ranks
    except psutil.Error:
        return False


def _open_store(launch: Launch, timeout: float) -> dist.Store:
    if launch.store is not None:
        return launch.store  # type: ignore[no-any-return]
    if dist.is_initialized():
        return torch_private.store_of(dist.group.WORLD)  # type: ignore[no-any-return]
    if launch.address is None:
        raise SetupError(
            f"{launch.missing} is not set, and {launch.launcher} does not say where the ranks meet. "
            "Set MASTER_ADDR and MASTER_PORT on every rank, to rank 0's host and a free port."
        )
    key = os.getpid(), launch.address
    if key not in _stores:
        _stores[key] = _connect(launch.address, launch.topology.rank, timedelta(seconds=min(timeout, 1e8)))
        _stores[key].set_timeout(timedelta(seconds=limits.DEFAULT_TIMEOUT))  # It outlives the call that is joining.
    return _stores[key]


def _connect(address: str, rank: int, timeout: timedelta) -> dist.Store:
    url = urlsplit(address)
    if url.scheme == "file":
        return dist.FileStore(url.path, -1)
    if url.scheme != "tcp" or not url.hostname or not url.port:
        raise ValueError(f"init_method={address!r} is neither tcp://host:port nor file:///path")
    # torchrun's agent serves a store at its own address only. Another name may stand for its host.
    agents_host, agents_port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    is_agents_port = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and agents_port == str(url.port)
    # `multi_tenant` lets the program's own `init_process_group` use the same port.
    options: Any = {"timeout": timeout, "wait_for_workers": False, "multi_tenant": True}
    open_store = functools.partial(dist.TCPStore, url.hostname, url.port, **options)
    if rank == 0 and not (is_agents_port and url.hostname == agents_host.strip("[]").lower()):
        try:
            return open_store(is_master=True)
        except dist.DistError as error:
            if not is_agents_port:
                text = f"rank 0 cannot listen at {address}. Set MASTER_PORT to a free port. ({error})"
                raise SetupError(text) from None
    try:
        return open_store()
    except dist.DistError as error:
        raise CollectiveTimeout(
            f"rank 0 did not open the job's store at {address} in time. ({error})", ranks=[0]
        ) from None
