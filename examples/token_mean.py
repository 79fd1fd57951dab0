"""Trains a tiny language model on sentences of unequal length, with gradient accumulation.

Every token counts the same, so any number of ranks gives the losses of one process.

python examples/token_mean.py
torchrun --nproc-per-node 2 examples/token_mean.py
"""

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


def pad(sentences):
    rows = [torch.tensor(list(sentence.encode())) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def tokens_in(batch):
    return (batch[:, 1:] != PADDING).sum()


def main():
    torch.manual_seed(0)
    model = cm.auto_model(nn.Sequential(nn.Embedding(128, 16), nn.Linear(16, 128)))
    optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=1.0))
    loader = cm.auto_dataloader(SENTENCES, batch_size=len(SENTENCES) // PARTS, collate_fn=pad)

    for step in range(1, 31):
        for window in cm.accumulate(loader, model, PARTS, count=tokens_in):
            total = 0.0
            for batch, weight in window:
                inputs, targets = batch[:, :-1].to(cm.device()), batch[:, 1:].to(cm.device())
                scores = model(inputs).transpose(1, 2)
                loss = weight * nn.functional.cross_entropy(scores, targets, ignore_index=PADDING)
                loss.backward()
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()

        if step % 10 == 0:
            mean = cm.all_reduce(total, "mean")
            if cm.get_rank() == 0:
                print(f"step {step}: {mean:.4f} per token")


if __name__ == "__main__":
    main()
