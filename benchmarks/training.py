"""Ignite's metrics with and without the plugin, and a training step against plain DDP's.

torchrun --nproc-per-node 2 benchmarks/training.py
"""

import copy

import ignite.distributed as idist
import torch
from ignite import metrics
from timing import compare, show
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compmodel as cm

CLASSES = 10


def mlp(width, depth, between=lambda width: nn.ReLU()):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), between(width))]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


MODELS = {
    "1 layer of 64": lambda: mlp(64, 1),
    "50 layers of 64, with batch norm": lambda: mlp(64, 50, nn.BatchNorm1d),
    "12 layers of 256": lambda: mlp(256, 12),
    "8 layers of 512": lambda: mlp(512, 8),
    "8 layers of 1,024": lambda: mlp(1024, 8),
}


def report(name, seconds):
    theirs, ours = seconds.values()
    show(name, theirs, ours, f"{theirs / ours:.2f}x")


def time_metrics():
    scores, labels = torch.randn(256, CLASSES), torch.randint(CLASSES, (256,))
    chosen = [
        metrics.Accuracy(),
        metrics.TopKCategoricalAccuracy(3),
        metrics.Loss(nn.functional.cross_entropy),
        metrics.Precision(average=True),
        metrics.Recall(average=True),
        metrics.ConfusionMatrix(CLASSES),
    ]
    for metric in chosen:
        metric.update((scores, labels))

    def compute(call):
        return [metric.compute() for metric in chosen]

    # The plugin is for the whole process, so these two cannot take turns.
    idist.sync()
    expected, seconds = compute(0), compare({"ignite": compute})
    cm.ignite.install()
    torch.testing.assert_close(compute(0), expected)
    seconds |= compare({"compmodel": compute})
    cm.ignite.uninstall()
    show("compute(), microseconds", "ignite", "plugin", "speed-up")
    report(f"{len(chosen)} metrics", seconds)


def time_step(name, model, clips):
    inputs, labels = torch.randn(32, model[0].in_features), torch.randint(CLASSES, (32,))

    def stepper(wrapped, adapt):
        optimizer = adapt(torch.optim.SGD(wrapped.parameters(), lr=1e-3))

        def step(call):
            optimizer.zero_grad()
            nn.functional.cross_entropy(wrapped(inputs.to(cm.device())), labels.to(cm.device())).backward()
            if clips:
                nn.utils.clip_grad_norm_(wrapped.parameters(), 1.0)
            optimizer.step()
            if cm.device().type == "cuda":
                torch.cuda.synchronize()

        return step

    plain, ours = DistributedDataParallel(copy.deepcopy(model).to(cm.device())), cm.auto_model(model)
    steps = {"DDP": stepper(plain, lambda optimizer: optimizer), "compmodel": stepper(ours, cm.auto_optim)}
    for call in range(3):
        for step in steps.values():
            step(call)
    torch.testing.assert_close(list(ours.parameters()), list(plain.parameters()))
    report(name + ", clipped" * clips, compare(steps, samples=15))


def time_steps():
    torch.manual_seed(cm.get_rank())
    show("a training step, microseconds", "DDP", "compmodel", "speed-up")
    for name, build in MODELS.items():
        for clips in (False, True):
            time_step(name, build(), clips)


def main():
    cm.initialize()
    time_metrics()
    time_steps()


if __name__ == "__main__":
    main()
