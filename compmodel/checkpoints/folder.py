"""The checkpoints in a folder: finding them, and removing old ones. Nothing here communicates."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.manifest import MANIFEST, PART, Manifest

_CHECKPOINT = re.compile(r"checkpoint-(0[0-9]{5}|[1-9][0-9]{5,})")
_WORK = re.compile(r"\.compmodel-(?:partial-([0-9]+)|trash)-[0-9a-f]{16}(?:-rescue)?")


def path_of(folder: Path, number: int) -> Path:
    """Where a checkpoint lies."""
    return folder / f"checkpoint-{number:06}"


def work_path(folder: Path, number: int, copy_id: str, is_rescue: bool) -> Path:
    """Where it is put together."""
    return folder / (f".compmodel-partial-{number}-{copy_id}" + "-rescue" * is_rescue)


def numbers_in_use(folder: Path) -> list[int]:
    """Of all that is named like a checkpoint, the newest first."""
    return sorted(
        (int(found[1]) for name in os.listdir(folder) if (found := _CHECKPOINT.fullmatch(name))), reverse=True
    )


def checkpoints_in(folder: Path) -> list[int]:
    """The numbers of the checkpoints, whole or not, the newest first."""
    return [number for number in numbers_in_use(folder) if is_checkpoint(path_of(folder, number), if_empty=True)]


def is_checkpoint(path: Path, if_empty: bool = False) -> bool:
    """Whether a folder has any of a checkpoint's files. Other programs name their folders as we do."""
    try:
        names = os.listdir(path)
    except NotADirectoryError:
        return False
    except FileNotFoundError:
        return path.is_symlink()  # What it led to is gone.
    if any(map(PART.fullmatch, names)) or (if_empty and not names):
        return True
    with contextlib.suppress(CheckpointError):
        return MANIFEST in names and bool(Manifest.read(path))
    return if_empty and names == [MANIFEST]


def sync(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to do, and say so thus.
            raise
    finally:
        os.close(descriptor)


def create(folder: Path) -> None:
    """Make a folder and its parents, for good."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def remove_work(folder: Path, up_to: float = float("inf")) -> None:
    """Remove what was left of saves, up to the checkpoint of this number, and of removals."""
    for name in os.listdir(folder):
        if (found := _WORK.fullmatch(name)) and int(found[1] or 0) <= up_to:
            discard(folder / name)


def prune(folder: Path, keep: int, damaged: Collection[int]) -> None:
    """Remove the checkpoints that are older than the newest `keep`, of which none is known to be damaged."""
    kept = 0
    for number in checkpoints_in(folder):
        path = path_of(folder, number)
        try:
            ours = {MANIFEST, *Manifest.read(path).files}
            names = set(os.listdir(path))
        except (CheckpointError, FileNotFoundError):
            continue  # Nothing says which of its files are ours.
        if kept < keep:
            kept += number not in damaged and ours <= names
        elif path.is_symlink():
            continue
        elif names <= ours:
            discard(path)
        else:
            for name in sorted(ours, key=lambda name: name == MANIFEST):
                (path / name).unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove a folder of ours. It is renamed first, so that it is never seen half removed."""
    with contextlib.suppress(FileNotFoundError):
        trash = path.rename(path.with_name(f".compmodel-trash-{secrets.token_hex(8)}"))
        shutil.rmtree(trash, ignore_errors=True)  # NFS holds on to a file that is open. The next save tries again.
