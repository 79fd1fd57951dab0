"""The ranks find the newest whole checkpoint that any of them sees, and send it to those that do not."""

from pathlib import Path
from typing import NamedTuple

import torch

from compmodel import limits
from compmodel.api import broadcast
from compmodel.checkpoints import folder as folders
from compmodel.checkpoints import reading
from compmodel.checkpoints.copies import Copy, Keeper
from compmodel.checkpoints.errors import Damaged, together
from compmodel.checkpoints.locks import Claim
from compmodel.checkpoints.manifest import File, Manifest, own_part
from compmodel.collectives.group import Group
from compmodel.wire.buffers.memory import CPU, tensor_over

_TAG = "State"
_PIECE_BYTES = 32 * limits.MIB


class Found(NamedTuple):
    """What a job's folders hold."""

    next_number: int
    damaged: list[int]
    """In this rank's folder."""
    path: Path | None = None
    copy: Copy | None = None


def search(group: Group, claim: Claim, keeper: Keeper) -> Found:
    """A collective. It raises if there are checkpoints and none is whole."""
    me, folder, site = group.ranks.index(group.global_rank), claim.folder, claim.site
    listings = together(
        group,
        _TAG,
        lambda: (folders.numbers_in_use(folder), folders.checkpoints_in(folder)) if me == site[0] else ([], []),
    )
    next_number = 1 + max((number for in_use, _ in listings for number in in_use), default=0)
    failures: dict[Path, str] = {}
    damaged = []
    for number in sorted({number for _, numbers in listings for number in numbers}, reverse=True):
        path = folders.path_of(folder, number)
        seeing = [members for members in claim.sites if number in listings[members[0]][1]]
        faults = together(group, _TAG, lambda: _fault(path, site.index(me), len(site)) if site in seeing else "")  # noqa: B023
        whole = [members for members in seeing if not any(faults[member] for member in members)]
        damaged += [number] * (site in seeing and site not in whole)
        if whole:
            copy = _open(group, keeper, path, whole)
            reading.warn_of(failures, path)
            return Found(next_number, damaged, path, copy)
        failures[path] = next(filter(None, faults))
    if failures:
        raise reading.none_whole(folder, failures)
    return Found(next_number, damaged)


def _fault(path: Path, share: int, shares: int) -> str:
    """What is wrong with this rank's share of a checkpoint's files, if anything."""
    try:
        manifest = Manifest.read(path)
        for name in list(manifest.files)[share::shares]:
            manifest.verify(path, name)
    except Damaged as error:
        return str(error)
    return ""


def _open(group: Group, keeper: Keeper, path: Path, whole: list[list[int]]) -> Copy:
    me, source, firsts = group.ranks.index(group.global_rank), whole[0][0], [members[0] for members in whole]

    def read() -> tuple[str, int, dict[str, tuple[int, str]]] | None:
        if me not in firsts:
            return None
        manifest = Manifest.read(path)
        return manifest.id, manifest.ranks, {name: (file.bytes, file.xxh3_128) for name, file in manifest.files.items()}

    told = together(group, _TAG, read)
    copy_id, ranks, files = told[source] or ("", 0, {})
    manifest = Manifest(copy_id, "", ranks, {name: File(*file) for name, file in files.items()})
    # Another host may have another run's checkpoint under this number.
    having = {member for members in whole if told[members[0]] == told[source] for member in members}
    shared, has_own = reading.shared_parts(manifest), ranks == group.size
    copy = Copy(copy_id, ranks, list(files), {}, [*shared, *[own_part(me)] * has_own])
    # On another number of ranks, the first rank's generators give the seeds.
    wanted = [*shared, own_part(me if has_own else 0)]
    sent = [*shared, *map(own_part, range(ranks if has_own else 1))] if len(having) < group.size else []

    def prepare() -> None:
        if me in having:
            copy.images = {name: reading.mapped(path / name) for name in {*wanted, *(sent if me == source else ())}}
        if not having.issuperset(keeper.host):
            copy.slot = keeper.slots[0]
            copy.images = copy.slot.divide({name: files[name][0] for name in sent}) | copy.images

    together(group, _TAG, prepare)
    receiver = next((member for member in keeper.host if member not in having), None)
    for name in sent:
        for start in range(0, size := files[name][0], _PIECE_BYTES):
            if me in (source, receiver):
                piece = tensor_over(copy.images[name][start : start + _PIECE_BYTES], torch.uint8)
            else:
                piece = torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8, device=CPU)
            broadcast(piece, group.ranks[source], inplace=True, group=group, tag=_TAG)
    if sent:
        together(group, _TAG, bytes)  # The receivers have written the last piece.
    return copy
