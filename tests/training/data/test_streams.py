"""Iterable datasets: read on one rank or on all, with workers, exceptions and states of their own."""

import itertools
import random

import numpy as np
import pytest
import torch
from loader_kinds import Listed, Seekable, SizedStream, Stream, epoch, flat, steps
from torch.utils.data import IterableDataset, get_worker_info

import compmodel as cm


def test_a_stream_that_shuffles_or_has_workers_gives_each_sample_once(pair):
    def check():
        assert sorted(flat(steps(cm.auto_dataloader(Stream(41, shuffles=True), 4)))) == list(range(41))
        loader = cm.auto_dataloader(Stream(41), 4, num_workers=2, collate_fn=np.array)
        assert sorted(flat(steps(loader))) == list(range(41))
        endless = cm.auto_dataloader(Stream(10**18), 4)
        return next(iter(endless)).tolist()

    assert pair.run(check) == [[0, 1], [2, 3]]


class SplitsItself(Stream):
    def __iter__(self):
        rank = cm.get_rank()
        return ({"x": torch.tensor(sample)} for sample in super().order() if sample % 3 == rank)


def collate_x(samples):
    return torch.stack([sample["x"] for sample in samples])


@pytest.mark.every_backend
def test_a_stream_that_splits_itself_is_refused_or_read_whole(trio):
    def check():
        for stream in (SplitsItself(20), SplitsItself(20, shuffles=True), SizedStream(20 + cm.get_rank())):
            loader = cm.auto_dataloader(stream, 6, collate_fn=collate_x)
            for _ in range(2):
                with pytest.raises(cm.MismatchError, match="other samples on ranks 1-2.*split='none'"):
                    epoch(loader)
        loader = cm.auto_dataloader(SplitsItself(20), 6, collate_fn=collate_x, split="none")
        assert sorted(flat(steps(loader))) == list(range(20))

    trio.run(check)


def test_equal_streams_are_not_mistaken_for_different_ones(pair):
    def check():
        view = torch.arange(4.0 + cm.get_rank(), dtype=torch.bfloat16)[:3]
        samples = [{"x": torch.tensor(n), "view": view, "words": set("abcdefgh")} for n in range(4)]
        return epoch(cm.auto_dataloader(Listed(samples), 4, collate_fn=collate_x))

    assert pair.run(check) == [[[0, 1]], [[2, 3]]]


def test_a_sample_that_requires_grad_arrives_as_a_leaf(pair):
    def check():
        samples = [torch.ones(2, requires_grad=True) for _ in range(2)]
        ((sample,),) = cm.auto_dataloader(Listed(samples), 2, collate_fn=list)
        return sample.is_leaf, sample.requires_grad

    assert pair.run(check) == [(True, True)] * 2


def test_only_the_first_rank_needs_the_stream(trio):
    def check():
        stream = [Stream(9), Stream(0), Stream(None)][cm.get_rank()]
        assert flat(steps(cm.auto_dataloader(stream, 3))) == list(range(9))

    trio.run(check)


@pytest.mark.every_backend
def test_ranks_whose_streams_end_first_get_samples_from_the_others(trio):
    def check():
        rank = cm.get_rank()
        for lengths, batch_size in itertools.product([(8, 8, 8), (20, 0, 7), (1, 30, 29)], (3, 5, 6)):
            own = list(range(100 * rank, 100 * rank + lengths[rank]))
            loader = cm.auto_dataloader(Listed(own), batch_size, split="none")
            read = steps(loader)
            assert sorted(flat(read)) == cm.all_gather_cat(own) and set(map(len, read[:-2])) == {batch_size}
            assert lengths != (8, 8, 8) or flat(epoch(loader)) == own
            full = epoch(cm.auto_dataloader(Listed(own), 6, split="none", drop_last=True))
            assert full == [own[start : start + 2] for start in range(0, min(lengths) - 1, 2)]

    trio.run(check)


def test_a_stream_that_makes_its_own_batches(pair):
    def check():
        ready = Listed([np.arange(n) for n in range(1, 6)])
        loader = cm.auto_dataloader(ready, split="batches")
        even, weights = zip(*[(batch, loader.loss_weight) for batch in loader], strict=True)
        assert weights == pytest.approx([[2 / 3, 6 / 7, 6 / 5], [4 / 3, 8 / 7, 4 / 5]][cm.get_rank()])
        assert cm.all_gather_cat(even[-1].tolist()) == [0, 1, 2, 3, 4]
        uneven = epoch(cm.auto_dataloader(ready, split="batches", even_batches=False))
        own = epoch(cm.auto_dataloader(Listed(ready.samples[: 1 + 2 * cm.get_rank()]), split="none"))
        return [list(map(len, batches)) for batches in (even, uneven, own)]

    assert pair.run(check) == [[[1, 3, 3], [1, 3, 5], [1, 3]], [[2, 4, 2], [2, 4], [1, 2]]]


