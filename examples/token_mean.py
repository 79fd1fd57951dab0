"""Trains a tiny language model on sentences of unequal length, with gradient accumulation.

Every token counts the same, so any number of ranks gives the losses of one process.

python examples/token_mean.py
torchrun --nproc-per-node 2 examples/token_mean.py
"""

from contextlib import nullcontext

import torch
from torch import nn

import compmodel as cm

SENTENCES = [
    "go",
    "a mean of means is not a mean",
    "so",
    "count the tokens of every rank before the first backward pass",
    "and weigh each loss by its share of them",
    "then step",
    "once",
    "for all the parts together",
]
PARTS = 2
PADDING = 0


def main():
    torch.manual_seed(0)
    model = cm.auto_model(nn.Sequential(nn.Embedding(128, 16), nn.Linear(16, 128)))
    optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=1.0))

    # The empty row keeps a rank without a sentence in step with the others.
    rows = [torch.tensor(list(sentence.encode())) for sentence in cm.shard(SENTENCES)] or [torch.tensor([PADDING] * 2)]
    batch = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)
    parts = batch.chunk(PARTS)

    for step in range(1, 31):
        tokens = int((batch[:, 1:] != PADDING).sum())
        scale = cm.loss_weight(tokens) / max(tokens, 1)
        total = 0.0
        optimizer.zero_grad()
        for number, part in enumerate(parts, 1):
            inputs, targets = part[:, :-1].to(cm.device()), part[:, 1:].to(cm.device())
            with nullcontext() if number == len(parts) else cm.no_sync(model):
                scores = model(inputs).transpose(1, 2)
                loss = scale * nn.functional.cross_entropy(scores, targets, ignore_index=PADDING, reduction="sum")
                loss.backward()
            total += loss.detach()
        optimizer.step()

        if step % 10 == 0:
            mean = cm.all_reduce(total, "mean")
            if cm.get_rank() == 0:
                print(f"step {step}: {mean:.4f} per token")


if __name__ == "__main__":
    main()
