"""Random numbers: `cm.seed`, and what a loader's datasets, streams and `collate_fn` draw."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from loader_kinds import Drawing, DrawingStream, Seekable, collate_with_draws, draw, epoch, flat

import compmodel as cm
from compmodel.training import randomness
from compmodel.training.data import samplers


def assert_distinct(values, count):
    assert len(values) == len(set(values)) == count


def test_seed_gives_each_rank_a_stream_of_its_own(trio):
    def check():
        draws = []
        for seed in (0, 1, -1, 2**80, np.int64(0)):
            cm.seed(seed)
            draws.append(draw())
        assert draws.pop() == draws[0]
        assert_distinct(cm.all_gather_cat(flat(draws)), 3 * 4 * 3)
        with cm.new_group([1, 2]) as group:
            if not group.is_member:
                with pytest.raises(ValueError, match="rank 0 is not a member"):
                    cm.seed(0, group=group)
                return draws[0], None
            cm.seed(0, group=group)
        return draws[0], draw()

    in_job, in_group = zip(*trio.run(check), strict=True)
    cm.seed(0)
    assert in_group[1:] == in_job[:2] and draw() == in_job[0]


@pytest.mark.parametrize("seed", [None, 1.0, "1", True])
def test_a_bad_seed(seed):
    with pytest.raises(TypeError, match="is not an integer"):
        cm.seed(seed)


def test_the_generators_states_come_back():
    np.random.randn()  # numpy keeps the second of a pair.
    states, draws = randomness.get_states(), [draw(), draw()]
    randomness.set_states(states)
    assert [draw(), draw()] == draws


def make(kind, workers=0, **options):
    own = range(cm.get_rank(), 16, cm.get_world_size())
    dataset, more = {
        "fixed": (Drawing(range(16)), {}),
        "shuffled": (Drawing(range(16)), {"shuffle": True}),
        "sampler": (Drawing(range(16)), {"sampler": torch.utils.data.RandomSampler(range(16))}),
        "own data": (Drawing(own), {"split": "none"}),
        "stream": (DrawingStream(range(16)), {}),
        "own stream": (DrawingStream(own), {"split": "none"}),
        "seekable stream": (SeekableDrawing(range(16)), {}),
        "own seekable stream": (SeekableDrawing(own), {"split": "none"}),
    }[kind]
    if workers:
        options |= {"num_workers": workers, "multiprocessing_context": "fork"}
    return cm.auto_dataloader(dataset, 4, collate_fn=collate_with_draws, **more, **options)


class SeekableDrawing(Seekable):
    def __iter__(self):
        return ([sample, *draw()] for sample in super().__iter__())


KINDS = ["fixed", "shuffled", "sampler", "own data", "stream", "own stream", "seekable stream", "own seekable stream"]


@pytest.mark.parametrize(("workers", "kinds"), [(0, KINDS), (2, ["fixed", "own stream"])])
def test_no_two_samples_get_the_same_draws(pair, workers, kinds):
    def check():
        for kind, has_seed in itertools.product(kinds, (False, True)):
            torch.manual_seed(cm.get_rank() * has_seed), np.random.seed(0), random.seed(0)
            loader = make(kind, workers, seed=7 if has_seed else None)
            rows = cm.all_gather_cat(flat(epoch(loader) + epoch(loader)))
            if "stream" in kind and "own" in kind and not has_seed:
                # Seeded alike, the ranks share their draws up to each reader's first sample.
                assert len(set(flat(row[1:] for row in rows))) == 2 * (16 * 6 - 3 * (workers or 1))
            else:
                assert_distinct(flat(row[1:] for row in rows), 2 * 16 * 6)

    pair.run(check)


class ShufflesAndThenSplits(torch.utils.data.IterableDataset):
    def __iter__(self):
        order = torch.randperm(40).tolist()
        random.shuffle(order)
        yield from order[cm.get_rank() :: cm.get_world_size()]


def test_a_stream_that_shuffles_before_it_takes_its_part_loses_nothing(pair):
    def check():
        for seed in (None, 7):
            torch.seed() if seed else torch.manual_seed(0)
            loader = cm.auto_dataloader(ShufflesAndThenSplits(), 4, split="none", seed=seed)
            first, state = next(batches := iter(loader)).tolist(), loader.state_dict()
            rest = flat(batch.tolist() for batch in batches)
            assert sorted(cm.all_gather_cat(first + rest)) == list(range(40))
            cm.seed(1)
            resumed = cm.auto_dataloader(ShufflesAndThenSplits(), 4, split="none")
            resumed.load_state_dict(state)
            assert flat(batch.tolist() for batch in resumed) == rest

    pair.run(check)


def test_a_new_loader_draws_anew_and_follows_the_programs_seed():
    def run(seed):
        torch.manual_seed(seed)
        return epoch(make("fixed")), epoch(make("fixed"))

    assert run(0) == run(0) != run(1) and run(0)[0] != run(0)[1]


def test_workers_do_not_change_a_map_style_datasets_draws():
    assert epoch(make("shuffled", seed=1)) == epoch(make("shuffled", 2, seed=1))


def test_a_pass_leaves_the_programs_generators_alone(pair):
    def check():
        for kind, workers in [*zip(KINDS, itertools.repeat(0)), ("shuffled", 1), ("stream", 1)]:
            cm.seed(0)
            expected = [draw() for _ in range(4)]
            cm.seed(0)
            assert [draw() for _ in make(kind, workers, seed=3)] == expected, kind

    pair.run(check)


@pytest.mark.parametrize(("workers", "kinds"), [(0, KINDS), (2, ["shuffled", "own stream", "seekable stream"])])
def test_a_resumed_run_repeats_the_draws(pair, workers, kinds):
    def check():
        for kind in kinds:
            loader, batches, states = make(kind, workers, persistent_workers=bool(workers)), [], []
            for batch in itertools.chain(loader, loader, loader):
                batches.append(batch.tolist())
                states.append(json.dumps(cm.broadcast(loader.state_dict())))
            for done in (5,) if workers else range(1, 8):
                (resumed := make(kind, workers, persistent_workers=bool(workers))).load_state_dict(
                    json.loads(states[done - 1])
                )
                rest = epoch(resumed) + epoch(resumed)
                assert len(rest) > 4 and rest == batches[done : done + len(rest)], (kind, done)

    pair.run(check)


class Thinned(Seekable):
    """Its draws choose its samples."""

    def __iter__(self):
        return (sample for sample in super().__iter__() if random.random() < 0.5)


class Permuted(Seekable):
    """It draws its order when it is asked for the first sample."""

    def __iter__(self):
        order = torch.randperm(len(self.samples)).tolist()
        for sample in super().__iter__():
            yield order[sample]


@pytest.mark.parametrize("stream", [Thinned, Permuted])
def test_a_stream_that_seeks_draws_the_same_samples(stream):
    loader = cm.auto_dataloader(stream(range(200)), 5, seed=0)
    batches, states = zip(*[(batch.tolist(), loader.state_dict()) for batch in loader], strict=True)
    for done, state in enumerate(states[:-1], 1):
        (resumed := cm.auto_dataloader(stream(range(200)), 5)).load_state_dict(state)
        assert epoch(resumed) == list(batches[done:])
    assert resumed.dataset.reads < 50


def test_an_endless_sampler_never_repeats_its_draws_but_after_a_resume(monkeypatch):
    def endless():
        return cm.auto_dataloader(Drawing(range(1)), 2, sampler=itertools.repeat(0), collate_fn=np.array, seed=0)

    monkeypatch.setattr(samplers, "_SEGMENT", 20)
    batches = epoch(endless(), 60)
    assert_distinct([batch[0][1] for batch in batches], 60)
    epoch(loader := endless(), 23)
    (resumed := endless()).load_state_dict(loader.state_dict())
    assert epoch(resumed, 37) == batches[23:]
