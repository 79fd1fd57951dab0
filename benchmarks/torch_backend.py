"""torch's own calls, DDP, FSDP2 and tensor parallelism: on the backend "compmodel", beside gloo.

torchrun --nproc-per-node 2 benchmarks/torch_backend.py [calls] [models]
"""

import statistics
import sys
import warnings

import torch
import torch.distributed as dist
from timing import SAMPLE_SECONDS, compare, show
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import mlp

import compmodel as cm

RANK, SIZE = cm.get_rank(), cm.get_world_size()
ELEMENTS = {"32 B": 8, "40 kB": 10_000, "1 MB": 250_000, "20 MB": 5_000_000}


def calls(count):
    """Each takes a group and the call's number, and returns the tensors that it has written."""
    whole, other = (torch.full((count,), RANK + 1.0) for _ in range(2))
    part, parts = torch.full((count // SIZE,), RANK + 1.0), list(other.split(count // SIZE))

    def across(group, n):
        """Between the two halves of the ranks, which on two hosts are the hosts."""
        return (dist.send if (n + 2 * RANK // SIZE) % 2 else dist.recv)(whole, (RANK + SIZE // 2) % SIZE, group)

    def only_on(root):
        return parts if root == RANK else None

    return (whole, other, part), {
        "all_reduce": lambda group, n: dist.all_reduce(whole, dist.ReduceOp.MAX, group),
        "all_reduce, async": lambda group, n: dist.all_reduce(whole, dist.ReduceOp.MAX, group, True).wait(),
        "broadcast": lambda group, n: dist.broadcast(whole, n % SIZE, group),
        "all_gather": lambda group, n: dist.all_gather(parts, part, group),
        "all_gather_single": lambda group, n: dist.all_gather_single(other, part, group),
        "reduce_scatter_single": lambda group, n: dist.reduce_scatter_single(part, whole, group=group),
        "all_to_all_single": lambda group, n: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda group, n: dist.gather(part, only_on(n % SIZE), n % SIZE, group),
        "scatter": lambda group, n: dist.scatter(part, only_on(n % SIZE), n % SIZE, group),
        "send": across,
    }


def race(label, contenders, samples=5):
    seconds = compare(contenders, samples, SAMPLE_SECONDS * (2 if SIZE > 2 else 1))
    show(label, seconds["gloo"], seconds["compmodel"], f"{seconds['gloo'] / seconds['compmodel']:.2f}x")
    return seconds["gloo"] / seconds["compmodel"]


def time_calls(groups):
    show(f"torch's calls on {SIZE} ranks, microseconds", "gloo", "compmodel", "speed-up")
    ratios = [race("barrier", {name: lambda n, g=group: dist.barrier(g) for name, group in groups.items()})]
    for size, count in ELEMENTS.items():
        for name in calls(count)[1]:
            made = {backend: calls(count) for backend in groups}
            contenders = {b: lambda n, f=made[b][1][name], g=group: f(g, n) for b, group in groups.items()}
            for contender in contenders.values():
                contender(1)
            torch.testing.assert_close(made["compmodel"][0], made["gloo"][0])
            ratios.append(race(f"{name}, {size}", contenders))
    show("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
    show("worst case", "", "", f"{min(ratios):.2f}x")


def stepper(model, width):
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(8, width)

    def step(call):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return step


def ddp(group, width=512, depth=8, **options):
    return stepper(nn.parallel.DistributedDataParallel(mlp(width, depth), process_group=group, **options), width)


def fsdp(group):
    model, mesh = mlp(256, 8), DeviceMesh.from_group(group, "cpu")
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return stepper(model, 256)


def tensor_parallel(group):
    plan = {str(2 * layer): RowwiseParallel() if layer % 2 else ColwiseParallel() for layer in range(8)}
    # DTensor's caches would take two meshes of the same ranks and names for one.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))
    model, batch = parallelize_module(mlp(512, 8), mesh, plan), torch.ones(8, 512)
    return torch.no_grad()(lambda call: model(batch).sum().item())


def time_models(groups):
    show("models, microseconds", "gloo", "compmodel", "speed-up")
    for label, build in {
        "a DDP step, 8 layers of 512": ddp,
        "the same, with gradients as bucket views": lambda group: ddp(group, gradient_as_bucket_view=True),
        "a DDP step, 4 layers of 128": lambda group: ddp(group, 128, 4),
        "an FSDP2 step, 8 layers of 256": fsdp,
        "a tensor-parallel forward pass": tensor_parallel,
    }.items():
        race(label, {name: build(group) for name, group in groups.items()}, 15)


def main():
    warnings.simplefilter("ignore")
    cm.initialize("gloo")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "compmodel")}
    for part in sys.argv[1:] or ["calls", "models"]:
        {"calls": time_calls, "models": time_models}[part](groups)


if __name__ == "__main__":
    main()
