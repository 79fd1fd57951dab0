"""Starting MPI and Horovod: finding their launchers, and timing a start that cannot be interrupted."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from compmodel import limits
from compmodel.errors import SetupError
from compmodel.reporting import call_site
from compmodel.waiting import long_wait_warning

# `MPI_Init` holds the interpreter lock, so no thread of the rank can keep the time. This process does.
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


def find_program(name: str, remedy: str) -> str:
    """The path of a program. One installed beside this Python comes first, even if its environment is not active."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if path is None:
        raise SetupError(f"{name} is not on the PATH. {remedy}")
    return path


@contextlib.contextmanager
def joining_within(timeout: float, rank: int, call: str) -> Iterator[None]:
    """Warn if the block, in which `call` waits for every rank, is slow. After `timeout`, say why and end the rank."""
    site = call_site()
    warning = long_wait_warning(rank, limits.WARNING_SECONDS, site, "every rank to join", timeout)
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
