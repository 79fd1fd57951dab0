"""Which samples of a map-style dataset each rank reads, in which step."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, SequentialSampler

from compmodel.api import broadcast
from compmodel.reporting import name_ranks
from compmodel.training.data import partition, samplers
from compmodel.training.data.comparison import Comparison
from compmodel.training.data.members import Members
from compmodel.training.data.partition import Layout, select
from compmodel.training.data.source import Settings, Source, Step, Steps, length_of
from compmodel.training.data.state import Draw, OrderPart, Position

Lookup = Callable[[range], list[Any]]
"""From positions in an order to the indices there."""


class FixedOrder(Source):
    """The dataset's own order, or that of a list of indices. Subclasses choose other orders."""

    kind = "sequential"

    def __init__(self, dataset: Any, sampler: Any, settings: Settings, seed: int, is_presplit: bool = False) -> None:
        self.sampler = sampler
        super().__init__(dataset, settings, seed, is_presplit=is_presplit or settings.split == "none")
        self._check_sampler(self.members())
        self._sampler_epoch = 0
        self._comparison = Comparison("samples", "If each rank has its own, pass split='none'.")

    def open(self, members: Members, options: Mapping[str, Any]) -> tuple[Position, Steps]:
        start = self._start(members)
        self._compare(*self._indices(), members, options)
        parts = start.parts or _whole(self._sizes(members))
        return start, self._steps(start, parts, members)

    def count_batches(self) -> int:
        members = self.members()
        return self._count(_whole(self._sizes(members)), members)

    def count_samples(self) -> int:
        """The number of samples that this rank gets in a whole epoch."""
        members = self.members()
        layout = self._layout(_whole(self._sizes(members)), members)
        return sum(len(layout.span(members.rank, step)) for step in range(self.count_batches()))

    def lengths(self) -> tuple[int | None, ...]:
        return length_of(self.dataset), length_of(self.sampler)

    def _start(self, members: Members) -> Position:
        if samplers.is_presplit(self.sampler):
            self._check_sampler(members)
            # Programs call `set_epoch` on a distributed sampler themselves.
            if (epoch := getattr(self.sampler, "epoch", 0)) != self._sampler_epoch:
                self.progress.set_epoch(epoch)
            samplers.set_epoch(self.sampler, self.progress.upcoming.epoch)
            self._sampler_epoch = getattr(self.sampler, "epoch", 0)
        if self.kind in ("sequential", "distributed_sampler") and not (self.is_presplit or self._compares):
            return self.progress.upcoming  # There is nothing to agree on, so one rank may read its part alone.
        if self.is_presplit:
            return self._agree(members, "each rank's own data")
        length = length_of(self.dataset)
        data = "a dataset with no length" if length is None else f"{length} samples"
        return self._agree(members, data)

    def _indices(self) -> tuple[Any, dict[str, Any]]:
        """Indices that the dataset has, and the lists besides it from which each rank works out the order."""
        if isinstance(self.sampler, Sequence):
            return self.sampler, {"sampler": self.sampler}
        return range(len(self.sampler)), {}

    @property
    def _compares(self) -> bool:
        return self.settings.check and self.settings.split != "none" and self._knows_job()

    def _compare(self, indices: Any, lists: dict[str, Any], members: Members, options: Mapping[str, Any]) -> None:
        if self._compares:
            # Without `options` another loader reads the samples, and its workers may have to be the first to do so.
            self._comparison.run(self.dataset, indices, members, options or None, **lists)

    def _check_sampler(self, members: Members) -> None:
        place = getattr(self.sampler, "rank", members.rank), getattr(self.sampler, "num_replicas", members.size)
        if samplers.is_presplit(self.sampler) and place != (members.rank, members.size):
            raise ValueError(
                f"this sampler is for rank {place[0]} of {place[1]}, but this is rank {members.rank} of "
                f"{members.size}. Leave it out: auto_dataloader divides the samples itself."
            )

    def _sizes(self, members: Members) -> list[int]:
        """The length of each order, as far as it is known before a pass."""
        sizes: list[Any] = [own[1] for own in self._lengths]
        sizes = sizes or [length_of(self.sampler)] * (members.size if self.is_presplit else 1)
        if None in sizes:
            raise TypeError("the sampler has no length, so the loader has none until its first pass")
        return sizes

    def _lookup(self, start: Position, part: OrderPart, members: Members) -> Lookup:
        order = range(len(self.sampler)) if type(self.sampler) is SequentialSampler else self.sampler
        order = order if isinstance(order, Sequence) else list(order)
        return lambda span: list(map(order.__getitem__, span))

    def _layout(self, parts: Sequence[OrderPart], members: Members) -> Layout:
        settings, ranks = self.settings, members.size
        rules = {"drop_last": settings.drop_last, "merge": settings.even_batches}
        assert settings.batch_size
        done = sum(part.size - part.left for part in parts)
        if self.is_presplit:
            return partition.LocalSamples([part.left for part in parts], settings.batch_size, done, **rules)
        (part,) = parts
        if settings.split == "batches":
            return partition.WholeBatches(
                partition.fixed_batches(part.left, settings.batch_size, ranks, **rules), ranks
            )
        offsets = partition.fixed_steps(part.left, settings.batch_size, ranks, **rules)
        layout = partition.Blocks if self.kind == "sequential" else partition.Strided
        return layout(offsets, ranks, done)

    def _count(self, parts: Sequence[OrderPart], members: Members) -> int:
        layout = self._layout(parts, members)
        steps = layout.steps
        if self.settings.even_batches and self.kind != "sequential" and _is_short(layout):
            return steps - 1
        while steps and not layout.span(members.rank, steps - 1):
            steps -= 1
        return steps

    def _steps(self, start: Position, parts: Sequence[OrderPart], members: Members) -> Steps:
        empty = [members.ranks[member] for member, part in enumerate(parts) if not part.left]
        if self.settings.even_batches and 0 < len(empty) < len(parts):
            raise ValueError(
                f"there is no sample on {name_ranks(empty)}, so the ranks cannot take the same steps. Give every rank "
                "data or, if they need not, as in evaluation, pass even_batches=False."
            )
        layout = self._layout(parts, members)
        steps = layout.steps
        if _is_short(layout):
            is_evaluation = self.kind == "sequential" and not start.is_mid_epoch
            left = layout.done(steps) - layout.done(steps - 1)
            steps -= not self._takes_short_step(left, members, is_evaluation)
        yield from self._run(start, parts, layout, members, steps, is_final=True)

    def _run(
        self, start: Position, parts: Sequence[OrderPart], layout: Layout, members: Members, steps: int, is_final: bool
    ) -> Steps:
        own = parts[members.rank if self.is_presplit else 0]
        lookup, done = self._lookup(start, own, members), 0
        earlier = sum(part.size - part.left + (part.draw.start if part.draw else 0) for part in parts)
        for step in range(steps):
            if not (span := layout.span(members.rank, step)):
                return
            indices = [index for positions in select(own.unread, span) for index in lookup(positions)]
            before, done = done, layout.done(step + 1)
            if is_final and step == steps - 1:
                locate = functools.partial(start.start_of, start.epoch + 1)
            else:
                locate = functools.partial(_position_before, step + 1, start, parts, layout)
            yield Step(indices, earlier + before, len(indices) * members.size / (done - before), locate)

    def _fit(self, position: Position) -> Position:
        members = self.members()
        for part in super()._fit(position).parts:
            if len(part.unread) > 1 and (self.kind != "sequential" or self.is_presplit):
                raise ValueError("it has gaps in an order that is read from start to end")
        if position.parts and not isinstance(self, DrawnOrder):
            saved, own = [part.size for part in position.parts], self._sizes(members)
            if saved != own:
                raise ValueError(f"its order has {saved} samples, and this loader's has {own}")
        return position

    def _from_v1(self, start: Position, steps: int, order: Any) -> Position:
        if order is not None:
            raise ValueError("it holds what a sampler drew, and this loader has no such sampler")
        members = self.members()
        sizes = self._sizes(members)
        offsets = self._steps_v1(sum(sizes), steps, members)
        if self.is_presplit:
            done = [len(partition.strided(0, offsets[steps], rank, members.size)) for rank in range(members.size)]
            return replace(start, parts=tuple(OrderPart(sizes[0], (range(own, sizes[0]),)) for own in done))
        layout = (partition.Blocks if self.kind == "sequential" else partition.Strided)(offsets, members.size, 0)
        return _position_before(steps, start, _whole(sizes), layout)

    def _steps_v1(self, size: int, steps: int, members: Members, sizes: Any = None) -> partition.Offsets:
        """The steps of an epoch as version 1 counted them, which must be more than `steps`."""
        if self.settings.batch_size is None:
            offsets = partition.Offsets(partition.even_out(sizes, members.size, merge=False))
        else:
            rules = {"drop_last": self.settings.drop_last, "merge": False}
            offsets = partition.fixed_steps(size, self.settings.batch_size, members.size, **rules)
        if steps >= len(offsets):
            raise ValueError(f"step={steps} is past the end of an epoch, which has {len(offsets)} steps")
        return offsets


