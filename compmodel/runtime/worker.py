"""The program of a spawned process: join the job, then run what the parent sends."""

import contextlib
import functools
import os
import sys
import threading
import time
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import psutil

from compmodel import limits
from compmodel.runtime import getters, registry, session
from compmodel.runtime.jobs import Failure, pack_outcome, share_definitions_with_children, unpack_job
from compmodel.runtime.processes import kill
from compmodel.transport.procfs import is_alive


def main(setup_file: str, parent_pid: str) -> None:
    """Serve as each of the ranks that this process holds."""
    threading.Thread(target=_end_with, args=(int(parent_pid),), name="compmodel-lifeline", daemon=True).start()
    cls = unpack_job(Path(setup_file).read_bytes())[3]
    # A backend may run its ranks in further processes, so each rank reads the setup for itself.
    cls.run_ranks(functools.partial(_serve, setup_file))


def _serve(setup_file: str) -> None:
    address, sys.argv, backend, cls, options = unpack_job(Path(setup_file).read_bytes())
    registry.register_backend(backend, cls)
    share_definitions_with_children()
    with Client(address) as parent:
        parent.send(os.getpid())
        try:
            session.initialize(backend, **options)
            parent.send(getters.topology())
            while _run_next(parent):
                pass
        except BaseException as error:
            failure = Failure.of(error)
            # The parent hears first, so that it blames this rank and not those that fail because of it.
            with contextlib.suppress(ConnectionError):  # It has heard of another rank's failure, and hung up.
                parent.send(failure)
            _flush()
            session.end(failure.text)
            raise SystemExit(1) from None
        session.finalize()


def _run_next(parent: "Connection[Any, Any]") -> bool:
    try:
        function, arguments, is_last = unpack_job(parent.recv_bytes())
    except EOFError:
        return False
    try:
        result = function(*arguments)
    except SystemExit as request:
        if request.code:
            raise
        result = None
    _flush()
    parent.send(pack_outcome(result))
    return not is_last


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _end_with(parent_pid: int) -> None:
    """No rank outlives the parent, even one that was killed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while is_alive(parent):
            time.sleep(2 * limits.CHECK_SECONDS)
    kill([*psutil.Process().children(recursive=True), psutil.Process()])


if __name__ == "__main__":
    # Under its own name, since the script's definitions will take their places in `__main__`.
    from compmodel.runtime import worker  # noqa: PLW0406

    worker.main(*sys.argv[1:])
