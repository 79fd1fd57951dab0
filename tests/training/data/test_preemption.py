"""Loader workers and signals: they serve a rank that has deferred one, and never outlive their rank."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import run, started, torchrun, write_script

TRAINING = """
    import multiprocessing, os, signal, sys, threading, time
    import compmodel as cm

    class Slow:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(600 if index == 9 and "stuck" in sys.argv else 0.01)
            return index

    def make(method, **options):
        return cm.auto_dataloader(Slow(), 2, num_workers=1, multiprocessing_context=method, **options)

    def until_stopped(methods):
        with cm.StopSignal() as stop:
            steps = zip(*map(make, methods))
            next(steps)
            print("training", flush=True)
            while not stop.agreed():
                next(steps)
            for _ in range(10):  # More than the workers had ready.
                next(steps)
            assert len(multiprocessing.active_children()) == len(methods)
            print("saved", flush=True)

    def signalled_while_starting(methods):
        os.setpgid(0, 0)
        with cm.StopSignal(signal.SIGALRM), cm.StopSignal():
            steps = iter(make(methods[0]))

            def keep_signalling():
                while not has_started.wait(0.01):
                    if multiprocessing.active_children():
                        os.killpg(0, signal.SIGTERM), os.killpg(0, signal.SIGALRM)

            has_started = threading.Event()
            (thread := threading.Thread(target=keep_signalling)).start()
            for _ in range(10):
                next(steps)
            has_started.set(), thread.join()

    def stuck(methods):
        loaders = [make(method, persistent_workers=True) for method in methods]
        iterators = [*map(iter, loaders)]
        for _ in range(4):
            [*map(next, iterators)]
        own = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(600,))
        own.start(), own.terminate(), own.join()
        print("training", flush=True)
        input()
        return iterators

    if __name__ == "__main__":
        kept = globals()[sys.argv[1]](sys.argv[2:])
"""
METHODS = ["fork", "forkserver", "spawn"]


def await_training(process, ranks):
    """All the processes of the job."""
    lines = []
    while lines.count("training\n") < ranks:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while (left := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left


@pytest.mark.slow
def test_both_ranks_save_when_torchrun_is_terminated(tmp_path):
    with started([*torchrun(2), write_script(tmp_path, TRAINING), "until_stopped", *METHODS]) as process:
        family = await_training(process, 2)
        process.terminate()
        output = process.stdout.read()
        assert_all_end(family)
    assert output.splitlines().count("saved") == 2, output


@pytest.mark.parametrize(
    "method", [pytest.param(method, marks=[pytest.mark.slow] * (method != "fork")) for method in METHODS]
)
def test_a_signal_that_comes_while_a_worker_starts(tmp_path, method):
    run([sys.executable, write_script(tmp_path, TRAINING), "signalled_while_starting", method])


@pytest.mark.slow
@pytest.mark.parametrize("number", [None, signal.SIGKILL])
def test_busy_workers_end_with_their_rank(tmp_path, number):
    with started(
        [sys.executable, write_script(tmp_path, TRAINING), "stuck", *METHODS], stdin=subprocess.PIPE
    ) as process:
        family = await_training(process, 1)
        process.send_signal(number) if number else print(file=process.stdin, flush=True)
        assert process.wait(60) == -(number or 0)
        assert_all_end(family)
        assert number or "Error" not in process.stdout.read()
