"""A rank's reporter: it tells other ranks and `compmodel status` where this one is, and asks them in turn.

It runs on the watchdog's thread, so it answers whatever the program is doing, unless that holds the interpreter lock.
When a wait grows long it surveys the job for a deadlock. Being asked puts its own survey off, so few ranks make one.
"""

import contextlib
import functools
import itertools
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from compmodel.errors import DeadlockError
from compmodel.transport import features
from compmodel.transport.health import deadlock, page, watchdog
from compmodel.transport.health.activity import Activity
from compmodel.transport.health.deadlock import Reports
from compmodel.transport.health.membership import Membership, State
from compmodel.transport.health.reports import RankReport, describe
from compmodel.transport.health.stacks import awaited_futures, has_signal_handlers, program_threads, torch_collective
from compmodel.transport.procfs import Handle
from compmodel.waiting import Deadline, pool, wait

ANSWER_SECONDS, _POLL_SECONDS = 1.0, 0.01
_MOST_ASKED = 8
# Between the two surveys: time for a thread that has been released to run, and for packets to arrive.
_SETTLING_SECONDS = 0.25
# A wait is surveyed when it is this old, and ever more rarely after that. Higher ranks give the lower ones time.
_SURVEY_SECONDS, _SECONDS_FOR_A_DOUBLING, _SECONDS_FOR_A_RANK, _LONGEST_PAUSE = 1.0, 0.15, 0.002, 20.0
_NO_ANSWER = "does not answer: it is stopped, holds the interpreter lock, or cannot be reached"
_REMEDY = "Make the calls in one order on all ranks, or start each send with async_op=True."
_CAVEAT = (
    "That is a deadlock, unless another thread, a callback, a signal handler or a timeout ends one of these waits."
)


class Source(Protocol):
    """A part of this rank that has something to add to its report."""

    def add_to(self, report: RankReport) -> None:
        """From any thread."""


