"""Hands a rank's place to its DataLoader workers. Without a launcher's variables, a spawned one would seem alone."""

import multiprocessing
import threading
from dataclasses import astuple
from typing import Any

from torch.utils.data import get_worker_info

from compmodel.topology import ALONE, Topology

_KEY = "compmodel place"


class _Bequest(threading.local):
    """The place of the thread that starts the child, as ranks may be threads. The class's is for other threads."""

    place: Topology

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain tuple, so that no other child has to import compmodel.
        return tuple, (astuple(self.place),)


_bequest = _Bequest()


def _settings() -> dict[str, Any]:
    """What multiprocessing copies to every child, by any start method."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]


def bequeath(place: Topology) -> Topology:
    """Give `place` to the workers that are started from now on, and return it."""
    _Bequest.place = _bequest.place = place
    _settings()[_KEY] = _bequest
    return place


def inherited() -> Topology | None:
    """In a spawned DataLoader worker, its rank's place. A lone one may be that of the process that spawned the rank."""
    fields = get_worker_info() and _settings().get(_KEY)
    return place if isinstance(fields, tuple) and (place := Topology(*fields)) != ALONE else None