class ShuffledOrder(FixedOrder):
    """A new permutation in each epoch."""

    kind = "shuffled"

    def _lookup(self, start: Position, part: OrderPart, members: Members) -> Lookup:
        generator = torch.Generator().manual_seed(start.seed_for(members.rank) + start.epoch)
        # The type does not change the permutation.
        dtype = torch.int32 if part.size < 1 << 31 else torch.int64
        order = torch.randperm(part.size, generator=generator, dtype=dtype, device="cpu").numpy()
        if self.settings.split != "samples":
            return functools.partial(_slice, order, 1)
        return functools.partial(_slice, np.ascontiguousarray(order[members.rank :: members.size]), members.size)


class DrawnOrder(FixedOrder):
    """What the user's sampler draws. It may be random in any way, since it is drawn once and then kept."""

    kind = "sampler"
    _counted: tuple[Any, int] = (None, 0)
    """The number of batches in the latest draw, and what the loader knew before it."""

    def open(self, members: Members, options: Mapping[str, Any]) -> tuple[Position, Steps]:
        start = self._start(members)
        drawer = samplers.Drawer(self.sampler, self.kind == "batch_sampler", start.seed_for(members.rank), start.epoch)
        parts = start.parts
        if not parts or parts[0].draw is None:
            drawn = self._draw(drawer.draw, members)
            parts = tuple(replace(new, unread=old.unread) for new, old in zip(drawn, parts or drawn, strict=True))
        self._compare(parts[0].draw.indices, {}, members, options)
        if not _goes_on(parts[0]):
            whole = [OrderPart.whole(part.size, part.draw) for part in parts]
            self._counted = (members.size, self.lengths()), self._count(whole, members)
        return start, self._segments(start, parts, drawer, members)

    def count_batches(self) -> int:
        known, count = self._counted
        return count if known == (self.members().size, self.lengths()) else self._estimate()

    def _estimate(self) -> int:
        return super().count_batches()

    def _draw(self, draw: Callable[[], Draw], members: Members) -> tuple[OrderPart, ...]:
        tag = "the order that a sampler drew"
        if self.is_presplit:
            draws = members.gather(draw, tag)
            if any(one.taken for one in draws):
                raise ValueError(
                    "a sampler of one rank's own samples goes on far past its length. Give it a right __len__ or, if "
                    "it is endless, write it as for one process and leave split= out."
                )
        else:
            draws = []
            members.gather(lambda: None if members.rank else draws.append(draw()), tag)
            draws = broadcast(draws, members.ranks[0], group=members.group, tag=tag)
        return tuple(OrderPart.whole(len(one.indices), one) for one in draws)

    def _segments(
        self, start: Position, parts: Sequence[OrderPart], drawer: samplers.Drawer, members: Members
    ) -> Steps:
        while _goes_on(part := parts[0]):
            # The later steps wait for the next segment, since only the epoch's true end may be evened out.
            layout = self._layout(parts, members)
            steps = layout.steps // 2
            yield from self._run(start, parts, layout, members, steps, is_final=False)
            done = part.size - part.left + layout.done(steps)
            parts = self._draw(functools.partial(drawer.draw, part.draw, done), members)
        yield from self._steps(start, parts, members)

    def _lookup(self, start: Position, part: OrderPart, members: Members) -> Lookup:
        assert part.draw
        return functools.partial(_slice, part.draw.indices, 1)

    def _from_v1(self, start: Position, steps: int, order: Any) -> Position:
        if self.is_presplit:
            return super()._from_v1(start, steps, order)
        if order is None:
            raise ValueError("it was not saved by a loader with a sampler that draws")
        sizes = None if self.settings.batch_size else list(map(len, order))
        indices = order if sizes is None else itertools.chain.from_iterable(order)
        indices = samplers.pack(int(index) if isinstance(index, float) else index for index in indices)
        done = self._steps_v1(len(indices), steps, self.members(), sizes)[steps]
        draw = Draw(indices, None if sizes is None else samplers.pack(filter(None, sizes)))
        return replace(start, parts=(OrderPart(len(indices), (range(done, len(indices)),), draw),))


