"""A job's claim on its folder. The kernel holds it, and so lets go when the job dies."""

import errno
import logging
import os
import secrets
import socket
import time
import weakref
from pathlib import Path
from typing import IO

from compmodel.checkpoints import folder as folders
from compmodel.checkpoints.errors import CheckpointError, together
from compmodel.checkpoints.slots import close_in_children
from compmodel.collectives.group import Group

_NAME = ".compmodel-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# A launcher may start the next job while the kernel is still ending the last.
PATIENCE_SECONDS = 3.0


def open_lock(path: Path) -> IO[bytes]:
    """A file to lock. Closing it lets go."""
    file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b", buffering=0)  # noqa: SIM115
    close_in_children(file)
    return file


def try_lock(file: IO[bytes], is_shared: bool = False) -> bool | None:
    """Whether the lock was free. `None` on a file system that has no locks."""
    import fcntl  # Windows lacks it, and can use the rest of compmodel.

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return True


class Claim:
    """Making it is a collective. Every rank then holds a shared lock on the folder that it sees."""

    def __init__(self, folder: Path, group: Group, tag: str) -> None:
        self.folder, self._token = folder, b""
        me = group.ranks.index(group.global_rank)
        self._file: IO[bytes] | None = None
        self.sites: list[list[int]] = []
        """The members, by the folder that they see under this name."""
        unplaced = list(range(group.size))
        try:
            # The first member leaves a token, and those who can read it share its folder. The rest do the same again.
            while unplaced:
                first = unplaced[0]
                token = together(group, tag, self._take if me == first else bytes)[first]
                found = together(group, tag, lambda: me in unplaced and self._join(token))  # noqa: B023
                if not found[first]:
                    raise CheckpointError(f"another job has taken {folder} at the same moment")
                self.sites.append([member for member in unplaced if found[member]])
                unplaced = [member for member in unplaced if not found[member]]
        except BaseException:
            self.release()
            raise
        self.site = next(site for site in self.sites if me in site)
        """The members that see this rank's folder."""

    def check(self) -> None:
        """Where locks do not reach from host to host, a second job gets in. Then the first must write no more."""
        try:
            token = (self.folder / _NAME).read_bytes()
        except FileNotFoundError:
            folders.create(self.folder)  # Someone has tidied up, which is no reason to lose the run.
            return
        if token != self._token:
            raise CheckpointError(f"another job has taken {self.folder}: {_holder(token)}")

    def release(self) -> None:
        """Let another job have the folder."""
        if self._file:
            self._file.close()

    def _open(self) -> IO[bytes]:
        if self._file is None:
            folders.create(self.folder)
            if folders.is_checkpoint(self.folder):
                raise CheckpointError(f"{self.folder} is one checkpoint. Pass the folder that it lies in.")
            self._file = open_lock(self.folder / _NAME)
            weakref.finalize(self, self._file.close)
        return self._file

    def _lock(self, is_shared: bool) -> bool | None:
        file, deadline = self._open(), time.monotonic() + PATIENCE_SECONDS
        while (is_locked := try_lock(file, is_shared)) is False:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.folder} is in use by another State, of {_holder((self.folder / _NAME).read_bytes())}. "
                    "End that one, or choose another folder."
                )
            time.sleep(0.02)
        return is_locked

    def _take(self) -> bytes:
        if self._lock(is_shared=False) is None:
            logging.getLogger("compmodel").warning(
                "compmodel: the file system of %s has no locks. A second job would take the folder from this one.",
                self.folder,
            )
        token = f"{secrets.token_hex(16)} process {os.getpid()} on {socket.gethostname()}".encode().ljust(128)
        # In place and at one length, so that a full disk does not keep a job from resuming.
        os.pwrite((file := self._open()).fileno(), token, 0)
        file.truncate(len(token))
        os.fsync(file.fileno())
        folders.remove_work(self.folder)
        self._lock(is_shared=True)
        return token

    def _join(self, token: bytes) -> bool:
        self._lock(is_shared=True)  # NFS also renews its cache at a lock.
        self._token = os.pread((file := self._open()).fileno(), len(token), 0)
        if self._token != token:
            file.close()
            self._file = None
        return self._token == token


def _holder(token: bytes) -> str:
    return ascii(token[33:256].decode(errors="replace").strip())[1:-1]
