"""Chooses a group's transport. The ranks introduce themselves, try shared memory, and vote."""

import json
import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from compmodel.errors import SetupError
from compmodel.model import ComputationModel
from compmodel.topology import ALONE, Topology
from compmodel.transport import segment as segments
from compmodel.transport.alone import AloneTransport
from compmodel.transport.backend import BackendTransport
from compmodel.transport.base import Transport
from compmodel.transport.roll import Roll, process_space
from compmodel.transport.shm import ShmTransport

# The key of the rounds here. It changes whenever the wire does.
_PROTOCOL = b"compmod1"


class _Hello(NamedTuple):
    host: str
    space: str | None
    pid: int
    obstacle: str | None
    token: str


def connect(model: ComputationModel, ranks: Sequence[int], timeout: float, channel: str = "") -> Transport:
    """The transport of the model's ranks, whose global numbers are `ranks`. Their hosts complete its topology."""
    roll = Roll(ranks, model.topology.rank)
    if len(ranks) == 1:
        model.topology = model.topology.completed_by(ALONE)
        return AloneTransport(roll, timeout, model.direct_device)
    backend = BackendTransport(model, roll, timeout, channel)
    try:
        mine = _Hello(socket.gethostname(), process_space(), os.getpid(), segments.obstacle(), secrets.token_hex(16))
        hellos = [_Hello(*fields) for fields in _poll(backend, mine)]
        for peer in roll.peers:
            if mine.space and hellos[peer].space == mine.space and hellos[peer].pid != mine.pid:
                roll.watch(peer, hellos[peer].pid)
        model.topology = model.topology.completed_by(Topology.of_hosts(roll.rank, [hello.host for hello in hellos]))
        backend.open_device_lane()
        return _best_transport(backend, hellos)
    except BaseException as error:
        backend.abandon(error)
        backend.close()
        raise


def _best_transport(backend: BackendTransport, hellos: list[_Hello]) -> Transport:
    if reason := _first_obstacle(backend, [hello.obstacle for hello in hellos]):
        backend.reason = reason
        return backend
    if len({(hello.host, hello.space) for hello in hellos}) > 1 or hellos[0].space is None:
        backend.reason = "the ranks are not all on one host"
        return backend

    # Equal names prove nothing: each rank must find the first rank's token in the memory itself.
    segment, is_first = segments.Segment(hellos[0].token, backend.size), backend.rank == 0
    cores = sorted(os.sched_getaffinity(0))
    try:
        reason = _first_obstacle(backend, _poll(backend, segment.open(create=True) if is_first else None))
        votes = _poll(backend, (None if is_first or reason else segment.open(create=False), cores))
    finally:
        segment.unlink()
    if reason := reason or _first_obstacle(backend, [obstacle for obstacle, _ in votes]):
        segment.close()
        backend.reason = reason
        return backend
    backend.retire()
    # A spinning rank would take the core, or the interpreter lock, from the rank that it is waiting for.
    has_own_core = len({core for _, theirs in votes for core in theirs}) >= backend.size
    spin = has_own_core and len({hello.pid for hello in hellos}) == backend.size
    return ShmTransport(backend.roll, segment, backend, spin)


def _poll(backend: BackendTransport, answer: Any) -> list[Any]:
    answers = backend.agree(_PROTOCOL, json.dumps(answer).encode())
    if answers is None:
        raise SetupError("the ranks run versions of compmodel that cannot talk to each other. Install one everywhere.")
    return [json.loads(bytes(answer)) for answer in answers]


def _first_obstacle(backend: BackendTransport, obstacles: Sequence[str | None]) -> str | None:
    first = next(filter(None, obstacles), None)
    return first and f"{first} on {backend.roll.name([rank for rank, o in enumerate(obstacles) if o == first])}"