class DrawnBatches(DrawnOrder):
    """What the user's batch sampler draws."""

    kind = "batch_sampler"

    def count_samples(self) -> int:
        raise TypeError("only the batch sampler knows how many samples an epoch has. len(loader) counts its batches.")

    def _estimate(self) -> int:
        members, drop_last = self.members(), self.settings.drop_last
        if isinstance(self.sampler, Sequence) and not self.is_presplit:
            draw = samplers.Drawer(self.sampler, True, 0, 0).draw()
            return self._count([OrderPart.whole(len(draw.indices), draw)], members)
        batches = (min if drop_last else max)(self._sizes(members))
        if self.settings.split == "batches":
            return batches // members.size if drop_last else -(-batches // members.size)
        return batches

    def _layout(self, parts: Sequence[OrderPart], members: Members) -> Layout:
        rules = {"drop_last": self.settings.drop_last, "merge": self.settings.even_batches}
        sizes = [samplers.sizes_after(part.draw.sizes, part.size - part.left) for part in parts]  # type: ignore[arg-type, union-attr]
        if self.is_presplit:
            return partition.LocalBatches(sizes, **rules)
        if self.settings.split == "batches":
            offsets = partition.Offsets(partition.fill_last_step(sizes[0], members.size, **rules))
            return partition.WholeBatches(offsets, members.size)
        offsets = partition.varying_steps(sizes[0], members.size, merge=rules["merge"])
        return partition.Strided(offsets, members.size, parts[0].size - parts[0].left)


