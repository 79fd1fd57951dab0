"""After a job's ranks have connected: those of one host open each other's status pages and pipes."""

import socket
from typing import NamedTuple

from compmodel.errors import SetupError
from compmodel.model import ComputationModel
from compmodel.model.devices import selected_index
from compmodel.reporting import rank_table
from compmodel.transport import connect, features
from compmodel.transport.channel.mail import MailChannel
from compmodel.transport.health.monitor import CallInfo, PeerMonitor
from compmodel.transport.messages.engine import MessageEngine
from compmodel.transport.messages.pipes import Inbox
from compmodel.transport.procfs import Handle


class _Entry(NamedTuple):
    host: str
    space: str | None
    page: list[int] | None
    inbox: list[list[int]] | None
    backend: str
    selected: int | None


def introduce(
    transport: connect.Transport, model: ComputationModel, monitor: PeerMonitor, call: CallInfo
) -> MessageEngine:
    """Returns the engine of the job's messages."""
    job, shm, inbox = monitor.membership, transport.shm, None
    page = monitor.reporter.open_page()
    if shm and page:
        with features.noting_failure("messages in shared memory"):
            inbox = Inbox(shm.size - 1)
    mine = socket.gethostname(), connect.process_space(), page, inbox and inbox.handles
    kind = type(model).__name__ + (f" on {model.direct_device.type}" if model.direct_device else "")
    entries = [
        _Entry(*fields) for fields in connect.all_gather_json(transport.round, call, (*mine, kind, selected_index()))
    ]
    _check_one_backend(dict(zip(monitor.ranks, entries, strict=True)))
    selected = [entry.selected for entry in entries if entry.host == mine[0]]
    if len(set(selected) - {None}) == len(selected) > 1:  # So the program has given each rank of this host its own.
        model.follow_selection()
    near = {r: Handle(*e.page) for r, e in enumerate(entries) if e.page and e.space and e.space == mine[1]}
    votes = connect.all_gather_json(transport.round, call, monitor.rank in near and all(map(_opens, near.values())))
    pages = {rank: handle for rank, handle in near.items() if votes[rank] and votes[monitor.rank]}
    job.pages = {job.ranks[rank]: handle for rank, handle in pages.items()}
    piped = {
        rank: [Handle(*handle) for handle in handles]
        for rank in (shm.members if shm and inbox else ())
        if rank != monitor.rank and rank in pages and (handles := entries[rank].inbox)
    }
    channel = job.channel
    if model.mail and len(piped) < len(monitor.peers) and not isinstance(channel, MailChannel):
        channel = MailChannel(model.mail, transport.meter)
    engine = MessageEngine(model, monitor, channel, inbox, piped, transport.meter)
    try:
        connect.all_gather_json(transport.round, call, None)  # No rank sends before all can receive.
    except BaseException:
        engine.close()
        raise
    return engine


def _check_one_backend(entries: dict[int, _Entry]) -> None:
    """gloo's and NCCL's ranks can meet, and would then send device tensors by different ways."""
    if len({entry.backend for entry in entries.values()}) > 1:
        raise SetupError(
            "the ranks have started different backends. Does one host see no GPU? Give each rank one, or call "
            f'cm.initialize("gloo") on all.\n{rank_table({rank: (e.backend, e.host) for rank, e in entries.items()})}'
        )


def _opens(handle: Handle) -> bool:
    with features.noting_failure("messages in shared memory"), handle.open():
        return True
    return False
