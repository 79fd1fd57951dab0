"""This rank's membership of a job, from its start, explicit or implicit, to its end."""

import atexit
import concurrent.futures.thread
import contextlib
import ctypes
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from compmodel import limits
from compmodel.collectives.group import IN_FORKED_PROCESS, Group
from compmodel.collectives.signature import check_timeout
from compmodel.errors import Error, SetupError, UsageError
from compmodel.model import ComputationModel
from compmodel.reporting import call_site
from compmodel.runtime import default_group, detection, inheritance, registry, standalone
from compmodel.topology import Launch, Origin
from compmodel.torch_private import never_compiled
from compmodel.transport.channel.opening import check_silence_timeout

_LAUNCH_OPTIONS = ("rank", "world_size", "local_rank", "init_method")


class Session:
    """A started backend, with the groups made on it."""

    def __init__(self, name: str, reason: str, launch: Launch, model: ComputationModel, timeout: float) -> None:
        self.name, self.reason, self.launch, self.model = name, reason, launch, model
        self.is_explicit = False
        self.pid = os.getpid()
        self.world = Group(range(model.topology.world_size), model.topology.rank, model, timeout)
        self.groups: dict[tuple[int, ...], Group] = {self.world.ranks: self.world}
        """Groups that are kept until the job ends, for interfaces that know a group only by its ranks."""

    @property
    def is_provisional(self) -> bool:
        """A rank that only seemed to be alone may yet make a process group, and must then join that."""
        return not self.is_explicit and self.world.size == 1

    def all_groups(self) -> list[Group]:
        """Every group that is still held."""
        return [group for kept in self.groups.values() for group in kept.with_subgroups()]

    def close(self, failure: str | None) -> None:
        """Leave every group, then release the backend."""
        _sessions.discard(self)
        default_group.end(failure is not None)
        for group in reversed(self.groups.values()):
            group.end(failure)


class _Current(threading.local):
    """The class's attributes are the process's. Ranks that are threads hide them with their own."""

    session: Session | None = None
    world: Group | None = None
    """The session's world, if a call may use it without further checks."""


current = _Current()
last_checks: list[Callable[[], None]] = []
"""Run on a rank whose job ends with no error, before its groups do. What they raise fails the rank."""
_sessions: set[Session] = set()
_backends_started: set[type[ComputationModel]] = set()
_starting = threading.Lock()
# A pool's task has no public way to find its own future. This method holds it.
_RUN_TASK = concurrent.futures.thread._WorkItem.run.__code__
_tasks: "weakref.WeakSet[concurrent.futures.Future[Any]]" = weakref.WeakSet()
# In a forked child: the launch that the parent had, and whether it had a session.
_inherited: tuple[Launch | None, bool] = (None, False)


@never_compiled
def initialize(
    backend: str = "auto",
    *,
    timeout: float = limits.DEFAULT_TIMEOUT,
    silence_timeout: float | None = None,
    **backend_options: Any,
) -> None:
    """Join the job on a backend, and select this rank's device.

    This is optional: the first collective joins by itself. `timeout` is how many seconds a call waits for a late rank.
    A host that has not answered for `silence_timeout` seconds is lost: by default `COMPMODEL_SILENCE_TIMEOUT`, or 30.
    Without a launcher, pass `rank=`, `world_size=` and `init_method=`. Other options go to the backend.
    """
    name, seconds = registry.canonical(backend), check_timeout(timeout)
    silence, session = check_silence_timeout(silence_timeout), active()
    if session and (session.pid != os.getpid() or session.is_provisional or name not in (registry.AUTO, session.name)):
        if session.is_explicit and session.pid == os.getpid():
            raise SetupError(
                f"compmodel is already running on {session.name}. Call cm.finalize() before starting {name}."
            )
        finalize()
        session = None
    session = session or _start(name, seconds, seconds, backend_options, explicit=True)
    session.is_explicit, session.model.timeout = True, seconds
    if silence_timeout is not None:
        session.world.set_silence_timeout(silence)
    for group in session.all_groups():
        group.timeout = seconds
    _publish(session)
    session.model.select_device()
    session.model.start_process_group()


@never_compiled
def finalize() -> None:
    """End what compmodel started, without waiting for the other ranks. This also runs at exit."""
    end(None)


def end(failure: str | None) -> None:
    """`finalize`, with the traceback that ends this rank, if one does."""
    try:
        if failure is None:
            _run_last_checks()
    finally:
        _end(failure)


def _run_last_checks() -> None:
    for check in last_checks:
        check()


