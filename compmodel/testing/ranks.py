"""Live ranks for tests. Starting a rank costs seconds, so the processes are kept, and only the job is started anew."""

import logging
import os
from collections.abc import Callable
from typing import Any

from compmodel.errors import MismatchError
from compmodel.runtime import session
from compmodel.runtime.pool import RankPool

_TEST_SECONDS = 120.0


class Ranks:
    """`size` ranks on `backend`, started at their first use and again after one of them has failed."""

    def __init__(self, size: int = 2, backend: str = "gloo") -> None:
        self.size, self.backend = size, backend
        self._pool: RankPool | None = None

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = _TEST_SECONDS) -> list[Any]:
        """Call `function(*args)` on every rank, and return the results in rank order.

        `function` may be a closure. If it raises on a rank, so does this, with that rank's traceback.
        """
        if self._pool is None or self._pool.is_closed:
            self._pool = RankPool(self.backend, self.size)
        return self._pool.run(function, *args, timeout=timeout)

    def restart(self, shared_memory: bool = True, **options: Any) -> None:
        """Finalize, and initialize again with `options`, so that nothing is left of an earlier test's groups."""
        self.run(_end_earlier_job)
        self.run(_initialize, self.backend, shared_memory, options)

    def close(self) -> None:
        """End the processes."""
        if self._pool is not None:
            self._pool.close()


def _end_earlier_job() -> None:
    try:
        session.finalize()
    except MismatchError as error:  # The test that is starting is not to blame.
        logging.getLogger("compmodel").warning("compmodel: an earlier test has left its replicas apart: %s", error)


def _initialize(backend: str, shared_memory: bool, options: dict[str, Any]) -> None:
    os.environ["COMPMODEL_SHM"] = str(int(shared_memory))
    session.initialize(backend, **options)
