"""Ranks with different data are refused, and ranks whose data is only random are not."""

import itertools
import os
import random
import uuid
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from loader_kinds import Drawing, Listed, epoch, flat, steps
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    TensorDataset,
    random_split,
)

import compmodel as cm
from compmodel.training.data.outlines import differences, outline


class Loaded:
    """Runs `change` on each sample that it reads."""

    def __init__(self, samples, change=lambda sample: sample):
        self.samples, self.change, self.reads = samples, change, 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.reads += 1
        return self.change(self.samples[index])


@dataclass
class Example:
    number: int
    noise: float


AUGMENTED = {
    "global generators": lambda numbers: Drawing(numbers),
    "own generator": lambda numbers: Loaded(
        numbers, lambda n: {"id": n, "x": torch.full((20,), random.SystemRandom().random())}
    ),
    "object": lambda numbers: Loaded(numbers, lambda n: Example(n, random.SystemRandom().random())),
    "coin": lambda numbers: Loaded(numbers, lambda n: (n, n * random.SystemRandom().choice([1, -1]))),
    "rare": lambda numbers: Loaded(numbers, lambda n: (n, n * (random.SystemRandom().random() < 0.9))),
    "tagged": lambda numbers: Loaded(numbers, lambda n: (n, cm.get_rank(), os.getpid())),
}
KINDS = {
    "list": list,
    "array": np.array,
    "tensors": lambda numbers: TensorDataset(torch.zeros(len(numbers)), torch.tensor(numbers)),
    "subset": lambda numbers: Subset(Loaded(range(200), lambda n: random.SystemRandom().random()), numbers),
    "joined": lambda numbers: ConcatDataset([range(3), Loaded(numbers)]),
    "texts": lambda numbers: Loaded(numbers, lambda n: {"text": str(n), "tokens": [n] * 100}),
    **AUGMENTED,
}


def count(loader):
    return cm.all_reduce(sum(loader))


@pytest.mark.every_backend
def test_data_in_another_order_or_already_split_is_refused(pair):
    def check():
        rank, numbers = cm.get_rank(), list(range(100))
        for (name, make), order in itertools.product(KINDS.items(), ("fixed", "shuffle", "sampler")):
            options = {"sampler": RandomSampler(range(50))} if order == "sampler" else {"shuffle": order == "shuffle"}
            for own in (random.Random(rank).sample(numbers, 100), numbers[rank::2]):
                with pytest.raises(cm.MismatchError, match="on rank 1 are not those on rank 0.*split='none'") as caught:
                    next(iter(cm.auto_dataloader(make(own), 50, collate_fn=len, **options)))
                assert caught.value.ranks == (1,)
            same = make(numbers)
            assert count(cm.auto_dataloader(same, 50, collate_fn=len, **options)) in (50, len(same)), name

    pair.run(check)


