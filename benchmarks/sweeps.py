"""How the time grows with the bytes and with the leaves."""

import inputs
import numpy as np
import peers
import torch
from timing import compare, show

import compmodel as cm
from compmodel import limits

THRESHOLDS = (limits.FRAME_BYTES, limits.INLINE_BYTES, limits.SLOT_BYTES, limits.CHUNK_BYTES)
# Just under and just over each threshold, so that a cliff would show.
SIZES = sorted({64, 1 << 10, 1 << 17, 1 << 21, 1 << 26} | {size + step for size in THRESHOLDS for step in (-256, 256)})
SWEEPS = {
    "broadcast a tensor": (peers.broadcast, lambda size: torch.ones(size // 4)),
    "broadcast text": (peers.broadcast, lambda size: "x" * size),
    "all_reduce in place": (peers.all_reduce_in_place, lambda size: torch.zeros(size // 4)),
}
FAMILIES = {"compmodel": ("compmodel",), "torch or Ignite": ("torch", "ignite"), "mpi4py": peers.MPI_FAMILY}


def sizes(plot):
    curves = {}
    for name, (operation, make) in SWEEPS.items():
        show(f"\nsweep: {name}, {cm.get_transport()}. Microseconds a call.")
        show("bytes", "compmodel", "torch", "mpi4py")
        for size in SIZES:
            seconds = compare({peer: call for peer, call in operation(make(size)).items() if peer != "accelerate"}, 3)
            best = [min(seconds[peer] for peer in family if peer in seconds) for family in FAMILIES.values()]
            curves.setdefault(name, []).append(best)
            show(f"{size:,}", *best)
    if plot and peers.RANK == 0:
        draw(curves, plot)


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True):
        axes.loglog(SIZES, np.array(rows) * 1e6, marker=".", label=list(FAMILIES))
        axes.set(title=name, xlabel="bytes")
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="microseconds a call")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def growth():
    show("\ngrowth: ten times the job. Microseconds a call.")
    show("", "1x", "10x", "factor")
    jobs = {
        "all_gather 600 tensors": (cm.all_gather, lambda scale: inputs.ragged(0, 600 * scale)),
        "all_reduce 600 tensors": (cm.all_reduce, lambda scale: inputs.ragged(0, 600 * scale)),
        "all_gather 8,000 records": (cm.all_gather, lambda scale: inputs.records(0, 8000 * scale)),
        "all_gather 40 MB": (cm.all_gather, lambda scale: torch.ones(10_000_000 * scale)),
        "all_reduce 40 MB": (cm.all_reduce, lambda scale: torch.ones(10_000_000 * scale)),
    }
    for name, (call, make) in jobs.items():
        small, large = compare({scale: lambda n, v=make(scale), c=call: c(v) for scale in (1, 10)}, 3).values()  # noqa: B008
        show(name, small, large, f"{large / small:.1f}x")

    show("\nA large broadcast against one copy into fresh memory, which numpy puts in huge pages.")
    show("", "broadcast", "copy", "ratio")
    tensor, array = torch.ones(64_000_000), np.ones(64_000_000, np.float32)

    def copy_on_one_rank(n):
        if n % peers.SIZE == peers.RANK:
            array.copy()
        cm.barrier()

    ours, copy = compare(
        {"broadcast": lambda n: cm.broadcast(tensor, n % peers.SIZE), "copy": copy_on_one_rank}
    ).values()
    show("256 MB", ours, copy, f"{ours / copy:.2f}x")
