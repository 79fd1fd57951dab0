"""`load_state_dict` while a pass is running."""

import itertools

import pytest
from loader_kinds import PRESPLIT, SHARED, epoch, flat, make

import compmodel as cm

REPEATABLE = [kind for kind in SHARED + PRESPLIT if "unsized" not in kind and "budget" not in kind]


def train(loader, save_at=None, restore_at=None, keep_pass=False):
    """The batches of three epochs of four steps, and the epochs' ends. One step goes back to a saved one."""
    log, saved, steps = [], None, itertools.count(1)
    while loader.epoch < 3:
        for batch in loader:
            log.append((loader.epoch, batch.tolist()))
            if (step := next(steps)) == save_at:
                saved = log.copy(), loader.state_dict(keep_pass=keep_pass)
            if step == restore_at:
                log = saved[0]
                loader.load_state_dict(saved[1])
        log.append(loader.epoch)
    return log


@pytest.mark.parametrize(("workers", "kinds"), [(0, REPEATABLE), (1, ["shuffled", "seekable stream"])])
def test_a_running_pass_goes_on_from_the_loaded_place(pair, workers, kinds):
    def check():
        options = {"seed": 1, "num_workers": workers, "persistent_workers": bool(workers)}
        for kind in kinds:
            unbroken = train(make(kind, 16, 4, **options))
            for steps in [(2, 7)] if workers else [(1, 1), (1, 3), (2, 4), (4, 4), (2, 7), (4, 6), (4, 12)]:
                assert train(make(kind, 16, 4, **options), *steps, keep_pass=True) == unbroken, (kind, steps)

    pair.run(check)


def test_the_start_of_a_later_epoch_ends_the_running_pass():
    unbroken = train(make("shuffled", 16, 4, seed=1))
    assert train(make("shuffled", 16, 4, seed=1), 4, 4) == unbroken
    assert train(make("shuffled", 16, 4, seed=1), 4, 6) == unbroken[:4] + unbroken[5:]  # Epoch 1 starts again.


def test_a_loop_that_had_yet_to_end_resumes_as_an_empty_pass():
    loader, resumed = make("shuffled", 8, 4), make("shuffled", 8, 4)
    state = [loader.state_dict(keep_pass=True) for _ in loader][-1]
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert resumed.epoch == 0 and resumed.state_dict(keep_pass=True) == state and epoch(resumed) == []
    assert resumed.state_dict(keep_pass=True) == loader.state_dict(keep_pass=True) == loader.state_dict()
    assert resumed.epoch == 1 and epoch(resumed) == epoch(loader)


@pytest.mark.parametrize("kind", ["sequential", "sampler", "stream"])
def test_the_last_batch_is_known(kind):
    loader = make(kind, 10, 4)
    assert [loader.at_last_batch for _ in loader] == [False, False, True] and not loader.at_last_batch


def test_a_pass_inside_the_loop_does_not_use_up_the_loaded_place():
    loader, seen = cm.auto_dataloader(range(12), 2), []
    for batch in loader:
        seen += batch.tolist()
        loader.load_state_dict(loader.state_dict())
        if len(seen) == 4:
            epoch(loader)
    assert seen == list(range(12)) and loader.epoch == 1


def test_a_stream_that_keeps_its_place_starts_a_loaded_epoch_at_its_start():
    loader, other = make("seekable stream", 40, 4), make("seekable stream", 40, 4)
    other.set_epoch(5)
    for step, _ in enumerate(loader):
        if step == 2:
            loader.load_state_dict(other.state_dict())
    assert step == 2 and loader.epoch == 5 and flat(epoch(loader)) == list(range(40))
