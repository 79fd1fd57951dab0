"""A resumed run is the unbroken run, and the ranks agree on what they keep."""

import collections
import errno
import logging
import os
import signal
import time
import warnings

import psutil
import pytest
import runs
import torch
from runs import Interrupted, linear, peek, save_steps
from support import BACKEND, pretend_hosts, restore_limits
from torch import nn

import compmodel as cm
from compmodel.checkpoints import writer
from compmodel.collectives.fingerprint import labels_by_path


def started(rank_pools, size, hosts=None):
    ranks = rank_pools(size, BACKEND)
    ranks.run(restore_limits)
    ranks.run(pretend_hosts, hosts)
    ranks.run(runs.on_own_hosts, hosts)
    ranks.restart(timeout=60)
    return ranks


@pytest.fixture
def two(rank_pools):
    return started(rank_pools, 2)


@pytest.fixture
def hosts(rank_pools):
    """Three ranks, of which the first is alone on its host."""
    yield (ranks := started(rank_pools, 3, "abb"))
    ranks.run(pretend_hosts, None)
    ranks.run(runs.on_own_hosts, None)


def check_resumed_runs(folder, workers):
    steps, end = runs.train(None, workers=workers)
    # In an epoch, and at the last step of one.
    stops = [(2, "error"), (5, "break"), (8, "error"), (None, "")]
    pieces = [runs.train(folder, stop, workers=workers, stop_by=how) for stop, how in stops]
    assert [step for taken, _ in pieces for step in taken] == steps and len(steps) == 12
    assert labels_by_path(pieces[-1][1]) == labels_by_path(end)


def test_one_process_resumes_bit_for_bit(tmp_path):
    check_resumed_runs(tmp_path, 0)


@pytest.mark.every_backend
def test_two_ranks_resume_bit_for_bit(two, tmp_path):
    two.run(check_resumed_runs, tmp_path, 0)


@pytest.mark.skipif(BACKEND != "gloo", reason="not every backend may fork")
def test_workers_resume_bit_for_bit(two, tmp_path):
    two.run(check_resumed_runs, tmp_path, 1)


def test_on_other_ranks_and_at_other_batch_sizes_each_sample_is_trained_once(rank_pools, tmp_path):
    pieces = started(rank_pools, 2).run(runs.train, tmp_path, 2)
    pieces += started(rank_pools, 3).run(runs.train, tmp_path, 4, 9)
    pieces += [runs.train(tmp_path, None, 5)]
    counts = collections.Counter(sample for steps, _ in pieces for step in steps for sample in step)
    assert counts == dict.fromkeys(range(runs.SAMPLES), runs.EPOCHS)


def test_own_state_comes_back_only_on_as_many_ranks(rank_pools, tmp_path):
    def body(value):
        torch.manual_seed(0)
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("compmodel").addHandler(handler)
        try:
            with cm.State({}, tmp_path, own={"mine": value + cm.get_rank()}) as state:
                first = torch.rand(1).item()
                state.restore()
                assert torch.rand(1).item() == first
        finally:
            logging.getLogger("compmodel").removeHandler(handler)
        return state["mine"], first, lines

    started(rank_pools, 2).run(body, 10)
    assert [mine for mine, *_ in started(rank_pools, 2).run(body, 20)] == [10, 11]
    mine, draws, lines = zip(*started(rank_pools, 3).run(body, 30), strict=True)
    assert mine == (30, 31, 32) and len({*draws, torch.rand(1, generator=torch.manual_seed(0)).item()}) == 4
    assert "3 ranks in place of 2" in lines[0][0] and "own= keeps the values given" in lines[0][0]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_no_copy_is_kept_between_the_batches_of_one_step(monkeypatch, set_to_none):
    monkeypatch.setattr("compmodel.checkpoints.state._WORK_PER_COPY", 0)
    optimizer = torch.optim.SGD((model := linear()).parameters())
    state, kept = cm.State({"model": model, "optimizer": optimizer}), []
    for batch in range(1, 7):
        model(torch.ones(2)).sum().backward()
        if batch % 3 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        kept += [state.commit(), state.commit()]
    assert kept == ([False] * 4 + [True] * 2) * 2
    model(torch.ones(2)).sum().backward()
    assert state.commit(force=True)