def _end(failure: str | None) -> None:
    standalone.end_own(failure)
    if session := current.session:
        holder = current if "session" in vars(current) else _Current
        holder.session = holder.world = None
        if session.pid == os.getpid():
            session.close(failure)


def describe_failure(error: BaseException | None) -> str | None:
    """What `end` should tell the other ranks of an exception."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return "".join(traceback.format_exception(error))


def active() -> Session | None:
    """The session, unless it is a lone one that a process group or a launcher has since overtaken."""
    session = current.session
    if session and session.is_provisional and detection.detect().topology.world_size > 1:
        finalize()
        return None
    return session


def joined(timeout: Any = None) -> Session:
    """The session, which is started if there is none. `timeout` is that of the call that needs it."""
    session = active()
    if session and session.pid == os.getpid():
        return session
    patience = limits.DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):  # The call itself reports a bad one.
        patience = check_timeout(timeout)
    return _start(registry.AUTO, patience, limits.DEFAULT_TIMEOUT, {}, explicit=False)


def _start(name: str, patience: float, timeout: float, options: dict[str, Any], explicit: bool) -> Session:
    launch = detection.from_arguments(*(options.pop(option, None) for option in _LAUNCH_OPTIONS))
    inherited, had_session = _inherited
    is_copy = launch == inherited and (launch.topology.world_size > 1 or (had_session and not explicit))
    if is_copy or get_worker_info() is not None:
        raise UsageError(f"rank {launch.topology.rank}, at {call_site()}: {IN_FORKED_PROCESS}")
    if launch.obstacle:
        raise SetupError(f"rank {launch.topology.rank}, at {call_site()}: {launch.obstacle}")
    name, reason = registry.choose(name, launch)
    cls = registry.load(name)
    lock = threading.Lock() if cls.ranks_are_threads else _starting
    if not lock.acquire(False):
        raise UsageError(
            f"at {call_site()}: another thread, or the code beneath this signal handler, is starting compmodel"
        )
    _backends_started.add(cls)
    try:
        session = Session(name, reason, launch, cls(launch, patience, **options), timeout)
        try:
            session.world.join(patience)
            session.model.timeout = timeout
            if explicit:
                session.model.select_device()
            if not (explicit and session.model.start_process_group()):
                default_group.offer(session.world)
        except BaseException:
            session.close(None)
            raise
        _sessions.add(session)
        _publish(session)
        if session.model.ranks_are_threads or launch.origin is Origin.XLA_LAUNCH:
            _end_with_this_task()
        return session
    finally:
        lock.release()


def _end_with_this_task() -> None:
    """`atexit` for a rank that is a task in a thread pool, as XLA's replicas are. Its process outlives it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _RUN_TASK)
    if (frame := next(frames, None)) and (task := frame.f_locals["self"].future) not in _tasks:
        _tasks.add(task)
        task.add_done_callback(lambda _: end(describe_failure(task.exception())))


def _publish(session: Session) -> None:
    holder = current if session.model.ranks_are_threads else _Current
    holder.session, holder.world = session, None if session.is_provisional else session.world
    inheritance.bequeath(session.model.topology)


@atexit.register
def _end_at_exit() -> None:
    # `atexit` is not told the exit code, but an uncaught exception leaves this trace.
    failure = describe_failure(None if hasattr(sys, "ps1") else getattr(sys, "last_exc", None))
    has_failed_a_check = False
    try:
        if failure is None:
            _run_last_checks()
    except Error as error:
        has_failed_a_check = True
        traceback.print_exception(error, limit=0)
    for group in list(standalone.groups):
        group.end(failure)
    for session in list(_sessions):
        session.close(failure)
    for cls in _backends_started:
        cls.at_exit(failure is not None)
    if has_failed_a_check:  # An exception here would leave the exit code at 0.
        sys.stdout.flush()
        os._exit(1)


def _after_fork() -> None:
    global _inherited, _starting
    groups = [*standalone.groups, *(group for session in _sessions for group in session.all_groups())]
    for group in groups:
        group.disown()
    # A backend's destructor would join threads that were not forked, and close connections that the parent needs.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_sessions, *groups, default_group.disown()]))
    launch = next((session.launch for session in _sessions), None)
    with contextlib.suppress(Exception):
        launch = detection.detect()
    _inherited, _starting = (launch, bool(_sessions)), threading.Lock()
    _sessions.clear()
    _backends_started.clear()
    _Current.world = None
    vars(current).pop("world", None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
