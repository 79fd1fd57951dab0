"""Composes a group's transport. The ranks introduce themselves, try shared memory, and vote."""

import functools
import json
import operator
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.errors import NotSupportedError, SetupError
from compmodel.model import Subsets
from compmodel.reporting import name_ranks
from compmodel.topology import ALONE, Topology
from compmodel.transport.backend.link import BackendLink, LeadersLink
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.backend.round import FrameRound
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.status import CallInfo
from compmodel.transport.local import LocalPath
from compmodel.transport.path import DataPath, Round
from compmodel.transport.procfs import process_space
from compmodel.transport.shm import segment as segments
from compmodel.transport.shm.link import ShmLink
from compmodel.transport.shm.load import cpu_quota, usable_cores
from compmodel.transport.two_level import TwoLevelPath

# The key of the rounds here. It changes whenever the wire does.
_PROTOCOL = b"compmod2"


@dataclass(frozen=True)
class Transport:
    """The parts that carry a group's calls. Each knows only its interface, so one may be built on others."""

    name: str
    reason: str
    """Why the group uses this transport."""
    monitor: PeerMonitor
    round: Round
    host: DataPath
    device: DataPath | None
    """Carries the tensors of the model's direct device."""
    part_bytes: int
    """The size of the parts in which a long skeleton or string should be broadcast."""
    shm: ShmLink | None = None
    """To the members on this host."""


class _Hello(NamedTuple):
    host: str
    space: str | None
    pid: int
    obstacle: str | None
    token: str


class _Vote(NamedTuple):
    obstacle: str | None
    has_wide_slots: bool
    cores: int
    quota: float


def over_backend(link: BackendLink) -> Transport:
    """The transport that needs nothing but the model."""
    host = BackendPath(link, None)
    return Transport("backend", "", link.monitor, FrameRound(host), host, None, limits.CHUNK_BYTES // 2)


def all_gather_json(over: Round, call: CallInfo, answer: Any) -> list[Any]:
    """Every rank's answer, while the ranks are meeting."""
    if (answers := over.agree(call, _PROTOCOL, json.dumps(answer).encode(), None)) is None:
        raise SetupError("the ranks run versions of compmodel that cannot talk to each other. Install one everywhere.")
    return [json.loads(bytes(answer)) for answer in answers]


def connect(link: BackendLink, call: CallInfo) -> Transport:
    """Meet the link's ranks, and return the best transport between them. Their hosts complete the model's topology."""
    model, monitor = link.model, link.monitor
    if not monitor.peers:
        model.topology, host = model.topology.completed_by(ALONE), LocalPath(None)
        device = LocalPath(model.direct_device) if model.direct_device else None
        return Transport("none", "the group has one rank", monitor, host, host, device, limits.MIB)
    link.watch()
    transport = over_backend(link)
    all_gather = functools.partial(all_gather_json, transport.round, call)
    mine = _Hello(socket.gethostname(), process_space(), os.getpid(), segments.obstacle(), secrets.token_hex(16))
    hellos = [_Hello(*fields) for fields in all_gather(mine)]
    for peer in monitor.peers:
        if mine.space and hellos[peer].space == mine.space and hellos[peer].pid != mine.pid:
            monitor.watch(peer, hellos[peer].pid)
    model.topology = model.topology.completed_by(Topology.of_hosts(monitor.rank, [hello.host for hello in hellos]))
    # Not before the ranks have met: a rank's device may follow from its place among those on its host.
    transport = replace(transport, device=BackendPath(link, model.direct_device) if model.direct_device else None)

    if reason := _first_obstacle(monitor, [hello.obstacle for hello in hellos]):
        return replace(transport, reason=reason)
    hosts, shm, reason = _share_memory(monitor, hellos, all_gather)
    if shm and len(hosts) == 1:
        if transport.device is None:
            link.close()  # Nothing waits on it any more. It still posts this rank's last status.
        part_bytes = limits.SLOT_BYTES // 4
        return Transport(
            "shared memory", "the ranks share a host", monitor, shm, shm, transport.device, part_bytes, shm
        )
    if len(hosts) == len(hellos):
        return replace(transport, reason=reason or "the ranks are not all on one host")
    leaders = [ranks[0] for ranks in hosts]
    try:
        if not isinstance(model, Subsets):
            raise NotSupportedError("the backend cannot connect one rank of each")
        between = model.subset(leaders)
    except NotSupportedError as error:
        return replace(transport, reason=f"the ranks are not all on one host, and {error}")
    leaders_round = between and FrameRound(BackendPath(LeadersLink(link, between, leaders), None))
    path = TwoLevelPath(link, hosts, shm or LocalPath(None), leaders_round)
    reason = f"shared memory within {len(hosts)} hosts, and the backend between them" + (
        f"; {reason}" if reason else ""
    )
    return Transport("two levels", reason, monitor, path, path, transport.device, limits.CHUNK_BYTES // 8, shm)


def _share_memory(
    monitor: PeerMonitor, hellos: list[_Hello], all_gather: Callable[[Any], list[Any]]
) -> tuple[list[list[int]], ShmLink | None, str | None]:
    """The ranks that share memory, host by host, this host's link, and why some host has none, if one has not."""
    by_name: dict[object, list[int]] = {}
    for rank, hello in enumerate(hellos):
        by_name.setdefault((hello.host, hello.space) if hello.space else rank, []).append(rank)
    hosts = list(by_name.values())
    if len(hosts) == len(hellos):
        return hosts, None, None

    # Equal names prove nothing: each rank must find the token of its host's first rank in the memory itself.
    mine = next(ranks for ranks in hosts if monitor.rank in ranks)
    segment, is_first = segments.Segment(hellos[mine[0]].token, len(mine)), monitor.rank == mine[0]
    try:
        offers = all_gather(
            (segment.open(create=True), segment.create_wide()) if is_first and mine[1:] else (None, None)
        )
        problem, wide_handle = offers[mine[0]]
        problem = problem if is_first else None if problem else segment.open(create=False)
        votes = [
            _Vote(*v) for v in all_gather(_Vote(problem, segment.open_wide(wide_handle), usable_cores(), cpu_quota()))
        ]
    finally:
        segment.unlink()
    reason = _first_obstacle(monitor, [vote.obstacle for vote in votes])
    hosts = sorted(
        part for ranks in hosts for part in ([[r] for r in ranks] if any(votes[r].obstacle for r in ranks) else [ranks])
    )
    if mine not in hosts or len(mine) == 1:
        segment.close()
        return hosts, None, reason
    if not all(votes[rank].has_wide_slots for rank in mine):
        segment.wide = None
    # A spinning rank would take the core, or the interpreter lock, from the rank that it is waiting for.
    cores = functools.reduce(operator.or_, [votes[rank].cores for rank in mine]).bit_count()
    has_own_core = min(cores, *(votes[rank].quota for rank in mine)) >= len(mine) == len({hellos[r].pid for r in mine})
    return hosts, ShmLink(monitor, mine, segment, has_own_core), reason


def _first_obstacle(monitor: PeerMonitor, obstacles: Sequence[str | None]) -> str | None:
    first = next(filter(None, obstacles), None)
    return first and f"{first} on {name_ranks(r for r, o in zip(monitor.ranks, obstacles, strict=True) if o == first)}"
