"""A message is delivered once or not at all, through cancellation, timeouts and interrupts at any point."""

import asyncio
import concurrent.futures
import gc
import os
import random
import signal
import time
import tracemalloc

import pytest
import torch

import compmodel as cm
from compmodel.runtime import session
from compmodel.transport import interrupts

LENGTHS = (1, 1, 2000, 60_000)


def message(number):
    return torch.full((LENGTHS[number % len(LENGTHS)],), number)


def send_all(count, pause=0.0):
    for number in range(count):
        time.sleep(pause * (number % 3))
        cm.send(message(number), 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_thousands_of_interrupts_lose_and_repeat_nothing(pair, is_async):
    def check():
        count, received, interrupted, rng = 1200, [], 0, random.Random(0)
        if cm.get_rank():
            return send_all(count)
        is_armed = False

        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        while len(received) < count:
            future = cm.recv(1, async_op=True) if is_async else None
            while True:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-4), rng.uniform(1e-4, 1e-3))
                try:
                    is_armed = True
                    value = future.result() if future else cm.recv(1)
                    is_armed = False
                    break
                except KeyboardInterrupt:
                    is_armed = False
                    interrupted += 1
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    time.sleep(0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            received.append(int(value[-1]))
        assert signal.signal(signal.SIGALRM, signal.SIG_DFL) is interrupt and not interrupts._is_holding
        assert not session.current.world.messages.engine.lock._is_owned()
        return received == list(range(count)), interrupted > 100

    assert pair.run(check)[0] == (True, True)


def test_an_interrupted_send_arrives_once_or_not_at_all_and_whole(pair):
    def check():
        if cm.get_rank() == 0:
            return [(int(value[0]), bool((value == value[0]).all())) for value in iter_until_none()]
        returned, rng, is_armed = [], random.Random(1), False

        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for number in range(400):
            value = message(number)
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4) if number % 5 else 0)
                cm.send(value, 0)
                is_armed = False
                returned.append(number)
            except KeyboardInterrupt:
                is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        cm.send(None, 0)
        return returned

    def iter_until_none():
        while (value := cm.recv(1)) is not None:
            yield value

    received, returned = pair.run(check)
    numbers = [number for number, _ in received]
    assert all(is_whole for _, is_whole in received) and numbers == sorted(set(numbers))
    assert set(returned) <= set(numbers) and len(returned) < 400


class InterruptedOnce:
    how = None

    def __init__(self, length):
        self.data = torch.ones(length)

    def __setstate__(self, state):
        how, InterruptedOnce.how = InterruptedOnce.how, None
        if how == "raise":
            raise KeyboardInterrupt
        if how == "signal":
            os.kill(os.getpid(), signal.SIGINT)
        vars(self).update(state)


def test_ctrl_c_while_a_value_is_rebuilt_leaves_it_for_the_next_recv(pair):
    def check():
        cm.allow(InterruptedOnce)
        for how in ("raise", "signal"):
            for length in (1, 500_000):
                if cm.get_rank():
                    cm.send(InterruptedOnce(length), 0)
                    continue
                InterruptedOnce.how = how
                with pytest.raises(KeyboardInterrupt):
                    cm.recv(1)
                assert cm.recv(1).data.sum() == length

    pair.run(check)


def test_a_signal_handler_may_send_beneath_a_recv(pair):
    def check():
        if cm.get_rank():
            return cm.send(cm.recv(0) + 1, 0)
        signal.signal(signal.SIGALRM, lambda *_: (cm.send(1, 1), signal.signal(signal.SIGALRM, signal.SIG_IGN)))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        return cm.recv(1), signal.signal(signal.SIGALRM, signal.SIG_DFL)

    assert pair.run(check)[0] == (2, signal.SIG_IGN)


@pytest.mark.every_backend
@pytest.mark.parametrize("wrap", [lambda future: future, asyncio.wrap_future], ids=["awaited", "wrapped"])
def test_asyncio_gives_up_on_receives_and_loses_nothing(pair, wrap):
    async def receive_all(count):
        received, timeouts, rng = [], 0, random.Random(0)
        while len(received) < count:
            future = cm.recv(1, async_op=True)
            try:
                received.append(int((await asyncio.wait_for(wrap(future), rng.uniform(1e-5, 2e-3)))[-1]))
            except TimeoutError:
                timeouts += 1
                # asyncio's own wrapper may have read the result just as its task was cancelled.
                if wrap is asyncio.wrap_future and not future.cancel():
                    received.append(int(future.result()[-1]))
        return received == list(range(count)), timeouts > 0, await cm.all_reduce(1, async_op=True)

    def check():
        return (send_all(150, 0.002), cm.all_reduce(1)) if cm.get_rank() else asyncio.run(receive_all(150))

    assert pair.run(check)[0] == (True, True, 2)


def test_a_cancelled_call_has_moved_nothing(pair):
    def check():
        if cm.get_rank():
            waiting = [cm.send(message(number), 0, async_op=True) for number in range(4)]
            assert [future.cancel() for future in waiting] == [True] * 4
            assert len(concurrent.futures.wait(waiting, 10).done) == 4
            cm.barrier()
            sent = [cm.send(message(number), 0, async_op=True) for number in range(4, 8)]
            return [future.result() or future.cancel() for future in sent]
        unmatched = cm.recv(1, tag="other", async_op=True)
        assert unmatched.cancel() and unmatched.cancelled()
        cm.barrier()
        unread = [cm.recv(1, async_op=True) for _ in range(4)]
        concurrent.futures.wait(unread)
        assert [unread[index].cancel() for index in (1, 3, 0)] == [True] * 3
        with pytest.raises(concurrent.futures.CancelledError):
            unread[0].result()
        assert unread[2].result()[0] == 6 and not unread[2].cancel()
        return [int(cm.recv(1)[-1]) for _ in range(3)]

    assert pair.run(check) == [[4, 5, 7], [False] * 4]


def test_many_waiting_sends_stay_with_their_sender(pair):
    def check():
        count = 12_000
        if cm.get_rank():
            cm.barrier()
            sent = [cm.send(number, 0, async_op=True) for number in range(count)]
            cm.barrier()
            return [future.result() for future in sent]
        gc.collect()
        tracemalloc.start()
        cm.barrier()
        cm.barrier()
        time.sleep(0.4)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held, [cm.recv(1) for _ in range(count)] == list(range(count))

    held, is_in_order = pair.run(check)[0]
    assert held < 2.2 * 2**20 and is_in_order
