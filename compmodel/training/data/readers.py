"""Reading one rank's stream from a position, in chunks, with or without workers.

The `DataLoader` sees a map-style dataset whose indices are requests for the next chunk. That is how an epoch and a
position reach persistent workers, and how each chunk comes back with the position after it.
"""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings

from compmodel.training import randomness
from compmodel.training.data.samplers import set_epoch
from compmodel.training.data.sketches import have_one_order, sketch
from compmodel.training.data.state import Cursor, Position, StreamPart, decode, derive_seed, encode
from compmodel.training.data.workers import Workers

# A cursor holds a sketch of this many samples.
_HEAD = 8
_NOT_REPEATED = (
    "this stream does not start as it did when the state was saved, so what is left of its epoch is not known. Make "
    "its order follow from set_epoch or the global generators, or give it state_dict and load_state_dict. To go on "
    "with the next epoch, call loader.set_epoch(loader.epoch + 1). If only the samples are random, pass check=False."
)


class Chunk(NamedTuple):
    """Consecutive samples of one worker."""

    samples: list[Any]
    worker: int
    end: Cursor
    has_ended: bool


class _Opening(NamedTuple):
    seed: int
    """This reader's."""
    order_seed: int | None
    shared_seed: int
    epoch: int
    cursor: Cursor
    rank: int
    ranks: int
    loads: int
    """How many states the loader has loaded."""


@dataclass
class History:
    """What has been done to a stream with a `state_dict` in this process. Its passes all change the one object."""

    reader: int = 0
    """The `id` of the reader that used it last."""
    starts: dict[int, str | None] = field(default_factory=dict)
    """Its state before each epoch was first opened."""
    after_first: dict[int, str | None] = field(default_factory=dict)
    """Its state after the first sample of that epoch."""
    unfinished: tuple[int, int] | None = None
    """The epoch that it is in the middle of, and how many states the loader had loaded when that was opened."""
    has_warned: bool = False


@dataclass
class Stream:
    """The user's stream, with what its passes share."""

    dataset: Any
    checks: bool
    workers: Workers = field(default_factory=Workers)
    history: History = field(default_factory=History)
    loads: int = 0

    def read(
        self, start: Position, part: StreamPart, size: int, options: Mapping[str, Any], place: tuple[int, int]
    ) -> Generator[Chunk | Exception]:
        """The chunks from `part` on, with each exception in its place. `place` is this reader's, and their number."""
        count = len(part.cursors)
        # Workers divide a stream among themselves, so an epoch ends with as many as it began with.
        workers = options["num_workers"] if max(options["num_workers"], 1) == count else count
        options = {**options, "num_workers": workers, "pin_memory": False}
        seed, epoch = start.seed_for(place[0]) if part.seed is None else part.seed, start.epoch
        openings = [
            (
                size * (worker >= part.turn),
                _Opening(seed, part.order_seed, start.seed, epoch, cursor, *place, self.loads),
            )
            for worker, cursor in enumerate(part.cursors)
        ]
        ended: set[int] = set()
        # The requests end after the last worker has, and torch then stops the workers as usual.
        further = itertools.takewhile(lambda _: len(ended) < count, itertools.repeat((size, None)))
        requests: Iterator[Any] = itertools.chain(openings, further)
        with self.workers.fetch(
            _Reader(self.dataset, self.history, self.checks), requests, options, seed, epoch
        ) as chunks:
            while True:
                try:
                    chunk = next(chunks)
                except StopIteration:
                    return
                except Exception as error:
                    yield error
                    continue
                if chunk.has_ended:
                    ended.add(chunk.worker)
                if chunk.samples:
                    yield chunk

    def peek(self, count: int, start: Position, part: StreamPart, size: int, options: Mapping[str, Any]) -> list[Any]:
        """What `head` gives of a reading. No worker stays, and a stream that keeps its place in itself is put back."""
        once = Stream(self.dataset, self.checks, history=self.history, loads=self.loads)
        with contextlib.closing(once.read(start, part, size, options, (0, 1))) as chunks:
            samples = head([], chunks, count)
        if samples and start.epoch in self.history.starts:
            with randomness.Private(start.seed + start.epoch):
                _Reader(self.dataset, self.history, self.checks).seek(None, start.epoch)
        return samples


