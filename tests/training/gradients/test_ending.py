"""A run does not end in silence with its replicas apart, and what is done to a trained model is no drift."""

import gc
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from training.helpers import mlp, noise, on_gloo, own

import compmodel as cm


def train(in_last_step=lambda model: True, has_optimizer=True):
    model = cm.auto_model(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        model.zero_grad()
        model(own(noise(4, 4))).square().mean().backward()
        if step < 2 or in_last_step(model):
            if has_optimizer:
                optimizer.step()
            else:
                for parameter in model.parameters():
                    parameter.detach().sub_(0.1 * parameter.grad)
    return model


def nudge(model):
    next(model.parameters()).grad.data[1, 1] += 1e-4 * cm.get_rank()
    return True


DRIFTS = {
    "the last step left out": lambda: train(lambda model: cm.get_rank() == 0),
    "a write that autograd cannot see": lambda: train(nudge),
    "no optimizer": lambda: train(nudge, has_optimizer=False),
}


def finish(run, is_freed=False, late=None):
    model = run()
    if is_freed:
        model.cycle = [model]
        del model
        gc.collect()
    if cm.get_rank() == late:
        time.sleep(0.3)
    try:
        cm.finalize()
    except cm.MismatchError as error:
        return str(error)


@pytest.mark.every_backend
@pytest.mark.parametrize(("is_freed", "late"), [(False, 0), (True, 1)])
@pytest.mark.parametrize("cause", DRIFTS)
def test_drift_in_the_last_step_fails_the_job(pair, cause, is_freed, late):
    errors = pair.run(finish, DRIFTS[cause], is_freed, late)
    assert any("training has left other weights on rank" in (error or "") for error in errors)


def put_in_an_average():
    model = train()
    for parameter in model.parameters() if cm.get_rank() == 0 else ():
        parameter.data.mul_(0.9)
    return model


def load_other_weights(has_optimizer, ranks):
    model = train(has_optimizer=has_optimizer)
    if cm.get_rank() in ranks:
        cm.unwrap(model).load_state_dict(mlp(seed=1 + cm.get_rank()).state_dict())
    return model


def repair():
    model = DRIFTS["the last step left out"]()
    cm.broadcast_parameters(model)
    return model


HARMLESS = {
    "nothing": train,
    "an average put in on rank 0": put_in_an_average,
    "a checkpoint for each rank": lambda: load_other_weights(True, (0, 1)),
    "the best checkpoint on rank 0, with no optimizer": lambda: load_other_weights(False, (0,)),
    "a cast on rank 0": lambda: train().to(torch.float32 if cm.get_rank() else torch.bfloat16),
    "a repair": repair,
}


@pytest.mark.parametrize("afterwards", HARMLESS)
def test_what_is_done_after_training_is_no_error(pair, afterwards):
    assert pair.run(finish, HARMLESS[afterwards]) == [None, None]


@on_gloo
@pytest.mark.slow
def test_a_script_that_never_calls_finalize_exits_with_an_error(tmp_path):
    script = """
        import torch, compmodel as cm

        def main():
            model = cm.auto_model(torch.nn.Linear(2, 2))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2)).sum().backward()
            if cm.get_rank():
                optimizer.step()

        main()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", tmp_path / "train.py"], capture_output=True, text=True, check=False
    )
    assert done.returncode and "training has left other weights" in done.stderr
