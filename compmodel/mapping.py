"""`map`: each rank takes the next item when it is free.

The group's first member hands out the items' numbers, from a thread, so that it can work too.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from compmodel import api
from compmodel.collectives.group import Group
from compmodel.errors import CollectiveTimeout, Error, MismatchError, PeerError, UnsupportedValueError
from compmodel.reporting import name_ranks
from compmodel.torch_private import never_compiled
from compmodel.training.data.comparison import Comparison
from compmodel.training.data.members import Members

_TAG = "cm.map"
# A function in plain Python keeps the interpreter lock for this long from the thread that hands out items.
_SWITCH_SECONDS = 2e-4


@never_compiled
def map[Item, Result](  # noqa: A001
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    progress: bool = False,
    check: bool = True,
    group: api.GroupLike = None,
    timeout: api.Timeout = None,
) -> list[Result]:
    """`[function(item) for item in items]` on every rank, with each item done once, by whichever rank is free.

    It is a collective: all members pass the same items, which are compared unless `check=False`. If `function`
    raises, all raise `PeerError`, and the group still works. `progress` shows one bar for the job. `timeout` is how
    long a rank waits for the others' last items.
    """
    members = api.group_of(group, timeout)
    indexed = _agree_on(items, members, check, timeout)

    results, failure, cause = {}, None, None
    schedule = _Schedule(members, len(indexed), progress)
    try:
        for index in schedule:
            try:
                results[index] = function(indexed[index])
            except Exception as error:
                failure, cause, schedule.has_failed = (index, traceback.format_exc()), error, True
        gathered = api.all_gather((results, failure), group=members, tag=_TAG, timeout=timeout)
    except UnsupportedValueError:
        raise
    except BaseException as error:
        members.abandon(error)
        raise
    finally:
        schedule.close()

    if failures := [(*failure, rank) for rank, (_, failure) in zip(members.ranks, gathered, strict=True) if failure]:
        index, text, rank = min(failures)
        raise PeerError(f"cm.map failed at item {index}, on rank {rank}:\n{text}", ranks=[rank]) from cause
    results = {index: result for theirs, _ in gathered for index, result in theirs.items()}
    return [results[index] for index in range(len(indexed))]


def _is_indexed(items: Any) -> bool:
    """Whether an item can be read alone, by its position. Mappings and pandas' objects index by their keys."""
    return hasattr(items, "__getitem__") and hasattr(items, "__len__") and not hasattr(items, "keys")


def _agree_on(items: Any, group: Group, check: bool, timeout: api.Timeout) -> Any:
    """The items, in a form that can be indexed. If they are not the same on every rank, all raise."""
    members, remedy = Members.of(group, timeout), "Pass the same items on every rank."

    def prepare() -> tuple[int, bool]:
        nonlocal items
        if not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise TypeError(f"cm.map cannot iterate over items={items!r} on rank {group.global_rank}. {remedy}")
        items = items if _is_indexed(items) else list(items)
        return len(items), type(items) in (list, tuple, range)

    counts, are_lists = zip(*members.gather(prepare, _TAG), strict=True)
    if others := [rank for rank, count in zip(group.ranks, counts, strict=True) if count != counts[0]]:
        raise MismatchError(
            f"cm.map got {counts[0]} items on rank {group.ranks[0]}, but not on {name_ranks(others)}. {remedy}",
            ranks=others,
        )
    if check and all(are_lists):
        with contextlib.suppress(UnsupportedValueError):  # They are then compared as any others are.
            api.assert_same({"items": items}, group=group, tag=_TAG, timeout=timeout)
            return items
    if check:
        Comparison("items", remedy).run(items, range(counts[0]), members, {})
    return items


class _Schedule:
    """The numbers of one rank's items. Its first is its place in the group."""

    has_failed = False
    """Once a rank says so, no more items are handed out."""

    def __init__(self, group: Group, count: int, shows_progress: bool) -> None:
        self._group, self._count, self._place = group, count, group.ranks.index(group.global_rank)
        self._next, self._lock = group.size, threading.Lock()
        self._is_dynamic = group.size > 1 and group.messages is not None and group.messages.are_supported
        self._cleanup, self._bar = contextlib.ExitStack(), None
        if shows_progress and self._place == 0:
            from tqdm.auto import tqdm

            self._bar = self._cleanup.enter_context(tqdm(total=count, unit="item"))
        if self._is_dynamic and self._place == 0:
            self._cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(min(_SWITCH_SECONDS, sys.getswitchinterval()))
            server = threading.Thread(target=self._serve, name="cm.map", daemon=True)
            server.start()
            self._cleanup.callback(server.join, 2)

    def __iter__(self) -> Iterator[int]:
        index, group = self._place, self._group
        while index < self._count:
            yield index
            if not self._is_dynamic:
                self._advance(min(group.size, self._count - index))
                index = self._count if self.has_failed else index + group.size
            elif self._place == 0:
                index = self._hand_out(self.has_failed)
            else:
                api.send(self.has_failed, group.ranks[0], group=group, tag=_TAG)
                index = api.recv(group.ranks[0], group=group, tag=_TAG)

    def close(self) -> None:
        """End the thread and the bar."""
        self._cleanup.close()

    def _hand_out(self, has_failed: bool) -> int:
        with self._lock:
            self._advance(1)
            index, self._next = (self._count, self._count) if has_failed else (self._next, self._next + 1)
            return index

    def _advance(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done)

    def _serve(self) -> None:
        working = set(self._group.ranks[1 : self._count])
        while working and self._group.messages:
            try:
                rank, has_failed = api.recv_any(group=self._group, tag=_TAG)
                if (index := self._hand_out(has_failed)) >= self._count:
                    working.discard(rank)
                api.send(index, rank, group=self._group, tag=_TAG)
            except CollectiveTimeout:  # An item may take that long. Those who wait for it keep the time.
                continue
            except Error as error:  # The others stop too, and learn the cause when the results are gathered.
                working.difference_update(getattr(error, "ranks", None) or set(working))
                self._next = self._count
