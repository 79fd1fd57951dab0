"""Ranks are killed at random moments of saving."""

import contextlib
import os
import random
import time

import pytest
import torch
from forked import forked, join
from runs import on_own_hosts

import compmodel as cm
from compmodel.checkpoints import reading

SIZE = 2


def save_for_ever(rank, meeting, folder, hosts):
    join(rank, SIZE, meeting, hosts)
    on_own_hosts(hosts)
    members = {"weights": [torch.zeros(50_000) for _ in range(4)], "step": 0}
    with contextlib.suppress(cm.PeerError), cm.State(members, folder, own={"mine": rank}, keep=1) as state:
        while True:
            assert all((weight == state["step"]).all() for weight in state["weights"])
            assert state["mine"] == state["step"] * SIZE + rank
            state["step"] += 1
            state["mine"] += SIZE
            for weight in state["weights"]:
                weight.add_(1)
            if state["step"] % 3 == 0:
                state.commit(force=True)
                continue
            state.save() if state["step"] % 3 == 1 else state.save(async_op=True).result()
            with (meeting / "returned").open("a") as file:
                file.write(f"{state['step']}\n")


def kill_and_check(tmp_path, rounds, seed):
    draw, folder = random.Random(seed), tmp_path / "run"
    for number in range(rounds):
        (meeting := tmp_path / str(number)).mkdir()
        with forked(SIZE, save_for_ever, meeting, folder, draw.choice([None, "ab"])) as ranks:
            while not (meeting / "returned").exists():
                assert all(rank.is_alive() for rank in ranks)
                time.sleep(0.005)
            time.sleep(draw.uniform(0, 0.05))
            victims = draw.sample(ranks, draw.randint(1, SIZE))
            for rank in victims:
                rank.kill()
            # The survivor is saving the latest kept copy, and is sometimes killed in that.
            is_spared = draw.random() < 0.5
            for rank in ranks:
                rank.join(60 if is_spared else draw.uniform(0, 0.1))
                assert rank.exitcode in ((0, -9) if is_spared else (0, -9, None))
        returned = max(map(int, (meeting / "returned").read_text().split()), default=0)
        for path in folder.glob("checkpoint-*"):
            reading.verified(path)
        loaded = cm.load_checkpoint(folder)
        assert loaded["step"] >= returned and all((weight == loaded["step"]).all() for weight in loaded["weights"])
        # What a job leaves is cleared by the next.
        assert len(list(folder.iterdir())) < 10


def test_the_newest_save_that_returned_always_loads(tmp_path):
    kill_and_check(tmp_path, 4, seed=0)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_same_through_many_kills(tmp_path):
    kill_and_check(tmp_path, 300 if os.environ.get("COMPMODEL_SOAK") == "full" else 30, seed=1)
