"""Running torch's own `DataLoader` once for each pass, with persistent workers handed from one pass to the next."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader


class Workers:
    """torch keeps one iterator for its persistent workers, which a nested pass would reset. Here that gets its own."""

    def __init__(self) -> None:
        self._idle: dict[Any, DataLoader[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    @contextlib.contextmanager
    def fetch(
        self, dataset: Any, batches: Iterator[list[Any]], options: Mapping[str, Any], key: Any = None
    ) -> Iterator[Iterator[Any]]:
        """The collated `batches`, in their order. Persistent workers serve again if they were started for `key`."""
        loader = self._idle.pop(key, None)
        if loader is None:
            loader = DataLoader(dataset, batch_sampler=_Feed(), **options)
        feed: Any = loader.batch_sampler
        feed.batches = batches
        try:
            yield iter(loader)
        finally:
            feed.batches = iter(())
            self._idle = {key: loader} if loader.persistent_workers else {}


class _Feed:
    """A batch sampler whose batches can be replaced between passes."""

    batches: Iterator[list[Any]] = iter(())

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> list[Any]:
        return next(self.batches)
