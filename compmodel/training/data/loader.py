"""`auto_dataloader`: a `DataLoader` whose ranks together read what one process would."""

import contextlib
import dis
import functools
import itertools
import numbers
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, NoneType
from typing import Any, Literal

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from compmodel.api import GroupLike
from compmodel.errors import UsageError
from compmodel.reporting import name_type
from compmodel.runtime import session
from compmodel.runtime.getters import device, get_world_size
from compmodel.training import randomness
from compmodel.training.data import map_style
from compmodel.training.data.members import Members
from compmodel.training.data.progress import Pass
from compmodel.training.data.samplers import is_presplit, splitter_around
from compmodel.training.data.sharding import is_shard
from compmodel.training.data.source import Settings, Source, Step, Steps
from compmodel.training.data.state import SEEDS, Position, whole_number
from compmodel.training.data.streams import StreamSource
from compmodel.training.data.workers import Batches, Workers

_SPLITS = ("samples", "batches", "none")
# `in_order` is left out: the ranks must be in the same step, and batches in order are one of the orders it allows.
_FETCH_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "pin_memory_device", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def auto_dataloader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool | None = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    drop_last: bool = False,
    seed: int | None = None,
    split: Literal["samples", "batches", "none"] = "samples",
    even_batches: bool = True,
    group: GroupLike = None,
    check: bool = True,
    **options: Any,
) -> "Loader":
    """A loader of this rank's part of the data. Each sample is read once, and all ranks get equally many batches.

    With `split="samples"`, each batch is divided among the ranks, and `batch_size` is its size over all of them.
    With `"batches"`, the ranks take turns at whole batches. With `"none"`, the data is this rank's already,
    `batch_size` is still the size over all ranks, and every rank must make the loader together.

    Unshuffled, each rank reads a contiguous block, so `all_gather_cat` returns dataset order. Shuffled, the order
    changes each epoch. It follows from the first rank's `seed`, which is drawn from torch's generator if not given,
    and so do the random numbers of each batch. A `sampler`, a `batch_sampler` or an iterable dataset is written as for
    one process. Every rank starts the same passes, and data that differs between them is refused unless `check=False`.

    `even_batches=False` lets the ranks end at different steps, rather than make a batch larger than asked.
    `group` divides the data among its members only. Other options go to `DataLoader`.
    """
    is_stream = isinstance(dataset, IterableDataset)
    given = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
    orders = [name for name, value in given.items() if value is not None]
    if split not in _SPLITS:
        raise ValueError(f"split={split!r} is not one of {', '.join(map(repr, _SPLITS))}")
    if is_stream and orders:
        raise ValueError(f"{orders[0]}= does not go with an iterable dataset, which chooses its own order")
    if len(orders) > 1:
        raise ValueError(f"{orders[0]}= and {orders[1]}= both choose the order. Pass one of them.")
    if batch_sampler is not None and (batch_size is not None or (drop_last and split == "samples")):
        raise ValueError("batch_sampler= makes the batches, so it goes with neither batch_size= nor drop_last=")
    if batch_sampler is None and not (is_stream and batch_size is None and split != "samples"):
        if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or batch_size < 1:
            raise ValueError(
                f"batch_size={batch_size!r} is not a positive integer. Pass the size over all ranks together"
                + ", or split='batches' if the stream makes its own batches." * is_stream
            )
        batch_size = int(batch_size)
    if seed is None:
        seed = int(torch.randint(SEEDS // 2, (), generator=options.get("generator"), device="cpu"))
    settings, seed = Settings(batch_size, drop_last, split, even_batches, group, check), whole_number("seed", seed)
    options.setdefault("pin_memory", torch.cuda.is_available() and device().type == "cuda")

    if is_stream:
        source: Source = StreamSource(dataset, settings, seed)
        return Loader(dataset, RankSampler(source).batch_size, source=source, **options)
    source = _map_style_source(dataset, shuffle, sampler, batch_sampler, settings, seed)
    own = RankSampler(source)
    return Loader(dataset, batch_sampler=RankBatches(own, own.batch_size or 1, drop_last), source=source, **options)


def _map_style_source(
    dataset: Any, shuffle: bool | None, sampler: Any, batch_sampler: Any, settings: Settings, seed: int
) -> Source:
    if isinstance(dataset, DataLoader):
        raise TypeError("auto_dataloader takes a dataset, and this is a loader. Pass loader.dataset.")
    if settings.split != "none" and is_shard(dataset, Members.of(settings.group)):
        raise ValueError(
            "this dataset is what cm.shard gave this rank, so it would be split twice. Pass the whole dataset, or "
            "split='none'."
        )
    if batch_sampler is not None:
        if settings.split != "none" and any(map(is_presplit, (batch_sampler, getattr(batch_sampler, "sampler", None)))):
            raise ValueError(
                "this batch_sampler makes one rank's batches already. Pass split='none', or use a plain DataLoader."
            )
        return map_style.DrawnBatches(dataset, batch_sampler, settings, seed)
    if sampler is None:
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                "the dataset has no length. Give it __len__, or make it a torch.utils.data.IterableDataset."
            )
        order = map_style.ShuffledOrder if shuffle else map_style.FixedOrder
        return order(dataset, SequentialSampler(dataset), settings, seed)
    if not is_presplit(sampler):
        order = map_style.FixedOrder if isinstance(sampler, SequentialSampler | Sequence) else map_style.DrawnOrder
        return order(dataset, sampler, settings, seed)
    if settings.split == "batches":
        raise ValueError("this sampler gives one rank's samples already, so split='batches' would split them twice")
    if type(sampler) is DistributedSampler:
        return map_style.DistributedOrder(dataset, sampler, settings, seed)
    return map_style.DrawnOrder(dataset, sampler, settings, seed, is_presplit=True)


class Loader(DataLoader[Any]):
    """What `auto_dataloader` returns: a `DataLoader` that can be resumed."""

    # Accelerate's `prepare` leaves a loader with this mark as it is. It would otherwise split the data again.
    _is_accelerate_prepared = True

    def __init__(self, *args: Any, source: Source, **options: Any) -> None:
        """Takes `DataLoader`'s own arguments, because frameworks rebuild loaders from their attributes."""
        super().__init__(*args, **options)
        self.source = source
        self._workers = Workers()
        batches: Any = self.batch_sampler
        is_ours = isinstance(batches, RankBatches) and isinstance(batches.sampler, RankSampler)
        self._is_wrapped = not (is_ours or isinstance(source, StreamSource))
        """Whether a framework has put a batch sampler of its own around ours, or in its place."""
        if not self._is_wrapped:
            # `DataLoader` leaves these blank beside a batch sampler, and forbids setting them. Programs read them.
            sampler = batches.sampler if is_ours else RankSampler(source)
            vars(self).update(sampler=sampler, batch_size=sampler.batch_size, drop_last=sampler.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._is_wrapped:
            return super().__iter__()
        return _Iterator(self.source, self)

    def __len__(self) -> int:
        return super().__len__() if self._is_wrapped else self.source.count_batches()

    @property
    def loss_weight(self) -> float:
        """The size of this rank's latest batch, over the mean size on all ranks.

        A mean loss times this has the gradient of one process, even in a step that the ranks cannot share equally.
        """
        return self.source.progress.loss_weight

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is running, or else of the next one. It counts from 0."""
        return self.source.progress.epoch

    @property
    def at_last_batch(self) -> bool:
        """Whether the latest batch of the running pass is the last of its epoch."""
        return self.source.progress.at_last_batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. Without this, epochs count by themselves."""
        self.source.progress.set_epoch(whole_number("epoch", epoch))

    def state_dict(self, *, keep_pass: bool = False) -> dict[str, Any]:
        """The place after the latest batch, in plain values. Any rank's serves for all. It does not communicate.

        After an epoch's last batch, that is the start of the next epoch. With `keep_pass`, a loop that has yet to end
        then resumes as an empty pass, so the code that follows it still runs.
        """
        return self.source.state_dict(keep_pass)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, on any ranks and at any batch size. Call it on every rank.

        A pass that is running goes on from there, or ends if the place is the start of a later epoch.
        """
        self.source.load_state_dict(state)

    def _fetch(self, steps: Iterator[Step], start: Position, rank: int, options: Mapping[str, Any]) -> Any:
        """A context with the iterator that loads and collates the batches of `steps`."""
        dataset: Any = self.dataset
        collate = self.collate_fn
        if isinstance(self.source, StreamSource):
            dataset, options = _Samples(), {name: options[name] for name in ("pin_memory", "pin_memory_device")}
            if self.source.settings.batch_size is None:
                collate = functools.partial(_convert_ready, collate)
        job = Batches(dataset, collate, bool(options.get("num_workers")))
        # A generator would end at the first exception, which `map` goes on after.
        requests = map(lambda step: ((start.seed, start.epoch, step.done, rank), step.items), steps)  # noqa: C417
        return self._workers.fetch(job, requests, options, randomness.derive("workers", start.seed, rank), start.epoch)


def _convert_ready(convert: Callable[[Any], Any], batches: list[Any]) -> Any:
    return convert(batches[0])


class _Samples:
    """A dataset whose indices are the samples themselves, so that torch collates and pins a stream's batches."""

    def __getitems__(self, samples: list[Any]) -> list[Any]:
        return samples


class _Iterator:
    """One pass. It starts at the first `next`, and goes on after an exception. With no loader, it gives indices."""

    def __init__(self, source: Source, loader: Loader | None = None) -> None:
        self._source, self._loader = source, loader
        self._pass: Pass | None = None
        self._resources = contextlib.ExitStack()

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return self._source.count_batches()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # The workers have ended by then, and modules have lost their globals.
            self._close()

    def __next__(self) -> Any:
        current, progress = self._pass or self._begin(_is_in_for(sys._getframe().f_back)), self._source.progress
        if current.is_open and current.generation != progress.generation:
            self._close()
            if progress.go_on(current):
                current = self._begin(current.in_loop)
        if not current.is_open:
            raise StopIteration
        if self._session() is not session.current.session and self._world_size != get_world_size():
            raise UsageError(
                f"this pass began on {self._world_size} ranks, and there are now {get_world_size()}. To go on with the "
                "rest of its epoch, call loader.load_state_dict(loader.state_dict())."
            )
        queue, requests = self._queue, self._queue.requests
        try:
            batch = next(self._batches)
        except StopIteration:
            if not queue.is_broken:
                progress.finish(current)
            self._close()
            raise
        except BaseException:
            # torch asks for a new batch whenever it is done with one. If it did not, it is still waiting for this one.
            if queue.requests > requests and queue.in_flight:
                queue.in_flight.popleft()
            if current.in_loop:  # This ends the loop, though the traceback may keep the iterator alive for long.
                current.in_loop, current.is_interrupted = False, True
            raise
        step = queue.in_flight.popleft()
        progress.deliver(current, step.loss_weight, step.locate)
        return batch

    def _begin(self, in_loop: bool) -> Pass:
        self._pass = self._source.progress.end_loaded_pass()
        if self._pass:
            return self._pass
        options = {name: getattr(self._loader, name) for name in _FETCH_OPTIONS} if self._loader is not None else {}
        members = self._source.members()
        start, steps = self._source.open(members, options)
        self._resources.callback(steps.close)
        self._world_size, self._queue = get_world_size(), _Queue(steps)
        # Asking for the size in each step would be slow for a lone process, which looks for a launcher every time.
        self._session: Callable[[], Any] = weakref.ref(job) if (job := session.current.session) else NoneType
        if self._loader is None:
            self._batches: Iterator[Any] = map(operator.attrgetter("items"), self._queue)
        else:
            fetching = self._loader._fetch(self._queue, start, members.rank, options)
            self._batches = self._resources.enter_context(fetching)
        self._pass = self._source.progress.begin(start, in_loop)
        return self._pass

    def _close(self) -> None:
        if self._pass:
            self._pass.is_open = False
        self._resources.close()
        self._batches = iter(())  # torch ends its workers when their iterator is dropped.


def _is_in_for(caller: FrameType | None) -> bool:
    """Whether a `for` statement asks for a batch, which is the only way to get one without a call.

    Nothing else tells a loop in its first step from a peek whose iterator was kept, when another pass begins. The loop
    will go on, and the peek will not. Taking either for the other would put `epoch` and the saved place an epoch off.
    """
    return caller is not None and "CALL" not in dis.opname[caller.f_code.co_code[caller.f_lasti]]


class _Queue:
    """Gives torch the steps, which its workers take early, and keeps them until they are loaded."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.in_flight: deque[Step] = deque()
        self.requests = 0
        self.is_broken = False
        """Whether the steps have ended by an error, before the end of the epoch."""

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> Step:
        self.requests += 1
        try:
            step = next(self._steps, None)
        except BaseException:
            self.is_broken = True
            raise
        if step is None:
            raise StopIteration
        if isinstance(step, Exception):
            raise step
        self.in_flight.append(step)
        return step


class RankSampler(DistributedSampler[Any]):
    """This rank's indices. It is a `DistributedSampler` so that frameworks do not split it again, and set its epoch."""

    def __init__(self, source: Source) -> None:
        self.source, self.drop_last, self.shuffle = source, source.settings.drop_last, source.kind != "sequential"

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.batches())

    def __len__(self) -> int:
        if not isinstance(self.source, map_style.FixedOrder):
            raise TypeError("a stream has no indices")
        return self.source.count_samples()

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This rank's number among those that share the data."""
        return self.source.members().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """How many ranks share the data."""
        return self.source.members().size

    @property
    def batch_size(self) -> int | None:
        """The size of this rank's full batches, rounded up."""
        size = self.source.settings.batch_size
        return size if size is None or self.source.settings.split == "batches" else -(-size // self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        """As the loader's, but a framework that counts from 0 again does not undo a loaded place in a later epoch."""
        upcoming = self.source.progress.upcoming
        if not (upcoming.is_mid_epoch and epoch < upcoming.epoch):
            self.source.progress.set_epoch(whole_number("epoch", epoch))

    def batches(self) -> Iterator[list[Any]]:
        """This rank's batches of indices, for a loader other than ours."""
        if isinstance(self.source, StreamSource):
            raise TypeError("a stream has no indices")
        if self.num_replicas > 1 and (wrapper := splitter_around(self)) is not None:
            raise ValueError(
                f"{name_type(type(wrapper))} would divide among the ranks what cm.auto_dataloader has divided "
                "already. Use the loader as it is, or give that framework a plain DataLoader."
            )
        return _Iterator(self.source)


class RankBatches(BatchSampler):
    """A `RankSampler` in the form that `DataLoader` takes. Lightning makes copies, some with a sampler of its own."""

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches() if isinstance(self.sampler, RankSampler) else super().__iter__()

    def __len__(self) -> int:
        return self.sampler.source.count_batches() if isinstance(self.sampler, RankSampler) else super().__len__()
