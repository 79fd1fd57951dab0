"""Noticing that the ranks hold different data, from a bounded number of samples.

Ranks divide data by position. If one position holds different samples on different ranks, some are used twice and
others never.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from compmodel.api import all_gather, broadcast
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.training import randomness
from compmodel.training.data.members import Members
from compmodel.training.data.outlines import Digest, Outline, differences, outline, spread
from compmodel.training.data.source import length_of
from compmodel.training.data.workers import Workers, load

_TAG = "samples that the ranks compare"
_IN_MEMORY, _LOADED, _CONTAINERS = 32, 8, 8
# A field that a fair coin decides would look fixed, and different on two ranks, once in 2**33 times.
_REREADS = 16
# This many samples that come up twice are no accident.
_RECURRING = 8


class Comparison:
    """Compares a map-style dataset between the ranks, at the first pass and whenever it is seen to have changed."""

    def __init__(self, subject: str, remedy: str) -> None:
        self._subject, self._remedy = subject, remedy
        self._compared: Any = None

    def run(
        self, dataset: Any, order: Any, members: Members, options: Mapping[str, Any] | None, **lists: Sequence[Any]
    ) -> None:
        """Raise on every member if their datasets or other `lists` differ. `order` holds indices that are valid.

        `options` are those for torch's `DataLoader`. With `None`, only what lies in memory is compared.
        """
        if members.size == 1:
            return
        found = list(itertools.islice(_containers(dataset), _CONTAINERS))
        named = [(type(one).__name__, one) for one in found if one is not None] + list(lists.items())
        marks = [list(members.ranks), length_of(dataset), [_marks(one) for _, one in named]]
        news = _gather((marks != self._compared, len(named) - len(lists) < len(found)), members)
        if not any(has_changed for has_changed, _ in news):
            return
        own: dict[tuple[int, str], Outline] = {}
        for number, (name, one) in enumerate(named):
            own[number, f"in the length of the {name}"] = outline(len(one))
            own |= {(number, f"at [{place}] of the {name}"): outline(item) for place, item in _picks(one)}
        first = _of_first(own, members)
        unlike = (key[1] for key in own if key in first and differences(own[key], first[key]))
        self._refuse(_gather(next(unlike, None), members), members)
        if options is not None and any(is_opaque for _, is_opaque in news):
            indices = [order[place] for place in spread(len(order), _LOADED)]
            self._compare_loaded(_Reader(dataset, indices), members, options)
        self._compared = marks

    def _compare_loaded(self, reader: "_Reader", members: Members, options: Mapping[str, Any]) -> None:
        own = _ask(reader, None, options)
        first = _of_first(own, members)
        # A field that is the same in all of a rank's samples, such as the name of its host, says nothing of them.
        settings = _constant_fields(own) & _constant_fields(first)
        suspects = {
            (place, field)
            for place, pair in enumerate(zip(own, first, strict=False))
            for field in differences(*pair) - settings
        }
        everyone = _gather(suspects, members)
        if not any(everyone):
            return
        varying = set().union(*_gather(_ask(reader, (own, set().union(*everyone)), options), members))
        found = [min(theirs - varying, default=None) for theirs in everyone]
        self._refuse(
            [one and f"in the field {one[1].strip()} at index {reader.name(one[0])}" for one in found], members
        )

    def _refuse(self, places: Sequence[str | None], members: Members) -> None:
        if others := list(itertools.compress(members.ranks, places)):
            raise MismatchError(
                f"the {self._subject} on {name_ranks(others)} are not those on rank {members.ranks[0]}, as seen "
                f"{next(filter(None, places))}, so some would be used twice and others never. {self._remedy} Sort what "
                "comes from a set or a directory, and shuffle or split it with one seed on all ranks. If they differ "
                "only in form, pass check=False.",
                ranks=others,
            )


def _gather[T](value: T, members: Members) -> list[T]:
    return all_gather(value, group=members.group, tag=_TAG, timeout=members.timeout)


def _of_first[T](value: T, members: Members) -> T:
    return broadcast(value, members.ranks[0], group=members.group, tag=_TAG, timeout=members.timeout)


def _picks(container: Any) -> list[tuple[int, Any]]:
    return [(place, container[place]) for place in spread(len(container), _IN_MEMORY)]


def _marks(container: Any) -> Any:
    """They change if a container is reordered. A `collate_fn` may well alter a list's items, which must not count."""
    if isinstance(container, list | tuple):
        return [id(item) for _, item in _picks(container)]
    if isinstance(container, np.ndarray) or (
        isinstance(container, torch.Tensor) and container.layout is torch.strided and not container.is_nested
    ):
        return outline(container[spread(len(container), _IN_MEMORY)])
    return [outline(item) for _, item in _picks(container)]


