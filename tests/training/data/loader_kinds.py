"""Every kind of loader over the samples `range(length)`, and ways to read one."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, get_worker_info

import compmodel as cm


class Stream(IterableDataset):
    def __init__(self, length, shuffles=False):
        self.length, self.shuffles = length, shuffles

    def order(self):
        return random.SystemRandom().sample(range(self.length), self.length) if self.shuffles else range(self.length)

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.order()[worker.id :: worker.num_workers] if worker else self.order())


class SizedStream(Stream):
    def __len__(self):
        return self.length


class TorchShuffled(Stream):
    def order(self):
        return torch.randperm(self.length).tolist()


class Listed(Stream):
    def __init__(self, samples):
        self.samples = samples

    def order(self):
        return self.samples


class Seekable(IterableDataset):
    """Keeps its place in itself, and goes back to its start only at its end."""

    def __init__(self, samples):
        self.samples, self.place, self.reads = samples, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        own = self.samples[worker.id :: worker.num_workers] if worker else self.samples
        while self.place < len(own):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield own[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def draw():
    """A number from each global generator."""
    return [random.random(), np.random.randn(), torch.rand((), dtype=torch.float64).item()]


class Drawing:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return [self.samples[index], *draw()]


class DrawingStream(Listed):
    def __iter__(self):
        return ([sample, *draw()] for sample in super().__iter__())


def collate_with_draws(samples):
    return np.array([[*sample, *draw()] for sample in samples])


class Unsized:
    """A sampler with a generator of its own, which never draws the same order twice."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.length), self.length))


class TokenBudget(Unsized):
    def __iter__(self):
        order = super().__iter__()
        return itertools.takewhile(bool, (list(itertools.islice(order, n)) for n in itertools.cycle((1, 5, 2, 1, 4))))


def own_samples(length, group=None):
    """Rank 0 gets about twice as many as another."""
    rank, size = (group.ranks.index(cm.get_rank()), group.size) if group else (cm.get_rank(), cm.get_world_size())
    return [sample for sample in range(length) if sample % (size + 1) % size == rank]


def make(kind, length, batch_size, **options):
    data, own = range(length), own_samples(length, options.get("group"))
    dataset, more = {
        "sequential": (data, {}),
        "listed": (data, {"sampler": list(data)[::-1]}),
        "shuffled": (data, {"shuffle": True}),
        "sampler": (data, {"sampler": RandomSampler(data)}),
        "unsized sampler": (data, {"sampler": Unsized(length)}),
        "token budget": (data, {"batch_sampler": TokenBudget(length), "batch_size": None}),
        "whole batches": (data, {"split": "batches", "batch_size": batch_size // 2}),
        "whole token budgets": (data, {"batch_sampler": TokenBudget(length), "batch_size": None, "split": "batches"}),
        "stream": (Stream(length), {}),
        "shuffled stream": (TorchShuffled(length), {}),
        "seekable stream": (Seekable(data), {}),
        "stream of whole batches": (SizedStream(length), {"split": "batches", "batch_size": batch_size // 2}),
        "own data": (own, {"split": "none", "shuffle": True}),
        "own token budgets": (own, {"split": "none", "batch_sampler": TokenBudget(len(own)), "batch_size": None}),
        "own stream": (Listed(own), {"split": "none"}),
        "own seekable stream": (Seekable(own), {"split": "none"}),
    }[kind]
    return cm.auto_dataloader(dataset, **{"batch_size": batch_size, **more, **options})


SHARED = [
    *("sequential", "listed", "shuffled", "sampler", "unsized sampler", "token budget", "whole batches"),
    *("whole token budgets", "stream", "shuffled stream", "seekable stream", "stream of whole batches"),
]
PRESPLIT = ["own data", "own token budgets", "own stream", "own seekable stream"]


def make_stored(kind):
    """The loaders whose states are in tests/samples/loader_states, as every release can make them."""
    data = range(100, 123)
    options = {
        "sequential": {},
        "drop_last": {"drop_last": True},
        "listed": {"sampler": list(range(22, 3, -1))},
        "shuffled": {"shuffle": True},
        "sampler": {"sampler": RandomSampler(data)},
        "batch_sampler": {"batch_size": None, "batch_sampler": [[9, 1, 2], [3, 4], [5, 6, 7, 8, 0, 11], [10]]},
        "distributed_sampler": {"sampler": DistributedSampler(data, 2, cm.get_rank(), drop_last=True)},
        "distributed_subclass": {"sampler": OwnDistributedSampler(data, 2, cm.get_rank(), drop_last=True)},
        "stream": {"dataset": Listed(data)},
        "stream_with_workers": {"dataset": Listed(data), "num_workers": 2},
        "seekable_stream": {"dataset": Seekable(data)},
        "own_stream": {"dataset": Seekable(data[cm.get_rank() :: 2]), "split": "none"},
    }[kind]
    return cm.auto_dataloader(**{"dataset": data, "batch_size": 5, **options})


class OwnDistributedSampler(DistributedSampler):
    pass


def epoch(loader, batches=None):
    return [batch.tolist() for batch in itertools.islice(loader, batches)]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def steps(loader, batches=None, group=None):
    """A pass, as the sorted samples of each step over all ranks. Every rank must have a batch in every step."""
    return [sorted(flat(parts)) for parts in zip(*cm.all_gather(epoch(loader, batches), group=group), strict=True)]
