"""A checkpoint's manifest, and the names of its files. Every release must read every version of it."""

import datetime
import errno
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from compmodel.checkpoints.errors import CheckpointError, Damaged

VERSION = 1
MANIFEST, REPLICATED = "manifest.json", "replicated.safetensors"
PART = re.compile(r"(replicated|(own|shards)-[0-9]+)\.safetensors")
_FORMAT = "compmodel checkpoint"
_LARGEST = 64 << 20
# Other errors, such as a lack of permission, say nothing about the checkpoint.
_LOST = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)


def own_part(rank: int) -> str:
    """The file with what only this rank has."""
    return f"own-{rank}.safetensors"


def shards_part(rank: int) -> str:
    """The file with the shards of which this rank is the first holder."""
    return f"shards-{rank}.safetensors"


class File(NamedTuple):
    """What a manifest says of a file."""

    bytes: int
    xxh3_128: str


class Manifest(NamedTuple):
    """Says what makes a checkpoint whole."""

    id: str
    """That of the kept copy. It is the same in the folders of all hosts."""
    time: str
    ranks: int
    files: dict[str, File]

    @classmethod
    def now(cls, copy_id: str, ranks: int, files: dict[str, File]) -> "Manifest":
        """Of a checkpoint that is being finished."""
        return cls(copy_id, datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), ranks, files)

    def dump(self) -> bytes:
        """The stored form."""
        files = {name: file._asdict() for name, file in self.files.items()}
        fields = {"format": _FORMAT, "version": VERSION, **self._asdict(), "files": files}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Raises `Damaged`, or `CheckpointError` for one of a later release."""
        try:
            _check_size(checkpoint / MANIFEST, None)
            fields = json.loads((checkpoint / MANIFEST).read_bytes())
            # The checksum comes first, so that a flipped bit in the version does not pass for a later release.
            if fields.pop("checksum") != _checksum(fields) or fields["format"] != _FORMAT:
                raise Damaged(f"{MANIFEST} does not match its checksum")
            if fields["version"] > VERSION:
                raise CheckpointError(f"{checkpoint} has version {fields['version']}, and needs a later compmodel")
            files = {name: File(int(file["bytes"]), str(file["xxh3_128"])) for name, file in fields["files"].items()}
            ranks = int(fields["ranks"])
            is_complete = 0 < ranks < len(files) and files.keys() >= {REPLICATED, *map(own_part, range(ranks))}
            if not (is_complete and all(map(PART.fullmatch, files))):
                raise Damaged(f"{MANIFEST} does not list the files of a checkpoint")
            return cls(str(fields["id"]), datetime.datetime.fromisoformat(fields["time"]).isoformat(), ranks, files)
        except OSError as error:
            raise _lost(MANIFEST, error) from None
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise Damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from None

    def verify(self, checkpoint: Path, name: str) -> None:
        """Raise `Damaged` unless one of the files is as it was written."""
        try:
            _check_size(checkpoint / name, self.files[name].bytes)
            # Read and not mapped, so that a bad sector is an error and no SIGBUS.
            with (checkpoint / name).open("rb", buffering=0) as file:
                hashed = hashlib.file_digest(file, xxhash.xxh3_128)
        except OSError as error:
            raise _lost(name, error) from None
        if hashed.hexdigest() != self.files[name].xxh3_128:
            raise Damaged(f"{name} does not match its checksum")


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _check_size(path: Path, expected: int | None) -> None:
    size = path.stat().st_size
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise Damaged(f"{path.name} is not a file")
    if size > _LARGEST if expected is None else size != expected:
        raise Damaged(f"{path.name} has {size:,} bytes" + (f", not {expected:,}" if expected is not None else ""))


def _lost(name: str, error: OSError) -> Exception:
    if error.errno not in _LOST:
        return error
    return Damaged(f"{name} is missing" if error.errno == errno.ENOENT else f"{name} cannot be read ({error.strerror})")
