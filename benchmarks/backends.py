"""With shared memory off, compmodel on MPI or Horovod beside that library's own object calls.

Run it under `mpiexec` or `horovodrun`.
"""

import os
import statistics

import inputs
from timing import check_equal, compare, show

import compmodel as cm

TENSOR_TREES = {
    "6 metric tensors": inputs.metrics,
    "a 1.6 MB batch": inputs.image_batch,
    "600 ragged tensors": inputs.ragged,
}
# Not on Horovod, whose own calls take many seconds for it.
LARGE = {"a 76 MB state_dict": inputs.state_dict}
PLAIN_VALUES = {
    "a number": float,
    "a status dict": inputs.status,
    "2 MB of text": inputs.text,
    "8,000 records": inputs.records,
}


def own_calls():
    """The library's broadcasts and gathers by name, and the values to compare them on."""
    if cm.backend() == "horovod":
        import horovod.torch as hvd

        return {"horovod": (hvd.broadcast_object, hvd.allgather_object)}, PLAIN_VALUES | TENSOR_TREES
    from mpi4py import MPI
    from mpi4py.util import pkl5

    communicators = {"mpi4py": MPI.COMM_WORLD, "pkl5": pkl5.Intracomm(MPI.COMM_WORLD)}
    return {name: (c.bcast, c.allgather) for name, c in communicators.items()}, TENSOR_TREES | LARGE


def main():
    os.environ["COMPMODEL_SHM"] = "0"
    cm.initialize()
    size = cm.get_world_size()
    calls, values = own_calls()
    calls = {"compmodel": (cm.broadcast, cm.all_gather), **calls}
    show(f"\n{cm.backend()}: {size} ranks, {cm.get_transport()}. Microseconds a call.")
    show("", "compmodel", "its own", "ratio")
    ratios = []
    for name, make in values.items():
        value = make(cm.get_rank())
        broadcasts = {peer: lambda n, f=f, v=value: f(v, n % size) for peer, (f, _) in calls.items()}
        gathers = {peer: lambda n, f=f, v=value: f(v) for peer, (_, f) in calls.items()}
        for case, contenders in ((f"broadcast {name}", broadcasts), (f"all_gather {name}", gathers)):
            check_equal(case, contenders)
            ours, *theirs = compare(contenders, 3).values()
            ratios.append(min(theirs) / ours)
            show(case, ours, min(theirs), f"{ratios[-1]:.2f}x")
    show("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
    cm.barrier()


if __name__ == "__main__":
    main()
