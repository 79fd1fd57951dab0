"""Ragged batches, a loader and a function of 20 reductions, each against torch's own way. Run it on 2 ranks."""

import os

import torch
import torch.distributed as dist
from timing import compare, show
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

import compmodel as cm
from compmodel import tensors, workspace
from compmodel.testing import manual_seed, random_shape_per_tensor

TENSORS = 10_000
REDUCTIONS = 20


def race(label, ours, theirs, describe):
    """Check that both give the same tensors, then time them."""
    torch.testing.assert_close(list(ours()), list(theirs()), rtol=0, atol=0)
    seconds = compare({"ours": lambda _: ours(), "theirs": lambda _: theirs()})
    show(label, seconds["ours"], seconds["theirs"], describe(seconds["ours"] / seconds["theirs"]))


def ragged_batches():
    manual_seed(0)
    batch = [torch.randn(length, 3) for (length,) in random_shape_per_tensor(TENSORS, [1], [20]).tolist()]

    def shapes():
        return torch.tensor([tensor.shape[0] for tensor in batch])[:, None]

    show(f"{TENSORS:,} small tensors, us", "compmodel", "torch", "cost")
    for label, ours, theirs in [
        ("list_to_packed / cat + shapes", lambda: tensors.list_to_packed(batch), lambda: (torch.cat(batch), shapes())),
        (
            "list_to_padded / pad_sequence + shapes",
            lambda: tensors.list_to_padded(batch, 0),
            lambda: (pad_sequence(batch, batch_first=True), shapes()),
        ),
    ]:
        race(label, ours, theirs, "{:.2f}x".format)


def loaders():
    """Samples cost next to nothing here, so this shows what comparing the ranks' data and seeding each batch add."""
    show("a pass without workers, us", "compmodel", "torch", "cost")
    for steps in (1, 100):
        size = 32 * cm.get_world_size()
        dataset = TensorDataset(torch.arange(steps * size * 8).view(-1, 8))
        ours, theirs = cm.auto_dataloader(dataset, size), DataLoader(Subset(dataset, cm.shard(range(len(dataset)))), 32)
        race(f"{steps} batches of 32", lambda ours=ours: [*ours], lambda theirs=theirs: [*theirs], "{:.2f}x".format)


def reductions():
    values = [torch.tensor(float(cm.get_rank() + index)) for index in range(REDUCTIONS)]
    inputs = [workspace.Placeholder(()) for _ in values]
    function = workspace.create_function(inputs, [workspace.all_reduce(x) for x in inputs])

    def by_torch(value):
        total = value.clone()
        dist.all_reduce(total)
        return total

    transport = cm.get_transport().partition(" (")[0]
    show(f"{REDUCTIONS} reductions by {transport}, us", "function", "20 calls", "speed-up")
    for label, reduce in [("torch.distributed.all_reduce", by_torch), ("cm.all_reduce", cm.all_reduce)]:
        race(
            label,
            lambda: function(*values),
            lambda reduce=reduce: list(map(reduce, values)),
            lambda ratio: f"{1 / ratio:.1f}x",
        )


def main():
    for shared_memory in "10":
        os.environ["COMPMODEL_SHM"] = shared_memory
        cm.initialize("gloo")
        if shared_memory == "1":
            ragged_batches()
            loaders()
        reductions()
        cm.finalize()


if __name__ == "__main__":
    main()
