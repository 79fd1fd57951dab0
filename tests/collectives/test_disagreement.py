"""Ranks that disagree get an error that names each one's call and line, and can go on."""

import os
import signal
import sys
import threading
import time

import pytest
import torch

import compmodel as cm


@pytest.mark.every_backend
def test_the_error_shows_each_ranks_call_and_line(trio):
    def log_metrics():
        return cm.all_reduce(1.5)

    def save():
        return cm.broadcast("x" * 100000, src=1)

    def check():
        cm.barrier()
        with pytest.raises(cm.MismatchError) as raised:
            save() if cm.get_rank() else log_metrics()
        return str(raised.value), cm.all_reduce(1)

    first, second = (function.__code__.co_firstlineno + 1 for function in (log_metrics, save))
    message = (
        "ranks disagree on collective 2\n"
        f"  rank 0      all_reduce(op=sum)   test_disagreement.py:{first} in log_metrics\n"
        f"  ranks 1-2   broadcast(src=1)     test_disagreement.py:{second} in save\n"
        "Every rank must make the same calls in the same order. Is one of them under `if rank == 0`?"
    )
    assert trio.run(check) == [(message, 3)] * 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: cm.broadcast(torch.ones(90000), src=rank), r"broadcast\(src=0\).*broadcast\(src=1\)"),
        (lambda rank: cm.broadcast(torch.ones(2), inplace=bool(rank)), "inplace=True"),
        (lambda rank: cm.gather(1, dst=1 - rank), r"gather\(dst=1\).*gather\(dst=0\)"),
        (lambda rank: cm.all_reduce(torch.ones(90000), ["sum", "max"][rank]), "op=sum.*op=max"),
        (lambda rank: cm.all_reduce(1, "mean", weight=[None, 1][rank]), "weighted=True"),
        (lambda rank: cm.barrier(tag=["train", "eval"][rank]), "tag='train'.*tag='eval'"),
        (lambda rank: cm.all_gather_cat(torch.ones(1, 1), dim=rank), "dim=0.*dim=1"),
        (lambda rank: [cm.all_gather, cm.assert_same][rank](1), "all_gather.*assert_same"),
    ],
)
def test_each_kind_of_disagreement(pair, call, words):
    def check():
        with pytest.raises(cm.MismatchError, match=f"(?s){words}"):
            call(cm.get_rank())
        return cm.all_gather(cm.get_rank())

    assert pair.run(check) == [[0, 1]] * 2


def test_the_call_site_is_reported_but_never_compared(pair):
    def check():
        if cm.get_rank():
            return cm.all_reduce(1, " Sum ")
        return cm.all_reduce(1, op="sum", timeout=30)

    assert pair.run(check) == [2, 2]


@pytest.mark.parametrize(
    ("call", "good", "bad", "words"),
    [
        (lambda x: cm.broadcast(1, src=x), 0, 7, "src=7 is not in this group"),
        (lambda x: cm.broadcast(1, src=x), 1, True, "src=True"),
        (lambda x: cm.gather(1, dst=x), 0, [0], r"dst=\[0\] is not an integer"),
        (lambda x: cm.all_reduce(1, x), "sum", "summ", "op='summ' is unknown"),
        (lambda x: cm.barrier(timeout=x), 30, -1, "timeout=-1"),
        (lambda x: cm.barrier(tag=x), "a", 0.5, "tag=0.5"),
        (lambda x: cm.all_gather(1, device=x), "cpu", "gpu", "device='gpu'"),
        (lambda x: cm.all_to_all(x), [1, 2], [1], "a list of 2, one for each rank, not list of length 1"),
        (lambda x: cm.scatter(x, src=1), None, None, "a list of 2, one for each rank, not None"),
    ],
)
def test_a_bad_argument_on_one_rank(pair, call, good, bad, words):
    def check():
        with pytest.raises(ValueError if cm.get_rank() else cm.MismatchError, match=f"(?s)rank 1.*py:\\d+.*{words}"):
            call(bad if cm.get_rank() else good)
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


