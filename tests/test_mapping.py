"""`cm.map`."""

import collections
import contextlib
import functools
import io
import threading
import time

import numpy as np
import pytest
import torch
from support import BACKEND

import compmodel as cm

pytestmark = pytest.mark.every_backend


def test_results_come_in_order_from_any_kind_of_items(job):
    def check():
        dataset = torch.utils.data.TensorDataset(torch.arange(7))
        assert cm.map(lambda item: int(item[0]) ** 2, dataset) == [n * n for n in range(7)]
        assert cm.map(str, iter(range(2))) == ["0", "1"]
        assert cm.map(str.upper, {"a": 1, "b": 2}) == ["A", "B"]
        assert cm.map(str, []) == []
        assert cm.map(lambda function: function(), [lambda: 1, lambda: 2]) == [1, 2]

    job.run(check)


def test_every_rank_works_and_a_long_item_holds_up_no_other(trio, tmp_path):
    def check():
        def work(item):
            (tmp_path / str(item)).touch(exist_ok=False)
            while item == 0 and len(list(tmp_path.iterdir())) < 20:
                time.sleep(0.01)
            return cm.get_rank()

        return cm.map(work, range(20))

    ranks, *others = trio.run(check, timeout=30)
    assert others == [ranks] * 2 and set(ranks) == {0, 1, 2}
    assert ranks.count(0) == 1


@pytest.mark.parametrize("bad", [0, 4])
def test_an_exception_reaches_every_rank_and_the_group_goes_on(trio, bad):
    def check():
        done = []

        def work(item):
            done.append(time.sleep(0.005))
            return 1 / (item - bad)

        with pytest.raises(cm.PeerError, match=rf"(?s)item {bad}, on rank \d.*in work.*ZeroDivisionError"):
            cm.map(work, range(300))
        assert cm.map(abs, [-1, -2, -3, -4]) == [1, 2, 3, 4]
        return len(done)

    assert sum(trio.run(check)) < 250


class Guarded:
    def __init__(self, number):
        self.lock, self.number = threading.Lock(), number


def closure(number):
    lock = threading.Lock()
    return lambda: (lock, number)


def test_items_that_differ_are_refused(pair):
    kinds = {
        "list": list,
        "array": np.array,
        "tensor": torch.tensor,
        "dataset": lambda numbers: torch.utils.data.TensorDataset(torch.tensor(numbers)),
        "deque": collections.deque,
        "unsendable": lambda numbers: list(map(Guarded, numbers)),
        "closures": lambda numbers: list(map(closure, numbers)),
        "partials": lambda numbers: [functools.partial(print, threading.Lock(), number) for number in numbers],
    }

    def check():
        rank, numbers = cm.get_rank(), list(range(50))
        for name, make in kinds.items():
            for own in (numbers[:: 1 - 2 * rank], numbers[rank:]):
                with pytest.raises(cm.MismatchError, match="items") as caught:
                    cm.map(lambda item: 1, make(own))
                assert caught.value.ranks == (1,) or name == "list"
            assert cm.map(lambda item: 1, make(numbers)) == [1] * 50, name
        assert cm.map(len, [f"/disk{rank}/a"], check=False) == [8]

    pair.run(check)


def test_items_that_one_rank_cannot_read_are_an_error_on_all(pair):
    def check():
        with pytest.raises(TypeError, match="items=None on rank 1. Pass the same items"):
            cm.map(str, None if cm.get_rank() else [1, 2])
        with pytest.raises(ZeroDivisionError):
            cm.map(str, (1 / cm.get_rank() for _ in range(2)))
        return cm.map(str, [1, 2])

    assert pair.run(check) == [["1", "2"]] * 2


@pytest.mark.skipif(BACKEND == "xla", reason="its ranks share one standard error")
def test_one_bar_counts_the_whole_job(pair):
    def check():
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            cm.map(str, range(12), progress=True)
        return printed.getvalue()

    first, second = pair.run(check)
    assert "12/12" in first and not second
