"""compmodel beside torch.distributed, Ignite, Accelerate and mpi4py, in the same processes.

mpiexec -n 2 python benchmarks/run.py [headline] [wide] [busy] [sweep] [growth] [--only WORDS] [--shm off]
python scripts/hosts.py --rate 1gbit torchrun --nproc-per-node 4 benchmarks/run.py hosts
python scripts/hosts.py --delay 0.0005 torchrun --nproc-per-node 1 benchmarks/run.py pair
"""

import argparse
import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import cases
import peers
import sweeps
import torch
import torch.distributed as dist
from accelerate import PartialState
from timing import SAMPLE_SECONDS, check_equal, compare, show, traffic

import compmodel as cm

SUITES = {"headline": cases.HEADLINE, "wide": cases.WIDE, "hosts": cases.HOSTS, "busy": cases.BUSY, "pair": cases.PAIR}
SMALL_BYTES = 100_000


def start(shared_memory):
    """compmodel joins the process group that the peers use."""
    os.environ["COMPMODEL_SHM"] = str(int(shared_memory))
    if peers.MPI:
        os.environ |= {"RANK": str(peers.RANK), "WORLD_SIZE": str(peers.SIZE), "LOCAL_RANK": str(peers.RANK)}
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if peers.RANK == 0 else None
        port = peers.WORLD.bcast(store and store.port)
        dist.init_process_group(
            "gloo", store=store or dist.TCPStore("127.0.0.1", port), rank=peers.RANK, world_size=peers.SIZE
        )
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    cm.initialize("gloo")
    PartialState(cpu=True)


@contextlib.contextmanager
def competing(count):
    """Processes that use all the time that they can get, as DataLoader workers do."""
    program = [sys.executable, "-S", "-c", f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(99999))"]
    with contextlib.ExitStack() as stack:
        for _ in range(count if cm.get_local_rank() == 0 else 0):
            stack.callback(stack.enter_context(subprocess.Popen(program)).kill)
        yield


def measure(name, suite, seconds_a_sample):
    families = {"torch": peers.TORCH_FAMILY, **({"mpi4py": peers.MPI_FAMILY} if peers.MPI and name != "busy" else {})}
    wanted = {"compmodel", *(peer for family in families.values() for peer in family)}
    has_links = cm.get_nnodes() > 1
    show(f"\n{name}: {peers.SIZE} ranks, {cm.get_transport()}. Microseconds a call; each peer is its family's best.")
    links = ("kB", "torch's kB", "packets", "torch's") * has_links
    show("", "compmodel", *(heading for family in families for heading in (family, "ratio")), *links)
    ratios = {"small": [], "large": []}
    for case, (operation, make) in suite.items():
        value = make(peers.RANK)
        contenders = {name: call for name, call in operation(value).items() if name in wanted}
        # An operation in place changes its value, so each contender is checked on a fresh one.
        fresh = (lambda name, o=operation, m=make: o(m(peers.RANK))[name]) if "in place" in case else contenders.get
        check_equal(case, {name: fresh(name) for name in contenders})
        seconds = compare(contenders, seconds=seconds_a_sample)
        best = [min(set(members) & set(seconds), key=seconds.get) for members in families.values()]
        row = [seconds[peer] / seconds["compmodel"] for peer in best]
        ratios["small" if cm.broadcast(is_small(value)) else "large"].append(row)
        cells = [cell for peer, ratio in zip(best, row, strict=True) for cell in (seconds[peer], f"{ratio:.2f}x")]
        if has_links:
            ours, theirs = traffic(contenders["compmodel"]), traffic(contenders[best[0]])
            cells += [f"{count:,.0f}" for count in (ours[0] / 1000, theirs[0] / 1000, ours[1], theirs[1])]
        show(case, seconds["compmodel"], *cells)
    everything = [*ratios["small"], *ratios["large"]]
    summaries = {f"geometric mean, {size} cases": (statistics.geometric_mean, rows) for size, rows in ratios.items()}
    summaries |= {"geometric mean": (statistics.geometric_mean, everything), "worst case": (min, everything)}
    for label, (summary, rows) in summaries.items():
        show(label, "", *(cell for column in zip(*rows, strict=True) for cell in ("", f"{summary(column):.2f}x")))


def is_small(value):
    return len(pickle.dumps(peers.convert(value, torch.Tensor, peers.as_array))) < SMALL_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["headline", "wide", "sweep", "growth"])
    parser.add_argument("--only", default="", help="run the cases whose names hold one of these words, split by commas")
    parser.add_argument("--shm", choices=["on", "off"], default="on")
    parser.add_argument("--competitors", type=int, default=4, help="how many other processes make the host busy")
    parser.add_argument("--plot", type=Path, help="where to draw the sweep")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    start(options.shm == "on")
    for part in options.parts:
        if part in SUITES:
            chosen = {
                case: spec for case, spec in SUITES[part].items() if any(w in case for w in options.only.split(","))
            }
            with competing(options.competitors if part == "busy" else 0):
                # A sample must span many time slices where ranks wait for cores.
                measure(part, chosen, SAMPLE_SECONDS * (5 if part in ("busy", "hosts") else 1))
        elif part == "sweep":
            sweeps.sizes(options.plot)
        else:
            sweeps.growth()
    cm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