def test_restore_rewinds_a_running_pass(two):
    def body():
        loader = cm.auto_dataloader(runs.Augmented(), batch_size=4, shuffle=True, seed=0)
        state, seen = cm.State({"loader": loader}), []
        for _, inputs in loader:
            seen.append((inputs.tolist(), torch.rand(1).item()))
            if len(seen) == 3:
                state.commit(force=True)
            if len(seen) == 5:
                state.restore()
        assert len(seen) == 13 and seen[3:5] == seen[5:7]

    two.run(body)


@pytest.mark.every_backend
def test_a_member_that_differs_is_named_and_the_kept_copy_stays(two, tmp_path):
    def body():
        rank, model = cm.get_rank(), linear(width=5000)
        with pytest.raises(cm.MismatchError, match=r"(?s)\['step'\].*own="):
            cm.State({"step": rank}, tmp_path)
        with pytest.raises(cm.MismatchError, match="members"):
            cm.State({f"name{rank}": 0})
        with pytest.raises(ValueError, match="keep=0"):
            cm.State({}, keep=rank)
        order = dict.fromkeys("ab" if rank else "ba", 1)
        with cm.State({"model": model, "order": order}, tmp_path) as state:
            model.weight.data[1, 4321] += rank * 1e-6
            with pytest.raises(cm.MismatchError, match=r"\['model'\]\['weight'\]"):
                state.commit(force=True)
            state.restore()
            state["order"] = [lambda: 0] * rank
            with pytest.raises(cm.UnsupportedValueError, match="cannot store order.0"):
                state.save()
            state.restore()
            assert (model.weight == 1).all() and state["order"] == {"a": 1, "b": 1}

    two.run(body)


def test_each_rank_gets_its_own_batch_norm_statistics_back(hosts, tmp_path):
    def body(has_seen):
        model = nn.BatchNorm1d(2)
        with cm.State({"model": model}, tmp_path) as state:
            if has_seen:
                model(torch.ones(4, 2) * (1 + cm.get_rank()))
                state.commit(force=True)
                model(torch.rand(4, 2))
                state.restore()
        return round(model.running_mean[0].item(), 3)

    assert hosts.run(body, True) == hosts.run(body, False) == [0.1, 0.2, 0.3]
    assert body(False) == 0.1


def test_hosts_need_no_shared_folder(hosts, tmp_path):
    def folder():
        return tmp_path / "abb"[cm.get_rank()]

    def saved(steps):
        with cm.State({"model": (model := linear()), "step": 0}, folder(), own={"big": torch.zeros(3 << 20)}) as state:
            assert state["step"] == steps[0] and state["big"][-1] == steps[0] * cm.get_rank()
            state["step"] = steps[1]
            state["big"].fill_(steps[1] * cm.get_rank())
            assert (model.weight == 1).all()

    def remove(host):
        for path in (tmp_path / host).glob("checkpoint-*"):
            path.rename(tmp_path / f"{host}-{path.name}")

    hosts.run(saved, (0, 1))
    for step, lost in enumerate("ab", 1):
        assert [cm.load_checkpoint(tmp_path / host)["step"] for host in "ab"] == [step] * 2
        remove(lost)
        hosts.run(saved, (step, step + 1))
    # A damaged copy on one host is no reason to go back.
    (tmp_path / "a/checkpoint-000003/replicated.safetensors").write_bytes(b"")
    hosts.run(saved, (3, 4))


def test_a_host_holds_two_copies_however_many_ranks_it_has(rank_pools, tmp_path):
    def body():
        with cm.State({"weights": torch.ones(1 << 20)}, tmp_path, save_every=0) as state:
            for _ in range(5):
                state.commit(force=True)
            links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
            files = [os.stat(link) for link in links if os.path.exists(link) and "memfd:state" in os.readlink(link)]
        assert not [region for region in psutil.Process().memory_maps() if "memfd:state" in region.path]
        return {(found.st_ino, found.st_blocks * 512) for found in files}

    files = set().union(*started(rank_pools, 3).run(body))
    assert len(files) == 2 and all(4 << 20 < size < 5 << 20 for _, size in files)


