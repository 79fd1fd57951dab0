"""The two blocks of memory that the ranks of a host share for their kept copies.

Each rank maps both, so a copy outlives any rank that wrote a part of it. They have no name, and vanish with the last.
"""

import itertools
import logging
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import IO

from compmodel.api import all_gather
from compmodel.checkpoints.errors import together
from compmodel.checkpoints.parts import ALIGNMENT
from compmodel.collectives.group import Group
from compmodel.transport.procfs import Handle, memory_file, process_space

_TAG = "State"


class Slot:
    """One block, which grows as needed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._memory = file, memoryview(b"")
        close_in_children(file)
        weakref.finalize(self, file.close)

    def divide(self, sizes: Mapping[str, int]) -> dict[str, memoryview]:
        """Room for parts of these sizes. All the host's ranks ask for the same."""
        *starts, size = itertools.accumulate((size + -size % ALIGNMENT for size in sizes.values()), initial=0)
        if size > len(self._memory):
            size_with_room = size + size // 16  # The values' text varies in length. Pages exist once they are written.
            if size_with_room > os.fstat(self._file.fileno()).st_size:
                self._file.truncate(size_with_room)
            memory = mmap.mmap(self._file.fileno(), size_with_room, trackfd=False)
            if sys.platform == "linux":
                memory.madvise(mmap.MADV_DONTFORK)
            self._memory = memoryview(memory)
        return {name: self._memory[start:][: sizes[name]] for name, start in zip(sizes, starts, strict=True)}


def share_slots(group: Group) -> tuple[list[int], list[Slot]]:
    """The members that share this rank's slots, and those two slots."""
    me = group.ranks.index(group.global_rank)
    files: list[IO[bytes]] = []

    def create() -> tuple[str | None, list[tuple[int, ...]]]:
        files.extend(memory_file("state", 0) if sys.platform == "linux" else tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        return process_space(), [tuple(Handle.of(file)) for file in files]

    spaces, handles = zip(*together(group, _TAG, create), strict=True)
    neighbours = [member for member, space in enumerate(spaces) if member == me or (space and space == spaces[me])]
    first = me
    if neighbours[0] != me:
        try:
            files, own = [Handle(*handle).open() for handle in handles[neighbours[0]]], files
        except OSError as error:
            logging.getLogger("compmodel").warning(
                "compmodel: rank %d keeps copies of the state for itself, since it cannot share its host's: %s",
                *(group.global_rank, error),
            )
        else:
            first = neighbours[0]
            for file in own:
                file.close()
    firsts = all_gather(first, group=group, tag=_TAG)
    return [member for member, theirs in enumerate(firsts) if theirs == first], [Slot(file) for file in files]


_private: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def close_in_children(file: IO[bytes]) -> None:
    """A forked loader worker can outlive its rank, and must then hold neither its memory nor its locks."""
    _private.add(file)


def _after_fork() -> None:
    for file in list(_private):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