def _containers(dataset: Any) -> Iterator[Any]:
    """The lists and arrays that a dataset consists of, with `None` for each part that runs code to load a sample."""
    kind = type(dataset)
    if kind in (list, tuple, range, str, bytes, torch.Tensor, np.ndarray, np.memmap):
        yield dataset
    elif kind is Subset:
        yield from itertools.chain(_containers(dataset.indices), _containers(dataset.dataset))
    elif kind in (TensorDataset, ConcatDataset):
        parts = dataset.tensors if kind is TensorDataset else dataset.datasets
        for place in spread(len(parts), _CONTAINERS):
            yield from _containers(parts[place])
    else:
        yield None


def _constant_fields(outlines: Sequence[Outline]) -> set[str]:
    known = list(filter(None, outlines))
    return {field for field in known[0] if len({one.get(field) for one in known}) == 1} if len(known) > 1 else set()


def _ask(reader: "_Reader", request: Any, options: Mapping[str, Any]) -> Any:
    """In a worker, if the loader has any. A file that a dataset opens at first use must not be open when they start."""
    if not options.get("num_workers"):
        return reader[request]
    options = {**options, "num_workers": 1, "persistent_workers": False, "pin_memory": False, "timeout": 0}
    with Workers().fetch(reader, iter([request]), options, 0, 0) as answers:
        (answer,) = answers
    return answer


class _Reader:
    """Reads a few samples, with the same draws from the global generators on every rank."""

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self.dataset = dataset
        self._indices = [index.item() if isinstance(index, np.generic) else index for index in indices]

    def __getitem__(self, request: tuple[list[Outline], set[tuple[int, str]]] | None) -> Any:
        """The samples' outlines. Given those, and some of their fields: the fields that vary from read to read."""
        if request is None:
            return list(map(self._read, range(len(self._indices))))
        before, suspects = request
        varying: set[tuple[int, str]] = set()
        for place, earlier in enumerate(before):
            left = {field for at, field in suspects if at == place}
            for _ in range(_REREADS):
                if not left:
                    break
                again = self._read(place)
                changed = {field for field in left if again.get(field) != earlier.get(field)}
                left -= changed
                varying.update((place, field) for field in changed)
        return varying

    def name(self, place: int) -> str:
        """For an error."""
        return repr(self._indices[place])

    def _read(self, place: int) -> Outline:
        with randomness.Private(place):
            try:
                samples = load(self.dataset, [self._indices[place]])
            except Exception:  # The rank whose sample it is will raise this, in its turn.
                return {}
        return outline(samples[0] if type(samples) is list and len(samples) == 1 else samples)


def are_one_stream(first: Sequence[Outline], own: Sequence[Outline], again: Sequence[Outline]) -> bool:
    """Whether the start of the first rank's stream, and two readings of this rank's, show that they are one stream."""
    has_proof, all_recur = False, []
    for field in {field for one in own for field in one}:
        theirs, ours, repeated = ([one.get(field) for one in reading] for reading in (first, own, again))
        if len(values := set(ours)) == 1:
            continue
        if ours == repeated:  # It is not random. An augmentation that is rare may still have changed a few.
            if 4 * sum(map(_are_near, theirs, ours)) < 3 * max(len(theirs), len(ours)):
                return False
            has_proof = True
            continue
        # The order is random, or this field is. One stream shares as many values with another's copy as with itself.
        shared, recurring = len(values.intersection(theirs)), len(values.intersection(repeated))
        if recurring >= min(_RECURRING, len(values)) and 4 * shared < recurring:
            return False
        all_recur.append(shared >= min(_RECURRING, len(values) / 2))
        has_proof |= all_recur[-1] and len(values) == len(ours)  # Labels would recur in any two streams.
    return has_proof or (bool(all_recur) and all(all_recur))


def _are_near(first: Digest | None, second: Digest | None) -> bool:
    return first.is_near(second) if first and second else first == second
