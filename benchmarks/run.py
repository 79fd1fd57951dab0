"""compmodel beside torch.distributed, Ignite, Accelerate and mpi4py, in the same processes.

mpiexec -n 2 python benchmarks/run.py [headline] [wide] [sweep] [growth] [--only WORDS] [--shm on|off]
"""

import argparse
import os
import statistics
import warnings
from pathlib import Path

import cases
import peers
import sweeps
import torch.distributed as dist
from accelerate import PartialState
from timing import check_equal, compare, show

import compmodel as cm

SUITES = {"headline": cases.HEADLINE, "wide": cases.WIDE}


def start(shared_memory):
    """compmodel joins the process group that the peers use."""
    os.environ["COMPMODEL_SHM"] = str(int(shared_memory))
    if not dist.is_initialized():
        os.environ |= {"RANK": str(peers.RANK), "WORLD_SIZE": str(peers.SIZE), "LOCAL_RANK": str(peers.RANK)}
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if peers.RANK == 0 else None
        port = peers.WORLD.bcast(store and store.port)
        dist.init_process_group(
            "gloo", store=store or dist.TCPStore("127.0.0.1", port), rank=peers.RANK, world_size=peers.SIZE
        )
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        PartialState(cpu=True)
    cm.finalize()
    cm.initialize("gloo")


def measure(name, suite, shared_memory):
    families = {"torch": peers.TORCH_FAMILY, **({"mpi4py": peers.MPI_FAMILY} if shared_memory else {})}
    wanted = {"compmodel", *(peer for family in families.values() for peer in family)}
    show(
        f"\n{name}: {peers.SIZE} ranks, {cm.get_transport()}. Microseconds a call; each peer is the best of its family."
    )
    show("", "compmodel", *(heading for family in families for heading in (family, "ratio")))
    ratios = {family: [] for family in families}
    for case, (operation, make) in suite.items():
        contenders = {name: call for name, call in operation(make(peers.RANK)).items() if name in wanted}
        # An operation in place changes its value, so each contender is checked on a fresh one.
        fresh = (lambda name, o=operation, m=make: o(m(peers.RANK))[name]) if "in place" in case else contenders.get
        check_equal(case, {name: fresh(name) for name in contenders})
        seconds = compare(contenders)
        row = []
        for family, members in families.items():
            best = min(seconds[member] for member in members if member in seconds)
            ratios[family].append(best / seconds["compmodel"])
            row += [best, f"{ratios[family][-1]:.2f}x"]
        show(case, seconds["compmodel"], *row)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst case", min)):
        show(label, "", *(cell for values in ratios.values() for cell in ("", f"{summary(values):.2f}x")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SUITES, "sweep", "growth"])
    parser.add_argument("--only", default="", help="run the cases whose names hold one of these words, split by commas")
    parser.add_argument("--shm", choices=["on", "off"], help="the default is both")
    parser.add_argument("--plot", type=Path, help="where to draw the sweep")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for shared_memory in [options.shm == "on"] if options.shm else [True, False]:
        start(shared_memory)
        for part in options.parts:
            if part in SUITES:
                chosen = {
                    case: spec for case, spec in SUITES[part].items() if any(w in case for w in options.only.split(","))
                }
                if chosen:
                    measure(part, chosen, shared_memory)
            elif part == "sweep":
                sweeps.sizes(options.plot if shared_memory else None)
            elif shared_memory:
                sweeps.growth()
    cm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
