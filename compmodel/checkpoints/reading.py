"""Reading a checkpoint in one process."""

import functools
import mmap
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compmodel.checkpoints import folder as folders
from compmodel.checkpoints import names
from compmodel.checkpoints.capture import MALFORMED, decode
from compmodel.checkpoints.decoding import Decoder, Wanted
from compmodel.checkpoints.errors import CheckpointError, Damaged
from compmodel.checkpoints.manifest import REPLICATED, Manifest
from compmodel.checkpoints.members import Saved
from compmodel.checkpoints.parts import Part


def load_checkpoint(path: str | os.PathLike[str], *members: str) -> dict[str, Any]:
    """The members of a checkpoint, or of the newest whole one in a folder: all of them, or those named.

    A module or an optimizer comes as its `state_dict()`, and every tensor whole and on the CPU. This does not
    communicate, and changes nothing in the folder, which a running job may be using.
    """
    failures: dict[Path, str] = {}
    for checkpoint in candidates(path := Path(path).expanduser()):
        try:
            manifest = verified(checkpoint)
            parts = open_parts(mapped(checkpoint / name) for name in shared_parts(manifest))
        except Damaged as error:
            failures[checkpoint] = str(error)
            continue
        warn_of(failures, checkpoint)
        nodes = field_of(parts[0], "members")
        if missing := [name for name in members if name not in nodes]:
            raise CheckpointError(f"{checkpoint} has no member {missing[0]!r}. It has {', '.join(map(repr, nodes))}.")
        decoder = Decoder(parts, functools.partial(names.find, held={}), Wanted())
        try:
            return {name: _plain(decode(decoder, nodes[name], name), set()) for name in members or nodes}
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint} cannot be loaded: {error}") from error
    raise none_whole(path, failures)


def candidates(path: Path) -> list[Path]:
    """The checkpoint at a path, or those in it, the newest first."""
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a folder")
    if folders.is_checkpoint(path):
        return [path]
    return [folders.path_of(path, number) for number in folders.checkpoints_in(path)]


def verified(checkpoint: Path) -> Manifest:
    """The manifest of a checkpoint that is whole. Raises `Damaged` for any other."""
    manifest = Manifest.read(checkpoint)
    for name in manifest.files:
        manifest.verify(checkpoint, name)
    return manifest


def shared_parts(manifest: Manifest) -> list[str]:
    """The files that hold the members, the replicated one first."""
    return [REPLICATED, *(name for name in manifest.files if name.startswith("shards-"))]


def mapped(path: Path) -> memoryview:
    """A file's bytes. torch wants them writable, and no write would reach the file."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise Damaged(f"{path.name} is empty")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False))


def open_parts(images: Iterable[memoryview]) -> list[Part]:
    """Readers of these images."""
    try:
        return list(map(Part, images))
    except Damaged:
        raise
    except MALFORMED as error:
        raise Damaged(f"a file has no header of ours ({type(error).__name__}: {error})") from error


def field_of(part: Part, key: str) -> dict[str, Any]:
    """One of the tables in a part's values."""
    try:
        return dict(part.values[key])
    except MALFORMED as error:
        raise Damaged(f"a file has no table of {key} ({type(error).__name__}: {error})") from error


def warn_of(failures: dict[Path, str], instead: Path) -> None:
    """Say which newer checkpoints were passed over."""
    for path, reason in failures.items():
        text = f"{path} is damaged: {reason}. Going on from {instead}."
        warnings.warn(text, RuntimeWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def none_whole(folder: Path, failures: dict[Path, str]) -> CheckpointError:
    """The error for a folder that has no whole checkpoint."""
    if not failures:
        return CheckpointError(f"{folder} has no checkpoint")
    lines = "".join(f"\n  {path.name}: {reason}" for path, reason in failures.items())
    return CheckpointError(f"no checkpoint in {folder} is whole. To start afresh, choose another folder.{lines}")


def _plain(value: Any, seen: set[int]) -> Any:
    """With each object's state in the place of its mark."""
    if isinstance(value, Saved):
        return value.state
    if type(value) is tuple:
        return tuple(_plain(item, seen) for item in value)
    if type(value) in (dict, list) and id(value) not in seen:
        seen.add(id(value))
        for key, item in list(value.items() if type(value) is dict else enumerate(value)):
            value[key] = _plain(item, seen)
    return value
