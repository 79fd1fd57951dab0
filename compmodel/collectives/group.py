"""A group of ranks: it admits one call at a time, knows whether it can still be used, and owns its subgroups."""

import functools
import itertools
import operator
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from compmodel.collectives.background import Background, in_callers_modes
from compmodel.collectives.call import LOSSES, Call, Communicator, check_device, located, profiled
from compmodel.collectives.diagnostics import interruption_behind
from compmodel.collectives.futures import CallFuture
from compmodel.collectives.messages.group_messages import GroupMessages
from compmodel.collectives.messages.progress import Progress
from compmodel.collectives.signature import Finish, Operation, check_timeout, sign, unchecked
from compmodel.errors import DeadlockError, Error, NotSupportedError, PeerError, UsageError
from compmodel.model import ComputationModel, Subgroups
from compmodel.reporting import call_site, name_ranks
from compmodel.torch_private import is_jit_tracing, is_profiling, never_compiled
from compmodel.transport import interrupts
from compmodel.transport.channel.opening import check_silence_timeout
from compmodel.transport.health.activity import Line
from compmodel.transport.health.membership import Membership
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.reporter import Reporter
from compmodel.transport.roster import introduce
from compmodel.tree.pairing import Disagreement
from compmodel.wire.buffers.cuda import on_own_stream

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
_get_ident = threading.get_ident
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
        number: int = 0,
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
        self._reporter: Reporter = parent._reporter if parent else Reporter.of(rank)
        self._job: Membership = (
            parent._job if parent else Membership(self.ranks, self.ranks.index(rank), self._reporter.on_letter)
        )
        self.comm: Any = model and Communicator(
            model, PeerMonitor(self._job, self._reporter, self.ranks, self.ranks.index(rank), number)
        )
        """`None` if this rank is no member, or is one no longer."""
        self.messages: GroupMessages | None = None
        """`None` while the group cannot be used."""
        self._messages: Any = None
        if parent and model:
            self._open(parent._messages.engine, parent._messages.progress, number)
        self._subgroups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._dropped: list[Group] = []
        self._failures: list[BaseException] = []
        """Of subgroups that have ended in a bulk step. Their tracebacks hold buffers that a backend may yet write."""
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
        if self._parent and self.comm and os.getpid() == self._pid and not sys.is_finalizing():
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
        comm = self.comm
        if not (comm and comm.is_connected):
            return "not chosen yet (the first collective chooses)"
        return f"{comm.transport.name} ({comm.transport.reason})"

    @property
    def uses_shared_memory(self) -> bool:
        """Whether the members have met, and move their host data through shared memory."""
        return bool(self.comm and self.comm.shares_memory)

    def close(self) -> None:
        """Free what the group holds, once this rank's async calls on it are done. It waits for no other member."""
        if self._background and os.getpid() == self._pid and not self._background.is_current_thread():
            self._background.drain()
        if self.messages:
            self.messages.drain()
        self.end(None)

    def part(self, word: str) -> dict[int, str]:
        """Just before `end`: leave a short text for the others, and get those of the members that have left.

        Of two neighbours at least one gets the other's word, and neighbours connect all. No rank waits for long.
        """
        is_usable = self.comm and not self._failure and os.getpid() == self._pid
        return self.comm.monitor.part(word) if is_usable else {}

    def join(self, timeout: float) -> None:
        """Meet the other members now. A group that has no parent does this before all else."""
        comm, engine = self.comm, None
        call = Call(self, comm, timeout)
        call.line = Line("initialize", call_site(), None)
        try:
            self.set_silence_timeout(check_silence_timeout())
            if comm.model.ranks_are_threads:
                self._reporter.thread = _get_ident()
            comm.connect(call)
            if self.size > 1:
                engine = introduce(comm.transport, comm.model, comm.monitor, call)
                self._reporter.enter(self._job)
                comm.round.waited = 0.0  # The time that ranks take to start is not lateness.
        except BaseException as error:
            self.abandon(error)
            raise located(error, f"rank {self.global_rank} was joining {name_ranks(self.ranks)} at {call.line.site}")  # noqa: B904
        self._open(engine, engine and Progress(engine), 0)

    def set_silence_timeout(self, seconds: float) -> None:
        """After how long a host that does not answer is lost to the job."""
        self._job.set_silence_timeout(seconds)

    @never_compiled
    def run(
        self,
        operation: Operation,
        arguments: tuple[Any, ...],
        value: Any = None,
        device: Any = None,
        timeout: Any = None,
        async_op: bool = False,
        line: Line | None = None,
    ) -> Any:
        """Make a collective call. `arguments` are the tag and the operation's own. The caller may know the `line`."""
        if not self._lock.acquire(False):
            self.refuse()
        comm, call, span = self.comm, None, None
        try:
            call = Call(self, comm, self.timeout)
            call.line, call.number = line or comm.activity.record(operation.name), comm.call_count + 1
            if is_profiling():
                span = profiled(operation.name)
            try:
                if timeout is not None:
                    call.timeout = check_timeout(timeout)
                try:
                    call.signature = comm.sign(operation, *arguments)
                except TypeError:  # The cache cannot hash an argument.
                    call.signature = sign(comm.ranks, operation, *arguments)
                if device is not None:
                    call.device = check_device(comm, device)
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
                    return self._submit(call, value)
            comm.activity.waiting[call] = _get_ident()
            if self._background and self._background.pending:
                self._background.drain()
            comm.call_count = call.number
            return self._perform(call, value)
        finally:
            comm.activity.waiting.pop(call, None)
            if span:
                span.close()
            if not self.is_closed:
                self._lock.release()

    def subgroup(self, ranks: Iterable[int], timeout: Any = None) -> "Group":
        """`cm.new_group`, on the group of the whole job."""
        while self._dropped:
            self._dropped.pop().end(None)
        if self.comm and not isinstance(model := self.comm.model, Subgroups):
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

    def end(self, failure: str | None, is_job_ending: bool = True) -> None:
        """Leave the group and its subgroups at once, with the traceback of the `failure` that makes this rank go."""
        if self.is_closed or os.getpid() != self._pid:
            return
        for group in reversed(self.with_subgroups()[1:]):
            group.end(failure)
        if not (comm := self.comm):
            self.is_closed = True
            return
        left = PeerError(f"rank {self.global_rank} left the group with a call still in progress")
        self.messages, messages = None, self._messages
        if messages:
            messages.close(left)
        is_idle = self._lock.acquire(False)
        if not is_idle or (self._background and self._background.pending):
            self.abandon(left)
            is_idle = is_idle or self._lock.acquire(timeout=_CLOSING_SECONDS)
        self.is_closed = True
        if self._failure and self._parent and comm.link.open_steps:
            self._parent._failures.append(self._failure)
        self._reporter.sources.discard(comm)
        # Memory that a thread may still be waiting on must stay mapped.
        if is_idle and (self._background is None or self._background.stop(_CLOSING_SECONDS)):
            self.comm = self._messages = None
            comm.close(failure)
        if not self._parent:
            if messages and messages.engine:
                messages.progress.stop()
                with interrupts.held():
                    messages.engine.close()
            self._reporter.leave(self._job)
            self._job.close()
        comm.model.close(failure is not None and is_job_ending)
        if not self.comm:
            self._failure = None  # Its traceback holds the call's value.
            self._failures.clear()
        if not self._parent:
            self._reporter.release()

    def disown(self) -> None:
        """In a forked child: refuse every call from now on."""
        self._lock, self.messages = threading.Lock(), None
        self._lock.acquire()

    def abandon(self, error: BaseException) -> None:
        """From any thread: end the group's calls with `error`, and refuse all later ones."""
        self._failure, self.messages = self._failure or error, None
        if comm := self.comm:
            comm.monitor.abandon(error)
        if self._messages:
            self._messages.end(error if isinstance(error, DeadlockError) else self._after_failure("its group"))

    def _open(self, engine: Any, progress: Any, number: int) -> None:
        self.messages = self._messages = GroupMessages(self.comm, engine, progress, number)
        self._reporter.sources.add(self.comm)

    def _perform(self, call: Call, value: Any) -> Any:
        if self._failure:
            raise self._after_failure(f"rank {self.global_rank}, at {call.line.site}: this group")
        comm, finish = call.comm, None
        try:
            comm.history.append(call.line)
            (monitor := comm.monitor).call_number = call.number
            if monitor.left and (departure := monitor.diagnose()):  # What it sent before it gave up must not count.
                raise departure
            if not comm.is_connected:
                start = time.monotonic()
                comm.connect(call)
                comm.round.waited = time.monotonic() - start
            if call.bad_argument:
                call.refuse(call.bad_argument)
            try:
                finish = (call.exchange or call.signature.operation.exchange)(call, value)
                return finish()
            except Disagreement as disagreement:
                finish = None
                call.disagree(disagreement)
        except BaseException as error:
            interruption = interruption_behind(error)
            if finish is None and error is not call.verdict:
                self.abandon(interruption or error)
            call.verdict = None  # Its traceback holds the call, and that cycle would hold the value.
            if interruption:
                raise interruption from None
            raise located(error, f"rank {self.global_rank} was in {call.signature.text} at {call.line.site}")  # noqa: B904

    def _submit(self, call: Call, value: Any) -> "Future[Any]":
        call.is_async = True
        if not (call.signature.inplace or call.bad_argument):
            try:
                value = call.signature.operation.snapshot(call, value)
            except Error as error:
                call.bad_argument = error
        call.exchange = on_own_stream(call.signature.operation.exchange)
        background = self._background = self._background or Background()
        future = CallFuture(call, call.comm.activity, background.run)
        job = in_callers_modes(functools.partial(self._perform, call, value))
        call.comm.call_count = call.number
        background.submit(job, future)
        must_end_now = call.comm.model.shares_programs_queue and not call.comm.shares_memory
        if must_end_now and (error_of_call := future.exception()) and not isinstance(error_of_call, Exception):
            raise error_of_call  # Ctrl-C does not wait for `result`.
        return future

    def _after_failure(self, subject: str) -> Error:
        failure = self._failure
        cause = failure if isinstance(failure, Error) else f"a call was cut short by {failure!r}"
        text = f"{subject} failed earlier, and cannot be used: {cause}"
        return type(failure)(text, ranks=failure.ranks) if isinstance(failure, LOSSES) else Error(text)

    def refuse(self) -> NoReturn:
        """Raise the reason why the group takes no call now."""
        where = f"rank {self.global_rank}, at {call_site()}"
        if not self.is_member:
            raise ValueError(
                f"{where}: not a member of the group of {name_ranks(self.ranks)}. Check group.is_member first."
            )
        if os.getpid() != self._pid:
            raise UsageError(f"{where}: {IN_FORKED_PROCESS}")
        if self.is_closed:
            raise UsageError(f"{where}: this group ended with cm.finalize() or its close(). Call cm.new_group again.")
        if self._failure:
            raise self._after_failure(f"{where}: this group")
        raise UsageError(f"{where}: {_IN_USE}")


def _new_group(call: Call, members: tuple[int, ...]) -> Finish:
    call.agree(b"")
    parent, model, error = call.group, None, None
    try:
        model = call.comm.model.subgroup(members)  # type: ignore[attr-defined]
    except NotSupportedError as raised:
        error = raised
    group = Group(members, parent.global_rank, model, parent.timeout, parent, call.number)
    # No rank uses the group before all have made it.
    obstacles = call.agree(str(error or "").encode())

    def finish() -> Group:
        if any(obstacles):
            group.end(None)
            raise NotSupportedError(bytes(next(filter(None, obstacles))).decode())
        return group

    return finish


_NEW_GROUP = Operation("new_group", _new_group, ("ranks",))
