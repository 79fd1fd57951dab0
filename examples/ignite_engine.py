"""An Ignite trainer with metrics and checkpoints. Run it again, and it goes on from the batch where it stopped.

torchrun --nproc-per-node 2 examples/ignite_engine.py --output checkpoints --epochs 5

SIGTERM, as a scheduler sends before it takes the node away, makes every rank save after the same step and end.
"""

import argparse
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import ProgressBar
from ignite.metrics import ROC_AUC, Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import compmodel as cm


def load_data():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    return TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])


def eights_against_the_rest(output):
    scores, labels = output
    return scores.softmax(1)[:, 8], (labels == 8).long()


def main(output, epochs):
    cm.ignite.install()
    cm.seed(0)
    train_set, test_set = load_data()
    # compmodel's loader, unlike Ignite's, can be part of a checkpoint.
    train_loader = cm.auto_dataloader(train_set, batch_size=64, shuffle=True, seed=0)
    test_loader = cm.auto_dataloader(test_set, batch_size=64)
    model = idist.auto_model(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    criterion = nn.CrossEntropyLoss()

    def train_step(engine, batch):
        images, labels = (tensor.to(idist.device()) for tensor in batch)
        model.train()
        optimizer.zero_grad()
        loss = criterion(model(images), labels)
        (loss * train_loader.loss_weight).backward()
        optimizer.step()
        return {"loss": loss.item()}

    trainer = Engine(train_step)
    metrics = {"loss": Loss(criterion), "accuracy": Accuracy(), "auc": ROC_AUC(eights_against_the_rest)}
    evaluator = create_supervised_evaluator(model, metrics, device=idist.device())
    if idist.get_rank() == 0:
        ProgressBar().attach(trainer, output_transform=lambda output: output)

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        results = evaluator.run(test_loader).metrics
        if idist.get_rank() == 0:
            print(f"epoch {trainer.state.epoch}:", ", ".join(f"{name} {value:.5f}" for name, value in results.items()))

    with cm.State(
        {"trainer": trainer, "model": model, "optimizer": optimizer, "loader": train_loader}, output
    ) as state:
        if state.resumed and idist.get_rank() == 0:
            print(f"resuming after iteration {trainer.state.iteration}")
        # By then every handler of the last iteration, and of the last epoch, has run.
        trainer.add_event_handler(Events.GET_BATCH_STARTED, state.commit, force=False)
        if trainer.state.epoch < epochs:  # Ignite would start a finished run over.
            trainer.run(train_loader, max_epochs=epochs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--epochs", type=int, default=5)
    main(**vars(parser.parse_args()))
