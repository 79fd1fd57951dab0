"""State against torch's ways to save and load, with 1 GB of model and optimizer, and with 10,000 small tensors.

python benchmarks/checkpoints.py [--ranks 2] [--folder FOLDER]

It starts its own ranks. Figures are medians in milliseconds, of the slowest rank. Files are read from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import show
from torch import nn

import compmodel as cm

SAMPLES = 3
WIDTHS = (52, 12)


def large(scale):
    """Adam's two moments make it three times the model."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(max(1, round(20 * scale)))))


def many(scale):
    """Each parameter has three tensors in Adam, and so counts four times."""
    return nn.Sequential(
        *(nn.Sequential(*(nn.Linear(8, 8) for _ in range(25))) for _ in range(max(1, round(50 * scale))))
    )


def build(make, scale):
    torch.manual_seed(0)
    model = make(scale)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def step(model, optimizer):
    """The ranks have the same batch, so that the step's time is free of communication."""
    model(torch.ones(4, next(model.parameters()).shape[1])).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def timed(function):
    """The slowest rank's seconds, and the result."""
    cm.barrier()
    start = time.perf_counter()
    result = function()
    return cm.all_reduce(time.perf_counter() - start, "max"), result


def median(function, after=lambda result: None):
    seconds = []
    for _ in range(SAMPLES):
        taken, result = timed(function)
        after(result)
        seconds.append(taken)
    return statistics.median(seconds)


def row(label, seconds, against=None):
    show(label, f"{seconds * 1e3:,.1f}", f"{seconds / against:.2f}x" if against else "", widths=WIDTHS)


def commits(members, seconds):
    """Time in `commit`, over the time of the rest of the run. The ranks meet first, as averaging would make them."""
    state = cm.State(members)
    # Memory is slow at its first use, after which the next copy would not be due within so short a run.
    for _ in range(2):
        state.commit(force=True)
    inside, kept, start = 0.0, 0, time.perf_counter()
    while cm.all_reduce(time.perf_counter() - start < seconds, "all"):
        step(**members)
        bytearray(200_000)  # malloc sorts what the step has freed at its next large request. That is the step's cost.
        cm.barrier()
        before = time.perf_counter()
        has_kept = state.commit()
        inside += time.perf_counter() - before
        kept += has_kept
    total = time.perf_counter() - start
    share = cm.all_reduce(inside / (total - inside), "max")
    show(f"commit() in every step of {total:.0f} s, with {kept} copies", f"{share:.2%}", "of the run", widths=WIDTHS)


def measure(make, scale, folder, seconds):
    members = build(make, scale)
    step(**members)

    def states():
        return {name: member.state_dict() for name, member in members.items()}

    def torch_save():
        if cm.get_rank() == 0:
            with (folder / "torch.pt").open("wb") as file:
                torch.save(states(), file)
                file.flush()
                os.fsync(file.fileno())

    def torch_load(fresh):
        loaded = torch.load(folder / "torch.pt")
        for name, member in fresh.items():
            member.load_state_dict(loaded[name])

    def resume(load):
        seconds = []
        for _ in range(SAMPLES):
            fresh = build(make, scale)
            seconds.append(timed(lambda: load(fresh))[0])  # noqa: B023
            torch.testing.assert_close(fresh["model"][-1].state_dict(), members["model"][-1].state_dict())
            assert len(fresh["optimizer"].state) == len(members["optimizer"].state)
        return statistics.median(seconds)

    tensors = [*members["model"].parameters(), *(t for e in members["optimizer"].state.values() for t in e.values())]
    show(f"\n{len(tensors):,} tensors, {sum(t.nbytes for t in tensors) / 1e6:,.0f} MB", "ms", "", widths=(53, 12))
    row("torch.save and fsync", blocking := median(torch_save))
    # torch's background save makes collectives on another thread.
    group = dist.new_group(backend="gloo")
    hold_up = median(
        lambda: dcp.async_save(states(), checkpoint_id=folder / "dcp", process_group=group), lambda f: f.result()
    )
    row("torch's async_save holds up training", hold_up, blocking)
    with cm.State(members, folder / "state", keep=1) as state:
        first, future = timed(lambda: state.save(async_op=True))
        future.result()
        row(
            "State's background save holds up training",
            median(lambda: state.save(True), lambda f: f.result()),
            blocking,
        )
        row("  the first time, into fresh memory", first, blocking)
        row("State.save, to its end", median(state.save), blocking)
    row("torch.load, on every rank", loading := resume(torch_load))
    row("resuming a State", resume(lambda fresh: cm.State(fresh, folder / "state")), loading)
    commits(members, seconds)


def main(_, folder, scale, seconds):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    for make in (large, many):
        (folder / make.__name__).mkdir(exist_ok=True)
        measure(make, scale, folder / make.__name__, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--scale", type=float, default=1.0, help="of both states")
    parser.add_argument("--seconds", type=float, default=30.0, help="of training, for each state")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        cm.spawn("gloo", main, (Path(temporary), options.scale, options.seconds), options.ranks)