class Communicating(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return cm.get_world_size() if self.only_asks else cm.all_reduce(1)


def test_a_collective_in_a_dataloader_worker_is_refused(job):
    def check():
        dataset = Communicating()
        dataset.only_asks = True
        assert list(torch.utils.data.DataLoader(dataset, num_workers=1)) == [cm.get_world_size()]
        dataset.only_asks = False
        batches = iter(torch.utils.data.DataLoader(dataset, num_workers=1))
        with pytest.raises(cm.UsageError, match="forked from a rank, such as a DataLoader worker"):
            next(batches)
        assert list(batches) == []  # That ends the worker now. The garbage collector would wait 5 s for it.
        assert cm.all_reduce(1) == cm.get_world_size()

    job.run(check)


def test_a_second_thread_is_refused_while_a_call_is_in_progress(pair, tmp_path):
    def check():
        if cm.get_rank():
            while not (tmp_path / "refused").exists():
                time.sleep(0.01)
            return cm.all_reduce(1)
        results = []
        first = threading.Thread(target=lambda: results.append(cm.all_reduce(1)))
        first.start()
        while "agree" not in {frame.f_code.co_name for frame in stack_of(first)}:
            time.sleep(0.01)
        with pytest.raises(cm.UsageError, match="another call is in progress"):
            cm.barrier()
        (tmp_path / "refused").touch()
        first.join()
        return results[0]

    def stack_of(thread):
        frame = sys._current_frames()[thread.ident]
        while frame:
            yield frame
            frame = frame.f_back

    assert pair.run(check) == [2, 2]


class Unbuildable:
    def __reduce__(self):
        return Unbuildable, ("an argument too many",)


def test_an_async_value_that_cannot_be_copied_is_refused_on_every_rank(pair):
    def check():
        future = cm.all_gather(Unbuildable() if cm.get_rank() else 1, async_op=True)
        with pytest.raises(cm.UnsupportedValueError, match="rank 1.*cannot be copied"):
            future.result()
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


class Signalling:
    """Sends its own process a signal while it is being pickled, or while it is being rebuilt."""

    def __init__(self, stage):
        self.stage = stage

    def __getstate__(self):
        self.signal_in("pickling")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.signal_in("rebuilding")

    def signal_in(self, stage):
        if stage == self.stage and signal.getsignal(signal.SIGUSR1) is preempt:
            signal.raise_signal(signal.SIGUSR1)


def preempt(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise InterruptedError("preempted")


def test_what_a_signal_handler_raises_is_not_taken_for_the_values_fault(pair):
    def check():
        rank = cm.get_rank()
        for stage, struck in (("pickling", 0), ("rebuilding", 1)):
            signal.signal(signal.SIGUSR1, preempt if rank == struck else signal.SIG_DFL)
            try:
                outcome = type(cm.broadcast(Signalling(stage)))
            except (cm.UnsupportedValueError, InterruptedError) as error:
                outcome = type(error)
            yield outcome
        try:
            signal.signal(signal.SIGUSR1, preempt)
            signal.raise_signal(signal.SIGUSR1)
        except InterruptedError:  # One that the program is handling must not be raised again.
            signal.signal(signal.SIGUSR1, preempt)
            with pytest.raises(cm.MismatchError):
                cm.barrier(tag=rank)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)

    assert pair.run(lambda: list(check())) == [
        [InterruptedError, Signalling],
        [cm.UnsupportedValueError, InterruptedError],
    ]


def test_a_collective_in_a_signal_handler_during_another_is_refused(pair):
    def check():
        errors = []

        def handler(number, frame):
            try:
                cm.barrier()
            except cm.UsageError as error:
                errors.append(str(error))

        signal.signal(signal.SIGUSR1, handler)
        pids = cm.all_gather(os.getpid())
        if cm.get_rank():
            time.sleep(0.5)
            os.kill(pids[0], signal.SIGUSR1)
            time.sleep(0.3)
        total = cm.all_reduce(1)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        return total, len(errors)

    assert pair.run(check) == [(2, 1), (2, 0)]
