"""`State`: when to keep a copy, when to save it, and what to do when the run ends."""

import logging
import math
import numbers
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, overload

import xxhash

from compmodel.api import GroupLike, all_reduce, assert_same, group_of
from compmodel.checkpoints import reading
from compmodel.checkpoints.capture import Members, load_generators
from compmodel.checkpoints.copies import Copy, Keeper
from compmodel.checkpoints.errors import CheckpointError, together
from compmodel.checkpoints.locks import Claim
from compmodel.checkpoints.manifest import own_part
from compmodel.checkpoints.search import search
from compmodel.checkpoints.steps import Steps
from compmodel.checkpoints.termination import Termination
from compmodel.checkpoints.writer import Destination, Writer
from compmodel.errors import UsageError
from compmodel.reporting import name_type
from compmodel.torch_private import never_compiled
from compmodel.training import randomness
from compmodel.wire.garbage import without_gc

# The run goes on for this many times as long as a copy took, before it makes the next.
_WORK_PER_COPY = 60
# A rank that waits for the disk meets the others this often, and so hears of one that has failed or died.
_MEETING_SECONDS = 0.2
_log = logging.getLogger("compmodel")


class _News(NamedTuple):
    """What holds on any rank at a commit."""

    force: bool
    is_midway: bool
    is_ending: bool
    is_writing: bool
    has_failed: bool
    is_copy_due: bool
    is_save_due: bool


