"""`cm.map` against the best schedule, and the cost of a waiting rank.

torchrun --nproc-per-node 2 benchmarks/messages.py
"""

import heapq
import random
import time

from timing import show

import compmodel as cm


def compute(seconds):
    """Plain Python, which holds the interpreter lock."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def time_map():
    """The best schedule gives each item, in order and at no cost, to the rank that is free first."""
    size, uneven = cm.get_world_size(), random.Random(0)
    show("cm.map, seconds", "best", "compmodel", "over")
    for label, items in {
        "50 ms each": [0.05] * 20 * size,
        "50 to 400 ms": [0.05 * uneven.choice([1, 1, 2, 8]) for _ in range(10 * size)],
    }.items():
        free_at = [0.0] * size
        for seconds in items:
            heapq.heapreplace(free_at, free_at[0] + seconds)
        for function in (time.sleep, compute):
            cm.barrier()
            start = time.perf_counter()
            cm.map(function, items)
            took, best = time.perf_counter() - start, max(free_at)
            show(f"{label}, {function.__name__}", f"{best:.2f}", f"{took:.2f}", f"{took / best - 1:.1%}")


def time_idle(seconds=4):
    show("processor time of an idle rank", "of a core")
    waits = {"outside a call": lambda: time.sleep(seconds), "in a barrier": cm.barrier, "in recv_any": cm.recv_any}
    for label, wait in waits.items():
        start = time.process_time()
        if cm.get_rank() == 0:
            wait()
        else:
            time.sleep(seconds)
            if wait is cm.barrier:
                cm.barrier()
            elif wait is cm.recv_any and cm.get_rank() == 1:
                cm.send(None, 0)
        show(label, f"{(time.process_time() - start) / seconds:.2%}")
        cm.barrier()


if __name__ == "__main__":
    cm.initialize()
    time_map()
    time_idle()
