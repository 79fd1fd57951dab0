"""A timeout for a call that cannot be interrupted and holds the interpreter lock, as `MPI_Init` does.

No thread of the rank can run meanwhile, so a small process keeps the time.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from compmodel import limits
from compmodel.reporting import call_site

# It lives until its input closes, so it cannot outlive the rank.
_KEEPER = """
import os, sys, threading
rank, warn_after, warning, end_after, error = sys.argv[1:]
def say(text): os.write(2, os.fsencode(text + "\\n"))
def end(): say(error); os.kill(int(rank), 9)
threading.Timer(float(warn_after), say, [warning]).start()
threading.Timer(min(float(end_after), threading.TIMEOUT_MAX), end).start()
sys.stdin.read()
os._exit(0)
"""


@contextlib.contextmanager
def joining_within(timeout: float, rank: int, call: str) -> Iterator[None]:
    """Warn if the block, in which `call` waits for every rank, is slow. After `timeout`, say why and end the rank."""
    site = call_site()
    warning = f"compmodel: rank {rank} has waited {limits.WARNING_SECONDS:.0f} s at {site} for every rank to join"
    error = (
        f"compmodel.CollectiveTimeout: not every rank joined within {timeout:g} s. Every rank must call cm.initialize "
        f"or a collective.\n  rank {rank} was joining at {site}, and is ended because {call} cannot be interrupted"
    )
    arguments = map(str, (os.getpid(), limits.WARNING_SECONDS, warning, timeout, error))
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", _KEEPER, *arguments], stdin=subprocess.PIPE) as keeper:
        try:
            yield
        finally:
            keeper.kill()  # A daemon that the call has forked would hold its input open.
