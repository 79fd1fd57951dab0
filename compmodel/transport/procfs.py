"""Other processes on this host: whether they live, and the nameless files that they hold.

Such a file is opened through `/proc`, which only its owner's user may do. It vanishes with the processes that hold it.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import IO, NamedTuple

import psutil

_MFD_CLOEXEC = 1


def process_space() -> str | None:
    """Equal for two processes exactly when each one's pid means the same to the other. `None` if that is unknown."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie does not, nor does a stranger that was given its pid."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def memory_file(name: str, size: int) -> IO[bytes]:
    """A private file in memory, which /dev/shm does not bound. Its pages exist once they are written."""
    if sys.platform != "linux":
        raise OSError("files in memory need Linux")
    # Not `os.memfd_create`, which a Python built against an old libc lacks, as conda-forge's is.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), f"memfd_create: {os.strerror(number)}")
    file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    os.fchmod(file.fileno(), 0o600)
    file.truncate(size)
    return file


class Handle(NamedTuple):
    """A file or pipe that a process has open."""

    pid: int
    descriptor: int
    device: int
    inode: int

    @classmethod
    def of(cls, file: IO[bytes]) -> "Handle":
        """The handle of one of this process's own."""
        found = os.fstat(file.fileno())
        return cls(os.getpid(), file.fileno(), found.st_dev, found.st_ino)

    def open(self, flags: int = 0) -> IO[bytes]:
        """Open it to read and write, without blocking. Raises `OSError` if the process has closed it."""
        path = f"/proc/{self.pid}/fd/{self.descriptor}"
        # The number may have been given to another file, before it is opened or meanwhile.
        if self._is(os.stat(path)):
            file = open(os.open(path, os.O_RDWR | os.O_NONBLOCK | flags), "r+b", buffering=0)  # noqa: SIM115
            if self._is(os.fstat(file.fileno())):
                return file
            file.close()
        raise FileNotFoundError(f"process {self.pid} has closed the file")

    def _is(self, found: os.stat_result) -> bool:
        return (found.st_dev, found.st_ino) == (self.device, self.inode)
