"""A rank's status page: a file in memory through which the processes of its user, on its host, can reach it.

It opens with a heartbeat, the rank's last call and its identity, which can be read while the rank is stopped.
The rest is its inbox, to which `compmodel status` appends its question, and the rank its answer, as lines of JSON.
"""

import contextlib
import json
import mmap
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from compmodel.transport.health.activity import LABEL_BYTES
from compmodel.transport.procfs import Handle, memory_file

_NAME = "compmodel-status"
_HEARTBEAT = struct.Struct("<d")
_LABEL = slice(_HEARTBEAT.size, _HEARTBEAT.size + LABEL_BYTES)
_HEAD_BYTES = mmap.PAGESIZE
_STALE_SECONDS = 0.5
# `compmodel status` reads its answer from the inbox, so what the rank has read stays for a while.
_KEPT_SECONDS = 10.0


def pack(letter: dict[str, Any]) -> bytes:
    """One line of an inbox."""
    return json.dumps(letter).encode() + b"\n"


def unpack(data: bytes) -> list[dict[str, Any]]:
    """The letters in whole lines."""
    return list(map(json.loads, data.splitlines()))


def read_inbox(descriptor: int, start: int) -> bytes:
    """The whole lines from `start` on."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size - start, start)
    return data[: data.rfind(b"\n") + 1]


class Page:
    """A rank's own page."""

    def __init__(self) -> None:
        self._file = memory_file(_NAME, _HEAD_BYTES)
        self._head = mmap.mmap(self._file.fileno(), _HEAD_BYTES)
        self.handle, self.last_call = Handle.of(self._file), memoryview(self._head)[_LABEL]
        self._read = self._freed = _HEAD_BYTES
        self._read_at = 0.0
        self.beat()

    def identify(self, **identity: object) -> None:
        """Say which rank of which job this is."""
        self._head[_LABEL.stop :] = pack({"pid": os.getpid(), **identity}).ljust(_HEAD_BYTES - _LABEL.stop)

    def beat(self) -> None:
        """Show that Python is running in this process."""
        _HEARTBEAT.pack_into(self._head, 0, time.time())

    def collect(self) -> bytes:
        """What has been appended since the last call."""
        if data := read_inbox(self._file.fileno(), self._read):
            self._read, self._read_at = self._read + len(data), time.monotonic()
        elif (size := (self._read - self._freed) // _HEAD_BYTES * _HEAD_BYTES) and (
            time.monotonic() - self._read_at > _KEPT_SECONDS
        ):
            with contextlib.suppress(OSError), mmap.mmap(self._file.fileno(), size, offset=self._freed) as old:
                old.madvise(mmap.MADV_REMOVE)
            self._freed += size
        return data

    def close(self) -> None:
        """The mapping goes with its last view."""
        self.identify()
        self._file.close()


def post(handle: Handle, data: bytes) -> None:
    """Append to the inbox of a page. Raises `OSError` if its rank has gone."""
    with handle.open(os.O_APPEND) as file:
        file.write(data)


def peek(handle: Handle) -> dict[str, Any]:
    """A page's identity and last call, and as `silence` why its rank cannot answer, if it cannot."""
    try:
        with handle.open() as file:
            head = os.pread(file.fileno(), _HEAD_BYTES, 0)
        found: dict[str, Any] = json.loads(head[_LABEL.stop :])
        is_stopped = psutil.Process(handle.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (OSError, ValueError, psutil.Error):
        return {"silence": "has ended"}
    found["last_call"] = label_text(head[_LABEL])
    if is_stopped:
        found["silence"] = "cannot answer: it is stopped"
    elif time.time() - _HEARTBEAT.unpack_from(head)[0] > _STALE_SECONDS:
        found["silence"] = "cannot answer: it holds the interpreter lock, or gets no processor time"
    return found


def label_text(label: bytes | memoryview) -> str:
    """The call in a `Line`'s label."""
    return bytes(label[1:]).rstrip(b"\0").decode(errors="replace")


def find_pages() -> Iterator[tuple[Handle, dict[str, Any]]]:
    """The page of each live rank that this user runs on this host, with what `peek` finds there."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir() if process.stat().st_uid == os.getuid() else ():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith(f"/memfd:{_NAME}"):
                        file = link.stat()
                        found = peek(handle := Handle(int(process.name), int(link.name), file.st_dev, file.st_ino))
                        if found.get("pid") == handle.pid and "job" in found:  # A forked child holds its parent's.
                            yield handle, found
