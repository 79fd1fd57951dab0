"""Declare the metrics once as formulas, commit every epoch, and roll all ranks back when one sees a non-finite loss.

    torchrun --nproc-per-node 2 examples/workspace.py

The last rank reads one corrupt batch in epoch 2. The run ends with the same weights as one with `--clean`.
"""

import argparse
import math

import torch
from torch.nn import functional

import compmodel as cm
from compmodel.workspace import EagerTensor, Placeholder, all_reduce, create_function, get_workspace

EPOCHS = 4
BATCHES = 10
RETRIES = 3


def declare_metrics():
    """A function from a rank's logits and labels to the whole job's metrics. Its four reductions share one round."""
    logits, labels = Placeholder((None, 4), name="logits"), Placeholder((None,), "int64", name="labels")
    losses = functional.cross_entropy(logits, labels, reduction="none")
    seen = all_reduce(labels.numel())
    metrics = {
        "loss": all_reduce(losses.sum()) / seen,
        "accuracy": all_reduce((logits.argmax(1) == labels).sum()) / seen,
        "diverged": all_reduce(~losses.isfinite().all(), "any"),
    }
    return create_function([logits, labels], metrics)


def read_batches(epoch, is_corrupt):
    """This rank's points for an epoch, each labelled with its quadrant."""
    generator = torch.Generator().manual_seed(epoch * cm.get_world_size() + cm.get_rank())
    for index in range(BATCHES):
        points = torch.randn(32, 2, generator=generator)
        labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
        yield (points * math.nan if is_corrupt and index == BATCHES // 2 else points), labels


def train_epoch(model, step, batches):
    """Train on the batches, and return their logits and labels."""
    seen_logits, seen_labels = [], []
    for points, labels in batches:
        model.zero_grad()
        logits = model(points)
        functional.cross_entropy(logits, labels).backward()
        step()
        seen_logits.append(logits.detach())
        seen_labels.append(labels)
    return torch.cat(seen_logits), torch.cat(seen_labels)


def report(text):
    if cm.get_rank() == 0:
        print(text, flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clean", action="store_true", help="read no corrupt batch")
    has_fault = not parser.parse_args(arguments).clean and cm.get_rank() == cm.get_world_size() - 1

    cm.seed(0)  # The ranks start with different weights, until the sync.
    model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    step, measure = create_function(optimizer=optimizer), declare_metrics()

    state = get_workspace()
    state.track("model", model)
    state.track("optimizer", optimizer)
    epoch = EagerTensor(0, name="epoch")
    state.sync()
    state.commit()

    failures = 0
    while int(epoch) < EPOCHS:
        epoch.set_value(int(epoch) + 1)
        batches = read_batches(int(epoch), is_corrupt=has_fault and int(epoch) == 2 and not failures)
        metrics = measure(*train_epoch(model, step, batches))
        # `diverged` is a reduction, so every rank takes the same branch.
        if not metrics["diverged"]:
            report(f"epoch {int(epoch)}: loss {metrics['loss']:.3f}, accuracy {metrics['accuracy']:.1%}")
            state.commit()
            continue
        if (failures := failures + 1) > RETRIES:
            raise SystemExit(f"epoch {int(epoch)}: the loss is still not finite after {RETRIES} retries")
        report(f"epoch {int(epoch)}: a rank saw a non-finite loss, so all roll back")
        state.restore()

    cm.assert_same(model.state_dict())
    report(f"all ranks hold the same weights, which sum to {sum(p.sum().item() for p in model.parameters())!r}")


if __name__ == "__main__":
    main()
