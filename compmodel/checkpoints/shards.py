"""DTensors as boxes of a whole tensor, so that they can be split in another way."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from compmodel.checkpoints.errors import Damaged
from compmodel.collectives.dtensors import local
from compmodel.wire.buffers.memory import CPU

type Box = tuple[tuple[int, ...], torch.Tensor]
"""A block of a tensor, after its offsets in the whole."""


class Split(NamedTuple):
    """How a DTensor lies on its mesh."""

    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Split":
        """That of a DTensor."""
        return cls(tensor.device_mesh, tuple(tensor.placements))

    @classmethod
    def along(cls, mesh: Any, dims: Sequence[int | None]) -> "Split":
        """The split with these `dims`, or no split if they are for a mesh of other dimensions."""
        from torch.distributed.tensor import Replicate, Shard

        dims = dims if len(dims) == mesh.ndim else [None] * mesh.ndim
        return cls(mesh, tuple(Replicate() if dim is None else Shard(dim) for dim in dims))

    @property
    def dims(self) -> list[int | None]:
        """For each dimension of the mesh, the tensor's dimension that it splits."""
        return [getattr(placement, "dim", None) for placement in self.placements]

    def is_held_by(self, ranks: Sequence[int]) -> bool:
        """Whether these ranks together hold every shard."""
        held = torch.isin(self.mesh.mesh, torch.tensor(ranks, device=CPU))
        copies = [axis for axis, dim in enumerate(self.dims) if dim is None]
        return bool((held.any(copies) if copies else held).all())

    def runs(self, shape: Sequence[int]) -> list[list[range]]:
        """For each dimension, the indices that this rank holds."""
        return [_runs(self, len(shape), dim, size) for dim, size in enumerate(shape)]


@functools.lru_cache(256)
def _cached_runs(mesh: Any, coordinate: Any, placements: Any, ndim: int, dim: int, size: int) -> list[range]:
    from torch.distributed.tensor import distribute_tensor

    # torch splits the indices themselves, which is right for every placement, the strided ones too.
    indices = torch.arange(size, device=CPU).view([size if axis == dim else 1 for axis in range(ndim)])
    held = local(distribute_tensor(indices, mesh, placements, src_data_rank=None)).flatten().cpu()
    runs = held.tensor_split((held.diff() != 1).nonzero().flatten() + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _runs(split: Split, ndim: int, dim: int, size: int) -> list[range]:
    from torch.distributed.tensor import Replicate

    if (coordinate := split.mesh.get_coordinate()) is None:
        return []
    is_along = [along is not None and along % ndim == dim for along in split.dims]
    if not any(is_along):
        return [range(size)]
    placements = tuple(one if along else Replicate() for one, along in zip(split.placements, is_along, strict=True))
    return _cached_runs(split.mesh, tuple(coordinate), placements, ndim, dim, size)


def boxes(shard: torch.Tensor, runs: list[list[range]]) -> Iterator[Box]:
    """The boxes that make up a rank's shard, as views of it. Most shards are one."""
    if not shard.numel():
        return
    if list(shard.shape) != (expected := [sum(map(len, along)) for along in runs]):
        raise ValueError(f"its shard has the shape {list(shard.shape)}, and its placements give {expected}")
    spans = [zip(along, itertools.accumulate(map(len, along), initial=0), strict=False) for along in runs]
    for box in itertools.product(*spans):
        yield tuple(run.start for run, _ in box), shard[tuple(slice(at, at + len(run)) for run, at in box)]


def fill(targets: Iterable[Box], pieces: Iterable[Box], name: str) -> None:
    """Copy into each target what the pieces, which do not overlap, have of it."""
    pieces = list(pieces)
    for corner, target in targets:
        filled = 0
        for offsets, piece in pieces:
            starts = list(map(max, corner, offsets))
            stops = [min(a + m, b + n) for a, m, b, n in zip(corner, target.shape, offsets, piece.shape, strict=True)]
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                here, there = (
                    tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))
                    for origin in (corner, offsets)
                )
                target[here].copy_(piece[there])
                filled += target[here].numel()
        if filled != target.numel():
            raise Damaged(f"the shards of {name} do not make up the whole")


def distribute(pieces: Iterable[Box], shape: Sequence[int], dtype: torch.dtype, split: Split, name: str) -> Any:
    """A DTensor with this rank's share of the pieces. It does not communicate."""
    from torch.distributed.tensor import DTensor

    runs = split.runs(shape)
    shard = torch.empty([sum(map(len, along)) for along in runs], dtype=dtype, device=split.mesh.device_type)
    fill(boxes(shard, runs), pieces, name)
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(shard, *split, run_check=False, shape=torch.Size(shape), stride=stride)
