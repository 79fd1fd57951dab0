"""Train a small classifier on scikit-learn's digits, on any number of ranks.

torchrun --nproc-per-node 2 examples/digits.py

With `--checkpoints FOLDER`, a run that was stopped goes on from its last epoch, also on another number of ranks.
"""

import argparse
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn

import compmodel as cm


@dataclass
class Config:
    hidden: int = 64
    epochs: int = 8
    batch_size: int = 96
    learning_rate: float = 0.01
    held_out: int = 357


def make_config_and_model():
    config = Config()
    cm.seed(0)
    model = nn.Sequential(nn.Linear(64, config.hidden), nn.Tanh(), nn.Linear(config.hidden, 10))
    return config, model.double()


def train_epoch(model, optimizer, images, labels, batches):
    metrics = {"loss": 0.0, "seen": 0}
    for batch in batches:
        mine = batch.tensor_split(cm.get_world_size())[cm.get_rank()]
        loss = nn.functional.cross_entropy(model(images[mine]), labels[mine], reduction="sum")
        optimizer.zero_grad()
        (loss / len(batch)).backward()
        cm.all_reduce([parameter.grad for parameter in model.parameters()], inplace=True)
        optimizer.step()
        metrics = {"loss": metrics["loss"] + loss.item(), "seen": metrics["seen"] + len(mine)}
    return cm.all_reduce(metrics)


def main(checkpoints):
    is_first = cm.get_rank() == 0
    # Only rank 0 builds these. The others receive a dataclass and a whole nn.Module.
    config, model = cm.broadcast(make_config_and_model() if is_first else None)
    if is_first:
        print(f"ranks: {cm.get_world_size()}, backend: {cm.backend()}, transport: {cm.get_transport()}")

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels / 16
    shuffler = torch.Generator().manual_seed(0)
    order = torch.randperm(len(images), generator=shuffler)
    test, train = order[: config.held_out], order[config.held_out :]

    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate)
    with cm.State({"model": model, "optimizer": optimizer, "shuffler": shuffler, "epoch": 0}, checkpoints) as state:
        while state["epoch"] < config.epochs:
            batches = train[torch.randperm(len(train), generator=shuffler)].split(config.batch_size)
            totals = train_epoch(model, optimizer, images, labels, batches)
            state["epoch"] += 1
            if is_first:
                print(f"epoch {state['epoch']}: loss {totals['loss'] / totals['seen']:.6f}")
            state.commit()

    # The held-out images do not divide evenly among the ranks, and need not.
    mine = test.tensor_split(cm.get_world_size())[cm.get_rank()]
    with torch.no_grad():
        predictions = cm.all_gather_cat(model(images[mine]).argmax(1))
    if is_first:
        print(f"accuracy: {(predictions == labels[test]).double().mean():.4f} on {len(predictions)} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoints", metavar="FOLDER")
    main(**vars(parser.parse_args()))
