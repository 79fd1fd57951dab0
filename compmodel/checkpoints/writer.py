"""Writes a kept copy as a checkpoint.

Every rank runs the same steps on a thread, and they meet only in the folder. So a save needs no collective, and goes on
when a rank has died: whoever holds a part that is still missing writes it, and whoever finds all parts there adds the
manifest and renames the whole into place. A part has the same bytes on every host, so a lock only saves work.
"""

import contextlib
import errno
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from compmodel import limits
from compmodel.checkpoints import folder as folders
from compmodel.checkpoints.copies import Copy
from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.locks import Claim, open_lock, try_lock
from compmodel.checkpoints.manifest import MANIFEST, File, Manifest

# After each piece the thread waits for the interpreter lock.
_PIECE_BYTES = 64 * limits.MIB
_FILES, _FAILED = "files", "failed-"
# How long a rank leaves other ranks' parts to them.
_DEFERENCE_SECONDS = 2.0


class Destination(NamedTuple):
    """Where checkpoints go, and what stays there."""

    claim: Claim
    keep: int | None
    damaged: Collection[int]
    timeout: float


class Writer:
    """One rank's share in one save. It starts at once."""

    def __init__(self, copy: Copy, number: int, destination: Destination, is_rescue: bool = False) -> None:
        self.copy, self.number, self._destination, self._folder = copy, number, destination, destination.claim.folder
        self._path = folders.path_of(self._folder, number)
        self._work = folders.work_path(self._folder, number, copy.id, is_rescue)
        self._files = self._work / _FILES
        self._is_alone = is_rescue
        self.future: Future[Path] = Future()
        self.future.set_running_or_notify_cancel()
        self.error: BaseException | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="compmodel checkpoint").start()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended, with or without an `error`."""
        return self._ended.wait(timeout)

    def go_alone(self) -> None:
        """Write all that this host holds, and wait for no other."""
        self._is_alone = True

    def discard(self) -> None:
        """Remove what is left of a save that has failed, once no rank looks at it."""
        with contextlib.suppress(OSError):  # The next save tries again.
            folders.discard(self._work)

    def _run(self) -> None:
        try:
            self._destination.claim.check()
            is_finisher = self._write()
            folders.sync(self._folder)
            if Manifest.read(self._path).id != self.copy.id:
                raise CheckpointError(f"{self._path} holds another state than the one that was to be saved there")
            self._tidy(is_finisher)
        except BaseException as error:
            self.error = error
        # First, since the future's callbacks may take long.
        self._ended.set()
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(self._path)

    def _write(self) -> bool:
        """Returns whether this rank was the one that finished the checkpoint."""
        try:
            if not self._path.exists():
                self._files.mkdir(parents=True, exist_ok=True)
                if self._complete():
                    self._finish()
                    return True
        except OSError as error:
            if self._path.exists():  # Another rank has finished it, and has taken the files from under this one.
                return False
            self._give_up(error)
        return False

    def _complete(self) -> bool:
        """Returns true once all parts are there, or false once the checkpoint is."""
        copy, began = self.copy, time.monotonic()
        has_one_folder, progress, last_change = len(self._destination.claim.sites) == 1, -1, began
        while not self._path.exists():
            self._raise_peers_failure()
            is_alone = self._is_alone or not threading.main_thread().is_alive()
            missing = set(copy.parts).difference(os.listdir(self._files))
            if not missing:
                return True
            is_deferring = has_one_folder and not is_alone and time.monotonic() - began < _DEFERENCE_SECONDS
            # The rank's own first, which leaves the replicated part to the rank with the least to do.
            duties = dict.fromkeys([*reversed(copy.mine), *(() if is_deferring else copy.images)])
            if sum(self._try_part(name) for name in duties if name in missing):
                continue
            if (now := self._progress()) != progress:
                progress, last_change = now, time.monotonic()
            if time.monotonic() - last_change > self._destination.timeout or (
                is_alone and not missing & copy.images.keys()
            ):
                raise CheckpointError(f"{self._path} was not saved, for lack of {', '.join(sorted(missing))}")
            time.sleep(min(0.002 + (time.monotonic() - began) / 20, 1.0))
        return False

    def _try_part(self, name: str) -> bool:
        """Write a part, unless another rank is at it. Its lock file takes its checksum."""
        with open_lock(self._work / f"{name}.json") as receipt:
            if try_lock(receipt) is False:
                return False
            if not (self._files / name).exists():
                image, hashed = self.copy.images[name], xxhash.xxh3_128()
                with self._new_file(name) as file:
                    for start in range(0, len(image), _PIECE_BYTES):
                        hashed.update(piece := image[start : start + _PIECE_BYTES])
                        _write_all(file, piece)
                    _write_all(receipt, memoryview(json.dumps([len(image), hashed.hexdigest()]).encode()))
                    os.fsync(receipt.fileno())  # Other hosts must see it before they see the part.
        return True

    @contextlib.contextmanager
    def _new_file(self, name: str) -> Iterator[IO[bytes]]:
        """It appears among the checkpoint's files once it is whole and on the disk."""
        temporary = self._work / f"{secrets.token_hex(8)}.tmp"
        try:
            with temporary.open("xb", buffering=0) as file:  # A worker that is forked meanwhile would share a buffer.
                yield file
                os.fsync(file.fileno())
            temporary.rename(self._files / name)
        finally:
            temporary.unlink(missing_ok=True)

    def _finish(self) -> None:
        files = {name: File(*json.loads((self._work / f"{name}.json").read_bytes())) for name in self.copy.parts}
        with self._new_file(MANIFEST) as file:
            _write_all(file, memoryview(Manifest.now(self.copy.id, self.copy.ranks, files).dump()))
        folders.sync(self._files)
        self._destination.claim.check()
        self._files.rename(self._path)

    def _progress(self) -> int:
        """A number that changes while any rank writes."""
        with contextlib.suppress(FileNotFoundError):
            return sum(1 + path.stat().st_size for path in self._work.iterdir() if path.suffix == ".tmp")
        return -1

    def _raise_peers_failure(self) -> None:
        for name in os.listdir(self._work):
            if name.startswith(_FAILED):
                number = int(name.removeprefix(_FAILED))
                raise OSError(number, os.strerror(number), str(self._path))

    def _give_up(self, error: OSError) -> None:
        """Free the space, and leave the reason where the other ranks look. A full disk has room for no new file."""
        with contextlib.suppress(FileNotFoundError):
            self._raise_peers_failure()
        with contextlib.suppress(OSError):
            failed = self._files.rename(self._work / f"{_FAILED}{error.errno or errno.EIO}")
            for path in failed.iterdir():
                path.unlink()
        raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _tidy(self, is_finisher: bool) -> None:
        """The checkpoint is durable, whatever happens here."""
        try:
            folders.discard(self._work)
            if is_finisher:
                folders.remove_work(self._folder, up_to=self.number)
                if self._destination.keep is not None:
                    folders.prune(self._folder, self._destination.keep, self._destination.damaged)
        except OSError as error:
            logging.getLogger("compmodel").warning("compmodel: an old checkpoint was not removed: %s", error)


def _write_all(file: IO[bytes], data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]
