"""Running torch's own `DataLoader` once for each pass, with persistent workers handed from one pass to the next."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, get_worker_info

from compmodel.training import randomness
from compmodel.training.control import children


class Job(Protocol):
    """Answers requests, in each worker or in the rank's own process."""

    dataset: Any
    """The user's, which is what `get_worker_info()` shows."""

    def __getitem__(self, request: Any, /) -> Any: ...


class Workers:
    """torch keeps one iterator for its persistent workers, which a nested pass would reset. Here that gets its own."""

    def __init__(self) -> None:
        self._idle: dict[Any, DataLoader[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    @contextlib.contextmanager
    def fetch(
        self, job: Job, requests: Iterator[Any], options: Mapping[str, Any], seed: int, epoch: int
    ) -> Iterator[Iterator[Any]]:
        """The answers to `requests`, in their order. `get_worker_info().seed` follows from `seed` and `epoch`."""
        key = seed, options.get("num_workers")
        loader = self._idle.pop(key, None)
        if loader is None:
            # Persistent workers keep their seed for good, so it must not depend on the epoch in which they start.
            loader = _make_loader(job, options, seed if options.get("persistent_workers") else seed + epoch)
        feed: Any = loader.sampler
        feed.requests = requests
        try:
            yield iter(loader)
        finally:
            feed.requests = iter(())
            self._idle = {key: loader} if loader.persistent_workers else {}


class Batches:
    """Loads and collates batches. A request is what the batch's random numbers follow from, and its indices."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], in_workers: bool) -> None:
        self.dataset, self._collate = dataset, collate
        self._generators = contextlib.nullcontext() if in_workers else randomness.Borrowed()

    def __getitem__(self, request: tuple[tuple[int, ...], list[Any]]) -> Any:
        place, indices = request
        with self._generators:
            randomness.seed_host("batch", *place)
            return self._collate(load(self.dataset, indices))


def load(dataset: Any, indices: list[Any]) -> Any:
    """The samples at `indices`, as torch reads them."""
    if read_all := getattr(dataset, "__getitems__", None):
        return read_all(indices)
    return [dataset[index] for index in indices]


def _make_loader(job: Any, options: Mapping[str, Any], seed: int) -> DataLoader[Any]:
    # Without a generator, torch would take the workers' seed from the program's.
    options = {**options, "collate_fn": _as_it_is, "generator": torch.Generator().manual_seed(seed)}
    if options.get("num_workers"):
        options["worker_init_fn"] = functools.partial(_init_worker, options["worker_init_fn"])
        options["multiprocessing_context"] = children.tied_to_rank(options["multiprocessing_context"])
    return DataLoader(job, batch_size=None, sampler=_Feed(), **options)


def _as_it_is(answer: Any) -> Any:
    return answer


def _init_worker(users: Callable[[int], None] | None, worker: int) -> None:
    children.ignore_signals()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # Where a `worker_init_fn` looks for its dataset.
    if users:
        users(worker)


class _Feed:
    """A sampler whose requests can be replaced between passes."""

    requests: Iterator[Any] = iter(())

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> Any:
        return next(self.requests)