class SizedList(Listed):
    def __len__(self):
        return len(self.samples)


def test_the_last_ready_batches_are_split_whatever_holds_their_samples(trio):
    forms = {
        "dict": (
            lambda ids: {"x": torch.tensor(ids), "names": list(map(str, ids)), "mask": None},
            lambda batch: [*batch["x"], *map(int, batch["names"])],
        ),
        "pair": (lambda ids: (np.array(ids), np.array(ids)), lambda batch: [*batch[0], *batch[1]]),
        "collated pair": (
            lambda ids: [torch.tensor(ids)[:, None], torch.tensor(ids)],
            lambda batch: [*batch[0], *batch[1]],
        ),
        "samples": (
            lambda ids: [{"x": torch.full((2,), n)} for n in ids],
            lambda batch: flat(one["x"] for one in batch),
        ),
    }

    def check():
        for (name, (build, read)), count, split in itertools.product(forms.items(), (1, 5), ("batches", "none")):
            batches = [build(list(range(4 * n, 4 * n + 4))) for n in range(count)]
            loader = cm.auto_dataloader(
                SizedList(batches[cm.get_rank() :: 3] if split == "none" else batches), split=split
            )
            seen = [list(map(int, read(batch))) for batch in loader]
            assert len(seen) == len(loader) == -(-count // 3) and all(seen), name
            assert sorted(cm.all_gather_cat(flat(seen))) == sorted(2 * list(range(4 * count))), name

    trio.run(check)


def test_ready_batches_that_cannot_be_split_are_refused_and_stay_unread(pair):
    def check():
        for batch in ([7], {"x": torch.ones(4), "offsets": torch.ones(3)}, [torch.ones(2, 2)] * 2, "text"):
            loader = cm.auto_dataloader(Listed([batch] * 3), split="batches")
            with pytest.raises(ValueError, match="ends with 1 ready batches for 2 ranks.*drop_last=True"):
                list(loader)
            uneven = cm.auto_dataloader(Listed([batch] * 3), split="batches", even_batches=False)
            uneven.load_state_dict(loader.state_dict())
            assert cm.all_gather(sum(1 for _ in uneven)) == [1, 0]
            assert sum(1 for _ in cm.auto_dataloader(Listed([batch] * 3), split="batches", drop_last=True)) == 1

    pair.run(check)


class Patchy(IterableDataset):
    """Every seventh sample cannot be read, and its iterator goes on."""

    def __iter__(self):
        return map(lambda sample: sample + 0 // (sample % 7 != 6), Stream(30))  # noqa: C417


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_exception_reaches_every_rank_and_costs_no_other_sample(pair, workers):
    def read(iterator, batches):
        seen, errors = [], []
        while len(seen) < batches:
            try:
                seen.append(cm.all_gather_cat(next(iterator).tolist()))
            except ZeroDivisionError:
                errors.append(len(seen))
            except StopIteration:
                break
        return flat(seen), errors

    def check():
        loader, resumed = (cm.auto_dataloader(Patchy(), 4, num_workers=workers) for _ in range(2))
        before, early = read(iterator := iter(loader), 4)
        resumed.load_state_dict(loader.state_dict())
        after, _ = read(iter(resumed), 99)
        unbroken, _ = read(iterator, 99)
        # An exception takes a worker's turn, and the resumed run does not meet again those that the state is past.
        assert sorted(unbroken) == sorted(after) if workers else unbroken == after
        assert sorted(before + after) == [sample for sample in range(30) if sample % 7 != 6]
        assert early and (workers or early[0] == 1)

    pair.run(check)


class ByEpoch(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return [100 * self.epoch + sample for sample in range(self.first, self.length)]


def start_at_two(worker):
    get_worker_info().dataset.first = 2


def test_persistent_workers_learn_the_epoch(pair):
    def check():
        loader = cm.auto_dataloader(ByEpoch(6), 2, num_workers=2, persistent_workers=True, worker_init_fn=start_at_two)
        for number in (0, 1, 7):
            if number == 7:
                loader.set_epoch(7)
            assert sorted(flat(steps(loader))) == [100 * number + sample for sample in range(2, 6)]

    pair.run(check)


class Noisy(Stream):
    def __iter__(self):
        return ([sample, random.random(), np.random.randn(), torch.rand(()).item()] for sample in super().__iter__())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_random_numbers_follow_from_the_state(pair, workers):
    def make():
        options = {"num_workers": workers, "persistent_workers": bool(workers), "collate_fn": np.array}
        return cm.auto_dataloader(Noisy(21), 4, **options)

    def check():
        loader = make()
        first, head, state = epoch(loader), epoch(iterator := iter(loader), 3), loader.state_dict()
        tail, third = epoch(iterator), epoch(loader)
        resumed = make()
        resumed.load_state_dict(state)
        assert (epoch(resumed), epoch(resumed)) == (tail, third) and first != head + tail != third

    pair.run(check)


def test_reading_leaves_the_programs_random_numbers_alike_on_all_ranks(pair):
    def check():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = cm.auto_dataloader(Noisy(21), 4)
        cm.assert_same([(random.random(), np.random.randn(), torch.rand(())) for _ in loader])

    pair.run(check)


def test_a_stream_with_a_state_seeks(pair):
    def check():
        for split, samples in (("samples", range(1000)), ("none", range(cm.get_rank(), 1000, 2))):
            loader = cm.auto_dataloader(Seekable(samples), 10, split=split)
            head = steps(loader, 97)
            resumed = cm.auto_dataloader(stream := Seekable(samples), 4, split=split)
            resumed.load_state_dict(cm.broadcast(loader.state_dict()))
            assert sorted(flat(head + steps(resumed))) == list(range(1000)) and stream.reads <= 30
            assert sorted(flat(steps(resumed))) == list(range(1000))

    pair.run(check)


def test_a_stream_whose_state_cannot_be_stored_is_read_again(caplog):
    class Opaque(Seekable):
        def state_dict(self):
            return {"place": self.place, "file": object()}

    loader, resumed = (cm.auto_dataloader(Opaque(range(12)), 3) for _ in range(2))
    head = epoch(loader, 2)
    assert caplog.text.count("state cannot be stored") == 1
    resumed.load_state_dict(loader.state_dict())
    assert flat(head + epoch(resumed)) == list(range(12))


@pytest.mark.parametrize("workers", [(2, 0), (0, 2)])
def test_an_epoch_goes_on_with_other_workers(workers):
    for stream in (lambda: Stream(23), lambda: Seekable(range(23))):
        loader, resumed = (cm.auto_dataloader(stream(), 3 + count, num_workers=count) for count in workers)
        head = epoch(loader, 3)
        resumed.load_state_dict(loader.state_dict())
        assert sorted(flat(head + epoch(resumed))) == list(range(23))


class Augmented(Stream):
    def __iter__(self):
        return ([sample, random.SystemRandom().random()] for sample in super().__iter__())


def test_a_stream_that_comes_in_another_order_is_not_resumed(pair):
    def resume(stream, **options):
        loader, resumed = (cm.auto_dataloader(stream, 6, collate_fn=np.array, **options) for _ in range(2))
        epoch(loader, 3)
        resumed.load_state_dict(cm.broadcast(loader.state_dict()))
        return resumed

    def check():
        assert len(steps(resume(Augmented(60)))) == len(steps(resume(Stream(60, shuffles=True), check=False))) == 7
        resumed = resume(Augmented(60, shuffles=True))
        with pytest.raises(ValueError, match=r"does not start as it did.*set_epoch\(loader.epoch \+ 1\)"):
            epoch(resumed)
        resumed.set_epoch(resumed.epoch + 1)
        assert len(steps(resumed)) == 10 and resumed.epoch == 2

    pair.run(check)


def test_another_streams_state_is_refused_when_the_stream_ends_too_soon(pair):
    def check():
        epoch(longer := cm.auto_dataloader(Stream(40), 4), 5)
        for state in (longer.state_dict(), {"seed": 0, "epoch": 0, "step": 99, "order": None}):
            (shorter := cm.auto_dataloader(Stream(8), 4)).load_state_dict(state)
            with pytest.raises(ValueError, match="ended after 8 samples|step=99"):
                epoch(shorter)

    pair.run(check)