def test_the_usual_ways_to_get_different_data(trio):
    def check():
        rank, data = cm.get_rank(), list(range(12))
        earlier, _ = cm.shard(data), cm.shard(["another"] * 3)
        for dataset, options, words in [
            (earlier, {}, r"ranks 1-2 .* at \[0\] of the list"),
            (data[: 11 + (rank > 0)], {}, "11 samples"),
            (random_split(data, [6, 6], torch.Generator().manual_seed(rank // 2))[0], {}, "on rank 2 are not"),
            (data, {"sampler": data[rank::3]}, "of the sampler"),
            (data, {"sampler": DistributedSampler(data, 3, rank, seed=rank)}, "DistributedSampler's seed"),
            (Loaded(data, lambda n: {"y": n * (rank + 1)}), {}, r"the field \['y'\] \(int\) at index"),
        ]:
            with pytest.raises(cm.MismatchError, match=words):
                next(iter(cm.auto_dataloader(dataset, 6, **options)))
        paths = [f"/disk{rank}/{n}" for n in data]
        assert count(cm.auto_dataloader(paths, 6, collate_fn=len, check=False)) == 12

    trio.run(check)


def test_without_the_check_one_rank_may_read_its_part_of_a_fixed_order_alone(pair):
    def check():
        return cm.all_gather(epoch(cm.auto_dataloader(range(4), 2, check=False)) if cm.get_rank() else None)

    assert pair.run(check) == [[None, [[2], [3]]]] * 2


def test_a_list_is_compared_again_once_it_is_reordered(pair):
    def strip(samples):
        for sample in samples:
            sample["text"] = sample["text"].strip()
        return len(samples)

    def check():
        data = [{"text": f" {n} "} for n in range(10)]
        loader = cm.auto_dataloader(data, 4, collate_fn=strip)
        assert count(loader) == count(loader) == 10
        if cm.get_rank():
            data.reverse()
        with pytest.raises(cm.MismatchError):
            count(loader)
        for array in (np.arange(100), torch.arange(100), torch.eye(4).to_sparse(), torch.zeros(0)):
            loader = cm.auto_dataloader(array, 50, collate_fn=len)
            assert count(loader) == len(array)
            if len(array) == 100:
                array[:] = array[random.Random(cm.get_rank()).sample(range(100), 100)]
                with pytest.raises(cm.MismatchError):
                    count(loader)

    pair.run(check)


def test_the_cost_does_not_grow_with_the_data(pair):
    def check():
        reads = []
        for length in (100, 10**12):
            loader = cm.auto_dataloader(dataset := Loaded(range(length)), 2)
            epoch(loader, 2), epoch(loader, 2)
            reads.append(dataset.reads - 4)
        next(iter(cm.auto_dataloader(torch.zeros(1).expand(10**12, 3), 2)))
        return reads

    assert pair.run(check) == [[8, 8]] * 2


def only_in_workers(number):
    return [number, torch.utils.data.get_worker_info().id]


def test_a_loader_with_workers_reads_no_sample_in_the_ranks_process(pair):
    def check():
        options = {"num_workers": 1, "collate_fn": len, "multiprocessing_context": "fork"}
        dataset = Loaded(range(8), only_in_workers)
        assert count(cm.auto_dataloader(dataset, 4, **options)) == 8 and not dataset.reads
        with pytest.raises(cm.MismatchError):
            count(cm.auto_dataloader(Loaded(range(cm.get_rank(), 16, 2), only_in_workers), 4, **options))

    pair.run(check)


def test_rounding_is_no_difference():
    image = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert not differences(outline(image), outline(image.nextafter(image * 2)))
    assert differences(outline(image), outline(image.flip(1))) and differences(outline(1e9), outline(1e9 + 1))


class Stream(Listed):
    def __init__(self, samples, shuffles, change):
        self.samples, self.shuffles, self.change = samples, shuffles, change

    def __iter__(self):
        return map(
            self.change,
            random.SystemRandom().sample(self.samples, len(self.samples)) if self.shuffles else self.samples,
        )


class Once(Listed):
    def __iter__(self):
        return self.samples


@pytest.mark.every_backend
def test_a_random_stream_is_read_if_it_is_shown_to_be_the_same(pair):
    changes = {
        "none": lambda n: n,
        "labelled": lambda n: (n % 7, n),
        "noise": lambda n: (n, random.SystemRandom().random()),
        "coin": lambda n: (n, n * random.SystemRandom().choice([1, -1])),
        "tagged": lambda n: (n, cm.get_rank()),
    }

    def check():
        for (name, change), shuffles, length in itertools.product(changes.items(), (False, True), (60, 600)):
            loader = cm.auto_dataloader(Stream(range(length), shuffles, change), 100, collate_fn=len)
            assert count(loader) == length, name
            split = cm.auto_dataloader(Stream(range(cm.get_rank(), length, 2), shuffles, change), 100, collate_fn=len)
            with pytest.raises(cm.MismatchError, match="other samples on rank 1.*split='none'"):
                count(split)

    pair.run(check)


def test_a_stream_that_never_repeats_is_refused(pair):
    def check():
        own = range(cm.get_rank(), 2000, 2)
        for stream in (
            Once(iter(own[:5])),
            Once(iter(own)),
            Stream(own, False, lambda n: (random.SystemRandom().randrange(9), uuid.uuid4().hex)),
        ):
            with pytest.raises(cm.MismatchError, match="split='none'.*check=False"):
                count(cm.auto_dataloader(stream, 4, collate_fn=len))
        assert flat(steps(cm.auto_dataloader(Once(iter(range(20))), 4))) == list(range(20))
        assert flat(steps(cm.auto_dataloader(Once(iter(own[:6])), 4, check=False))) == list(range(0, 12, 2))

    pair.run(check)


def test_a_sampler_that_would_divide_the_loaders_again_is_refused(pair):
    class Sharded(BatchSampler):
        process_index, num_processes = 0, 2

        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            return itertools.islice(self.batches, 0, None, 2)

    def check():
        batches = cm.auto_dataloader(range(8), 4).batch_sampler
        assert flat(steps(DataLoader(range(8), batch_sampler=batches))) == [0, 1, 4, 5, 2, 3, 6, 7]
        with pytest.raises(ValueError, match="Sharded would divide"):
            epoch(DataLoader(range(8), batch_sampler=Sharded(batches)))

    pair.run(check)
