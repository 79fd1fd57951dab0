"""Faults at random moments: none may hang, give a wrong value or leave a file. `make soak` runs 200."""

import errno
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from forked import forked, join
from support import leftovers

import compmodel as cm

FAULTS = ("kill", "stop", "raise", "exit", "full")
SEEDS = range(200 if os.environ.get("COMPMODEL_SOAK") == "full" else 20)
SIZE, TIMEOUT = 4, 2.0
# A letter for each rank's host: one host, no shared memory, and unequal hosts whose ranks are interleaved.
HOSTS = ("aaaa", None, "abab", "abaa")


def ring(mine, step):
    sent = cm.send(mine, (cm.get_rank() + step) % SIZE, async_op=True)
    return cm.recv((cm.get_rank() - step) % SIZE), sent.result()


def work(rng, rank, with_messages):
    length, root = rng.choice([1, 1, 20_000, 1_500_000]), rng.randrange(SIZE)
    mine = torch.full((length,), rank + 1.0)
    if with_messages and rng.random() < 0.7:
        assert (ring(mine, step := root % (SIZE - 1) + 1)[0] == (rank - step) % SIZE + 1).all()
        return
    call, expected = rng.choice(
        [
            (lambda: cm.broadcast(mine, root), root + 1),
            (lambda: cm.all_reduce(mine), 10),
            (lambda: cm.all_gather(mine)[root], root + 1),
            (lambda: cm.all_to_all([mine] * SIZE, async_op=True).result()[root], root + 1),
        ]
    )
    assert (call() == expected).all()


def rank_main(rank, seed, with_messages, folder):
    fault, culprit, delay = plan(seed)
    hosts = HOSTS[seed // len(FAULTS) % len(HOSTS)]
    os.environ["COMPMODEL_SHM"] = str(int(bool(hosts) or fault == "full"))
    if fault == "full" and rank == culprit:
        mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device")).start()
    if seed // (len(FAULTS) * len(HOSTS)) % 2 != with_messages:
        os.environ["COMPMODEL_DIRECT"] = "0"
    join(rank, SIZE, folder, hosts, timeout=30)
    cm.initialize(timeout=TIMEOUT if fault == "stop" else 30)
    cm.barrier(timeout=30)

    def strike(number):
        (folder / "struck").write_text(str(time.time()))
        os.kill(os.getpid(), number)

    def interrupt(*_):
        raise ZeroDivisionError if fault == "raise" else SystemExit

    signal.signal(signal.SIGUSR1, interrupt)
    rng = random.Random(seed)
    try:
        if rank == culprit and fault != "full":
            number = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}.get(fault, signal.SIGUSR1)
            threading.Timer(delay, strike, (number,)).start()
        for _ in range(20 if fault == "full" else 10**9):
            try:
                work(rng, rank, with_messages)
            except (cm.MismatchError, cm.UnsupportedValueError):
                # An exception that strikes while a value is checked or pickled reaches the others as a refusal.
                assert fault == "raise" and rank != culprit
        outcome = "0 finished"
    except (cm.PeerError, cm.CollectiveTimeout) as error:
        outcome = f"{time.time() - float((folder / 'struck').read_text())} {type(error).__name__}: {error}"
        if with_messages:  # Its peers may not be waiting for the culprit. They learn of it as this rank's cause.
            cm.runtime.session.end(outcome)
    except (ZeroDivisionError, SystemExit):
        outcome = "0 struck"
    cm.finalize()
    (folder / str(rank)).write_text(outcome)


def plan(seed):
    rng = random.Random(seed)
    return FAULTS[seed % len(FAULTS)], rng.randrange(SIZE), rng.random() * 0.3


@pytest.mark.parametrize("with_messages", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_fault_at_a_random_moment(tmp_path, seed, with_messages):
    fault, culprit, _ = plan(seed)
    before = leftovers()
    with forked(SIZE, rank_main, seed, with_messages, tmp_path) as ranks:
        for rank in set(range(SIZE)) - {culprit}:
            ranks[rank].join(40)
            assert ranks[rank].exitcode == 0
            seconds, outcome = (tmp_path / str(rank)).read_text().split(" ", 1)
            if fault == "full":
                assert outcome == "finished"
            elif with_messages:
                assert outcome.startswith(("PeerError", "CollectiveTimeout") if fault == "stop" else "PeerError")
                assert f"rank {culprit} " in outcome or fault == "stop"
                assert float(seconds) < (TIMEOUT + 6 if fault == "stop" else 2)
            elif fault == "stop":
                assert outcome.startswith("CollectiveTimeout")
                assert float(seconds) < TIMEOUT + 3
            else:
                assert outcome.startswith("PeerError")
                assert f"rank {culprit} " in outcome.splitlines()[0]
                assert float(seconds) < 2
    assert leftovers() <= before
