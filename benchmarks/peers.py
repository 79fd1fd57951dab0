"""Each operation, written for each library as a careful user of it would write it.

A function here takes this rank's value, and returns the contenders by name: callables of the call's number.
A library's tensor calls are used where the receiver can know the shapes, and its object calls where it cannot.
mpi4py is given arrays, since tensors pickle slowly. It takes part only under mpiexec.
"""

import functools
import importlib
import os

import accelerate.utils as accelerate
import ignite.distributed as idist
import numpy as np
import torch
import torch.distributed as dist

import compmodel as cm

TORCH_FAMILY = ("torch", "torch tensors", "ignite", "accelerate")
MPI_FAMILY = ("mpi4py", "mpi4py buffers", "pkl5")
RANK, SIZE = cm.get_rank(), cm.get_world_size()
MPI = importlib.import_module("mpi4py.MPI") if "PMI_RANK" in os.environ else None
WORLD = MPI and MPI.COMM_WORLD
COMMUNICATORS = {"mpi4py": WORLD, "pkl5": importlib.import_module("mpi4py.util.pkl5").Intracomm(WORLD)} if MPI else {}


def with_mpi(function, value):
    """`function(communicator, value, n)`, with the value's tensors turned into arrays and back, if it has any."""
    converts = has_tensors(value)

    def converting(communicator, n):
        return convert(function(communicator, convert(value, torch.Tensor, as_array), n), np.ndarray, as_tensor)

    plain = converting if converts else lambda communicator, n: function(communicator, value, n)
    return {name: functools.partial(plain, communicator) for name, communicator in COMMUNICATORS.items()}


def has_tensors(value):
    found = []
    convert(value, torch.Tensor, found.append)
    return bool(found)


def convert(value, kind, change):
    if isinstance(value, dict):
        return {key: convert(part, kind, change) for key, part in value.items()}
    if isinstance(value, list):
        return [convert(part, kind, change) for part in value]
    return change(value) if isinstance(value, kind) else value


def as_array(tensor):
    """numpy has no bfloat16. No input has uint16, so that stands for it."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def as_tensor(array):
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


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
        **with_mpi(lambda communicator, v, n: communicator.bcast(v, n % SIZE), value),
    }
    # Ignite broadcasts only these, and spends eight bytes on a character.
    if isinstance(value, float) or (isinstance(value, str) and len(value) < 1000):
        contenders["ignite"] = lambda n: idist.broadcast(value, n % SIZE)
    elif isinstance(value, torch.Tensor):
        contenders["ignite"] = lambda n: idist.broadcast(
            value.contiguous() if n % SIZE == RANK else None, n % SIZE, True
        )
    return contenders


def broadcast_fixed(value):
    """A number, a tensor or a dict of tensors, whose shapes every rank knows."""

    def by_tensors(start, n):
        root, pending, results = n % SIZE, [], {}
        if isinstance(value, float):
            tensor = torch.tensor(value, dtype=torch.float64)
            return wait_all([start(tensor, root)], tensor).item()
        for key, tensor in value.items() if isinstance(value, dict) else [(None, value)]:
            results[key] = tensor.contiguous() if root == RANK else tensor.new_empty(tensor.shape)
            pending.append(start(results[key], root))
        return wait_all(pending, results.get(None, results))

    def wait_all(pending, result):
        for work in filter(None, pending):
            work.wait()
        return result

    return {
        **broadcast(value),
        "torch tensors": functools.partial(by_tensors, lambda t, root: dist.broadcast(t, root, async_op=True)),
        "mpi4py buffers": functools.partial(by_tensors, lambda t, root: WORLD.Bcast(as_array(t), root)),
    }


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
        **with_mpi(lambda communicator, v, n: communicator.allgather(v), value),
    }
    if not isinstance(value, torch.Tensor | str):
        contenders["ignite"] = lambda n: idist.all_gather(value)
    return contenders


def all_gather_fixed(value):
    """A number, a tensor or a dict of scalar tensors, of one shape on every rank."""

    def by_tensors(gather_into, n):
        if isinstance(value, dict):
            own = torch.stack(list(value.values()))
        else:
            own = torch.tensor([value], dtype=torch.float64) if isinstance(value, float) else value
        gather_into(rows := own.new_empty(SIZE * len(own)), own)
        if isinstance(value, dict):
            return [dict(zip(value, row.unbind(), strict=True)) for row in rows.view(SIZE, -1)]
        return rows.tolist() if isinstance(value, float) else list(rows.view(SIZE, -1))

    return {
        **all_gather(value),
        "torch tensors": functools.partial(by_tensors, dist.all_gather_into_tensor),
        "mpi4py buffers": functools.partial(by_tensors, lambda rows, own: WORLD.Allgather(own.numpy(), rows.numpy())),
    }


def gather(value):
    def by_torch(n):
        values = [None] * SIZE if n % SIZE == RANK else None
        dist.gather_object(value, values, n % SIZE)
        return values

    return {
        "compmodel": lambda n: cm.gather(value, n % SIZE),
        "torch": by_torch,
        **with_mpi(lambda communicator, v, n: communicator.gather(v, n % SIZE), value),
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
        **with_mpi(lambda communicator, v, n: communicator.scatter([v] * SIZE, n % SIZE), value),
    }


def all_to_all(value):
    """torch has no such call for objects, so its user scatters from each rank."""
    values, scatter_from = [value] * SIZE, scatter(value)["torch"]
    return {
        "compmodel": lambda n: cm.all_to_all(values),
        "torch": lambda n: [scatter_from(src) for src in range(SIZE)],
        **with_mpi(lambda communicator, v, n: communicator.alltoall([v] * SIZE), value),
    }


def send(value):
    def by_torch_recv(src):
        box = [None]
        dist.recv_object_list(box, src)
        return box[0]

    def between_neighbours(sender, receiver, n, value=value):
        if RANK ^ 1 < SIZE:
            return sender(value, RANK ^ 1) if (n + RANK) % 2 else receiver(RANK ^ 1)
        return None

    return {
        "compmodel": functools.partial(between_neighbours, cm.send, cm.recv),
        "torch": functools.partial(between_neighbours, lambda v, dst: dist.send_object_list([v], dst), by_torch_recv),
        **with_mpi(lambda c, v, n: between_neighbours(c.send, lambda src: c.recv(source=src), n, v), value),
    }


def send_tensor(value):
    """There and back between two ranks. gloo's receiver knows the shape, and has the memory ready."""
    room = torch.empty_like(value)

    def by_torch(n):
        return dist.send(value, RANK ^ 1) if (n + RANK) % 2 else (dist.recv(room, RANK ^ 1), room)[1]

    return {"compmodel": send(value)["compmodel"], "torch": by_torch}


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


def reduce_scatter(value):
    def by_torch(n):
        dist.reduce_scatter_tensor(own := value.new_empty(len(value) // SIZE), value)
        return own

    def by_mpi(n):
        WORLD.Reduce_scatter_block(value.numpy(), (own := value.new_empty(len(value) // SIZE)).numpy())
        return own

    return {"compmodel": lambda n: cm.reduce_scatter(value), "torch": by_torch, "mpi4py": by_mpi}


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
    ours, torchs, mpis = cm.new_group(members), dist.new_group(members), WORLD and WORLD.Split(RANK in members)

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
