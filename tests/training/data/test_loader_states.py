"""A loader's state: on other ranks, at other batch sizes, through other formats, and from earlier releases."""

import io
import itertools
import json
import random
from collections import deque

import numpy as np
import pytest
import torch
from loader_kinds import PRESPLIT, SHARED, Stream, Unsized, epoch, flat, make, make_stored, steps
from support import ROOT
from torch.utils.data import BatchSampler, DistributedSampler

import compmodel as cm
from compmodel.training.data import samplers
from compmodel.training.data.state import decode, encode


def stored(state):
    """The state after a checkpoint file, and a JSON reader that knows only doubles."""
    torch.save(state, file := io.BytesIO())
    return json.loads(json.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=True)), parse_int=float)


def test_an_epoch_goes_on_on_other_ranks_at_other_batch_sizes(rank_pools):
    def go_on(states, batch_size, batches):
        results = {}
        for kind in [*SHARED, "distributed sampler"]:
            if kind in SHARED:
                loader = make(kind, 72, batch_size)
            else:
                sampler = DistributedSampler(range(72), cm.get_world_size(), cm.get_rank())
                loader = cm.auto_dataloader(range(72), batch_size, sampler=sampler)
            if states:
                loader.load_state_dict(states[kind])
            results[kind] = flat(steps(loader, batches)), stored(loader.state_dict())
        return results

    pools = {size: rank_pools(size, "gloo") for size in (2, 3)}
    for pool in pools.values():
        pool.restart(timeout=60)
    states, seen = None, {}
    for size, *run in ((2, 5, 2), (3, 4, 3), (1, 7, 1), (3, 8, 1), (2, 4, None)):
        results = pools[size].run(go_on, states, *run)[-1] if size > 1 else go_on(states, *run)
        states = {kind: state for kind, (_, state) in results.items()}
        for kind, (samples, _) in results.items():
            seen.setdefault(kind, []).extend(samples)
    for kind, samples in seen.items():
        assert sorted(samples) == list(range(72)) and states[kind]["epoch"] == 1, kind


def test_with_nothing_changed_the_batches_are_those_of_an_unbroken_run(trio):
    def check():
        for kind, batch_size in itertools.product(SHARED + PRESPLIT[2:], (4, 6)):
            loader = make(kind, 25, batch_size)
            batches, states = zip(*[(batch.tolist(), stored(loader.state_dict())) for batch in loader], strict=True)
            cm.assert_same([state | {"seed": 0} for state in states])
            for done, state in enumerate(states[:-1], 1):
                (resumed := make(kind, 25, batch_size)).load_state_dict(state)
                assert epoch(resumed) == list(batches[done:]), (kind, batch_size, done)

    trio.run(check)


def test_the_ranks_own_data_cannot_change_ranks_in_mid_epoch(pair):
    def save(kind):
        loader = make(kind, 24, 4)
        return [loader.state_dict() for _ in loader]

    for kind in PRESPLIT:
        states, loader = pair.run(save, kind)[0], make(kind, 24, 4)
        with pytest.raises(ValueError, match="on 2 ranks that each had their own data.*set_epoch"):
            loader.load_state_dict(states[0])
        loader.load_state_dict(states[-1])
        assert loader.epoch == 1 and sorted(flat(epoch(loader))) == list(range(24))


def test_fewer_samples_left_than_ranks(trio):
    epoch(loader := make("sequential", 10, 4), 2)

    def check(state):
        training, evaluation = make("sequential", 10, 4), make("sequential", 10, 4, even_batches=False)
        training.load_state_dict(state), evaluation.load_state_dict(state)
        with pytest.warns(UserWarning, match="only 2 of this epoch's items are left"):
            assert epoch(training) == [] and training.epoch == 1
        return cm.all_gather_cat(flat(epoch(evaluation)))

    assert sorted(trio.run(check, loader.state_dict())[0]) == [8, 9]


