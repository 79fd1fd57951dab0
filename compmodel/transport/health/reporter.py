"""A rank's reporter: it tells other ranks and `compmodel status` where this one is, and asks them in turn.

It runs on the watchdog's thread, so it answers whatever the program is doing, unless that holds the interpreter lock.
When a wait grows long it surveys the job for a deadlock. Being asked puts its own survey off, so few ranks make one.
"""

import contextlib
import itertools
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from compmodel.errors import DeadlockError
from compmodel.transport import features
from compmodel.transport.health import deadlock, page, watchdog
from compmodel.transport.health.activity import Activity
from compmodel.transport.health.courier import Courier
from compmodel.transport.health.reports import RankReport, describe
from compmodel.transport.health.stacks import program_threads
from compmodel.transport.procfs import Handle
from compmodel.waiting import Deadline, HelperThreads, wait

_ANSWER_SECONDS, _POLL_SECONDS = 1.0, 0.03
_MOST_ASKED = 8
# A wait is surveyed when it is this old, and ever more rarely after that. Higher ranks give the lower ones time.
_SURVEY_SECONDS, _SECONDS_FOR_A_DOUBLING, _SECONDS_FOR_A_RANK, _LONGEST_PAUSE = 1.0, 0.15, 0.002, 20.0
_NO_ANSWER = "does not answer: it is stopped, holds the interpreter lock, or cannot be reached"
_REMEDY = "Make the calls in one order on all ranks, or start each send with async_op=True."
_CAVEAT = "That is a deadlock, unless another thread or a future's callback makes the missing call."


class Source(Protocol):
    """A part of this rank that has something to add to its report."""

    def add_to(self, report: RankReport) -> None:
        """From any thread."""


@dataclass
class Job:
    """How the ranks of a job are reached."""

    token: str
    hosts: Sequence[str]
    pages: dict[int, Handle]
    """Of the ranks whose pages this one can open."""
    is_whole: bool
    """Whether the members' positions are their global ranks, so that they may be all of the job."""
    courier: Courier | None = None