class State:
    """All that a run needs to go on. Making it is a collective, which resumes from the newest checkpoint in `folder`.

    A member is anything with `state_dict` and `load_state_dict`, a generator of random numbers, or a value. Members
    are the same on all ranks, or sharded. `own` holds what differs by rank, and always includes the global generators.
    `commit` saves in the background every `save_every` seconds, and the newest `keep` checkpoints stay.
    """

    __module__ = "compmodel"

    def __init__(
        self,
        members: Mapping[str, Any],
        folder: str | os.PathLike[str] | None = None,
        *,
        own: Mapping[str, Any] | None = None,
        save_every: float | timedelta | None = 600.0,
        keep: int | None = 3,
        group: GroupLike = None,
    ) -> None:
        self.resumed: Path | None = None
        """The checkpoint that it went on from."""
        self.folder: Path | None = None
        """As an absolute path."""
        self._group, self._pid = group_of(group), os.getpid()
        self._writer: Writer | None = None
        self._destination: Destination | None = None
        self._termination: Termination | None = None
        self._keeper: Keeper | None = None
        self._copy: Copy | None = None
        self._is_saved = True
        """Whether saving the latest copy would gain nothing."""
        self._number, self._next_copy, self._next_save = 1, 0.0, math.inf

        def check() -> None:
            self.folder, self._save_every = _check_folder(folder), _check_interval(save_every)
            _check_arguments(members, own or {}, keep)
            self._me = self._group.ranks.index(self._group.global_rank)
            self._members = Members(members, folder is not None, self._group.ranks)
            self._own = Members(own or {}, folder is not None, None, f"rank{self._me}.own.")

        together(self._group, "State", check)
        outline = {"members": sorted(members), "own": sorted(own or {}), "has a folder": folder is not None}
        assert_same(outline, group=self._group, tag="State")
        claim = self.folder and Claim(self.folder, self._group, "State")
        try:
            self._keeper = Keeper(self._group, self._members, self._own, not claim or len(claim.sites) == 1)
            if claim:
                self._resume(claim, self._keeper, keep)
            if self._copy is None:
                self._keep("State")
                self._is_saved = True
        except BaseException:
            if claim:
                claim.release()
            raise
        self._steps = Steps([*members.values(), *(own or {}).values()])
        if claim:
            self._termination, self._next_save = Termination(), time.monotonic() + self._save_every

    def __repr__(self) -> str:
        return f"<compmodel State of {', '.join([*self._members.objects, *self._own.objects])}>"

    def __contains__(self, name: str) -> bool:
        return name in self._members.objects or name in self._own.objects

    def __getitem__(self, name: str) -> Any:
        return self._holder(name).objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._holder(name).set(name, value)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(error)

    @never_compiled
    def commit(self, force: bool = False) -> bool:
        """Mark a point from which the run could go on. It is a collective, and cheap enough for every step.

        It keeps a copy as often as costs under 2% of the run's time, or if `force` is true, and returns whether it did.
        """
        keeper, writer, now, tag = self._check_open(), self._writer, time.monotonic(), "State.commit"
        is_midway, has_written = self._steps.is_midway(), writer is not None and writer.wait(0)
        is_ending = self._termination is not None and self._termination.is_requested
        is_copy_due, is_save_due = now >= self._next_copy, now >= self._next_save
        has_news = bool(force or is_ending or has_written or is_copy_due or is_save_due)
        if not all_reduce(has_news, "any", group=self._group, tag=tag):
            return False
        has_failed = writer is not None and writer.error is not None
        own = _News(bool(force), is_midway, is_ending, not has_written, has_failed, is_copy_due, is_save_due)
        news = _News(*all_reduce(tuple(own), "any", group=self._group, tag=tag))
        if news.is_midway and not news.force:
            return False
        if news.is_ending and self._termination:
            self._termination.request()
            self._save(tag)
            self._termination.proceed()
            return True
        has_no_room = writer is not None and keeper.free_slot([self._copy, writer.copy]) is None
        if writer and (news.has_failed or not news.is_writing or (news.force and has_no_room)):
            self._await_writer(tag)
        elif has_no_room:
            return False
        saves = news.is_save_due and self._writer is None
        if keeps := news.force or news.is_copy_due or saves:
            self._keep(tag)
        if saves:
            self._start_writer()
        return keeps

    @never_compiled
    def restore(self) -> None:
        """Return to the latest kept copy, as often as needed. Every rank calls it, but it does not communicate."""
        self._check_open()
        assert self._copy is not None
        self._load(self._copy)

    @overload
    def save(self, async_op: Literal[False] = False) -> Path: ...
    @overload
    def save(self, async_op: Literal[True]) -> Future[Path]: ...
    @never_compiled
    def save(self, async_op: bool = False) -> Path | Future[Path]:
        """Keep a copy, and write it as a checkpoint. Returns its path once it would survive a power cut.

        With `async_op`, it returns a future of that as soon as the copy is made. It is a collective.
        """
        self._check_open()
        if self._destination is None:
            raise ValueError("this State has no folder to save in. Pass one as its second argument.")
        return self._save("State.save(async_op=True)" if async_op else "State.save", async_op)

    def close(self) -> None:
        """Save, and let go of the folder and the copies, as the end of a `with` block does. It is a collective."""
        self._end(None)

    def _holder(self, name: str) -> Members:
        if name not in self:
            raise KeyError(f"{self!r} has no member {name!r}. Give every member a first value when you make the State.")
        return self._members if name in self._members.objects else self._own

    def _check_open(self) -> Keeper:
        if self._keeper is None:
            raise UsageError("this State has been closed, as at the end of its `with` block. Make a new one.")
        return self._keeper

    def _resume(self, claim: Claim, keeper: Keeper, keep: int | None) -> None:
        self._number, damaged, path, copy = search(self._group, claim, keeper)
        self._destination = Destination(claim, keep, damaged, self._group.timeout)
        if copy is None:
            return
        start = time.monotonic()
        try:
            together(self._group, "State", lambda: self._load(copy))
        except CheckpointError as error:
            remedy = "To start afresh, choose another folder. cm.load_checkpoint reads a checkpoint as it is."
            raise CheckpointError(f"cannot go on from {path}: {str(error).rstrip('.')}. {remedy}") from error.__cause__
        # The checkpoint's files serve as the first kept copy.
        self.resumed, self._copy = path, copy
        self._note_cost(start)
        if copy.ranks != self._group.size:
            self._keep("State")
            self._is_saved = True
        if self._me == 0 and copy.ranks != self._group.size:
            _log.warning(
                "compmodel: going on from %s, with %d ranks in place of %d. Each gets new streams of random numbers%s.",
                *(path, self._group.size, copy.ranks, ", and own= keeps the values given" * bool(self._own.objects)),
            )
        elif self._me == 0:
            _log.info("compmodel: going on from %s", path)

    def _load(self, copy: Copy) -> None:
        parts = reading.open_parts(copy.images[name] for name in copy.mine)
        members = reading.field_of(parts[0], "members")
        if copy.ranks != self._group.size:
            self._members.load(members, parts, copy.named)
            # They follow from the saved state, so that a run does not draw again what it drew at its start.
            randomness.seed_rank(self._me, xxhash.xxh3_128_hexdigest(copy.images[own_part(0)]))
            return
        self._members.load(members, parts, copy.named, reading.field_of(parts[-1], "buffers"))
        self._own.load(reading.field_of(parts[-1], "own"), parts[-1:], copy.named)
        load_generators(reading.field_of(parts[-1], "generators"), parts[-1])

    def _keep(self, tag: str) -> None:
        keeper, start = self._check_open(), time.monotonic()
        slot = keeper.free_slot([self._copy, self._writer.copy if self._writer else None])
        assert slot is not None
        self._copy, self._is_saved = without_gc(keeper.keep, slot, tag), False
        self._note_cost(start)

    def _note_cost(self, start: float) -> None:
        now = time.monotonic()
        self._next_copy = now + (now - start) * _WORK_PER_COPY

    def _save(self, tag: str, is_async: bool = False) -> Path | Future[Path]:
        # The ranks meet first, so that the wait for a late one does not count as the cost of a copy.
        self._await_writer(tag)
        self._keep(tag)
        future = self._start_writer()
        if is_async:
            return future
        self._await_writer(tag)
        return future.result()

    def _start_writer(self, is_rescue: bool = False) -> Future[Path]:
        assert self._copy is not None and self._destination is not None
        self._writer = Writer(self._copy, self._number, self._destination, is_rescue)
        self._number, self._next_save = self._number + 1, time.monotonic() + self._save_every
        return self._writer.future

    def _await_writer(self, tag: str) -> None:
        """A collective, after which no save is running. If one has failed on any rank, it raises on all."""
        writer, is_writing, has_failed = self._writer, True, False
        while is_writing and not has_failed:
            is_writing = writer is not None and not writer.wait(_MEETING_SECONDS)
            error = writer and writer.error
            is_writing, has_failed = all_reduce((is_writing, error is not None), "any", group=self._group, tag=tag)
        if writer is None:
            return
        if has_failed:
            writer.go_alone()
            writer.wait()

            def report() -> None:
                self._writer = None
                if error:
                    raise error

            try:
                together(self._group, tag, report)
            finally:
                writer.discard()
        self._writer, self._is_saved = None, writer.copy is self._copy

    def _end(self, error: BaseException | None) -> None:
        if self._keeper is None or os.getpid() != self._pid:
            return
        try:
            if self._destination and error is None:
                self._save("State.close")
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                if self._destination and error is not None:
                    self._rescue(error)
            finally:
                self._keeper = self._copy = self._writer = None
                self._steps.close()
                if self._destination:
                    self._destination.claim.release()
                if self._termination:
                    self._termination.close(error)

    def _rescue(self, error: BaseException) -> None:
        """Save the latest kept copy without a collective, since the other ranks may be anywhere, or dead."""
        if writer := self._writer:
            writer.go_alone()
            writer.wait()
        if writer is None or writer.error or writer.copy is not self._copy:
            if self._is_saved:
                return
            self._start_writer(is_rescue=True)
        assert self._writer is not None
        if failure := self._writer.future.exception():
            _log.warning("compmodel: rank %d could not save the latest kept copy: %s", self._group.global_rank, failure)
        else:
            error.add_note(f"compmodel has saved the latest kept copy as {self._writer.future.result()}")


def _check_arguments(members: Any, own: Any, keep: Any) -> None:
    for argument, given in {"members": members, "own": own}.items():
        if not isinstance(given, Mapping):
            raise TypeError(f"{argument} must be a dict of names and objects, not a {name_type(type(given))}")
        if odd := [name for name in given if type(name) is not str]:
            raise TypeError(f"a member's name must be a string, not {odd[0]!r}")
    if both := members.keys() & own.keys():
        raise ValueError(f"{min(both)!r} is both among the members and in own=")
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or keep < 1):
        raise ValueError(f"keep={keep!r} is not a positive integer. None keeps all checkpoints.")


def _check_folder(folder: Any) -> Path | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not a {name_type(type(folder))}")
    if not (text := os.fspath(folder)).strip() or "://" in text:
        raise ValueError(f"folder={text!r} is not the path of a folder. Remote storage must be mounted.")
    return Path(text).expanduser().absolute()


def _check_interval(interval: Any) -> float:
    seconds = (
        math.inf if interval is None else interval.total_seconds() if isinstance(interval, timedelta) else interval
    )
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ValueError(f"save_every={interval!r} is not a number of seconds. None saves only when asked.")
    return float(seconds)