def test_commit_keeps_copies_within_its_share_of_the_time(monkeypatch):
    class Slow:
        def state_dict(self):
            clock[0] += 1.0
            return {}

        load_state_dict = state_dict

    clock = [0.0]
    monkeypatch.setattr("compmodel.checkpoints.state.time", type("time", (), {"monotonic": lambda: clock[0]}))
    state, kept = cm.State({"slow": Slow()}), 0
    for _ in range(1000):
        clock[0] += 1.0
        kept += state.commit()
    assert 10 < kept < 20 and state.commit(force=True)


@pytest.mark.every_backend
def test_commit_saves_in_the_background_and_a_future_needs_no_collective(two, tmp_path):
    def body():
        with cm.State({"step": 0}, tmp_path, save_every=0.01, keep=None) as state:
            deadline = time.monotonic() + 60
            while cm.all_reduce(len(list(tmp_path.glob("checkpoint-*"))) < 2, "any") and time.monotonic() < deadline:
                state["step"] += 1
                state.commit()
            future, step = state.save(async_op=True), state["step"]
            state["step"] = -1
            if cm.get_rank() == 1:
                assert cm.load_checkpoint(future.result(60)) == {"step": step}
        assert future.result().name > "checkpoint-000002"

    two.run(body)
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"checkpoint", ".compmodel"}


def test_a_write_that_fails_on_one_host_raises_on_every_rank(hosts, tmp_path):
    def body():
        def refuse(self):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

        finish, folder = writer.Writer._finish, tmp_path / "abb"[cm.get_rank()]
        with cm.State({"step": 0}, folder) as state:
            writer.Writer._finish = refuse if cm.get_rank() == 0 else finish
            try:
                with pytest.raises(OSError, match="quota"):
                    state.save()
            finally:
                writer.Writer._finish = finish
            state["step"] = 1
        return cm.load_checkpoint(folder)

    assert hosts.run(body) == [{"step": 1}] * 3


def test_an_error_on_one_rank_saves_the_kept_copy_with_no_collective(hosts, tmp_path):
    def body():
        state = cm.State({"model": (model := linear(0)), "step": 0}, tmp_path)
        model.load_state_dict(linear(5).state_dict())
        state["step"] = 5
        state.commit(force=True)
        state["step"] = 6
        if cm.get_rank() == 0:
            with pytest.raises(Interrupted) as caught, state:
                raise Interrupted
            assert "checkpoint-000001" in caught.value.__notes__[0]
        cm.barrier()
        del state
        return peek(tmp_path)[0]

    assert hosts.run(body) == [5] * 3


def test_ranks_fall_back_together(two, tmp_path):
    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return peek(tmp_path), [str(warning.message) for warning in caught]

    (older, newer), _ = two.run(save_steps, tmp_path, [1, 2])
    (newer / "own-1.safetensors").unlink()
    expected = (1, older), [f"{newer} is damaged: own-1.safetensors is missing. Going on from {older}."]
    assert two.run(body) == [expected] * 2


@pytest.mark.skipif(BACKEND != "gloo", reason="it needs subgroups")
def test_each_group_has_a_state_of_its_own(rank_pools, tmp_path):
    def body(value):
        is_first = cm.get_rank() == 0
        group = [cm.new_group([1, 2]), cm.new_group([0])][is_first]
        with cm.State(
            {"stage": value + is_first}, tmp_path / str(is_first), own={"mine": value * cm.get_rank()}, group=group
        ) as state:
            return state["stage"], state["mine"]

    ranks = started(rank_pools, 3)
    assert ranks.run(body, 10) == ranks.run(body, 20) == [(11, 0), (10, 10), (10, 20)]


@pytest.mark.skipif(BACKEND == "xla", reason="its ranks may be threads, which cannot set a handler")
def test_after_sigterm_to_one_rank_all_save_and_then_run_the_programs_handler(two, tmp_path):
    def body():
        handled = []
        previous = signal.signal(signal.SIGTERM, lambda *_: handled.append(cm.load_checkpoint(tmp_path)["step"]))
        try:
            with cm.State({"step": 0}, tmp_path) as state:
                for state["step"] in range(1, 8):
                    if (state["step"], cm.get_rank()) in [(2, 1), (5, 0)]:
                        signal.raise_signal(signal.SIGTERM)
                    state.commit()
                if cm.get_rank() == 0:
                    signal.raise_signal(signal.SIGTERM)
        finally:
            signal.signal(signal.SIGTERM, previous)
        return handled

    assert two.run(body) == [[2, 5, 7], [2, 5]]