class DistributedOrder(FixedOrder):
    """torch's own `DistributedSampler`. Its ranks take turns at one order, so an epoch can go on on other ranks."""

    kind = "distributed_sampler"

    def __init__(self, dataset: Any, sampler: DistributedSampler[Any], settings: Settings, seed: int) -> None:
        super().__init__(dataset, sampler, replace(settings, split="samples"), seed)
        if (padding := sampler.total_size - len(sampler.dataset)) > 0:  # type: ignore[arg-type]
            warnings.warn(
                f"this DistributedSampler repeats {padding} samples in each epoch. "
                f"Leave it out, and pass shuffle={sampler.shuffle}, to read each sample once.",
                stacklevel=4,
            )

    def _sizes(self, members: Members) -> list[int]:
        return [self.sampler.total_size]

    def _indices(self) -> tuple[Any, dict[str, Any]]:
        seed = self.sampler.seed if self.sampler.shuffle else None
        return range(len(self.sampler.dataset)), {"DistributedSampler's seed": [seed]}

    def _lookup(self, start: Position, part: OrderPart, members: Members) -> Lookup:
        return functools.partial(_slice, samplers.pack(self.sampler), members.size)

    def _fit(self, position: Position) -> Position:
        size = self.sampler.total_size  # Its padding depends on the number of ranks.
        parts = [OrderPart(size, (range(min(part.size - part.left, size), size),)) for part in position.parts]
        return super()._fit(replace(position, parts=tuple(parts)))


def _slice(indices: Any, stride: int, span: range) -> list[Any]:
    """The indices at some positions of an order, of which `indices` holds every `stride`-th."""
    found: list[Any] = indices[span[0] // stride : span[-1] // stride + 1 : max(span.step // stride, 1)].tolist()
    return found


def _whole(sizes: Sequence[int]) -> tuple[OrderPart, ...]:
    return tuple(map(OrderPart.whole, sizes))


def _goes_on(part: OrderPart) -> bool:
    return bool(part.draw and part.draw.taken)


def _is_short(layout: Layout) -> bool:
    """Whether some rank has no sample in the last step."""
    return bool(layout.steps) and not all(layout.span(rank, layout.steps - 1) for rank in range(layout.ranks))


def _position_before(step: int, start: Position, parts: Sequence[OrderPart], layout: Layout) -> Position:
    unread = layout.unread(step, [part.left for part in parts])
    after = []
    for part, spans in zip(parts, unread, strict=True):
        left = tuple(positions for span in spans for positions in select(part.unread, span))
        after.append(replace(part, unread=left or (range(part.size, part.size),)))
    return replace(start, parts=tuple(after))
