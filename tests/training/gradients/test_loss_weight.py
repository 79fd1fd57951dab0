"""`loss_weight`. The table of patterns trains with it."""

import contextlib
import io
import re
import runpy

import numpy as np
import pytest
import torch
from support import ROOT
from training.helpers import start

import compmodel as cm


def test_counts_of_every_kind_and_a_group(trio):
    def check():
        rank = cm.get_rank()
        assert cm.loss_weight([0, np.int32(2), torch.tensor([6])][rank]) == [0, 0.75, 2.25][rank]
        assert cm.loss_weight(0) == 0
        group = cm.new_group([0, 2])
        if group.is_member:
            assert cm.loss_weight(rank + 1, group=group) == [0.5, None, 1.5][rank]

    trio.run(check)


@pytest.mark.parametrize("count", [-1, float("nan"), "3", None, [1], torch.ones(2), np.ones(0)], ids=repr)
def test_a_bad_count_is_refused_on_every_rank(pair, count):
    def check():
        with pytest.raises(ValueError, match=r"rank 1, in loss_weight at .*not one finite number"):
            cm.loss_weight(count if cm.get_rank() else 1)
        return cm.loss_weight(1)

    assert pair.run(check) == [1, 1]


def test_one_process():
    assert cm.loss_weight(7) == 1


def test_the_example_gives_the_losses_of_one_process(rank_pools):
    def losses():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / "examples" / "token_mean.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"([\d.]+) per token", output.getvalue())]

    alone = losses()
    assert alone[2] < alone[1] < alone[0]
    assert start(rank_pools, 3, "shm").run(losses)[0] == pytest.approx(alone, abs=2e-4)
