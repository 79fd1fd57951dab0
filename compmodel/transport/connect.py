"""Composes a group's transport. The ranks introduce themselves, try the control channel and shared memory, and vote."""

import functools
import json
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
from compmodel.transport import features
from compmodel.transport.backend.link import BackendLink, LeadersLink
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.backend.round import FrameRound
from compmodel.transport.channel import opening
from compmodel.transport.channel.path import DirectPath
from compmodel.transport.channel.round import DirectRound
from compmodel.transport.health.monitor import CallInfo, PeerMonitor
from compmodel.transport.local import LocalPath
from compmodel.transport.path import DataPath, Round
from compmodel.transport.procfs import process_space
from compmodel.transport.shm import segment as segments
from compmodel.transport.shm.link import ShmLink
from compmodel.transport.shm.load import LoadMeter, cpu_quota, has_own_core, usable_cores
from compmodel.transport.two_level import Level, TwoLevelPath

# The key of the rounds here. It changes whenever the wire does.
_PROTOCOL = b"compmod3"


@dataclass(frozen=True)
class Transport:
    """The parts that carry a group's calls. Each knows only its interface, so one may be built on others."""

    name: str
    reason: str
    """Why the group uses this transport."""
    round: Round
    host: DataPath
    device: DataPath | None
    """Carries the tensors of the model's direct device."""
    part_bytes: int
    """The size of the parts in which a long skeleton or string should be broadcast."""
    shm: ShmLink | None = None
    """To the members on this host."""
    meter: LoadMeter | None = None
    """`None` if this rank must never spin."""


class _Hello(NamedTuple):
    host: str
    space: str | None
    pid: int
    obstacle: str | None
    token: str
    """It shows in the names of shared memory."""
    secret: str
    cores: int
    quota: float
    wants_frames: str | None
    addresses: list[str]


class _Vote(NamedTuple):
    obstacle: str | None
    has_wide_slots: bool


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
        return Transport("none", "the group has one rank", host, host, device, limits.MIB)
    link.watch()
    monitor.follow()
    everyone, is_job = range(len(monitor.ranks)), not monitor.number
    mine = _Hello(
        socket.gethostname(),
        process_space(),
        os.getpid(),
        segments.obstacle(),
        secrets.token_hex(16),
        secrets.token_hex(32),
        usable_cores(),
        cpu_quota(),
        features.switched_off("COMPMODEL_DIRECT"),
        opening.offered_addresses(model) if is_job else [],
    )
    all_gather = functools.partial(all_gather_json, _between(link, everyone).round, call)
    hellos = [_Hello(*fields) for fields in all_gather(mine)]
    model.topology = model.topology.completed_by(Topology.of_hosts(monitor.rank, [hello.host for hello in hellos]))
    near = {peer: h for peer, h in enumerate(hellos) if (h.host, h.space) == (mine.host, mine.space)}
    cores, quotas, pids = zip(*((h.cores, h.quota, h.pid) for h in near.values()), strict=True)
    meter = LoadMeter() if has_own_core(cores, quotas, len(set(pids))) else None
    if is_job:
        job = monitor.membership
        job.name, job.hosts = hellos[0].token[-8:], [hello.host for hello in hellos]
        why_not = opening.open_channel(
            monitor, model, [h.addresses for h in hellos], hellos[0].secret, meter, all_gather
        )
        if why_not and mine.space:
            job.follow_processes({peer: hello.pid for peer, hello in near.items() if hello.pid != mine.pid})
        job.why_frames = why_not or _first_obstacle(monitor, [hello.wants_frames for hello in hellos])
        if model.has_own_network:
            job.why_frames = "its network may be better than TCP"
    # Not before the ranks have met: a rank's device may follow from its place among those on its host.
    device_path = BackendPath(link, model.direct_device) if model.direct_device else None
    return replace(_choose(link, call, hellos, meter), device=device_path, meter=meter)


def _choose(link: BackendLink, call: CallInfo, hellos: list[_Hello], meter: LoadMeter | None) -> Transport:
    model, monitor = link.model, link.monitor
    flat, why_frames = _between(link, range(len(hellos))), monitor.membership.why_frames

    def unshared(reason: str) -> Transport:
        name, reason = ("backend", f"{reason}; {why_frames}") if why_frames else ("direct", reason)
        return Transport(name, reason, *flat, None, limits.CHUNK_BYTES // (2 if why_frames else 8))

    if reason := _first_obstacle(monitor, [hello.obstacle for hello in hellos]):
        return unshared(reason)
    hosts, shm, reason = _share_memory(monitor, hellos, meter, functools.partial(all_gather_json, flat.round, call))
    if shm and len(hosts) == 1:
        return Transport("shared memory", "the ranks share a host", shm, shm, None, limits.SLOT_BYTES // 4, shm)
    if len(hosts) == len(hellos):
        return unshared(reason or "the ranks are not all on one host")
    first_ranks = [ranks[0] for ranks in hosts]
    try:
        if not isinstance(model, Subsets):
            raise NotSupportedError("the backend cannot connect one rank of each")
        subset = model.subset(first_ranks)
    except NotSupportedError as error:
        if shm:
            shm.close()
        return unshared(f"the ranks are not all on one host, and {error}")
    leaders = subset and _between(LeadersLink(link, subset, first_ranks), first_ranks)
    path = TwoLevelPath(monitor.rank, hosts, shm or LocalPath(None), leaders, flat.round.capacity_among)  # type: ignore[attr-defined]
    between = "the backend" if why_frames else "direct connections"
    reasons = filter(None, [f"shared memory within {len(hosts)} hosts, and {between} between them", reason, why_frames])
    return Transport("two levels", "; ".join(reasons), path, path, None, limits.CHUNK_BYTES // 8, shm)


def _between(link: BackendLink | LeadersLink, members: Sequence[int]) -> Level:
    """The round and the path among `members` that need no shared memory."""
    monitor = link.whole.monitor
    if (channel := monitor.membership.channel) and not monitor.membership.why_frames:
        return Level(direct := DirectRound(channel, monitor, members), DirectPath(link, direct))
    return Level(FrameRound(path := BackendPath(link, None)), path)


def _share_memory(
    monitor: PeerMonitor, hellos: list[_Hello], meter: LoadMeter | None, all_gather: Callable[[Any], list[Any]]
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
        votes = [_Vote(*fields) for fields in all_gather(_Vote(problem, segment.open_wide(wide_handle)))]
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
    return hosts, ShmLink(monitor, mine, segment, meter), reason


def _first_obstacle(monitor: PeerMonitor, obstacles: Sequence[str | None]) -> str | None:
    first = next(filter(None, obstacles), None)
    return first and f"{first} on {name_ranks(r for r, o in zip(monitor.ranks, obstacles, strict=True) if o == first)}"
