"""A small training run with every source of randomness, for the tests of `State`."""

import copy
import random
import re

import numpy as np
import torch
from support import BACKEND
from torch import nn

import compmodel as cm

SAMPLES, EPOCHS = 44, 3
# XLA's ranks are threads here, which draw from the same global generators in no fixed order.
NOISE = float(BACKEND != "xla")


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand()
        return index, torch.arange(4.0) * index / SAMPLES + NOISE * noise / 10


class Interrupted(Exception):
    pass


def train(folder, stop_at=None, batch_size=6, workers=0, stop_by="error"):
    """Returns the samples of each step that this call took, and the state at its end."""
    cm.seed(0)
    loader = cm.auto_dataloader(
        Augmented(),
        batch_size=batch_size,
        shuffle=True,
        seed=None if NOISE else 1,
        num_workers=workers,
        **({"multiprocessing_context": "fork"} if workers else {}),
    )
    model, start = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3 * NOISE), nn.Linear(8, 1)), torch.Generator()
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5, start)
    model = cm.auto_model(model)
    optimizer = cm.auto_optim(torch.optim.AdamW(model.parameters(), 0.01))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    scaler = torch.amp.GradScaler(cm.device().type, growth_interval=3, enabled=BACKEND != "xla")
    members = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "loader": loader}
    steps, losses = [], []
    try:
        with cm.State({**members, "step": 0}, folder, own={"losses": losses}) as state:
            while loader.epoch < EPOCHS and state["step"] != stop_at:
                for window in cm.accumulate(loader, model, 2):
                    seen = []
                    for (indices, inputs), weight in window:
                        loss = (
                            (model(inputs.to(cm.device())) - NOISE * (random.random() + np.random.rand()))
                            .square()
                            .mean()
                        )
                        scaler.scale(loss * weight).backward()
                        seen += indices.tolist()
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    steps.append(seen)
                    losses.append(loss.item())
                    state["step"] += 1
                    state.commit(force=state["step"] == stop_at)
                    if state["step"] == stop_at:
                        if stop_by == "error":
                            next(model.parameters()).data.add_(1)  # Half of the next step.
                            raise Interrupted
                        break
                else:
                    scheduler.step()
    except Interrupted:
        cm.barrier()
    members["model"] = cm.unwrap(model)
    end = {name: member.state_dict() for name, member in members.items()}
    draws = [NOISE * draw for draw in (random.random(), np.random.rand(), torch.rand(1))]
    return steps, copy.deepcopy(end | {"losses": losses, "draws": draws})


def linear(value=1.0, width=2):
    model = nn.Linear(width, 2)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def save_steps(folder, steps, **options):
    """Checkpoints of a model whose weights are the step's number. Returns their paths."""
    with cm.State({"model": (model := linear()), "step": 0}, folder, **options) as state:
        paths = []
        for step in steps:
            state["step"] = step
            model.load_state_dict(linear(step).state_dict())
            if step != steps[-1]:
                paths.append(state.save())
    return [*paths, max(folder.glob("checkpoint-0*"))]


def peek(folder, **options):
    """The step that a new State goes on from, and its checkpoint. It writes nothing."""
    try:
        with cm.State({"model": (model := linear(0)), "step": 0}, folder, **options) as state:
            raise Interrupted
    except Interrupted:
        assert all((parameter == state["step"]).all() for parameter in model.parameters())
        return state["step"], state.resumed


def on_own_hosts(names):
    """On a rank: share kept copies only with the ranks that have the same letter. `None` undoes that."""
    from compmodel.checkpoints import slots
    from compmodel.transport.procfs import process_space

    slots.process_space = (lambda: names[cm.get_rank()]) if names else process_space


# A script that a launcher runs. At a step of its own, "wait" waits for SIGTERM and "kill" kills rank 0.
PREEMPTED = """
    import os, signal, sys, time, torch, compmodel as cm

    folder, fault = sys.argv[1:]
    cm.initialize(timeout=100)
    is_first = cm.get_rank() == 0

    def train(folder, fault):
        cm.seed(0)
        loader = cm.auto_dataloader(torch.arange(80.0).view(40, 2), batch_size=4, shuffle=True, seed=0, num_workers=1, multiprocessing_context="fork")
        model = cm.auto_model(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1)))
        optimizer = torch.optim.Adam(model.parameters())
        with cm.State({"model": model, "optimizer": optimizer, "loader": loader, "step": 0}, folder) as state:
            if state.resumed and is_first:
                print("resumed from", state.resumed, flush=True)
            first_step = state["step"]
            while loader.epoch < 3:
                for batch in loader:
                    model(batch).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    if fault == "kill" and is_first and state["step"] == 14 > first_step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    state["step"] += 1
                    if folder and is_first:
                        print("step", state["step"], flush=True)
                    if fault == "wait" and state["step"] == 4:
                        with cm.StopSignal() as stop:
                            print("waiting", flush=True)
                            while not stop.agreed():
                                time.sleep(0.05)
                        time.sleep(0.5)
                        continue  # The workers, which have had the signal too, must give one more batch.
                    state.commit(force=fault == "kill")
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    print("same weights", train(folder, fault).equal(train(None, "")), flush=True)
"""


def check_no_step_is_lost(output):
    """Of the runs of `PREEMPTED` in one folder."""
    assert re.findall(r"^step (\d+)$", output, re.MULTILINE) == [str(step) for step in range(1, 31)], output
    assert re.findall("same weights (True|False)", output) == ["True"] * 2, output
