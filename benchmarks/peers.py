"""Each operation, written for each library as a careful user of it would write it.

A function here takes this rank's value, and returns the contenders by name: callables of the call's number.
A library's tensor calls are used where the receiver can know the shapes, and its object calls where it cannot.
"""

import functools

import accelerate.utils as accelerate
import ignite.distributed as idist
import torch
import torch.distributed as dist
from mpi4py import MPI
from mpi4py.util import pkl5

import compmodel as cm

TORCH_FAMILY = ("torch", "ignite", "accelerate")
MPI_FAMILY = ("mpi4py", "pkl5")
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
COMMUNICATORS = {"mpi4py": WORLD, "pkl5": pkl5.Intracomm(WORLD)}


def with_mpi(function):
    return {name: functools.partial(function, communicator) for name, communicator in COMMUNICATORS.items()}


def barrier(value):
    return {
        "compmodel": lambda n: cm.barrier(),
        "torch": lambda n: dist.barrier(),
        "ignite": lambda n: idist.barrier(),
        "mpi4py": lambda n: WORLD.Barrier(),
    }


def broadcast(value):
    def by_list(function, n):
        box = [value if n % SIZE == RANK else None]
        function(box, n % SIZE)
        return box[0]

    contenders = {
        "compmodel": lambda n: cm.broadcast(value, n % SIZE),
        "torch": functools.partial(by_list, dist.broadcast_object_list),
        "accelerate": functools.partial(by_list, accelerate.broadcast_object_list),
        **with_mpi(lambda communicator, n: communicator.bcast(value, n % SIZE)),
    }
    # Ignite broadcasts only these, and spends eight bytes on a character.
    if isinstance(value, float) or (isinstance(value, str) and len(value) < 1000):
        contenders["ignite"] = lambda n: idist.broadcast(value, n % SIZE)
    elif isinstance(value, torch.Tensor):
        contenders["ignite"] = lambda n: idist.broadcast(
            value.contiguous() if n % SIZE == RANK else None, n % SIZE, True
        )
    return contenders


def broadcast_in_place(value):
    tensors = list(value.values()) if isinstance(value, dict) else [value]
    arrays = [tensor.numpy() for tensor in tensors]

    def by_torch(n):
        for work in [dist.broadcast(tensor, n % SIZE, async_op=True) for tensor in tensors]:
            work.wait()
        return value

    def by_mpi(n):
        for array in arrays:
            WORLD.Bcast(array, n % SIZE)
        return value

    return {"compmodel": lambda n: cm.broadcast(value, n % SIZE, inplace=True), "torch": by_torch, "mpi4py": by_mpi}


def all_gather(value):
    def by_torch(n):
        values = [None] * SIZE
        dist.all_gather_object(values, value)
        return values

    contenders = {
        "compmodel": lambda n: cm.all_gather(value),
        "torch": by_torch,
        "accelerate": lambda n: accelerate.gather_object([value]),
        **with_mpi(lambda communicator, n: communicator.allgather(value)),
    }
    if not isinstance(value, torch.Tensor | str):
        contenders["ignite"] = lambda n: idist.all_gather(value)
    return contenders


def gather(value):
    def by_torch(n):
        values = [None] * SIZE if n % SIZE == RANK else None
        dist.gather_object(value, values, n % SIZE)
        return values

    return {
        "compmodel": lambda n: cm.gather(value, n % SIZE),
        "torch": by_torch,
        **with_mpi(lambda communicator, n: communicator.gather(value, n % SIZE)),
    }


def scatter(value):
    values = [value] * SIZE

    def by_torch(n):
        box = [None]
        dist.scatter_object_list(box, values if n % SIZE == RANK else None, n % SIZE)
        return box[0]

    return {
        "compmodel": lambda n: cm.scatter(values, n % SIZE),
        "torch": by_torch,
        **with_mpi(lambda communicator, n: communicator.scatter(values, n % SIZE)),
    }


def all_to_all(value):
    """torch has no such call for objects, so its user scatters from each rank."""
    values, scatter_from = [value] * SIZE, scatter(value)["torch"]
    return {
        "compmodel": lambda n: cm.all_to_all(values),
        "torch": lambda n: [scatter_from(src) for src in range(SIZE)],
        **with_mpi(lambda communicator, n: communicator.alltoall(values)),
    }


def send(value):
    def by_torch_recv(src):
        box = [None]
        dist.recv_object_list(box, src)
        return box[0]

    def between_neighbours(sender, receiver, n):
        if RANK ^ 1 < SIZE:
            return sender(value, RANK ^ 1) if (n + RANK) % 2 else receiver(RANK ^ 1)
        return None

    return {
        "compmodel": functools.partial(between_neighbours, cm.send, cm.recv),
        "torch": functools.partial(between_neighbours, lambda v, dst: dist.send_object_list([v], dst), by_torch_recv),
        **{
            name: functools.partial(between_neighbours, c.send, lambda src, c=c: c.recv(source=src))
            for name, c in COMMUNICATORS.items()
        },
    }


