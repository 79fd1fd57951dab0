"""`auto_dataloader` and `shard`: every sample once, and every rank in step."""

import itertools
import random
import time
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from loader_kinds import PRESPLIT, SHARED, SizedStream, Stream, Unsized, epoch, flat, make, steps
from support import BACKEND
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import compmodel as cm

expects_warnings = pytest.mark.skipif(BACKEND == "xla", reason="threads cannot each catch their own warnings")


@pytest.mark.skipif(BACKEND != "gloo", reason="one pool of four ranks is enough")
def test_101_samples_on_4_ranks_are_each_counted_once_in_order():
    def evaluate(local_rank):
        loader = cm.auto_dataloader(TensorDataset(torch.arange(101)), batch_size=20)
        return len(loader), cm.all_gather_cat(torch.cat([x for (x,) in loader])).tolist()

    assert cm.spawn("gloo", evaluate, nproc_per_node=4) == [(6, list(range(101)))] * 4


@pytest.mark.parametrize("even_batches", [True, False])
def test_every_length_and_batch_size(trio, even_batches):
    def check():
        warnings.filterwarnings("ignore", ".*too few to give each")
        for length, batch_size in itertools.product(range(18), (3, 4, 7)):
            count, everything = -(-length // batch_size), list(range(length))
            is_enough = length >= 3 * count
            for kind in ("block", "shuffled", "stream"):
                dataset = SizedStream(length) if kind == "stream" else everything
                loader = cm.auto_dataloader(dataset, batch_size, shuffle=kind == "shuffled", even_batches=even_batches)
                batches = epoch(loader)
                counts, seen = cm.all_gather(len(batches)), cm.all_gather_cat(flat(batches))
                assert len(loader) == len(batches) and all(batches) and len(loader.dataset) == length
                if kind == "shuffled" and even_batches and length < 3:
                    assert counts == [0] * 3
                    continue
                assert (seen if kind == "block" else sorted(seen)) == everything
                is_merged = even_batches and not is_enough and length > 3
                assert (max(counts), min(counts)) == (count - is_merged, count - (not is_enough))
                assert all(len(batch) <= loader.batch_size + is_merged for batch in batches)
                assert kind != "block" or flat(batches) == cm.shard(everything)

    trio.run(check)


@pytest.mark.every_backend
def test_every_kind_trains_as_one_process_does(trio):
    def gradient(model, batch, weight):
        model.zero_grad()
        (model(torch.as_tensor(batch).double().unsqueeze(1)).square().mean() * weight).backward()
        return cm.unwrap(model).weight.grad.item()

    def check():
        model = cm.auto_model(torch.nn.Linear(1, 1).double())
        alone = torch.nn.Linear(1, 1).double()
        alone.load_state_dict(cm.unwrap(model).state_dict())
        for kind, batch_size in itertools.product(SHARED + PRESPLIT, (3, 7)):
            loader, seen = make(kind, 23, batch_size), []
            for batch in loader:
                whole = cm.all_gather_cat(batch.tolist())
                assert gradient(model, batch, loader.loss_weight) == pytest.approx(gradient(alone, whole, 1)), kind
                seen.append(whole)
            assert sorted(flat(seen)) == list(range(23)) and loader.epoch == 1, kind
            assert not hasattr(loader.dataset, "__len__") or len(loader) == len(seen), kind

    if BACKEND == "xla":
        pytest.skip("the model is on the CPU, in float64")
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
        pairs = cm.auto_dataloader(data, batch_sampler=BatchSampler(range(14), 2, False))
        assert list(map(len, steps(pairs))) == [3, 3, 3, 5] and len(pairs) == 4

        reference, sampler = DistributedSampler(data, 3, cm.get_rank()), DistributedSampler(data, 3, cm.get_rank())
        with pytest.warns(UserWarning, match="repeats 1 samples"):
            presplit = cm.auto_dataloader(data, 6, sampler=sampler)
        for number in (0, 1, 7):
            reference.set_epoch(number)
            if number == 7:
                sampler.set_epoch(7)
            assert flat(epoch(presplit)) == [data[index] for index in reference]

    trio.run(check)


def test_a_samplers_length_is_only_a_hint(pair):
    class Claims(Unsized):
        def __len__(self):
            return self.claim

    def check():
        for claim in (0, 7, 50, 2**62):
            sampler = Claims(21)
            sampler.claim = claim
            loader = cm.auto_dataloader(range(21), 4, sampler=sampler)
            assert sorted(flat(steps(loader))) == list(range(21)) and len(loader) == 6
        with pytest.raises(TypeError, match="no length"):
            len(cm.auto_dataloader(range(21), 4, sampler=Unsized(21)))
        by_name = {name: number for number, name in enumerate("abcde")}
        assert steps(cm.auto_dataloader(by_name, 3, sampler=iter("edcba"))) == [[2, 3, 4], [0, 1]]

    pair.run(check)


def test_a_sampler_that_raises_does_so_on_every_rank(pair):
    def check():
        with pytest.raises(ZeroDivisionError):
            epoch(cm.auto_dataloader(range(4), 2, sampler=(1 // index for index in (1, 0))))
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


def test_whole_batches_go_to_one_rank_each(trio):
    def check():
        batches = [[0], [1, 2, 3], [4, 5], [6, 7, 8, 9], [10, 11]]
        loader = cm.auto_dataloader(range(12), batch_sampler=batches, split="batches")
        dropping = cm.auto_dataloader(range(12), batch_sampler=batches, split="batches", drop_last=True)
        uneven = cm.auto_dataloader(range(12), batch_sampler=batches, split="batches", even_batches=False)
        for one in (loader, dropping, uneven):
            assert len(one) == len(epoch(one))
        return epoch(loader), epoch(dropping), epoch(uneven), epoch(cm.auto_dataloader(range(12), 2, split="batches"))

    split, dropped, uneven, fixed = zip(*trio.run(check), strict=True)
    assert split == ([[0], [6, 7, 8, 9]], [[1, 2, 3], [10]], [[4, 5], [11]])
    assert dropped == ([[0]], [[1, 2, 3]], [[4, 5]])
    assert uneven == ([[0], [6, 7, 8, 9]], [[1, 2, 3], [10, 11]], [[4, 5]])
    assert fixed == ([[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [10, 11]])


def test_each_ranks_own_data_ends_at_the_same_step(pair):
    class EveryOther:
        def __init__(self):
            self.rank, self.num_replicas = cm.get_rank(), 2

        def __iter__(self):
            return iter(range(self.rank, 9, 2))

    def check():
        rank = cm.get_rank()
        for lengths in ((8, 8), (9, 5), (2, 12)):
            own = list(range(100 * rank, 100 * rank + lengths[rank]))
            loader = cm.auto_dataloader(own, 4, split="none")
            count = len(loader)
            assert flat(epoch(loader)) == own and len(steps(loader)) == count == min(-(-max(lengths) // 2), *lengths)
            full = cm.auto_dataloader(own, 4, split="none", drop_last=True)
            assert epoch(full) == [own[start : start + 2] for start in range(0, min(lengths) - 1, 2)]
        assert sorted(flat(steps(cm.auto_dataloader(range(9), 4, sampler=EveryOther())))) == list(range(9))
        with pytest.raises(ValueError, match="no sample on rank 1.*even_batches=False"):
            epoch(cm.auto_dataloader(range(3 - 3 * rank), 2, split="none"))
        return epoch(cm.auto_dataloader(range(3 - 3 * rank), 2, split="none", even_batches=False))

    assert pair.run(check) == [[[0], [1], [2]], []]


def test_a_shard_is_not_split_again(pair):
    def check():
        for whole in (list(range(1000, 1009)), range(9), torch.arange(9), TensorDataset(torch.arange(9))):
            with pytest.raises(ValueError, match="split twice.*split='none'"):
                cm.auto_dataloader(cm.shard(whole), 2)
        assert flat(steps(cm.auto_dataloader(cm.shard(range(4)), 2, split="none"))) == [0, 2, 1, 3]

    pair.run(check)


def test_a_group_divides_the_data_among_its_members(trio):
    def check():
        group = cm.new_group([1, 2])
        if not group.is_member:
            for call in (lambda: cm.shard([1], group=group), lambda: cm.auto_dataloader([1], 2, group=group)):
                with pytest.raises(ValueError, match="not a member"):
                    call()
            return None
        for kind in SHARED + PRESPLIT:
            assert sorted(flat(steps(make(kind, 13, 4, group=group), group=group))) == list(range(13)), kind
        return cm.shard("abcde", group=group)

    assert trio.run(check) == [None, "abc", "de"]


def test_a_loader_follows_the_job_when_it_gets_fewer_ranks(pair, tmp_path):
    def check():
        loaders = [make(kind, 24, 4) for kind in SHARED]
        own, unfinished = make("own data", 24, 4), make("sequential", 24, 4)
        for loader in loaders:
            epoch(loader)
        first = cm.all_gather_cat(next(iterator := iter(unfinished)).tolist())
        store = f"file://{tmp_path}/{cm.get_rank()}"
        cm.finalize()
        cm.initialize("gloo", rank=0, world_size=1, init_method=store)
        try:
            assert all(sorted(flat(epoch(loader))) == list(range(24)) for loader in loaders)
            with pytest.raises(cm.UsageError, match="now rank 0 of 1. Divide the data again"):
                epoch(own)
            with pytest.raises(cm.UsageError, match="began on 2 ranks"):
                next(iterator)
            unfinished.load_state_dict(unfinished.state_dict())
            assert sorted(first + flat(epoch(unfinished))) == list(range(24))
        finally:
            cm.finalize()

    pair.run(check)


class Faulty:
    """Sample 5 raises, and sample 0 takes `delay` seconds."""

    def __init__(self, delay=0.0, fault=5):
        self.delay, self.fault = delay, fault

    def __len__(self):
        return 15

    def __getitem__(self, index):
        time.sleep(self.delay * (index == 0))
        if index == self.fault:
            raise KeyError(index)
        return index


def read_on(loader, errors):
    """What the loop sees if it goes on after each exception."""
    seen, iterator = [], iter(loader)
    while True:
        try:
            seen.append(next(iterator).tolist())
        except StopIteration:
            return seen
        except errors as error:
            seen.append(type(error))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_epoch_goes_on_after_an_exception(pair, workers):
    def check():
        loader = cm.auto_dataloader(Faulty(), 4, num_workers=workers)
        return read_on(loader, KeyError), loader.loss_weight, loader.state_dict()["epoch"]

    assert pair.run(check) == [
        ([[0, 1], [2, 3], KeyError, [6, 7]], 4 / 3, 1),
        ([[8, 9], [10, 11], [12, 13], [14]], 2 / 3, 1),
    ]


def test_a_batch_that_raised_is_not_behind_a_saved_place():
    loader = cm.auto_dataloader(Faulty(), 4)
    with pytest.raises(KeyError):
        epoch(loader)
    mended = cm.auto_dataloader(Faulty(fault=None), 4)
    mended.load_state_dict(loader.state_dict())
    assert flat(epoch(mended)) == list(range(4, 15))


def test_a_loop_that_an_exception_ended_does_not_keep_the_place():
    loader = cm.auto_dataloader(dataset := Faulty(fault=9), 4)
    with pytest.raises(KeyError) as caught:  # Its traceback keeps the iterator alive.
        epoch(loader)
    dataset.fault = None
    assert len(epoch(loader)) == 4 and loader.epoch == loader.state_dict()["epoch"] == 2 and caught


def test_a_slow_worker_does_not_change_the_place():
    loader = cm.auto_dataloader(Faulty(0.5, None), 4, num_workers=2, in_order=False, timeout=0.2)
    iterator, seen, timeouts = iter(loader), [], 0
    while len(seen) < 8:
        try:
            seen += next(iterator).tolist()
        except RuntimeError:
            timeouts += 1
    rest = cm.auto_dataloader(Faulty(0, None), 4)
    rest.load_state_dict(loader.state_dict())
    assert timeouts and sorted(seen + flat(epoch(rest))) == list(range(15))


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_nested_pass_leaves_persistent_workers_to_the_outer_one(kind):
    loader, seen = make(kind, 12, 4, num_workers=1, persistent_workers=True), []
    for batch in loader:
        state = loader.state_dict()
        assert seen or sorted(flat(epoch(loader))) == list(range(12))
        assert loader.state_dict() == state and loader.epoch == 0
        seen += batch.tolist()
    assert sorted(seen) == sorted(flat(epoch(loader))) == list(range(12)) and loader.epoch == 2


def test_what_a_peek_does_to_the_epoch():
    def shuffled():
        return cm.auto_dataloader(range(40), 4, shuffle=True, seed=1)

    plain, peeked = shuffled(), shuffled()
    next(kept := iter(peeked))
    for number in (1, 2, 3):
        assert epoch(peeked) == epoch(plain)
        assert peeked.epoch == number and peeked.state_dict() == plain.state_dict()
    del kept
    assert len({tuple(next(iter(peeked)).tolist()) for _ in range(10)}) == 9  # Sampling by peeks still samples.
    assert epoch(plain, 2) != epoch(plain, 2) and plain.epoch == 5  # A pass that is left early ends its epoch.


@expects_warnings
def test_ranks_out_of_step_are_told(pair):
    def check():
        with pytest.raises(cm.MismatchError, match="9 samples"):
            epoch(cm.auto_dataloader(range(8 + cm.get_rank()), 4, shuffle=True))
        with pytest.raises(ValueError, match=r"pass 1 \* cm\.get_world_size"):
            cm.auto_dataloader(range(8), 1)
        with pytest.warns(UserWarning, match="too few to give each of 2 ranks one"):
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
        (range(4), {"batch_size": 2, "split": "rows"}, ValueError, "split='rows' is not one of"),
        (range(4), {"batch_size": 2, "group": [0]}, ValueError, "is not a group"),
        (torch.utils.data.DataLoader(range(4)), {"batch_size": 2}, TypeError, "this is a loader"),
        (Stream(4), {}, ValueError, "split='batches' if the stream makes"),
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


def test_shard_slices_a_tensordict_along_its_batch(pair):
    tensordict = pytest.importorskip("tensordict")

    def check():
        whole = tensordict.TensorDict({"x": torch.arange(10).view(5, 2), "in": {"y": torch.arange(5)}}, [5])
        part = cm.shard(whole)
        with pytest.raises(TypeError, match="no dimension to divide"):
            cm.shard(tensordict.TensorDict({"x": torch.ones(2)}))
        return type(part).__name__, tuple(part.batch_size), part["in", "y"].tolist()

    assert pair.run(check) == [("TensorDict", (3,), [0, 1, 2]), ("TensorDict", (2,), [3, 4])]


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
        with pytest.raises(cm.MismatchError, match=r"epoch of 7 samples.* test_loaders\.py:\d+ in check"):
            list(cm.auto_dataloader(range(6 + cm.get_rank()), 2, shuffle=True))

    pair.run(check)
