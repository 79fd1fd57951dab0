"""A group of ranks: it admits one call at a time, knows whether it can still be used, and owns its subgroups."""

import functools
import itertools
import operator
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from compmodel.collectives.background import Background
from compmodel.collectives.call import Call, Communicator
from compmodel.collectives.diagnostics import interruption_behind
from compmodel.collectives.signature import Finish, Operation, check_member, check_timeout, sign, unchecked
from compmodel.errors import CollectiveTimeout, Error, NotSupportedError, PeerError, UsageError
from compmodel.model import ComputationModel, PointToPoint, Subgroups
from compmodel.reporting import call_site, name_ranks
from compmodel.torch_private import is_jit_tracing, never_compiled
from compmodel.transport.backend.pair import PairModel
from compmodel.tree.pairing import Disagreement

# How long `end` gives another thread to notice that its call has been ended.
_CLOSING_SECONDS = 2.0
_IN_USE = (
    "another call is in progress on this group, on another thread or beneath this signal handler. "
    "Give each thread its own group, use async_op=True, or have the handler set a flag (see cm.StopSignal)."
)
IN_FORKED_PROCESS = (
    "a collective was called in a process forked from a rank, such as a DataLoader worker. "
    "Only the rank's own process can communicate."
)
_LOSSES = (PeerError, CollectiveTimeout)
_HOLD_LOCKS = ("compmodel.backends", "compmodel.transport", "compmodel.waiting", "threading")
_TRACED = "torch.jit.trace cannot record a collective. Use torch.compile, or make the call outside the traced function."


