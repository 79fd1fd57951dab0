"""`compmodel status`: where every rank is, in each job that you are running on this host."""

import contextlib
import json
import os
import secrets
import socket
from dataclasses import fields
from typing import Any

from compmodel.transport.health import page
from compmodel.transport.health.reports import RankReport, describe
from compmodel.transport.procfs import Handle
from compmodel.waiting import Deadline, wait

_ANSWER_SECONDS = 2.5
_UNREACHABLE = "cannot be asked, since no rank on this host answers"


class _Job:
    """One rank on this host asks all the others, and leaves the answer in its own inbox."""

    def __init__(self, pages: dict[Handle, dict[str, Any]]) -> None:
        self.identity, self._pages = next(iter(pages.values())), pages
        self._token, self._reports = secrets.token_hex(8), list[RankReport]()
        self._inbox = None
        for handle in (handle for handle, found in pages.items() if "silence" not in found):
            with contextlib.suppress(OSError):
                self._inbox = handle.open()
                self._start = os.fstat(self._inbox.fileno()).st_size
                page.post(handle, page.pack({"status": self._token}))
                break

    def has_answered(self) -> bool:
        """Or never will."""
        if self._inbox and not self._reports:
            data = page.read_inbox(self._inbox.fileno(), self._start)
            self._start += len(data)
            for letter in page.unpack(data):
                if letter.get("reply") == self._token:
                    self._reports = [_known_part(report) for report in letter["reports"]]
        return bool(self._reports) or not self._inbox

    def reports(self) -> list[RankReport]:
        """Without an answer, what the pages on this host say."""
        if self._inbox:
            self._inbox.close()
        known = {
            found["rank"]: RankReport(
                found["rank"],
                socket.gethostname(),
                handle.pid,
                found.get("silence", "gave no answer"),
                found["last_call"],
            )
            for handle, found in self._pages.items()
        }
        # The members of a job may be any ranks, as those of one of torch's subgroups are.
        ranks = range(self.identity["size"]) if max(known) < self.identity["size"] else sorted(known)
        return self._reports or [
            known.get(rank) or RankReport(rank, "another host", None, _UNREACHABLE) for rank in ranks
        ]


def _known_part(report: dict[str, Any]) -> RankReport:
    """The job may run another release than this command."""
    return RankReport(**{field.name: report[field.name] for field in fields(RankReport) if field.name in report})


def status(as_json: bool) -> int:
    """Print it, and return the exit code."""
    by_job: dict[str, dict[Handle, dict[str, Any]]] = {}
    for handle, found in page.find_pages():
        by_job.setdefault(found["job"], {})[handle] = found
    jobs, deadline = list(map(_Job, by_job.values())), Deadline(_ANSWER_SECONDS)
    wait(lambda: all(job.has_answered() for job in jobs) or deadline.has_passed())
    if as_json:
        print(json.dumps({"jobs": list(map(_as_json, jobs))}, indent=2))
    else:
        print("\n\n".join(map(_as_text, jobs)) or "You are running no compmodel job on this host.")
    return 0


def _as_text(job: _Job) -> str:
    return "job {job}: {program!r} on {size} ranks\n".format_map(job.identity) + describe(job.reports())


def _as_json(job: _Job) -> dict[str, Any]:
    ranks = [
        {
            **{name: getattr(report, name) for name in ("rank", "host", "pid", "silence", "last_call")},
            "idle_seconds": round(report.idle_seconds, 1),
            "calls": [{"name": w.name, "line": w.site, "seconds": round(w.seconds, 1)} for w in report.waits],
            "threads": [{"name": name, "stack": stack} for name, stack in report.stacks],
        }
        for report in job.reports()
    ]
    return {"id": job.identity["job"], "program": job.identity["program"], "ranks": ranks}