def head(read: list[Chunk | Exception], chunks: Iterator[Chunk | Exception], count: int) -> list[Any]:
    """The first `count` samples, or those before an exception. `read` holds the chunks so far, and gets the others."""
    samples: list[Any] = []
    for number, chunk in enumerate(itertools.chain(list(read), chunks)):
        if number == len(read):
            read.append(chunk)
        if isinstance(chunk, Exception):
            break
        samples += chunk.samples
        if len(samples) >= count:
            break
    return samples[:count]


class _Reader:
    """Answers the requests of one pass, in a worker or in the rank's own process."""

    def __init__(self, stream: Any, history: History, checks: bool) -> None:
        self.dataset, self._history, self._checks = stream, history, checks
        self._can_seek = _can_seek(stream)

    def __getitem__(self, request: tuple[int, _Opening | None]) -> Chunk:
        size, opening = request
        info = get_worker_info()
        worker = info.id if info else 0
        if opening:
            self._opening, self._cursor = opening, opening.cursor
            self._samples: Iterator[Any] | None = None
            self._error: Exception | None = None
            self._has_ended = False
        if error := self._error:
            self._error = None
            raise error
        if self._has_ended or not size:
            return Chunk([], worker, self._cursor, self._has_ended)
        # A nested pass has moved a stream that keeps its place in itself.
        if self._samples is None or (self._can_seek and self._history.reader != id(self)):
            self._has_ended = True
            self._seed = derive_seed(self._opening.seed, worker) + self._opening.epoch
            order_seed = self._opening.order_seed
            self._randomness = randomness.Private(
                self._seed if order_seed is None else derive_seed(order_seed, worker) + self._opening.epoch
            )
            with self._randomness:
                self._samples = self._open(worker, info.num_workers if info else 1)
            self._has_ended = False
        with self._randomness:
            return self._read(self._samples, size, worker)

    def _read(self, stream: Iterator[Any], size: int, worker: int) -> Chunk:
        samples: list[Any] = []
        # Chunks end where they did before a checkpoint, so that the workers' samples come in the same order.
        wanted = size - self._cursor.offset % size
        try:
            samples.extend(itertools.islice(stream, wanted))
            self._has_ended = len(samples) < wanted
        except Exception as error:
            self._error = error  # Raised at the next request, after the samples before it.
        if self._has_ended:
            self._history.unfinished = None
        offset = self._cursor.offset + len(samples)
        # A stream that has ended may have gone back to its start.
        snapshot = self._snapshot() if len(samples) == wanted else None
        if snapshot:
            self._seed_at(offset)
        end = replace(self._cursor, offset=offset)
        if snapshot:
            end = Cursor(offset, snapshot, offset)
        elif self._checks and self._cursor.offset < _HEAD:
            known = end.head.split()[: self._cursor.offset]
            if len(known) == self._cursor.offset:  # No exception has left a gap.
                end = replace(end, head=" ".join([*known, *map(sketch, samples[: _HEAD - len(known)])]))
        self._cursor = end if self._error is None else replace(end, offset=offset + 1)
        return Chunk(samples, worker, end, self._has_ended)

    def _open(self, worker: int, workers: int) -> Iterator[Any]:
        _, order_seed, seed, epoch, _, rank, ranks, loads = self._opening
        if isinstance(self.dataset, IterDataPipe):  # What torch's loader does for these.
            graph_settings.apply_sharding(self.dataset, workers * ranks, worker * ranks + rank)
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed + epoch))
        set_epoch(self.dataset, epoch)
        history = self._history
        if (
            history.unfinished
            and history.unfinished[1] != loads
            and (start := history.starts.get(history.unfinished[0]))
        ):
            self.dataset.load_state_dict(decode(start))  # A loaded epoch must not begin where that one was left.
        history.unfinished = None
        cursor = self._cursor if self._can_seek else Cursor(self._cursor.offset, head=self._cursor.head)
        if cursor.snapshot:
            samples = self._resume(cursor.snapshot, cursor.snapshot_offset, epoch)
        else:
            samples = self.seek(None, epoch) if self._can_seek else iter(self.dataset)
            if order_seed is not None:
                samples = _started(samples)
                self._seed_at(0)
        history.unfinished, failure = (epoch, loads) if self._can_seek else None, None
        saved, again = cursor.head.split()[: cursor.offset] if self._checks and not cursor.snapshot else [], []
        for offset in range(cursor.snapshot_offset, cursor.offset):
            try:
                sample = next(samples)
            except StopIteration:
                raise ValueError(
                    f"the stream ended after {offset} samples, and the loaded state was saved after {cursor.offset}. "
                    "It is another stream's state. To start an epoch afresh, call loader.set_epoch(epoch) instead."
                ) from failure
            except Exception as error:  # The saved run met this one too, and went on.
                failure = error
                continue
            if offset < len(saved):
                again.append(sketch(sample))
                if len(again) == len(saved) and not have_one_order(saved, again):
                    raise ValueError(_NOT_REPEATED)
        return samples

    def _seed_at(self, offset: int) -> None:
        """The random numbers after a snapshot must follow from its place alone, since a resumed run starts there."""
        randomness.seed_host("stream", self._seed, offset)

    def _resume(self, snapshot: str, offset: int, epoch: int) -> Iterator[Any]:
        """The stream from a snapshot on, with the random numbers that it had there in the saved run."""
        at_start = randomness.get_states(host_only=True)
        samples = self.seek(snapshot, epoch)
        self._seed_at(offset)
        unused, started = randomness.upcoming(), _started(samples)
        if randomness.upcoming() == unused:
            return started
        # It may have drawn for that sample, or to set up the epoch, as for a permutation. A new iterator does the
        # latter again, and so draws more for the second sample than this one does.
        second, going_on = self._snapshot(), self._draws_of_next(samples)
        del samples, started
        sets_up = second is None or self._draws_of_next(self.seek(second, epoch)) != going_on
        randomness.set_states(at_start)
        samples = self.seek(snapshot, epoch)
        if not sets_up:
            self._seed_at(offset)
        return samples

    def _draws_of_next(self, samples: Iterator[Any]) -> tuple[float, ...]:
        self._seed_at(0)
        _started(samples)
        return randomness.upcoming()

    def seek(self, snapshot: str | None, epoch: int) -> Iterator[Any]:
        """The stream from a snapshot on, or from the start of the epoch."""
        history, is_new = self._history, epoch not in self._history.starts
        history.reader = id(self)
        # A later epoch was opened by a nested pass, in the middle of this one.
        history.starts = {earlier: start for earlier, start in history.starts.items() if earlier <= epoch}
        if is_new:
            history.starts[epoch], history.after_first[epoch] = self._snapshot(), None
        if snapshot is None:
            # Some streams start again at each `iter`, and must be left to. Others go on where a peek left them.
            samples = _started(iter(self.dataset))
            if is_new:
                history.after_first[epoch] = self._snapshot()
            if (snapshot := history.starts[epoch]) is None or history.after_first[epoch] == self._snapshot():
                return samples
        self.dataset.load_state_dict(decode(snapshot))
        resumed: Iterator[Any] = iter(self.dataset)
        return resumed

    def _snapshot(self) -> str | None:
        if not self._can_seek:
            return None
        try:
            return encode(self.dataset.state_dict())
        except (AttributeError, TypeError) as error:
            if not self._history.has_warned:
                self._history.has_warned = True
                logging.getLogger("compmodel").warning(
                    "this stream's state cannot be stored (%r), so a resumed loader will read it again up to the place",
                    error,
                )
            return None


def _started(samples: Iterator[Any]) -> Iterator[Any]:
    """The same samples, of which the first has been read already."""
    try:
        return itertools.chain([next(samples)], samples)
    except StopIteration:
        return iter(())
    except Exception as error:
        return itertools.chain(_raising(error), samples)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _can_seek(stream: Any) -> bool:
    """Whether the stream has a state that it goes on from exactly."""
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return False
    layers, seen = [stream], set()
    while layers:
        layer = layers.pop()
        if type(layer).__module__.startswith("datasets.") and hasattr(layer, "buffer_size"):
            return False  # Hugging Face's shuffle leaves its buffer out of the state, and so loses those samples.
        seen.add(id(layer))
        for value in getattr(layer, "__dict__", {}).values():
            inner = value[:64] if isinstance(value, list | tuple) else [value]
            layers += [one for one in inner if hasattr(type(one), "load_state_dict") and id(one) not in seen]
    return True
