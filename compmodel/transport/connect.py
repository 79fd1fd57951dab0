"""Composes a group's transport. The ranks introduce themselves, try shared memory, and vote."""

import json
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.errors import SetupError
from compmodel.reporting import name_ranks
from compmodel.topology import ALONE, Topology
from compmodel.transport.backend.link import BackendLink
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.backend.round import FrameRound
from compmodel.transport.health.monitor import PeerMonitor, process_space
from compmodel.transport.health.status import CallInfo
from compmodel.transport.local import LocalPath
from compmodel.transport.path import DataPath, Round
from compmodel.transport.shm import segment as segments
from compmodel.transport.shm.link import ShmLink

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
    shares_memory: bool = False


class _Hello(NamedTuple):
    host: str
    space: str | None
    pid: int
    obstacle: str | None
    token: str


def over_backend(link: BackendLink) -> Transport:
    """The transport that needs nothing but the model."""
    host = BackendPath(link, None)
    return Transport("backend", "", link.monitor, FrameRound(host), host, None, limits.CHUNK_BYTES // 2)


def connect(link: BackendLink, call: CallInfo) -> Transport:
    """Meet the link's ranks, and return the best transport between them. Their hosts complete the model's topology."""
    model, monitor = link.model, link.monitor
    if not monitor.peers:
        model.topology, host = model.topology.completed_by(ALONE), LocalPath(None)
        device = LocalPath(model.direct_device) if model.direct_device else None
        return Transport("none", "the group has one rank", monitor, host, host, device, limits.MIB)
    link.watch()
    transport = over_backend(link)

    def all_gather(answer: Any) -> list[Any]:
        answers = transport.round.agree(call, _PROTOCOL, json.dumps(answer).encode(), None)
        if answers is None:
            raise SetupError(
                "the ranks run versions of compmodel that cannot talk to each other. Install one everywhere."
            )
        return [json.loads(bytes(answer)) for answer in answers]

    mine = _Hello(socket.gethostname(), process_space(), os.getpid(), segments.obstacle(), secrets.token_hex(16))
    hellos = [_Hello(*fields) for fields in all_gather(mine)]
    for peer in monitor.peers:
        if mine.space and hellos[peer].space == mine.space and hellos[peer].pid != mine.pid:
            monitor.watch(peer, hellos[peer].pid)
    model.topology = model.topology.completed_by(Topology.of_hosts(monitor.rank, [hello.host for hello in hellos]))
    # Not before the ranks have met: a rank's device may follow from its place among those on its host.
    transport = replace(transport, device=BackendPath(link, model.direct_device) if model.direct_device else None)

    shm = _share_memory(monitor, hellos, all_gather)
    if isinstance(shm, str):
        return replace(transport, reason=shm)
    if transport.device is None:
        link.close()  # Nothing waits on it any more. It still posts this rank's last status, for its pairs.
    part_bytes = limits.SLOT_BYTES // 4
    return Transport("shared memory", "the ranks share a host", monitor, shm, shm, transport.device, part_bytes, True)


def _share_memory(monitor: PeerMonitor, hellos: list[_Hello], all_gather: Callable[[Any], list[Any]]) -> ShmLink | str:
    """A link through shared memory, or else the reason, the same on every rank, why there is none."""
    if reason := _first_obstacle(monitor, [hello.obstacle for hello in hellos]):
        return reason
    if len({(hello.host, hello.space) for hello in hellos}) > 1 or hellos[0].space is None:
        return "the ranks are not all on one host"

    # Equal names prove nothing: each rank must find the first rank's token in the memory itself.
    segment, is_first = segments.Segment(hellos[0].token, len(hellos)), monitor.rank == 0
    cores = sorted(os.sched_getaffinity(0))
    try:
        reason = _first_obstacle(monitor, all_gather(segment.open(create=True) if is_first else None))
        votes = all_gather((None if is_first or reason else segment.open(create=False), cores))
    finally:
        segment.unlink()
    if reason := reason or _first_obstacle(monitor, [obstacle for obstacle, _ in votes]):
        segment.close()
        return reason
    # A spinning rank would take the core, or the interpreter lock, from the rank that it is waiting for.
    has_own_core = len({core for _, theirs in votes for core in theirs}) >= len(hellos)
    return ShmLink(monitor, segment, spin=has_own_core and len({hello.pid for hello in hellos}) == len(hellos))


def _first_obstacle(monitor: PeerMonitor, obstacles: Sequence[str | None]) -> str | None:
    first = next(filter(None, obstacles), None)
    return first and f"{first} on {name_ranks(r for r, o in zip(monitor.ranks, obstacles, strict=True) if o == first)}"
