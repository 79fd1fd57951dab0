"""CUDA tensors over NCCL, beside torch's object and tensor collectives, and a training step beside plain DDP's.

torchrun --nproc-per-node 2 benchmarks/devices.py
"""

import os
import statistics

import inputs
import torch
import torch.distributed as dist
import training
from timing import check_equal, compare, show

import compmodel as cm
from compmodel.tensors import cast
from compmodel.tree import map_leaves

RANK, SIZE = cm.get_rank(), cm.get_world_size()


def on_gpu(value):
    return map_leaves(lambda leaf: leaf.to(cm.device()), value)


def broadcast_objects(value):
    def by_torch(n):
        box = [value]
        dist.broadcast_object_list(box, n % SIZE)
        return box[0]

    return {"compmodel": lambda n: cm.broadcast(value, n % SIZE), "torch": by_torch}


def all_gather_objects(value):
    def by_torch(n):
        dist.all_gather_object(values := [None] * SIZE, value)
        return values

    return {"compmodel": lambda n: cm.all_gather(value), "torch": by_torch}


def all_reduce(value):
    def by_torch(n):
        dist.all_reduce(total := value.clone())
        return total

    return {"compmodel": lambda n: cm.all_reduce(value), "torch": by_torch}


def broadcast(value):
    def by_torch(n):
        dist.broadcast(result := value if n % SIZE == RANK else torch.empty_like(value), n % SIZE)
        return result

    return {"compmodel": lambda n: cm.broadcast(value, n % SIZE), "torch": by_torch}


SUITES = {
    "object collectives": {
        "all_gather 6 metric tensors": (all_gather_objects, inputs.metrics),
        "all_gather 600 ragged tensors": (all_gather_objects, inputs.ragged),
        "broadcast a 1.6 MB batch": (broadcast_objects, inputs.image_batch),
        "broadcast a 76 MB state_dict": (broadcast_objects, inputs.state_dict),
    },
    "tensor collectives": {
        "all_reduce 4 kB": (all_reduce, lambda rank: inputs.noise(rank, 1000)),
        "all_reduce 48 MB": (all_reduce, lambda rank: inputs.noise(rank, 12_000_000)),
        "all_reduce 24 MB of bfloat16": (all_reduce, lambda rank: cast(inputs.noise(rank, 12_000_000), "bfloat16")),
        "broadcast 4 kB": (broadcast, lambda rank: inputs.noise(rank, 1000)),
        "broadcast 48 MB": (broadcast, lambda rank: inputs.noise(rank, 12_000_000)),
    },
}


def finished(contender):
    return lambda n: (contender(n), torch.cuda.synchronize())[0]


def main():
    if torch.cuda.device_count() < SIZE:  # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ |= {"NCCL_HOSTID": f"host-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    cm.initialize("nccl")
    show(f"{SIZE} ranks on {torch.cuda.device_count()} {torch.cuda.get_device_name()}")
    for title, suite in SUITES.items():
        show(f"against torch's {title}, microseconds", "torch", "compmodel", "speed-up")
        ratios = []
        for case, (operation, make) in suite.items():
            contenders = {name: finished(call) for name, call in operation(on_gpu(make(RANK))).items()}
            check_equal(case, contenders)
            seconds = compare(contenders, 3)
            ratios.append(seconds["torch"] / seconds["compmodel"])
            show(case, seconds["torch"], seconds["compmodel"], f"{ratios[-1]:.2f}x")
        show("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
    training.time_steps()


if __name__ == "__main__":
    main()