class Group:
    """Some of the job's ranks, as `cm.new_group` returns them. Pass it to a collective as `group=`."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        model: ComputationModel | None,
        timeout: float,
        parent: "Group | None" = None,
    ) -> None:
        self.ranks = tuple(ranks)
        """The members' global ranks, in order."""
        self.is_member = model is not None
        """Whether this rank is one of them."""
        self.is_closed = False
        """Whether `close` or `cm.finalize` has ended the group."""
        self.timeout, self.global_rank = timeout, rank
        self._parent, self._pid, self._lock = parent, os.getpid(), threading.Lock()
        self._thread = threading.get_ident()
        self._failure: BaseException | None = None
        self._background: Background | None = None
        self._comms: dict[int | None, Communicator] = {None: Communicator(model, self.ranks)} if model else {}
        """The whole group's under `None`, and one for each peer of a `send` or `recv`."""
        self._subgroups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._dropped: list[Group] = []
        self._failures: list[BaseException] = []
        """Of subgroups that have ended. Their tracebacks hold buffers into which a backend may yet write."""
        if model is None:
            self._lock.acquire()

    def __repr__(self) -> str:
        return f"<compmodel group of {name_ranks(self.ranks)}>"

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self.end("".join(traceback.format_exception(error)), is_job_ending=False)

    def __del__(self) -> None:
        if self._parent and self._comms and os.getpid() == self._pid and not sys.is_finalizing():
            # The collector can strike on any thread, and under a lock that closing needs. Then it closes later.
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe().f_back))
            if threading.get_ident() != self._thread or any(module.startswith(_HOLD_LOCKS) for module in modules):
                self._parent._dropped.append(self)
            else:
                self.end(None)

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.ranks)

    @property
    def transport(self) -> str:
        """What carries the group's data, and why."""
        comm = self._comms.get(None)
        if not (comm and comm.is_connected):
            return "not chosen yet (the first collective chooses)"
        return f"{comm.transport.name} ({comm.transport.reason})"

    @property
    def uses_shared_memory(self) -> bool:
        """Whether the members have met, and move their host data through shared memory."""
        comm = self._comms.get(None)
        return bool(comm and comm.is_connected and comm.transport.shares_memory)

    def close(self) -> None:
        """Free what the group holds, once this rank's async calls on it are done. It waits for no other member."""
        if self._background and os.getpid() == self._pid and not self._background.is_current_thread():
            self._background.drain()
        self.end(None)

    def join(self, timeout: float) -> None:
        """Meet the other members now, and not at the first call."""
        comm = self._comms[None]
        try:
            comm.connect(Call(self, comm, timeout))
        except BaseException as error:
            self._abandon(error)
            raise _located(error, f"rank {self.global_rank} was joining {name_ranks(self.ranks)} at {call_site()}")  # noqa: B904

    @never_compiled
    def run(
        self,
        operation: Operation,
        arguments: tuple[Any, ...],
        value: Any = None,
        device: Any = None,
        timeout: Any = None,
        async_op: bool = False,
        peer: int | None = None,
    ) -> Any:
        """Make a call, with the whole group or with one `peer`. `arguments` are the tag and the operation's own."""
        if not self._lock.acquire(False):
            raise self._refusal()
        try:
            comm = self._comms.get(peer) or self._pair_with(peer)
            call = Call(self, comm, self.timeout)
            try:
                if timeout is not None:
                    call.timeout = check_timeout(timeout)
                try:
                    call.signature = comm.sign(operation, *arguments)
                except TypeError:  # The cache cannot hash an argument.
                    call.signature = sign(comm.ranks, operation, *arguments)
                if is_jit_tracing():
                    raise ValueError(_TRACED)
            except (TypeError, ValueError) as error:
                call.signature, call.bad_argument = unchecked(operation, *arguments), error
            if self._background or async_op:
                if self._background and self._background.is_current_thread():
                    raise UsageError(
                        "a collective was called in a future's callback, where the ranks' order can differ."
                    )
                if async_op:
                    return self._submit(call, value, device)
                if self._background and self._background.pending:
                    self._background.drain()
            return self._perform(call, value, device)
        finally:
            if not self.is_closed:
                self._lock.release()

    def subgroup(self, ranks: Iterable[int], timeout: Any = None) -> "Group":
        """`cm.new_group`, on the group of the whole job."""
        while self._dropped:
            self._dropped.pop().end(None)
        if self._comms and not isinstance(model := self._comms[None].model, Subgroups):
            raise NotSupportedError(f"{type(model).__name__} has no subgroups. Make the call on all ranks.")
        try:
            members: Any = tuple(sorted(map(operator.index, ranks)))
        except TypeError:
            members = repr(ranks)
        group: Group = self.run(_NEW_GROUP, (None, members), members, None, timeout)
        self._subgroups[next(self._numbers)] = group
        return group

    def with_subgroups(self) -> list["Group"]:
        """This group, and then those of its subgroups that the program still holds, oldest first."""
        return [self, *self._dropped, *self._subgroups.values()]

    def check_peer(self, argument: str, peer: Any) -> int:
        """`peer` as the other end of a `send` or `recv`. There is no one to tell of a bad one."""
        if type(peer) is int and peer in self._comms:
            return peer
        if not self._comms:
            raise self._refusal()
        if peer is None or check_member(argument, peer, self.ranks) == self.global_rank:
            raise ValueError(
                f"{argument}={peer!r} must be another rank than this one, which is rank {self.global_rank}"
            )
        if not isinstance(model := self._comms[None].model, PointToPoint):
            raise NotSupportedError(f"{type(model).__name__} has no send or recv. Use broadcast or scatter.")
        return int(peer)

    def end(self, failure: str | None, is_job_ending: bool = True) -> None:
        """Leave the group and its subgroups at once, with the traceback of the `failure` that makes this rank go."""
        if self.is_closed or os.getpid() != self._pid:
            return
        for group in reversed(self.with_subgroups()[1:]):
            group.end(failure)
        if not self._comms:
            self.is_closed = True
            return
        is_idle = self._lock.acquire(False)
        if not is_idle or (self._background and self._background.pending):
            self._abandon(PeerError(f"rank {self.global_rank} left the group with a call still in progress"))
            is_idle = is_idle or self._lock.acquire(timeout=_CLOSING_SECONDS)
        self.is_closed, model = True, self._comms[None].model
        if self._failure and self._parent:
            self._parent._failures.append(self._failure)
        # Memory that a thread may still be waiting on must stay mapped.
        if is_idle and (self._background is None or self._background.stop(_CLOSING_SECONDS)):
            while self._comms:
                self._comms.popitem()[1].monitor.close(failure)
        model.close(failure is not None and is_job_ending)

    def disown(self) -> None:
        """In a forked child: refuse every call from now on."""
        self._lock = threading.Lock()
        self._lock.acquire()

    def _perform(self, call: Call, value: Any, device: Any) -> Any:
        if self._failure:
            raise self._after_failure(call)
        comm, finish = call.comm, None
        try:
            if not comm.is_connected:
                comm.connect(call)
            comm.call_count += 1
            if device is not None:
                _set_device(call, device)
            if call.bad_argument:
                call.refuse(call.bad_argument)
            try:
                finish = call.signature.operation.exchange(call, value)
                return finish()
            except Disagreement as disagreement:
                finish = None
                call.disagree(disagreement)
        except BaseException as error:
            interruption = interruption_behind(error)
            if finish is None and error is not call.verdict:
                self._abandon(interruption or error)
            call.verdict = None  # Its traceback holds the call, and that cycle would hold the value.
            if interruption:
                raise interruption from None
            raise _located(error, f"rank {self.global_rank} was in {call.signature.text} at {call.site()}")  # noqa: B904

    def _submit(self, call: Call, value: Any, device: Any) -> "Future[Any]":
        call.queued_at = call_site()
        if not (call.signature.inplace or call.bad_argument):
            try:
                value = call.signature.operation.snapshot(call, value)
            except Error as error:
                call.bad_argument = error
        self._background = self._background or Background()
        return self._background.submit(functools.partial(self._perform, call, value, device))

    def _pair_with(self, peer: Any) -> Communicator:
        ranks = tuple(sorted((peer, self.global_rank)))
        model = PairModel(self._comms[None].model, self.ranks.index(peer))
        return self._comms.setdefault(peer, Communicator(model, ranks, str(ranks)))

    def _abandon(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for comm in reversed(list(self._comms.values())):
            comm.monitor.abandon(error)

    def _after_failure(self, call: Call) -> Error:
        failure = self._failure
        cause = failure if isinstance(failure, Error) else f"a call was cut short by {failure!r}"
        text = f"rank {self.global_rank}, at {call.site()}: this group failed earlier, and cannot be used: {cause}"
        return type(failure)(text, ranks=failure.ranks) if isinstance(failure, _LOSSES) else Error(text)

    def _refusal(self) -> Exception:
        where = f"rank {self.global_rank}, at {call_site()}"
        if not self.is_member:
            return ValueError(
                f"{where}: not a member of the group of {name_ranks(self.ranks)}. Check group.is_member first."
            )
        if os.getpid() != self._pid:
            return UsageError(f"{where}: {IN_FORKED_PROCESS}")
        if self.is_closed:
            return UsageError(f"{where}: this group ended with cm.finalize() or its close(). Call cm.new_group again.")
        return UsageError(f"{where}: {_IN_USE}")


def _new_group(call: Call, members: tuple[int, ...]) -> Finish:
    call.agree(b"")
    parent, model, error = call.group, None, None
    try:
        model = call.comm.model.subgroup(members)  # type: ignore[attr-defined]
    except NotSupportedError as raised:
        error = raised
    group = Group(members, parent.global_rank, model, parent.timeout, parent)
    # No rank uses the group before all have made it.
    obstacles = call.agree(str(error or "").encode())

    def finish() -> Group:
        if any(obstacles):
            group.end(None)
            raise NotSupportedError(bytes(next(filter(None, obstacles))).decode())
        return group

    return finish


_NEW_GROUP = Operation("new_group", _new_group, ("ranks",))


def _set_device(call: Call, name: Any) -> None:
    try:
        device = torch.device(name)
        device = call.comm.own_device(device.type) if device.index is None else device
        call.device = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        call.bad_argument = ValueError(f"device={name!r} is not a device of this rank: {str(error).splitlines()[0]}")


def _located(error: BaseException, where: str) -> BaseException:
    """`error`, which also says where this rank was if it is about another rank."""
    if isinstance(error, _LOSSES):
        error = type(error)(f"{error}\n  {where}", ranks=error.ranks)
        error.__suppress_context__ = True
    return error
