"""Fixtures that the whole suite shares.

`COMPMODEL_TEST_BACKEND` runs the suite's `job`, `pair` and `trio` on another backend than gloo.
`COMPMODEL_DIRECT=0` runs all of it with the backend carrying the rounds between hosts.
"""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from support import BACKEND, pretend_hosts, restore_limits, set_direct, shrink_limits

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would every rank that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# With shared memory off, "direct" goes over the control channel, and "backend" through the backend's own primitives.
TRANSPORTS = ["shm", "direct", "backend"]
DIRECT = os.environ.get("COMPMODEL_DIRECT", "1")


def pytest_addoption(parser):
    parser.addoption("--must-run", action="store_true", help="fail if every selected test was skipped")
    parser.addoption("--one-transport", action="store_true", help="run each test on one of its transports, in turn")


def pytest_collection_modifyitems(config, items):
    """A backend's own tests run with that backend's target, in its environment."""
    others = {"mpi", "horovod", "xla"} - {BACKEND}
    foreign = [item for item in items if others & {marker.name for marker in item.iter_markers()}]
    dropped = {*foreign, *(_further_transports(items) if config.getoption("--one-transport") else ())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _further_transports(items):
    """All but one of each test's variants. On another backend that is one without shared memory, if there is any."""
    variants = {}
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if transport := next((params.pop(name) for name in ("job", "pair", "trio", "route") if name in params), None):
            key = item.path, item.originalname, repr(params)
            variants.setdefault(key, {})[item] = BACKEND != "gloo" and "shm" in str(transport)
    for turn, found in enumerate(variants.values()):
        wanted = [item for item, spares_backend in found.items() if not spares_backend] or list(found)
        yield from found.keys() - {wanted[turn % len(wanted)]}


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--must-run") and not reporter.stats.get("passed"):
        reporter.write_line("no test ran to its end", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _started(rank_pools, size, transport):
    ranks = rank_pools(size, BACKEND)
    transport, _, tiny = transport.partition("-")
    ranks.run(shrink_limits if tiny else restore_limits)
    # Any other transport names each rank's host by a letter.
    if transport not in TRANSPORTS:
        ranks.run(pretend_hosts, transport)
    ranks.run(set_direct, "0" if transport == "backend" else DIRECT)
    ranks.restart(shared_memory=transport not in ("direct", "backend"), timeout=60)
    yield ranks
    if transport == "backend":
        ranks.run(set_direct, DIRECT)
    if transport not in TRANSPORTS:
        ranks.run(pretend_hosts, None)


@pytest.fixture(
    params=[
        "1-shm",
        "2-shm",
        "2-direct",
        "3-shm",
        "3-backend",
        "2-shm-tiny",
        "3-shm-tiny",
        "3-direct-tiny",
        "3-aba-tiny",
    ]
)
def job(request, rank_pools):
    """1, 2 and 3 ranks, on one host and on two. With tiny thresholds, small values take the chunked paths."""
    size, _, transport = request.param.partition("-")
    yield from _started(rank_pools, int(size), transport)


@pytest.fixture(params=["shm", "direct"])
def pair(request, rank_pools):
    """Two ranks, with shared memory on and off."""
    yield from _started(rank_pools, 2, request.param)


@pytest.fixture(params=["shm", "backend", "abb"])
def trio(request, rank_pools):
    """Three ranks, with shared memory on and off, and on two hosts."""
    yield from _started(rank_pools, 3, request.param)