class Reporter:
    """It lasts while the rank has a group."""

    def __init__(self, rank: int) -> None:
        self.rank, self.activity = rank, Activity()
        self.sources: set[Source] = set()
        self.page: page.Page | None = None
        self._users, self._jobs, self._helpers = 0, list[Job](), HelperThreads()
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
        self._helpers.close(_ANSWER_SECONDS)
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

    def enter(self, job: Job) -> None:
        """Report within `job`. A rank may be in several, as with torch's groups, and the largest counts."""
        if not job.is_whole:
            return
        if not self._jobs:
            watchdog.watch(self._tick)
        # A rank that has left all its groups gets a new page. A job that has its old one can no longer reach it.
        live = [old for old in self._jobs if all(job.pages.get(rank, h) == h for rank, h in old.pages.items())]
        self._set_jobs([*live, job])

    def leave(self, job: Job) -> None:
        """The reverse of `enter`."""
        self._set_jobs([other for other in self._jobs if other is not job])
        if job.courier:
            job.courier.close()
        if not self._jobs:
            watchdog.unwatch(self._tick)

    def whereabouts(self, ranks: Sequence[int], last_shared_call: str = "") -> str:
        """Lines to add to a message, on where some late ranks are."""
        job, asked = self._job, ranks[:_MOST_ASKED]
        if job is None or max(asked, default=math.inf) >= len(job.hosts):
            return ""
        # A rank on the same host can read the page of one that cannot answer.
        remote_hosts = {job.hosts[rank] for rank in asked if rank not in job.pages}
        neighbours = {host: rank for rank, host in enumerate(job.hosts) if host in remote_hosts and rank not in ranks}
        reports = self._locate(job, asked, neighbours.values())
        for report in reports:
            report.last_call = report.last_call or (last_shared_call if report.silence == _NO_ANSWER else "")
        return f"\n{describe(reports)}"

    def deliver(self, data: bytes) -> None:
        """Act on the letters that have arrived."""
        for letter in page.unpack(data):
            if (job := self._job) is None:
                return
            match letter:
                case {"question": number, "from": asker, "stacks": stacks}:
                    self._surveyed_at = self._surveyed_at if stacks else time.monotonic()
                    self._post(job, {"answer": number, "report": vars(self._report(job, stacks))}, asker)
                case {"answer": number, "report": report}:
                    self._answers.get(number, {})[report["rank"]] = RankReport(**report)
                case {"deadlock": text, "ranks": ranks, "waits": waits, "is_certain": is_certain}:
                    self._on_deadlock(text, ranks, waits, is_certain)
                case {"status": token}:
                    self._helpers.start(lambda job=job, token=token: self._tell_status(job, token))  # type: ignore[misc]

    @property
    def _job(self) -> Job | None:
        return max(self._jobs, key=lambda job: len(job.hosts), default=None)

    def _set_jobs(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        if self.page and (job := self._job):
            program = os.path.basename(sys.argv[0] if sys.argv else "")[:100]  # Its arguments may hold secrets.
            self.page.identify(job=job.token, rank=self.rank, size=len(job.hosts), program=program)

    def _tick(self, ctrl_c: bool) -> None:
        now, last_call, waits = time.monotonic(), self.activity.last_call, self._waits()
        if waits or last_call[0]:
            self._active_at, last_call[0] = now, 0
        self._read_page()
        if waits and (job := self._job) and not self._is_surveying:
            since = max(waiting.seen_at for waiting in waits)
            patience = _SURVEY_SECONDS + _SECONDS_FOR_A_DOUBLING * math.log2(1 + self.rank)
            pause = min(max(self._surveyed_at - since, 0), _LONGEST_PAUSE) + _SECONDS_FOR_A_RANK * len(job.hosts)
            if now > max(since, self._surveyed_at) + pause + patience:
                self._is_surveying = True
                self._helpers.start(lambda: self._survey(job))

    def _waits(self) -> dict[Any, int]:
        waits = self.activity.waiting.copy()
        for waiting in waits:
            waiting.seen_at = waiting.seen_at or time.monotonic()
        return waits

    def _read_page(self) -> None:
        with self._reading:
            if self.page:
                self.page.beat()
                self.deliver(self.page.collect())

    def _post(self, job: Job, letter: dict[str, Any], rank: int) -> None:
        if rank in job.pages:
            with contextlib.suppress(OSError):
                page.post(job.pages[rank], page.pack(letter))
        elif job.courier:
            job.courier.post(page.pack(letter), rank, "question" in letter)

    def _ask(self, job: Job, ranks: Collection[int], stacks: bool, also: Collection[int] = ()) -> dict[int, RankReport]:
        """The reports of those `ranks` that answer in time, and of those of `also` that have answered by then."""
        answers = self._answers[number := next(self._questions)] = {}
        is_remote = job.courier and not all(rank in job.pages for rank in ranks)
        deadline = Deadline(_ANSWER_SECONDS + (2 * job.courier.interval if job.courier and is_remote else 0))

        def is_done() -> bool:
            time.sleep(_POLL_SECONDS)
            # This may be the watchdog's thread, which also answers for the other ranks of this process, if it has any.
            for reporter in _reporters.copy().values():
                reporter._read_page()
            return all(rank in answers for rank in ranks) or deadline.has_passed() or job is not self._job

        try:
            for rank in (*ranks, *also):
                self._post(job, {"question": number, "from": self.rank, "stacks": stacks}, rank)
            wait(is_done, pause=0)
        finally:
            del self._answers[number]
        return answers.copy()

    def _locate(self, job: Job, ranks: Collection[int], neighbours: Collection[int] = ()) -> list[RankReport]:
        """A report with stacks for each rank, or else what is known of it."""
        answers = self._ask(job, ranks, True, neighbours)
        silent = [*self._silent_neighbours(job), *(other for report in answers.values() for other in report.neighbours)]
        known = {**{other["rank"]: RankReport(**other) for other in silent}, **answers}
        return [known.get(rank) or RankReport(rank, job.hosts[rank], silence=_NO_ANSWER) for rank in ranks]

    def _silent_neighbours(self, job: Job) -> list[dict[str, Any]]:
        return [
            vars(RankReport(rank, job.hosts[rank], handle.pid, found["silence"], found.get("last_call", "")))
            for rank, handle in job.pages.items()
            if "silence" in (found := page.peek(handle))
        ]

    def _report(self, job: Job, stacks: bool) -> RankReport:
        now, waits = time.monotonic(), self._waits()
        report = RankReport(
            self.rank, socket.gethostname(), os.getpid(), None, page.label_text(self.activity.last_call)
        )
        report.idle_seconds = 0.0 if self.activity.last_call[0] else now - self._active_at
        for waiting in waits:
            told = waiting.report()
            is_everyone = {*told.ranks, self.rank} == set(range(len(job.hosts)))
            told = told._replace(seen_at=waiting.seen_at, seconds=now - waiting.seen_at)
            # The text holds the call's arguments, which are the values of variables.
            report.waits.append(
                told._replace(ranks=None if is_everyone else told.ranks, text="" if stacks else told.text)
            )
        threads = program_threads(set(waits.values()))
        if stacks:
            report.stacks = [(thread.name, thread.stack) for thread in threads]
            report.neighbours = self._silent_neighbours(job)
            return report
        report.is_blocked = any(thread.is_main and thread.is_blocked for thread in threads)
        report.has_free_thread = not all(thread.is_blocked for thread in threads)
        for source in self.sources.copy():
            source.add_to(report)
        for told in report.waits:  # One that waits behind async calls has not been counted yet.
            if told.number:
                report.issued[told.channel] = max(told.number, report.issued.get(told.channel, 0))
        report.pending = sorted(set(report.pending))
        return report

    def _tell_status(self, job: Job, token: str) -> None:
        reports = self._locate(job, range(len(job.hosts)))
        self._post(job, {"reply": token, "reports": list(map(vars, reports))}, self.rank)

    def _survey(self, job: Job) -> None:
        try:
            size = len(job.hosts)
            earlier = self._ask(job, range(size), False)
            if not (suspects := deadlock.find_stuck(earlier, size, despite_threads=True)):
                return
            later = self._ask(job, suspects, False)
            later = {rank: report for rank, report in later.items() if deadlock.is_unchanged(earlier[rank], report)}
            certain = deadlock.find_stuck(later, size, despite_threads=False)
            if stuck := certain or deadlock.find_stuck(later, size, despite_threads=True):
                letter = {"deadlock": deadlock.explain(later, size, stuck), "ranks": sorted(stuck)}
                for rank, waits in deadlock.choose_victims(later, stuck).items():
                    self._post(job, {**letter, "waits": waits, "is_certain": bool(certain)}, rank)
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
