"""A learner pushes its weights to the workers, and takes their rollouts as they come, whatever their lengths.

torchrun --nproc-per-node 3 examples/rollouts.py

The task is a corridor. An episode ends at the far end, and the policy learns to walk there rather than wander.
"""

import torch
from torch import nn

import compmodel as cm

CELLS, LONGEST, UPDATES = 6, 60, 150


def act(policy):
    """One episode. A poor policy takes longer, so the workers finish at different times."""
    cell, cells, moves = 0, [], []
    while cell < CELLS and len(cells) < LONGEST:
        move = int(torch.distributions.Categorical(logits=policy(torch.tensor(cell))).sample())
        cells.append(cell)
        moves.append(move)
        cell = max(cell + 2 * move - 1, 0)
    return {"cells": torch.tensor(cells), "moves": torch.tensor(moves)}


def work(policy):
    while (weights := cm.recv(0, tag="weights")) is not None:
        policy.load_state_dict(weights)
        with torch.no_grad():
            cm.send(act(policy), 0, tag="rollout")


def learn(policy, workers):
    optimizer, lengths, usual = torch.optim.Adam(policy.parameters(), 0.1), [], LONGEST / 2
    # An async send copies the weights, and does not wait for its worker.
    pushes = {worker: cm.send(policy.state_dict(), worker, tag="weights", async_op=True) for worker in workers}
    while pushes:
        worker, rollout = cm.recv_any(tag="rollout")
        pushes.pop(worker).result()
        lengths.append(length := len(rollout["moves"]))
        optimizer.zero_grad()
        (nn.functional.cross_entropy(policy(rollout["cells"]), rollout["moves"]) * (usual - length)).backward()
        optimizer.step()
        usual += (length - usual) / 10
        if len(lengths) < UPDATES:
            pushes[worker] = cm.send(policy.state_dict(), worker, tag="weights", async_op=True)
        else:
            cm.send(None, worker, tag="weights")
    print(f"steps an episode: {sum(lengths[:10]) / 10:.1f} at first, {sum(lengths[-10:]) / 10:.1f} at the end")


def main():
    if cm.get_world_size() < 2:
        raise SystemExit("It takes a learner and a worker: torchrun --nproc-per-node 3 examples/rollouts.py")
    cm.seed(0)
    policy = nn.Embedding.from_pretrained(torch.zeros(CELLS, 2), freeze=False)
    if cm.get_rank() == 0:
        learn(policy, range(1, cm.get_world_size()))
    else:
        work(policy)


if __name__ == "__main__":
    main()
