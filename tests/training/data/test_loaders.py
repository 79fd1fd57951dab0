"""`auto_dataloader` and `shard`: every sample once, and every rank in step."""

import itertools
import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BACKEND
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import compmodel as cm
from compmodel.training.data.shares import block, dealt, most_evened, step_sizes

expects_warnings = pytest.mark.skipif(BACKEND == "xla", reason="threads cannot each catch their own warnings")


class Stream(IterableDataset):
    def __init__(self, length, shuffles=False):
        self.length, self.shuffles = length, shuffles

    def __iter__(self):
        samples = random.SystemRandom().sample(range(self.length), self.length) if self.shuffles else range(self.length)
        worker = get_worker_info()
        return iter(samples[worker.id :: worker.num_workers] if worker else samples)


class SizedStream(Stream):
    def __len__(self):
        return self.length


def epoch(loader):
    return [batch.tolist() for batch in loader]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def steps(loader):
    """One epoch, as the sorted samples of each step over all ranks."""
    return [sorted(flat(parts)) for parts in itertools.zip_longest(*cm.all_gather(epoch(loader)), fillvalue=[])]


@given(length=st.integers(0, 200), ranks=st.integers(1, 9), spare=st.integers(0, 12), in_lockstep=st.booleans())
def test_the_plan_of_an_epoch(length, ranks, spare, in_lockstep):
    batch_size = ranks + spare
    count = -(-length // batch_size)
    sizes = step_sizes(length, batch_size, ranks, drop_last=False, in_lockstep=in_lockstep)
    if length >= ranks * count:
        assert (sum(sizes), len(sizes)) == (length, count)
        assert all(ranks <= size <= batch_size for size in sizes)
        assert sum(size != batch_size for size in sizes) <= 1 + most_evened(batch_size, ranks)
    else:
        assert sizes == [batch_size] * (count - 1) + [length % batch_size] * (not in_lockstep)
    assert flat(block(length, rank, ranks) for rank in range(ranks)) == list(range(length))
    assert all(len(dealt(0, length, rank, ranks)) == len(block(length, rank, ranks)) for rank in range(ranks))


@pytest.mark.skipif(BACKEND != "gloo", reason="one pool of four ranks is enough")
def test_101_samples_on_4_ranks_are_each_counted_once_in_order():
    def evaluate(local_rank):
        loader = cm.auto_dataloader(TensorDataset(torch.arange(101)), batch_size=20)
        return len(loader), cm.all_gather_cat(torch.cat([x for (x,) in loader])).tolist()

    assert cm.spawn("gloo", evaluate, nproc_per_node=4) == [(6, list(range(101)))] * 4


def test_every_length_and_batch_size(trio):
    def check():
        warnings.filterwarnings("ignore", ".*too few to give each")
        for length, batch_size in itertools.product(range(18), (3, 4, 7)):
            count, everything = -(-length // batch_size), list(range(length))
            is_enough = length >= 3 * count
            for kind in ("block", "shuffled", "stream"):
                dataset = SizedStream(length) if kind == "stream" else everything
                loader = cm.auto_dataloader(dataset, batch_size, shuffle=kind == "shuffled")
                batches = epoch(loader)
                counts, seen = cm.all_gather(len(batches)), cm.all_gather_cat(flat(batches))
                assert len(loader) == len(batches) and all(batches) and len(loader.dataset) == length
                if kind == "shuffled" and not is_enough:
                    assert counts == [count - 1] * 3 and len(set(seen)) == len(seen) == (count - 1) * batch_size
                else:
                    assert (seen if kind == "block" else sorted(seen)) == everything
                    assert (max(counts), min(counts)) == (count, count - (not is_enough))
                assert kind != "block" or flat(batches) == cm.shard(everything)

    trio.run(check)


def test_a_batch_size_that_the_ranks_do_not_divide_is_kept(trio):
    def check():
        for dataset, shuffle in ((range(23), False), (range(23), True), (Stream(23), False)):
            assert list(map(len, steps(cm.auto_dataloader(dataset, 5, shuffle=shuffle)))) == [5, 5, 5, 5, 3]
            loader = cm.auto_dataloader(dataset, 5, shuffle=shuffle, drop_last=True)
            assert list(map(len, steps(loader))) == [5] * 4
            for batch in loader:
                assert loader.loss_weight == pytest.approx(len(batch) * 3 / 5)

    trio.run(check)


@pytest.mark.every_backend
def test_shuffling_changes_each_epoch_whatever_each_rank_has_seeded(pair):
    def check():
        loader = cm.auto_dataloader(range(30), 4, shuffle=True, generator=torch.Generator().manual_seed(cm.get_rank()))
        first, second = steps(loader), steps(loader)
        assert first != second and sorted(flat(first)) == sorted(flat(second)) == list(range(30))
        loader.sampler.set_epoch(0)
        assert steps(loader) == first

    pair.run(check)


def test_the_steps_are_those_of_one_process(trio):
    def read():
        loader = cm.auto_dataloader(range(28), 7, shuffle=True, seed=5)
        return steps(loader), steps(loader)

    assert trio.run(read) == [read()] * 3


@pytest.mark.parametrize("kind", ["block", "shuffled", "sampler", "own generator", "stream", "workers"])
def test_resuming_at_every_step(pair, kind, tmp_path):
    def make():
        if kind == "stream":
            return cm.auto_dataloader(Stream(11), 4)
        if kind == "sampler":
            return cm.auto_dataloader(range(11), 4, sampler=SubsetRandomSampler(np.arange(11)))
        if kind == "own generator":
            generator = torch.Generator().manual_seed(random.getrandbits(32))
            return cm.auto_dataloader(range(11), 4, sampler=RandomSampler(range(11), generator=generator))
        workers = {"num_workers": 1, "persistent_workers": True} if kind == "workers" else {}
        return cm.auto_dataloader(range(11), 4, shuffle=kind != "block", **workers)

    def check():
        loader, batches, states = make(), [], []
        for _ in range(2):
            for batch in loader:
                batches.append(batch.tolist())
                states.append(cm.broadcast(loader.state_dict()))
        for done, state in enumerate(states[:3], 1):
            torch.save(state, file := tmp_path / str(cm.get_rank()))
            resumed = make()
            resumed.load_state_dict(torch.load(file))
            resumed.set_epoch(done // 3)
            if kind == "own generator":  # Later epochs are the generator's to repeat.
                assert done == 3 or epoch(resumed) == batches[done:3]
            else:
                assert (epoch(resumed) + epoch(resumed))[: 6 - done] == batches[done:]

    pair.run(check)


@expects_warnings
def test_the_users_samplers(trio):
    def check():
        data = range(100, 114)
        drawn = cm.auto_dataloader(data, 4, sampler=WeightedRandomSampler([0, 0] + [1] * 12, 12, replacement=False))
        first = steps(drawn)
        assert sorted(flat(first)) == list(range(102, 114)) and len(first) == len(drawn) and steps(drawn) != first

        listed = cm.auto_dataloader(data, 3, sampler=[9, 1, 5, 3])
        assert cm.all_gather_cat(flat(epoch(listed))) == [109, 101, 105, 103]

        batched = cm.auto_dataloader(data, batch_sampler=[[0, 1, 2], [3, 4, 5, 6, 7, 8, 9], [10]])
        assert len(batched) == 3 and steps(batched) == [[100, 101, 102], [103, 104, 105, 106], [107, 108, 109, 110]]
        with pytest.raises(ValueError, match="batch_sampler made a batch of 2"):
            epoch(cm.auto_dataloader(data, batch_sampler=BatchSampler(range(14), 2, False)))

        reference, sampler = DistributedSampler(data, 3, cm.get_rank()), DistributedSampler(data, 3, cm.get_rank())
        with pytest.warns(UserWarning, match="repeats 1 samples"):
            presplit = cm.auto_dataloader(data, 6, sampler=sampler)
        for number in (0, 1, 7):
            reference.set_epoch(number)
            if number == 7:
                sampler.set_epoch(7)
            assert flat(epoch(presplit)) == [data[index] for index in reference]

    trio.run(check)


def test_a_stream_that_shuffles_or_has_workers_gives_each_sample_once(pair):
    def check():
        assert sorted(flat(steps(cm.auto_dataloader(Stream(41, shuffles=True), 4)))) == list(range(41))
        loader = cm.auto_dataloader(Stream(41), 4, num_workers=2, collate_fn=np.array)
        assert sorted(flat(steps(loader))) == list(range(41))
        endless = cm.auto_dataloader(Stream(10**18), 4)
        return next(iter(endless)).tolist()

    assert pair.run(check) == [[0, 1], [2, 3]]


@expects_warnings
def test_ranks_out_of_step_are_told(pair):
    def check():
        with pytest.raises(cm.MismatchError, match="9 samples"):
            epoch(cm.auto_dataloader(range(8 + cm.get_rank()), 4, shuffle=True))
        with pytest.raises(ValueError, match=r"pass 1 \* cm\.get_world_size"):
            cm.auto_dataloader(range(8), 1)
        with pytest.warns(UserWarning, match="this shuffled loader is empty"):
            assert epoch(cm.auto_dataloader(range(1), 2, shuffle=True)) == []

    pair.run(check)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "words"),
    [
        (range(4), {}, ValueError, "batch_size=None is not a positive integer"),
        (range(4), {"batch_size": 2.0}, ValueError, "batch_size=2.0"),
        (range(4), {"batch_size": 2, "seed": "a"}, ValueError, "seed='a'"),
        (range(4), {"batch_size": 2, "shuffle": True, "sampler": [0]}, ValueError, "both choose the order"),
        (range(4), {"batch_size": 2, "batch_sampler": [[0]]}, ValueError, "neither batch_size"),
        (range(4), {"batch_size": 2, "sampler": itertools.count()}, TypeError, "has no length"),
        (range(4), {"batch_size": 2, "sampler": DistributedSampler(range(4), 2, 1)}, ValueError, "rank 1 of 2"),
        (range(4), {"batch_sampler": BatchSampler(DistributedSampler(range(4), 1, 0), 2, False)}, ValueError, "plain"),
        (Stream(4), {"batch_size": 2, "shuffle": True}, ValueError, "chooses its own order"),
        (iter(range(4)), {"batch_size": 2}, TypeError, "IterableDataset"),
    ],
)
def test_bad_arguments(dataset, options, error, words):
    with pytest.raises(error, match=words):
        cm.auto_dataloader(dataset, **options)


def test_a_foreign_state_is_refused():
    with pytest.raises(ValueError, match="not the state of a compmodel loader"):
        cm.auto_dataloader(range(4), 2).load_state_dict({"epoch": 1})


def test_shard_keeps_the_type_and_the_order(trio):
    def check():
        for whole in ([1, 2, 3, 4], (1, 2), range(7), "abcde", np.arange(4), torch.arange(5), []):
            part = cm.shard(whole)
            assert type(part) is type(whole)
            assert flat(cm.all_gather(list(part))) == list(whole)
        for whole in (TensorDataset(torch.arange(5)), deque(range(5))):
            part = cm.shard(whole)
            assert cm.all_gather_cat([part[index] for index in range(len(part))]) == list(whole)
        for unordered in ({1, 2}, {0: 1}, iter([1])):
            with pytest.raises(TypeError, match="Pass a sorted list"):
                cm.shard(unordered)
        return len(cm.shard(range(7)))

    assert trio.run(check) == [3, 2, 2]


def test_a_stored_loader_state_resumes_with_the_same_batches():
    """Checkpoints hold these states, so every release must read them."""
    shuffled = cm.auto_dataloader(range(7), 3, shuffle=True)
    shuffled.load_state_dict({"seed": 5, "epoch": 2, "step": 1, "order": None})
    order = torch.randperm(7, generator=torch.Generator().manual_seed(7)).tolist()
    assert epoch(shuffled) == [order[3:6], order[6:]]
    drawn = cm.auto_dataloader(range(5), 2, sampler=RandomSampler(range(5)))
    drawn.load_state_dict({"seed": 0, "epoch": 0, "step": 1, "order": [4, 0, 3, 1, 2]})
    assert epoch(drawn) == [[3, 1], [2]]


def test_datasets_of_different_lengths_are_blamed_on_the_loops_line(pair):
    def check():
        with pytest.raises(cm.MismatchError, match=r"epoch of 7 samples.* test_training_loaders\.py:\d+ in check"):
            list(cm.auto_dataloader(range(6 + cm.get_rank()), 2, shuffle=True))

    pair.run(check)
