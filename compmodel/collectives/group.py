"""A group of ranks: it admits one call at a time, and knows whether it can still be used."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from compmodel.collectives import calls
from compmodel.collectives.background import Background
from compmodel.collectives.channel import Channel
from compmodel.collectives.interruptions import interruption_behind
from compmodel.errors import CollectiveTimeout, Error, NotSupportedError, PeerError, UsageError
from compmodel.model import ComputationModel
from compmodel.reporting import call_site, name_ranks
from compmodel.transport.connect import connect
from compmodel.transport.pair import PairModel
from compmodel.wire.copies import snapshot

Operation = Callable[[Channel, Any, Any], Any]
Signature = tuple[Any, ...]
"""The call's name, its tag, and the arguments that `calls.sign` expects."""

# How long `close` gives another thread to notice that its call has been ended.
_CLOSING_SECONDS = 2.0
_IN_USE = (
    "another call is in progress on this group, on another thread or beneath this signal handler. "
    "Give each thread its own group, use async_op=True, or have the handler set a flag (see cm.StopSignal)."
)
IN_FORKED_PROCESS = (
    "a collective was called in a process forked from a rank, such as a DataLoader worker. "
    "Only the rank's own process can communicate."
)


class Group:
    """Some of the job's ranks, as `cm.new_group` returns them. Pass it to a collective as `group=`."""

    def __init__(self, ranks: Sequence[int], rank: int, model: ComputationModel | None, timeout: float) -> None:
        self.ranks = tuple(ranks)
        """The members' global ranks, in order."""
        self.is_member = model is not None
        """Whether this rank is one of them."""
        self.timeout = timeout
        self.global_rank = rank
        self._model = model
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self.is_closed = False
        """Whether `cm.finalize` has ended the group."""
        self._failure: BaseException | None = None
        self._background: Background | None = None
        self._channels: dict[int | None, Channel] = {}
        """The group's own channel under `None`, and one for each peer of a `send` or `recv`."""
        if model is None:
            self._lock.acquire()

    def __repr__(self) -> str:
        return f"<compmodel group of {name_ranks(self.ranks)}>"

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.ranks)

    @property
    def transport(self) -> str:
        """What carries the group's data, and why."""
        transport = self._channels[None].transport
        return f"{transport.name} ({transport.reason})"

    @property
    def uses_shared_memory(self) -> bool:
        """Whether the members' host data moves through shared memory."""
        return self._channels[None].transport.name == "shared memory"

    def join(self, timeout: float) -> None:
        """Meet the other members, and choose a transport."""
        try:
            self._open(None, timeout)
        except (PeerError, CollectiveTimeout) as error:
            raise _placed(
                error, f"rank {self.global_rank} was joining {name_ranks(self.ranks)} at {call_site()}"
            ) from None

    def run(
        self,
        operation: Operation,
        signature: Signature,
        value: Any = None,
        device: Any = None,
        timeout: Any = None,
        async_op: bool = False,
        peer: int | None = None,
    ) -> Any:
        """Make a call, with the whole group or with one `peer`."""
        if not self._lock.acquire(False):
            raise self._refusal()
        try:
            if self._background or async_op:
                if self._background and self._background.is_current_thread():
                    raise UsageError(
                        "a collective was called in a future's callback, where the ranks' order can differ."
                    )
                if async_op:
                    return self._submit(operation, signature, value, device, timeout, peer)
                if self._background and self._background.pending:
                    self._background.drain()
            return self._perform(operation, signature, value, device, timeout, peer, None)
        finally:
            if not self.is_closed:
                self._lock.release()

    def check_peer(self, argument: str, peer: Any) -> int:
        """`peer` as the other end of a `send` or `recv`. There is no one to tell of a bad one."""
        if type(peer) is int and peer in self._channels:
            return peer
        if self._model is None:
            raise self._refusal()
        if peer is None or calls.check_member(argument, peer, self.ranks) == self.global_rank:
            raise ValueError(
                f"{argument}={peer!r} must be another rank than this one, which is rank {self.global_rank}"
            )
        if type(self._model).send is ComputationModel.send:
            raise NotSupportedError(f"{type(self._model).__name__} has no send or recv. Use broadcast or scatter.")
        return int(peer)

    def close(self, traceback: str | None = None) -> None:
        """Leave the group without waiting for its members."""
        if self.is_closed or self._model is None:
            return
        is_idle = self._lock.acquire(False)
        if not is_idle or (self._background and self._background.pending):
            self._abandon(PeerError(f"rank {self.global_rank} finalized with a call still in progress"))
            is_idle = is_idle or self._lock.acquire(timeout=_CLOSING_SECONDS)
        self.is_closed = True
        # Memory that a thread may still be waiting on must stay mapped.
        if is_idle and (self._background is None or self._background.stop(_CLOSING_SECONDS)):
            for channel in reversed(self._channels.values()):
                channel.transport.close(traceback)
            self._channels.clear()

    def disown(self) -> None:
        """In a forked child: refuse every call from now on."""
        self._lock = threading.Lock()
        self._lock.acquire()

    def _perform(
        self,
        operation: Operation,
        signature: Signature,
        value: Any,
        device: Any,
        timeout: Any,
        peer: int | None,
        site: str | None,
    ) -> Any:
        if self._failure:
            raise self._after_failure(site)
        channel = None
        try:
            channel = self._channels.get(peer) or self._open(peer, self._patience(timeout))
            channel.count += 1
            channel.operation, channel.settled, channel.queued_at = operation, False, site
            channel.transport.timeout = self.timeout
            try:
                try:
                    channel.call = channel.sign(*signature)
                except TypeError:  # The cache cannot hash an argument. The checks will say what is wrong with it.
                    channel.call = calls.sign(channel.ranks, *signature)
                if timeout is not None:
                    channel.transport.timeout = calls.check_timeout(timeout)
                if device is not None:
                    device = _check_device(channel, device)
            except (TypeError, ValueError) as error:
                channel.call = calls.unsigned(*signature)
                channel.refuse(error)
            return operation(channel, value, device)
        except BaseException as error:
            is_loss, interruption = isinstance(error, PeerError | CollectiveTimeout), interruption_behind(error)
            if is_loss or not (channel and channel.settled):
                self._abandon(interruption or error)
            if interruption:
                raise interruption from None
            if isinstance(error, PeerError | CollectiveTimeout):
                call = channel.call if channel else calls.unsigned(*signature)
                raise _placed(error, f"rank {self.global_rank} was in {call.text} at {site or call_site()}") from None
            raise

    def _submit(
        self, operation: Operation, signature: Signature, value: Any, device: Any, timeout: Any, peer: int | None
    ) -> "Future[Any]":
        if not calls.writes_in_place(*signature):
            try:
                value = snapshot(value)
            except Error as error:
                operation, value = _refuse, error
        self._background = self._background or Background()
        job = functools.partial(self._perform, operation, signature, value, device, timeout, peer, call_site())
        return self._background.submit(job)

    def _open(self, peer: int | None, timeout: float) -> Channel:
        assert self._model is not None
        model, ranks = self._model, self.ranks
        if peer is not None:
            model = PairModel(model, ranks.index(peer))
            ranks = tuple(sorted((peer, self.global_rank)))
        transport = connect(model, ranks, timeout, "" if peer is None else str(ranks))
        self._channels[peer] = Channel(model, transport, self.run)
        return self._channels[peer]

    def _patience(self, timeout: Any) -> float:
        """The time to wait for a first meeting. A bad `timeout` can be reported only after it."""
        try:
            return calls.check_timeout(timeout)
        except ValueError:
            return self.timeout

    def _abandon(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for channel in reversed(list(self._channels.values())):
            channel.transport.abandon(error)

    def _after_failure(self, site: str | None) -> Error:
        failure = self._failure
        kind = type(failure) if isinstance(failure, PeerError | CollectiveTimeout) else Error
        cause = failure if isinstance(failure, Error) else f"a call was cut short by {failure!r}"
        return kind(
            f"rank {self.global_rank}, at {site or call_site()}: this group failed earlier, and cannot be used: {cause}"
        )

    def _refusal(self) -> Exception:
        where = f"rank {self.global_rank}, at {call_site()}"
        if self._model is None:
            return ValueError(
                f"{where}: not a member of the group of {name_ranks(self.ranks)}. Check group.is_member first."
            )
        if os.getpid() != self._pid:
            return UsageError(f"{where}: {IN_FORKED_PROCESS}")
        if self.is_closed:
            return UsageError(f"{where}: this group ended with cm.finalize(). Call cm.new_group again.")
        return UsageError(f"{where}: {_IN_USE}")


def _refuse(channel: Channel, error: Exception, device: None) -> None:
    channel.refuse(error)


def _check_device(channel: Channel, name: Any) -> torch.device:
    try:
        device = torch.device(name)
        device = channel.place(device.type) if device.index is None else device
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={name!r} is not a device of this rank: {str(error).splitlines()[0]}") from None


def _placed(error: Error, where: str) -> Error:
    return type(error)(f"{error}\n  {where}")
