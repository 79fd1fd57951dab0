"""The program's threads: where each one is, and whether it could still make a call. No variable is ever shown."""

import itertools
import signal
import sys
import threading
from collections.abc import Collection
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from compmodel.reporting import name_frame, users_frame
from compmodel.transport.health.activity import FOREIGN, WaitReport
from compmodel.transport.health.deadlock import SOON_SECONDS
from compmodel.transport.interrupts import programs_handlers

_MOST_FRAMES = 16
# Threads that start in these modules run none of the program's code.
_HOUSEKEEPING = (
    *("multiprocessing.queues.", "multiprocessing.resource_sharer.", "tqdm.", "rich.live."),
    *("torch.utils.data._utils.pin_memory.", "torch._inductor.", "torch.utils.tensorboard.", "tensorboard."),
    *("tensorboardX.", "wandb.", "sentry_sdk."),
)
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")
_MOST_FUTURES = 64
_HIDDEN = ("compmodel.", "runpy.", "importlib.")


class ProgramThread(NamedTuple):
    """A thread that runs the program's code."""

    name: str
    is_main: bool
    is_blocked: bool
    """Whether it waits in compmodel, or for the rank's other threads."""
    stack: list[str]
    """From the outermost frame."""


def program_threads(
    waiting: Collection[int], main: int | None, other_ranks: Collection[int | None]
) -> list[ProgramThread]:
    """Every such thread of the rank, its `main` one first. Those in `waiting` are in a call of compmodel's."""
    known = {thread.ident: thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
    found = []
    for ident, innermost in sys._current_frames().items():
        frames = [frame for frame, _ in walk_stack(innermost)][::-1]
        name, is_main = known[ident].name if ident in known else "a native thread", ident == main
        frames = list(itertools.dropwhile(lambda frame: _module(frame) == "threading.", frames)) or frames
        if is_main or not (ident in other_ranks or _is_idle_helper(name, frames)):
            # On a GPU, autograd runs the hooks that average gradients on a thread of its own.
            is_in_backward = frames[-1].f_code.co_name == "_engine_run_backward" and bool(set(waiting) - {*known, None})
            is_blocked = ident in waiting or is_in_backward or any(map(_is_joining, frames[-5:]))
            found.append(ProgramThread(name, is_main, is_blocked, _shown(frames)))
    return sorted(found, key=lambda thread: not thread.is_main)


def has_signal_handlers() -> bool:
    """Whether a signal could make the program call something. Python's, torch's and compmodel's own handlers do not."""
    handlers = programs_handlers(signal.valid_signals()).values()
    return any(
        not f"{getattr(each, '__module__', '')}.".startswith(("_signal.", "compmodel.", "torch.")) for each in handlers
    )


def awaited_futures(thread: int | None) -> list[Any]:
    """The futures for which a thread waits in `concurrent.futures`, unless it is only polling them."""
    innermost = sys._current_frames().get(thread or 0)
    for frame, _ in itertools.islice(walk_stack(innermost), 4) if innermost else ():
        if _module(frame) == "concurrent.futures._base.":
            variables = dict(frame.f_locals)
            futures = variables["fs"] if isinstance(variables.get("fs"), set) else [variables.get("self")]
            is_long = variables.get("timeout", 0) is None or variables.get("timeout", 0) > SOON_SECONDS
            return list(futures) if is_long and len(futures) <= _MOST_FUTURES else []
    return []


def torch_collective(thread: int | None) -> list[WaitReport]:
    """The collective of gloo's or NCCL's own in which a thread waits, if it does."""
    frame = sys._current_frames().get(thread or 0)
    if not (
        frame
        and _module(frame) == "torch.distributed.distributed_c10d."
        and frame.f_code.co_name.startswith(_COLLECTIVES)
    ):
        return []
    name, ranks = f"torch.distributed.{frame.f_code.co_name}", dist.get_process_group_ranks(frame.f_locals.get("group"))
    return [WaitReport(name, f"{name}()", name_frame(users_frame(frame)), "", FOREIGN, ranks, None, id(frame))]


def _module(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")  # It has the real name of a module that runs as `__main__`.
    return f"{spec.name if spec else frame.f_globals.get('__name__')}."


def _is_idle_helper(name: str, frames: list[FrameType]) -> bool:
    if name.startswith("compmodel-"):
        return not any(frame.f_code.co_name == "_invoke_callbacks" for frame in frames)
    is_idle_worker = (_module(frames[-1]), frames[-1].f_code.co_name) == ("concurrent.futures.thread.", "_worker")
    return is_idle_worker or _module(frames[0]).startswith(_HOUSEKEEPING)


def _is_joining(frame: FrameType) -> bool:
    if _module(frame) != "threading.":
        return (_module(frame), frame.f_code.co_name) == ("compmodel.collectives.futures.", "_attend")
    return frame.f_code.co_name == "_shutdown" or (frame.f_code.co_name == "join" and frame.f_locals["timeout"] is None)


def _shown(frames: list[FrameType]) -> list[str]:
    outside = itertools.takewhile(lambda frame: not _module(frame).startswith("compmodel.collectives."), frames)
    lines = [name_frame(frame) for frame in outside if not _module(frame).startswith(_HIDDEN)]
    return lines if len(lines) <= _MOST_FRAMES else [*lines[:3], "...", *lines[4 - _MOST_FRAMES :]]
