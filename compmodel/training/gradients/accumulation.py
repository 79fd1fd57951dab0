"""`accumulate`: windows of batches, each with the gradient of one process's mean over all of it."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, SupportsFloat

from torch import nn

from compmodel import tree
from compmodel.api import GroupLike, broadcast, group_of
from compmodel.collectives.group import Group
from compmodel.reporting import name_type
from compmodel.training.gradients.auto import group_averaging, no_sync
from compmodel.training.gradients.loss import checked_count, gather_counts


class Window[Batch]:
    """The batches of one optimizer step, each with the factor for its mean loss."""

    def __init__(self, model: nn.Module, parts: Sequence[tuple[Batch, float]], count: float) -> None:
        self.count = count
        """The sum of the counts of all ranks' batches."""
        self._model, self._parts, self._pause = model, parts, contextlib.ExitStack()

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        with self._pause:
            self._pause.enter_context(no_sync(self._model))
            yield from self._parts[:-1]
        yield from self._parts[-1:]

    def close(self) -> None:
        """End `no_sync`, for a loop that was left early."""
        self._pause.close()


def accumulate[Batch](
    batches: Iterable[Batch],
    model: nn.Module,
    size: int,
    *,
    count: Callable[[Batch], SupportsFloat] | None = None,
    group: GroupLike = None,
) -> Generator[Window[Batch]]:
    """Windows of `size` batches. Each window is a collective, and yields `(batch, weight)` for a backward pass each.

    With a batch's mean loss times its weight, a window's gradient is that of the mean over all its samples on all
    ranks, or over whatever `count(batch)` counts. All but its last batch run under `no_sync(model)`.
    `group` defaults to the one that averages the model.
    """
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"size={size!r} is not a positive integer. Pass the number of batches in an optimizer step.")
    if not (count is None or callable(count)):
        raise TypeError(f"count={count!r} is not a function. Pass one that takes a batch, and returns its count.")
    averaging = group_averaging(model)
    return _windows(batches, model, int(size), count or _samples_in, group_of(averaging if group is None else group))


def _windows[Batch](
    batches: Iterable[Batch], model: nn.Module, size: int, count: Callable[[Batch], SupportsFloat], members: Group
) -> Generator[Window[Batch]]:
    for taken in itertools.chain(_batched(batches, size), itertools.repeat([])):
        rows = gather_counts(lambda: [checked_count(count(batch)) for batch in taken], members, "accumulate")  # noqa: B023
        if not any(rows):
            return
        own, total = rows[members.ranks.index(members.global_rank)], math.fsum(itertools.chain(*rows))
        # The mean loss of a batch that counts nothing is NaN, which no weight would cancel.
        parts = [(batch, number * members.size / total) for batch, number in zip(taken, own, strict=True) if number]
        lengths = [sum(map(bool, row)) for row in rows]
        spare = [batch for batch, _ in parts[-1:]]
        if 0 in lengths and total:
            lent = broadcast(spare, members.ranks[lengths.index(max(lengths))], group=members, tag="accumulate")
            spare = spare or lent
        # Under FSDP or `sync_bn` every pass is a collective, so all ranks make equally many.
        parts += [(batch, 0.0) for batch in spare] * (max(lengths) - len(parts))
        with contextlib.closing(Window(model, parts, total)) as window:
            yield window


def _batched[Batch](batches: Iterable[Batch], size: int) -> Iterator[list[Batch]]:
    """Nothing is read ahead, so after a window a loader's state is the place to resume from."""
    taken = []
    for batch in batches:
        taken.append(batch)
        # A loader's pass must not end before its last window does.
        if len(taken) == size or getattr(batches, "at_last_batch", False):
            yield taken
            taken = []
    yield taken


def _samples_in(batch: Any) -> int:
    tree.flatten(batch, leaves := list[Any]())
    lengths = {leaf.shape[0] for leaf in leaves if getattr(leaf, "shape", None)}
    if len(lengths) == 1:
        return int(lengths.pop())
    if not lengths and isinstance(batch, list) and len(leaves) == len(batch):
        return len(batch)
    found = f"tensors of the lengths {sorted(lengths)}" if lengths else "no tensor with a dimension"
    raise ValueError(
        f"a batch, of type {name_type(type(batch))}, has {found}, so its samples cannot be counted. "
        "Pass count=, a function of the batch."
    )
