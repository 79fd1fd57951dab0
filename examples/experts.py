"""Trains a mixture of experts whose experts are spread over the ranks, and checks each step against one process.

Tokens reach their experts and come back by `all_to_all`, and the gradients return the same way.

python examples/experts.py
torchrun --nproc-per-node 2 examples/experts.py
"""

import copy

import torch
from torch import nn

import compmodel as cm

EXPERTS, WIDTH, TOKENS = 4, 8, 64


def make_expert():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH))


def mix(router, tokens, run_experts):
    """Each token goes to its two best experts. `run_experts` takes and returns a ragged list of rows for each."""
    weights, chosen = router(tokens).softmax(-1).topk(2)
    places = [torch.where(chosen == expert) for expert in range(EXPERTS)]
    outputs = run_experts([tokens[rows] for rows, _ in places])
    mixed = torch.zeros_like(tokens)
    for (rows, choices), output in zip(places, outputs, strict=True):
        mixed = mixed.index_add(0, rows, weights[rows, choices, None] * output)
    return mixed


def run_on_owners(own_experts, inputs):
    """Expert `e` lives on rank `e % size`."""
    size = cm.get_world_size()
    arrived = cm.all_to_all([{e: inputs[e] for e in range(rank, EXPERTS, size)} for rank in range(size)])
    returned = cm.all_to_all([{e: own_experts[e](rows) for e, rows in theirs.items()} for theirs in arrived])
    return [returned[expert % size][expert] for expert in range(EXPERTS)]


def main():
    torch.manual_seed(0)
    device, rank, size = cm.device(), cm.get_rank(), cm.get_world_size()
    tokens = torch.randn(TOKENS, WIDTH, dtype=torch.float64).to(device)
    targets = tokens.roll(1, 1).sin()
    whole = nn.ModuleDict({"embed": nn.Linear(WIDTH, WIDTH), "router": nn.Linear(WIDTH, EXPERTS)}).double().to(device)
    all_experts = nn.ModuleList(make_expert() for _ in range(EXPERTS)).double().to(device)
    reference = torch.optim.SGD([*whole.parameters(), *all_experts.parameters()], lr=0.1)

    shared = copy.deepcopy(whole)
    own_experts = {e: copy.deepcopy(all_experts[e]) for e in range(rank, EXPERTS, size)}
    optimizer = torch.optim.SGD(nn.ModuleList([shared, *own_experts.values()]).parameters(), lr=0.1)

    for step in range(1, 31):
        optimizer.zero_grad()
        # The tape keeps a rank that has no expert in the backward pass of the tokens' way out.
        with cm.Tape() as tape:
            mixed = mix(shared.router, shared.embed(cm.shard(tokens)), lambda rows: run_on_owners(own_experts, rows))
        # Gradients are those of the sum of the ranks' losses, so each takes its share of the mean.
        loss = (mixed - cm.shard(targets)).square().sum() / TOKENS
        tape.attach(loss).backward()
        # An expert has all of its gradient now. The layers that every rank holds have only their rank's part.
        cm.all_reduce([parameter.grad for parameter in shared.parameters()], inplace=True)
        optimizer.step()

        reference.zero_grad()
        mixed = mix(whole.router, whole.embed(tokens), lambda rows: [all_experts[e](rows[e]) for e in range(EXPERTS)])
        ((mixed - targets).square().sum() / TOKENS).backward()
        reference.step()
        for ours, alone in [(shared, whole), *((own_experts[e], all_experts[e]) for e in own_experts)]:
            torch.testing.assert_close(ours.state_dict(), alone.state_dict())

        if step % 10 == 0:
            total = cm.all_reduce(loss.item())
            if rank == 0:
                print(f"step {step}: loss {total:.4f}, with the weights of one process")


if __name__ == "__main__":
    main()