def all_reduce(value):
    """A new result. The peers reduce in place, so they copy first, and fuse a tree into one buffer."""

    def fused(reduce, n):
        if isinstance(value, float):
            return reduce(torch.tensor(value, dtype=torch.float64)).item()
        if isinstance(value, torch.Tensor):
            return reduce(value.clone())
        if isinstance(value, dict):
            return dict(zip(value, reduce(torch.stack(list(value.values()))).unbind(), strict=True))
        parts = reduce(torch.cat([tensor.view(-1) for tensor in value])).split([tensor.numel() for tensor in value])
        return [part.view_as(tensor) for part, tensor in zip(parts, value, strict=True)]

    contenders = {name: functools.partial(fused, reduce) for name, reduce in _REDUCERS.items()}
    if isinstance(value, float):
        contenders["mpi4py"] = lambda n: WORLD.allreduce(value)
    elif getattr(value, "dtype", None) is torch.bfloat16:  # MPI has no such type.
        contenders["mpi4py"] = lambda n: _mpi_sum(value.float()).bfloat16()
    return {"compmodel": lambda n: cm.all_reduce(value), **contenders}


def all_reduce_in_place(value):
    """Timed sums overflow to infinity, which costs no more to add."""
    contenders = {name: lambda n, reduce=reduce: reduce(value) for name, reduce in _REDUCERS.items()}
    return {"compmodel": lambda n: cm.all_reduce(value, inplace=True), **contenders}


def reduce(value):
    def by_torch(n):
        total = value.clone()
        dist.reduce(total, n % SIZE)
        return total if n % SIZE == RANK else None

    def by_mpi(n):
        total = torch.empty_like(value) if n % SIZE == RANK else None
        WORLD.Reduce(value.numpy(), None if total is None else total.numpy(), root=n % SIZE)
        return total

    return {"compmodel": lambda n: cm.reduce(value, dst=n % SIZE), "torch": by_torch, "mpi4py": by_mpi}


def all_gather_cat(value):
    def by_torch(n):
        lengths = torch.empty(SIZE, dtype=torch.int64)
        dist.all_gather(list(lengths.split(1)), torch.tensor([len(value)]))
        padded = value.new_empty(SIZE, int(lengths.max()), *value.shape[1:])
        padded[RANK, : len(value)] = value
        dist.all_gather(list(padded), padded[RANK])
        return torch.cat([part[:length] for part, length in zip(padded, lengths.tolist(), strict=True)])

    def by_mpi(n):
        lengths = WORLD.allgather(len(value))
        joined = value.new_empty(sum(lengths), *value.shape[1:])
        WORLD.Allgatherv(value.numpy(), (joined.numpy(), [length * value.stride(0) for length in lengths]))
        return joined

    return {"compmodel": lambda n: cm.all_gather_cat(value), "torch": by_torch, "mpi4py": by_mpi}


def assert_same(value):
    def compared(gather_all, n):
        first, *others = gather_all(n)
        assert all(other == first for other in others)

    gathers = {name: gather_all for name, gather_all in all_gather(value).items() if name != "compmodel"}
    return {
        "compmodel": lambda n: cm.assert_same(value),
        **{name: functools.partial(compared, g) for name, g in gathers.items()},
    }


def all_reduce_async(value):
    def by_torch(n):
        total = value.clone()
        dist.all_reduce(total, async_op=True).wait()
        return total

    def by_mpi(n):
        total = value.clone()
        WORLD.Iallreduce(MPI.IN_PLACE, total.numpy()).Wait()
        return total

    return {"compmodel": lambda n: cm.all_reduce(value, async_op=True).result(), "torch": by_torch, "mpi4py": by_mpi}


def all_gather_on_a_group(value):
    """The last two ranks."""
    members = list(range(SIZE))[-2:]
    ours, torchs, mpis = cm.new_group(members), dist.new_group(members), WORLD.Split(RANK in members)

    def by_torch(n):
        values = [None] * len(members)
        dist.all_gather_object(values, value, torchs)
        return values

    contenders = {
        "compmodel": lambda n: cm.all_gather(value, group=ours),
        "torch": by_torch,
        "mpi4py": lambda n: mpis.allgather(value),
    }
    return contenders if RANK in members else dict.fromkeys(contenders, lambda n: None)


def _torch_sum(tensor):
    dist.all_reduce(tensor)
    return tensor


def _mpi_sum(tensor):
    WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
    return tensor


_REDUCERS = {"torch": _torch_sum, "ignite": idist.all_reduce, "mpi4py": _mpi_sum}
