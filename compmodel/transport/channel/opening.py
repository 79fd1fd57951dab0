"""Opens a job's control channel. The ranks swap addresses through the model's own primitives, connect, and vote."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from compmodel import limits
from compmodel.errors import SetupError
from compmodel.model import ComputationModel
from compmodel.transport import features, interrupts
from compmodel.transport.channel.addresses import choose_address, own_addresses
from compmodel.transport.channel.base import FIRST_GROUP, neighbours
from compmodel.transport.channel.mail import MailChannel
from compmodel.transport.channel.sockets import SocketChannel
from compmodel.transport.health import watchdog
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.shm.load import LoadMeter
from compmodel.waiting import Deadline

_REACHING_SECONDS = 10.0
_VARIABLE = "COMPMODEL_SILENCE_TIMEOUT"


def check_silence_timeout(given: object = None) -> float:
    """The seconds that are given, or else those of the environment or the default. Raises `SetupError`."""
    name, value = (
        ("silence_timeout", given) if given is not None else (_VARIABLE, os.environ.get(_VARIABLE, "").strip())
    )
    try:
        seconds = value.total_seconds() if hasattr(value, "total_seconds") else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seconds = limits.SILENCE_TIMEOUT if value == "" else 0
    if not seconds >= 1:
        raise SetupError(f"{name}={value!r} is not a number of seconds, of 1 or more")
    return float(seconds)


def offered_addresses(model: ComputationModel) -> list[str]:
    """Those at which this rank could listen."""
    return own_addresses(model.interface) if os.name == "posix" else []


def open_channel(
    monitor: PeerMonitor,
    model: ComputationModel,
    addresses: Sequence[Sequence[str]],
    token: str,
    meter: LoadMeter | None,
    all_gather: Callable[[Any], list[Any]],
) -> str | None:
    """Give the job's membership its channel. Returns why that cannot be over TCP, which all ranks then agree on."""
    job, channel, problem = monitor.membership, None, None
    try:
        address = choose_address(addresses[job.position], addresses)
        channel = SocketChannel(job.position, token.encode(), address, job.silence_timeout, meter)
    except OSError as error:
        problem = f"rank {job.ranks[job.position]} cannot listen: {error}"
    job.channel = channel  # So that it is closed with the job, whatever happens next.
    problems, endpoints = zip(*all_gather((problem, channel and channel.endpoint)), strict=True)
    if channel and not any(problems):
        channel.endpoints, job.addresses = endpoints, [address for address, _ in endpoints]
        channel.group_lanes.add(FIRST_GROUP)
        job.open()
        problem, channel.is_used = _reach_neighbours(channel, monitor), False
        watchdog.wake()  # It must answer those who dial while this thread waits in the backend.
        problems = tuple(all_gather(problem))
    if not (problem := next(filter(None, problems), None)):
        return None
    job.close()
    job.channel, job.lost = MailChannel(model.mail, meter) if model.mail else None, {}
    job.open()
    features.note_failure("direct connections", problem)
    if not job.position:
        lacks = "a silent host" if model.mail else "a lost rank on another host"
        logging.getLogger("compmodel").warning(
            "compmodel: %s. The backend carries all calls, and %s is noticed only by the timeout.%s "
            "Let the firewall pass TCP between the hosts.",
            problem,
            lacks,
            "" if model.mail else " There are no messages between hosts.",
        )
    return str(problem)


def _reach_neighbours(channel: SocketChannel, monitor: PeerMonitor) -> str | None:
    """The lower rank of each pair dials. A peer whose kernel has answered gets longer to greet."""
    job, deadline = monitor.membership, Deadline(_REACHING_SECONDS)
    with interrupts.held():
        with channel.lock:
            links = [channel.link(peer) for peer in neighbours(job.position, len(job.ranks)) if peer > job.position]
        while waiting := [link for link in links if not link.is_open]:
            is_late = deadline.has_passed()
            for link in waiting:
                if link.has_ended or (is_late and not link.is_reached) or deadline.waited > 6 * _REACHING_SECONDS:
                    (host, port), (own, other) = channel.endpoints[link.peer], (job.position, link.peer)
                    return f"rank {job.ranks[own]} cannot connect to rank {job.ranks[other]} at {host}, port {port}"
            channel.sleep(lambda: all(link.is_open for link in links), limits.CHECK_SECONDS)
        return None
