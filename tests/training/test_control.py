"""`one_rank_only`, `one_rank_first` and `StopSignal`."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import compmodel as cm


def test_one_rank_only(trio, tmp_path):
    def check():
        @cm.one_rank_only(rank=1, with_barrier=True)
        def save(text):
            """Write the file."""
            time.sleep(0.05)
            return (tmp_path / "file").write_text(text)

        written = save(text=f"by {cm.get_rank()}")
        assert save.__doc__ == "Write the file."
        return written, (tmp_path / "file").read_text(), cm.one_rank_only(cm.get_rank)(), cm.one_rank_only(2)(int)()

    assert trio.run(check) == [(None, "by 1", 0, None), (4, "by 1", None, None), (None, "by 1", None, 0)]


@pytest.mark.every_backend
@pytest.mark.parametrize("local", [False, True])
def test_one_rank_first(pair, tmp_path, local):
    def check():
        with cm.one_rank_first(1, local=local):
            if not (cache := tmp_path / "cache").exists():
                time.sleep(0.05)
                cache.write_text(f"by {cm.get_rank()}")
            return cache.read_text()

    assert pair.run(check) == ["by 1"] * 2


def test_the_others_get_the_traceback_of_the_rank_that_they_wait_for(trio):
    def download():
        raise FileNotFoundError("no such data set")

    def first():
        with cm.one_rank_first():
            download()

    def check():
        for attempt in (first, cm.one_rank_only(with_barrier=True)(download)):
            with pytest.raises(cm.PeerError if cm.get_rank() else FileNotFoundError, match="no such data") as caught:
                attempt()
            assert not cm.get_rank() or ("rank 0 raised" in str(caught.value) and "in download" in str(caught.value))
            assert not cm.get_rank() or caught.value.ranks == (0,)
        return cm.all_reduce(1)

    assert trio.run(check) == [3] * 3


def test_the_others_wait_for_one_rank_only_as_long_as_its_timeout(pair, tmp_path):
    def check():
        @cm.one_rank_only(timeout=0.2)
        def save():
            while not (tmp_path / "gave up").exists():
                time.sleep(0.01)
            raise KeyError

        with pytest.raises(cm.CollectiveTimeout if cm.get_rank() else KeyError) as caught:
            save()
        (tmp_path / "gave up").touch()
        return getattr(caught.value, "ranks", None)

    assert pair.run(check, timeout=30) == [None, (0,)]


def test_a_collective_in_the_block_or_a_bad_rank_is_an_error(pair):
    def check():
        with pytest.raises(cm.MismatchError, match="one_rank_first"), cm.one_rank_first():
            cm.barrier()
        with pytest.raises(ValueError, match="rank=2 is not a local rank here"), cm.one_rank_first(2, local=True):
            pytest.fail("the block ran")
        with pytest.raises(ValueError, match="rank=-1"):
            cm.one_rank_only(-1)(print)()
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


@pytest.mark.every_backend
@pytest.mark.parametrize("by_signal", [True, False])
def test_every_rank_stops_on_the_same_step(pair, by_signal):
    def loop():
        with cm.StopSignal() as stop:
            for step in range(10):
                if step == 3 and cm.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGTERM) if by_signal else stop.request()
                    while not stop.requested:
                        time.sleep(0.001)
                if stop.agreed():
                    break
        return step, stop.agreed()

    assert pair.run(loop) == [(3, True)] * 2


@pytest.fixture
def arrivals():
    """The program's own handler of SIGUSR1 adds to this list."""
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    yield seen
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("made_on_thread", [False, True])
@pytest.mark.parametrize("closed_on_thread", [False, True])
def test_the_signal_is_shared_and_then_given_back(arrivals, made_on_thread, closed_on_thread):
    with ThreadPoolExecutor(1) as thread:

        def call(on_thread, function, *args):
            return thread.submit(function, *args).result() if on_thread else function(*args)

        first = call(made_on_thread, cm.StopSignal, signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        second = cm.StopSignal([signal.SIGUSR1])
        first.close()
        assert (first.requested, second.requested) == (True, False)
        signal.raise_signal(signal.SIGUSR1)
        call(closed_on_thread, second.close)
    assert second.agreed() and not arrivals
    signal.raise_signal(signal.SIGUSR1)
    assert arrivals == [signal.SIGUSR1]


def test_a_discarded_stop_signal_gives_the_signal_back(arrivals):
    cm.StopSignal([signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)
    assert arrivals == [signal.SIGUSR1]


def test_a_forked_worker_can_still_be_terminated():
    with cm.StopSignal():
        worker = multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), signal.SIGTERM))
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGKILL, "SIGTERM", 0])
def test_a_bad_signal(number):
    with pytest.raises(ValueError, match="not a signal that a program can handle"):
        cm.StopSignal([number])
