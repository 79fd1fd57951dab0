"""Trains a digit classifier. Every launcher gives the numbers of one process.

python examples/any_backend.py
torchrun --nproc-per-node 2 examples/any_backend.py gloo
mpiexec -n 2 python examples/any_backend.py mpi
horovodrun --gloo -np 2 python examples/any_backend.py horovod
PJRT_DEVICE=CPU python examples/any_backend.py xla --spawn 2
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

import compmodel as cm


def load_data():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    return TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])


def build_model():
    """Only rank 0 needs weights: `auto_model` gives them to the others."""
    if cm.get_rank() == 0:
        torch.manual_seed(0)
    with torch.device("cpu" if cm.get_rank() == 0 else "meta"):
        return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    totals = {"loss": 0.0, "correct": 0, "seen": 0}
    for images, labels in loader:
        scores = model(images.to(cm.device())).cpu()
        totals["loss"] += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        totals["correct"] += (scores.argmax(1) == labels).sum().item()
        totals["seen"] += len(labels)
    return cm.all_reduce(totals)


def main(local_rank, epochs):
    train_set, test_set = load_data()
    train_loader = cm.auto_dataloader(train_set, batch_size=125, shuffle=True, seed=0)
    test_loader = cm.auto_dataloader(test_set, batch_size=125)
    model = cm.auto_model(build_model())
    optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))

    for epoch in range(1, epochs + 1):
        model.train()
        for images, labels in tqdm(train_loader, f"epoch {epoch}", disable=cm.get_rank() != 0):
            loss = nn.functional.cross_entropy(model(images.to(cm.device())), labels.to(cm.device()))
            optimizer.zero_grad()
            # 125 samples do not divide evenly, so a rank with more of them counts for more.
            (loss * train_loader.loss_weight).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        totals = evaluate(model, test_loader)
        if cm.get_rank() == 0:
            print(f"test loss {totals['loss'] / totals['seen']:.5f}, {totals['correct']} of {totals['seen']} correct")
    if cm.get_rank() == 0:
        print(f"backend {cm.backend()}, world size {cm.get_world_size()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", nargs="?", default="auto")
    parser.add_argument("--spawn", type=int, help="start this many ranks, in place of a launcher")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with cm.Parallel(arguments.backend, nproc_per_node=arguments.spawn) as parallel:
        parallel.run(main, arguments.epochs)