@pytest.mark.parametrize("is_batched", [False, True])
def test_an_endless_sampler_is_drawn_in_segments(pair, is_batched):
    class Endless:
        def __init__(self, generator=random):
            self.generator = generator

        def __iter__(self):
            for start in itertools.count(0, 12):
                yield from self.generator.sample(range(start, start + 12), 12)

    def loader_of(sampler, batch_size):
        order = {"batch_sampler": BatchSampler(sampler, 3, False)} if is_batched else {"sampler": sampler}
        return cm.auto_dataloader(range(10**6), None if is_batched else batch_size, **order)

    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(samplers, "_SEGMENT", 20)
            head = steps(loader := loader_of(Endless(), 3), 20)
            (resumed := loader_of(Endless(), 6)).load_state_dict(stored(loader.state_dict()))
            assert sorted(flat(head + steps(resumed, 20 if is_batched else 10))) == list(range(120))
            (other := loader_of(Endless(random.SystemRandom()), 6)).load_state_dict(loader.state_dict())
            with pytest.raises(ValueError, match="does not draw again what it drew"):
                epoch(other, 20)
            assert sorted(flat(steps(loader_of(Unsized(101), 4)))) == list(range(101))

    pair.run(check)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"length": 11}, "a dataset of 11 samples, and this one is of 12"),
        ({"kind": "sequential"}, "kind 'sequential', and this one is 'shuffled'"),
        ({"version": 3, "new": 1}, "version 3, which needs a later release"),
        ({"seed": 5}, "seed=5 is not a string"),
        ({"epoch": "2"}, "epoch='2' is not an integer"),
        ({"epoch": -1}, "epoch=-1 is not an integer"),
        ({"parts": [{"size": 12, "unread": [[4, 99]], "draw": None}]}, "not ascending ranges within 12"),
        ({"parts": [{"size": 13, "unread": [[4, 13]], "draw": None}]}, r"its order has \[13\] samples"),
        ({"parts": [{"size": 12}]}, "it is damaged"),
        ({"step": 99}, "step=99 is past the end"),
        ({"step": "2"}, "step='2' is not an integer"),
        ({"step": 1, "seed": 2.0**61}, "rounded by a JSON reader"),
        ({"step": 1, "order": [1, 0]}, "this loader has no such sampler"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, words):
    epoch(loader := make("shuffled", 12, 4), 2)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(({"seed": 0, "epoch": 0, "order": None} if "step" in change else state) | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("version", [1, 2])
def test_the_states_that_releases_have_saved_still_load(rank_pools, version):
    """Each file holds, for two ranks, the state after each batch of epoch 1, and what that release went on to read."""
    samples = json.loads((ROOT / f"tests/samples/loader_states/version_{version}.json").read_text())

    def check():
        rank = cm.get_rank()
        for kind, sample in samples.items():
            for done, state in enumerate(sample["states"], 1):
                (loader := make_stored(kind)).load_state_dict(state)
                loader.load_state_dict(stored(loader.state_dict()))
                rest = sample["batches"][rank][done:]
                assert not rest or epoch(loader) == rest, (kind, done)
                assert done % 3 != 1 or epoch(loader) == sample["next_epoch"][rank], (kind, done)

    (pair := rank_pools(2, "gloo")).restart(timeout=60)
    pair.run(check)


def test_a_streams_own_state_keeps_its_types():
    value = {
        (1, "a"): [random.Random(0).getstate(), np.random.default_rng(0).bit_generator.state, float("inf"), 2.0],
        "others": (b"\xff", {1}, deque([None, True], 3), np.float32(0.1), np.arange(6).reshape(2, 3), torch.ones(2)),
    }
    assert repr(decode(stored(encode(value)))) == repr(value)


class Records(Stream):
    def __iter__(self):
        for n in torch.randperm(self.length).tolist():
            yield {"id": n, "text": f"é{n}", "x": torch.full((3,), n / 4), "tokens": [n] * 9, "y": np.int16(n)}


def test_the_optional_fields_of_version_2_still_load():
    """The file holds states from a stream of each rank's own, and what that release went on to read."""

    def loader():
        return cm.auto_dataloader(
            Records(12), 3, split="none", collate_fn=lambda rows: np.array([row["id"] for row in rows])
        )

    for sample in json.loads((ROOT / "tests/samples/loader_states/version_2_optional.json").read_text()):
        (resumed := loader()).load_state_dict(sample["state"])
        assert [epoch(resumed), epoch(resumed)] == sample["passes"]