class Reporter:
    """It lasts while the rank has a group."""

    def __init__(self, rank: int) -> None:
        self.rank, self.activity = rank, Activity()
        self.sources: set[Source] = set()
        self.page: page.Page | None = None
        self.thread = threading.main_thread().ident
        """The one that runs the rank's program. Ranks may be threads."""
        self._users, self._jobs = 0, list[Membership]()
        self._reading, self._questions = threading.RLock(), itertools.count()
        self._answers: dict[int, dict[int, RankReport]] = {}
        self._active_at = self._surveyed_at = time.monotonic()
        self._is_surveying, self._warned_of = False, list[float]()

    @classmethod
    def of(cls, rank: int) -> "Reporter":
        """The reporter of a global rank in this process. Each call needs a `release`."""
        with _lock:
            reporter = _reporters[rank] = _reporters.get(rank) or cls(rank)
            reporter._users += 1
        return reporter

    def release(self) -> None:
        """The last release ends it."""
        with _lock:
            self._users -= 1
            if self._users:
                return
            del _reporters[self.rank]
        with self._reading:
            if self.page:
                self.page.close()
            self.page, self.activity.last_call = None, Activity().last_call

    def open_page(self) -> Handle | None:
        """The handle of this rank's page, on a system that can have one."""
        with features.noting_failure("compmodel status"):
            self.page = self.page or page.Page()
            self.activity.last_call = self.page.last_call
        return self.page.handle if self.page else None

    def enter(self, job: Membership) -> None:
        """Report within `job`. A rank may be in several, as with torch's groups, and the largest counts."""
        if not self._jobs:
            watchdog.watch(self._tick)
        self._set_jobs([*self._jobs, job])

    def leave(self, job: Membership) -> None:
        """The reverse of `enter`."""
        self._set_jobs([other for other in self._jobs if other is not job])
        if not self._jobs:
            watchdog.unwatch(self._tick)

    def ask(self, job: Membership, ranks: Collection[int], stacks: bool = False, also: Collection[int] = ()) -> Reports:
        """The reports of those `ranks` that answer in time, and of those of `also` that have answered by then."""
        answers = self._answers[number := next(self._questions)] = {}
        deadline = Deadline(ANSWER_SECONDS + _SECONDS_FOR_A_RANK * len(ranks))

        def is_done() -> bool:
            return (
                all(r in answers or job.positions[r] in job.lost for r in ranks)
                or not job.channel
                or deadline.has_passed()
            )

        try:
            job.post([job.positions[rank] for rank in (*ranks, *also)], {"question": number, "stacks": stacks})
            wait(is_done, pause=_POLL_SECONDS)
        finally:
            del self._answers[number]
        return answers.copy()

    def whereabouts(self, job: Membership, ranks: Sequence[int], last_shared_call: str = "") -> str:
        """Lines to add to a message, on where some late ranks are."""
        if not (job.hosts and (asked := ranks[:_MOST_ASKED])):
            return ""
        # A rank on the same host can read the page of one that cannot answer.
        remote_hosts = {job.hosts[job.positions[rank]] for rank in asked if rank not in job.pages}
        neighbours = {
            h: rank for rank, h in zip(job.ranks, job.hosts, strict=True) if h in remote_hosts and rank not in ranks
        }
        reports = self._locate(job, asked, neighbours.values())
        for report in reports:
            report.last_call = report.last_call or (last_shared_call if report.silence == _NO_ANSWER else "")
        return f"\n{describe(reports)}"

    def on_letter(self, job: Membership, sender: int, letter: dict[str, Any]) -> None:
        """Act on a letter that is not the membership's own."""
        match letter:
            case {"question": number, "stacks": stacks}:
                self._surveyed_at = self._surveyed_at if stacks else time.monotonic()
                job.post([sender], {"answer": number, "report": vars(self._report(job, stacks))})
            case {"answer": number, "report": report}:
                self._answers.get(number, {})[report["rank"]] = RankReport(**report)
            case {"deadlock": text, "ranks": ranks, "waits": waits, "is_certain": is_certain}:
                self._on_deadlock(text, ranks, waits, is_certain)

    @property
    def _job(self) -> Membership | None:
        """The others may have left an earlier job, of which this rank still holds a group."""
        return max(reversed(self._jobs), key=lambda job: len(job.ranks) - len(job.lost), default=None)

    def _set_jobs(self, jobs: list[Membership]) -> None:
        self._jobs = jobs
        if self.page and (job := self._job):
            program = os.path.basename(sys.argv[0] if sys.argv else "")[:100]  # Its arguments may hold secrets.
            self.page.identify(job=job.name, rank=self.rank, size=len(job.ranks), program=program)

    def _tick(self) -> None:
        now, last_call, waits = time.monotonic(), self.activity.last_call, self._waits()
        if waits or last_call[0]:
            self._active_at, last_call[0] = now, 0
        self._read_page()
        if waits and (job := self._job) and not self._is_surveying:
            since = max(waiting.seen_at for waiting in waits)
            patience = _SURVEY_SECONDS + _SECONDS_FOR_A_DOUBLING * math.log2(1 + self.rank)
            pause = min(max(self._surveyed_at - since, 0), _LONGEST_PAUSE) + _SECONDS_FOR_A_RANK * len(job.ranks)
            if now > max(since, self._surveyed_at) + pause + patience:
                self._is_surveying = True
                pool.start(lambda: self._survey(job))

    def _waits(self) -> dict[Any, Any]:
        """The calls in progress, each with its thread. An async one counts while the program waits for its future."""
        waits: dict[Any, Any] = self.activity.waiting.copy()
        if self.activity.futures and self.thread not in waits.values():
            pending = self.activity.futures.copy()
            waits |= {call: None for future in awaited_futures(self.thread) if (call := pending.get(future))}
        for waiting in waits:
            waiting.seen_at = waiting.seen_at or time.monotonic()
        return waits

    def _read_page(self) -> None:
        with self._reading:
            if self.page:
                self.page.beat()
                for letter in page.unpack(self.page.collect()):
                    if "status" in letter and (job := self._job):
                        pool.start(functools.partial(self._tell_status, job, letter["status"], self.page.handle))

    def _locate(self, job: Membership, ranks: Collection[int], neighbours: Collection[int] = ()) -> list[RankReport]:
        """A report with stacks for each rank, or else what is known of it."""
        answers = self.ask(job, ranks, True, neighbours)
        silent = [*self._silent_neighbours(job), *(other for report in answers.values() for other in report.neighbours)]
        known = {other["rank"]: RankReport(**other) for other in silent}
        for peer, how in job.lost.copy().items():
            silence = "is on a host that has gone silent" if how.state == State.SILENT else "has ended"
            known[job.ranks[peer]] = RankReport(job.ranks[peer], job.hosts[peer], silence=silence)
        known |= answers
        return [known.get(r) or RankReport(r, job.hosts[job.positions[r]], silence=_NO_ANSWER) for r in ranks]

    def _silent_neighbours(self, job: Membership) -> list[dict[str, Any]]:
        return [
            vars(RankReport(rank, socket.gethostname(), handle.pid, found["silence"], found.get("last_call", "")))
            for rank, handle in job.pages.items()
            if "silence" in (found := page.peek(handle))
        ]

    def _report(self, job: Membership, stacks: bool) -> RankReport:
        now, waits = time.monotonic(), self._waits()
        report = RankReport(
            self.rank, socket.gethostname(), os.getpid(), None, page.label_text(self.activity.last_call)
        )
        report.idle_seconds = 0.0 if self.activity.last_call[0] else now - self._active_at
        for waiting in waits:
            told = waiting.report()
            is_everyone = {*told.ranks, self.rank} == job.positions.keys()
            told = told._replace(seen_at=waiting.seen_at, seconds=now - waiting.seen_at)
            # The text holds the call's arguments, which are the values of variables.
            report.waits.append(
                told._replace(ranks=None if is_everyone else told.ranks, text="" if stacks else told.text)
            )
        others = {reporter.thread for reporter in _reporters.copy().values()} | {threading.main_thread().ident}
        threads = program_threads(set(waits.values()), self.thread, others - {self.thread})
        if stacks:
            report.stacks = [(thread.name, thread.stack) for thread in threads]
            report.neighbours = self._silent_neighbours(job)
            return report
        report.is_blocked = any(thread.is_main and thread.is_blocked for thread in threads)
        # The callbacks of a call that is among the waits, as each of torch's is, run only if that wait can end.
        pending = self.activity.futures.copy().items()
        has_callbacks = any(future.has_callbacks and call and call not in waits for future, call in pending)
        report.is_in_doubt = not all(thread.is_blocked for thread in threads) or has_callbacks or has_signal_handlers()
        if not report.is_blocked:  # These waits are torch's or Python's, so they are reported and never ended.
            report.waits += (foreign := torch_collective(self.thread))
            report.is_blocked = (
                bool(foreign)
                or None in waits.values()
                or any(map(self.activity.futures.__contains__, awaited_futures(self.thread)))
            )
        for source in self.sources.copy():
            source.add_to(report)
        for told in report.waits:  # One that waits behind async calls has not been counted yet.
            if told.number > 0:
                report.issued[told.channel] = max(told.number, report.issued.get(told.channel, 0))
        return report

    def _tell_status(self, job: Membership, token: str, own_page: Handle) -> None:
        with contextlib.suppress(OSError):  # This rank has finalized meanwhile.
            page.post(own_page, page.pack({"reply": token, "reports": list(map(vars, self._locate(job, job.ranks)))}))

    def _survey(self, job: Membership) -> None:
        try:
            earlier = self.ask(job, job.ranks)
            if not (suspects := deadlock.find_stuck(earlier, job.ranks, despite_doubt=True)):
                return
            time.sleep(_SETTLING_SECONDS)
            later = {
                r: report for r, report in self.ask(job, suspects).items() if deadlock.is_unchanged(earlier[r], report)
            }
            certain = deadlock.find_stuck(later, job.ranks, despite_doubt=False)
            if stuck := certain or deadlock.find_stuck(later, job.ranks, despite_doubt=True):
                letter = {"deadlock": deadlock.explain(later, job.ranks, stuck), "ranks": sorted(stuck)}
                for rank, waits in deadlock.choose_victims(later, stuck).items():
                    job.post([job.positions[rank]], {**letter, "waits": waits, "is_certain": bool(certain)})
        finally:
            self._surveyed_at, self._is_surveying = time.monotonic(), False

    def _on_deadlock(self, text: str, ranks: list[int], victims: list[float], is_certain: bool) -> None:
        if is_certain:
            for waiting in self._waits():
                if waiting.seen_at in victims:
                    waiting.deadlock(DeadlockError(f"{text}\n{_REMEDY}", ranks=ranks))
        elif victims != self._warned_of:
            self._warned_of = victims
            logging.getLogger("compmodel").warning("compmodel: %s\n%s", text, _CAVEAT)


_lock = threading.RLock()
_reporters: dict[int, Reporter] = {}


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _reporters.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
