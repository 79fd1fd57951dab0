"""The program's threads: where each one is, and whether it could still make a call. No variable is ever shown."""

import itertools
import sys
import threading
from collections.abc import Collection
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from compmodel.reporting import name_frame

_MOST_FRAMES = 16
# Threads that start in these modules run none of the program's code.
_HOUSEKEEPING = (
    *("multiprocessing.queues.", "multiprocessing.resource_sharer.", "logging.handlers.", "tqdm.", "rich.live."),
    *("torch.utils.data._utils.pin_memory.", "torch._inductor.", "torch.utils.tensorboard.", "tensorboard."),
    *("tensorboardX.", "wandb.", "sentry_sdk."),
)
_HIDDEN = ("compmodel.", "runpy.", "importlib.")


class ProgramThread(NamedTuple):
    """A thread that runs the program's code."""

    name: str
    is_main: bool
    is_blocked: bool
    """Whether it waits in compmodel, or for the rank's other threads."""
    stack: list[str]
    """From the outermost frame."""


def program_threads(waiting: Collection[int]) -> list[ProgramThread]:
    """Every such thread, the main one first. Those in `waiting` are in a call of compmodel's."""
    known = {thread.ident: thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
    found = []
    for ident, innermost in sys._current_frames().items():
        frames = [frame for frame, _ in walk_stack(innermost)][::-1]
        name, is_main = (
            known[ident].name if ident in known else "a native thread",
            ident == threading.main_thread().ident,
        )
        frames = list(itertools.dropwhile(lambda frame: _module(frame) == "threading.", frames)) or frames
        if is_main or not _is_idle_helper(name, frames):
            # On a GPU, autograd runs the hooks that average gradients on a thread of its own.
            is_in_backward = frames[-1].f_code.co_name == "_engine_run_backward" and bool(set(waiting) - set(known))
            is_blocked = ident in waiting or is_in_backward or any(map(_is_joining, frames[-4:]))
            found.append(ProgramThread(name, is_main, is_blocked, _shown(frames)))
    return sorted(found, key=lambda thread: not thread.is_main)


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
        return (_module(frame), frame.f_code.co_name) == ("compmodel.collectives.background.", "_attend")
    return frame.f_code.co_name == "_shutdown" or (frame.f_code.co_name == "join" and frame.f_locals["timeout"] is None)


def _shown(frames: list[FrameType]) -> list[str]:
    outside = itertools.takewhile(lambda frame: not _module(frame).startswith("compmodel.collectives."), frames)
    lines = [name_frame(frame) for frame in outside if not _module(frame).startswith(_HIDDEN)]
    return lines if len(lines) <= _MOST_FRAMES else [*lines[:3], "...", *lines[4 - _MOST_FRAMES :]]
