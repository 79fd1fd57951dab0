"""Hosts that die, fall silent or are cut off for a while. They are network namespaces, and rank 0 holds the store."""

import ctypes
import json
import os
import signal
import threading
import time

import pytest
import torch
from cluster import nodes
from forked import forked, join_on

import compmodel as cm
from compmodel.runtime import session

pytestmark = pytest.mark.slow
SILENCE = 3
both_ways = pytest.mark.parametrize("direct", ["1", "0"], ids=["direct", "backend"])


def rank_main(rank, hosts, network, folder, direct, work):
    os.environ["COMPMODEL_DIRECT"] = direct
    join_on(network, rank, hosts, silence_timeout=SILENCE)
    cm.barrier()
    (folder / f"in{rank}").touch()
    try:
        outcome = work(rank, folder)
    except cm.PeerError as error:
        outcome = time.time(), error.ranks, str(error)
    (folder / "out").with_suffix(f".{rank}").write_text(json.dumps(outcome))
    cm.finalize()


def wait_for(folder, pattern, count=1):
    deadline = time.monotonic() + 60
    while len(list(folder.glob(pattern))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def outcomes(folder, processes, ranks):
    assert [processes[rank].join(40) or processes[rank].exitcode for rank in ranks] == [0] * len(ranks)
    return [json.loads((folder / f"out.{rank}").read_text()) for rank in ranks]


def small(rank, folder):
    while True:
        cm.all_reduce(1)


def large(rank, folder):
    while True:
        cm.broadcast(torch.ones(10_000_000))


def receiving(rank, folder):
    cm.recv(3 if rank == 0 else 0)


@pytest.mark.parametrize(
    ("work", "silent", "direct", "version"),
    [(small, 1, "1", 4), (small, 0, "0", 4), (large, 0, "1", 6), (large, 1, "0", 4), (receiving, 0, "1", 4)],
)
def test_a_silent_host_is_named_after_the_silence_timeout(tmp_path, work, silent, direct, version):
    hosts = "aabbc"
    gone = [rank for rank, host in enumerate(hosts) if host == "abc"[silent]]
    with (
        nodes(tmp_path, 3, version) as made,
        forked(5, rank_main, hosts, made.network, tmp_path, direct, work) as ranks,
    ):
        made.limit(0, "200mbit")  # So that a large transfer is under way.
        wait_for(tmp_path, "in?", 5)
        time.sleep(0.5)
        made.unplug(silent)
        cut_at = time.time()
        for when, named, text in outcomes(tmp_path, ranks, [rank for rank in range(5) if rank not in gone]):
            assert named == (gone[:1] if work is receiving else gone) and "went silent" in text
            assert SILENCE <= when - cut_at < SILENCE + 4.5


def until_told(rank, folder):
    steps = 0
    while not cm.broadcast((folder / "stop").exists()):
        assert cm.all_reduce(torch.ones(2_000_000)).sum() == 4_000_000
        if rank and (folder / "hold the lock").exists():
            (folder / "hold the lock").unlink()
            ctypes.PyDLL(None).sleep(SILENCE + 3)
        steps += 1
    return steps


@both_ways
def test_a_shorter_cut_a_stopped_process_and_a_held_interpreter_lock_are_survived(tmp_path, direct):
    with nodes(tmp_path, 2) as made, forked(2, rank_main, "ab", made.network, tmp_path, direct, until_told) as ranks:
        wait_for(tmp_path, "in?", 2)
        made.unplug(1)
        time.sleep(SILENCE - 0.7)
        made.plug(1)
        time.sleep(1.5)
        os.kill(ranks[1].pid, signal.SIGSTOP)
        time.sleep(SILENCE + 3)
        os.kill(ranks[1].pid, signal.SIGCONT)
        if direct == "1":
            (tmp_path / "hold the lock").touch()
            while (tmp_path / "hold the lock").exists():
                time.sleep(0.05)
        (tmp_path / "stop").touch()
        first, second = outcomes(tmp_path, ranks, [0, 1])
        assert first == second > 0


def while_rank_1_is_late(rank, folder):
    if rank == 1:
        wait_for(folder, "out.0")  # Rank 0 has raised by then, and takes the store with it.
        time.sleep(1)
    elif rank == 2:
        if not os.fork():  # As a DataLoader's worker, which outlives it.
            time.sleep(10)
            os._exit(0)
        threading.Timer(
            0.5, lambda: ((folder / "killed").write_text(str(time.time())), os.kill(os.getpid(), 9))
        ).start()
    cm.all_reduce(1)


@both_ways
def test_a_dead_rank_is_named_on_every_rank_whoever_else_is_late(tmp_path, direct):
    with (
        nodes(tmp_path, 4) as made,
        forked(4, rank_main, "abcd", made.network, tmp_path, direct, while_rank_1_is_late) as ranks,
    ):
        first, late, last = outcomes(tmp_path, ranks, [0, 1, 3])
    assert max(first[0], last[0]) - float((tmp_path / "killed").read_text()) < 2
    assert all(named == [2] and text.startswith("rank 2 died") for _, named, text in (first, late, last))


def deadlocks_without_rank_0(rank, folder):
    if rank == 0:
        return None
    wait_for(folder, "unplugged")
    with pytest.raises(cm.DeadlockError) as caught:
        cm.recv(3 - rank)
    job = session.current.world.comm.monitor
    return (
        str(caught.value),
        job.reporter.whereabouts(job.membership, [0, 3 - rank]),
        cm.send(1, 2) if rank == 1 else cm.recv(1),
    )


def test_reports_and_deadlock_checks_go_on_without_the_store(tmp_path):
    with (
        nodes(tmp_path, 3) as made,
        forked(3, rank_main, "abc", made.network, tmp_path, "1", deadlocks_without_rank_0) as ranks,
    ):
        outcomes(tmp_path, ranks, [0])
        made.unplug(0)
        (tmp_path / "unplugged").touch()
        for text, where, _ in outcomes(tmp_path, ranks, [1, 2]):
            assert text.startswith("ranks 1-2 wait for each other") and "rank 0   has ended" in where
