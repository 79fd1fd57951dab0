"""A training step against plain DDP's, the host's work for each parameter, and Ignite's metrics with the plugin.

torchrun --nproc-per-node 2 benchmarks/training.py
COMPMODEL_SHM=0 torchrun --nproc-per-node 2 benchmarks/training.py
"""

import copy
import importlib.util
import statistics

import torch
from timing import compare, show
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compmodel as cm

CLASSES = 10
FEW, MANY = 100, 1100


def mlp(width, depth, between=lambda width: nn.ReLU()):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), between(width))]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


MODELS = {
    "3 layers of 64": lambda: mlp(64, 2),
    "150 layers of 16": lambda: mlp(16, 149, lambda width: nn.Tanh()),
    "50 layers of 64, with batch norm": lambda: mlp(64, 50, nn.BatchNorm1d),
    "12 layers of 256": lambda: mlp(256, 12),
    "8 layers of 512": lambda: mlp(512, 8),
    "3 layers of 1,536": lambda: mlp(1536, 3),
}


class Scalars(nn.Module):
    """Parameters and next to no arithmetic, so that a step is all bookkeeping."""

    def __init__(self, count):
        super().__init__()
        self.listed = nn.ParameterList(torch.ones(1) for _ in range(count))
        self.all = tuple(self.listed)

    def forward(self, inputs):
        return inputs[:, :CLASSES] * torch.cat(self.all).mean()


def stepper(model, width, clips=False, adapt=lambda optimizer: optimizer):
    generator = torch.Generator().manual_seed(cm.get_rank())
    inputs, labels = torch.randn(32, width, generator=generator), torch.arange(32) % CLASSES
    inputs, labels, parameters = inputs.to(cm.device()), labels.to(cm.device()), list(model.parameters())
    optimizer = adapt(torch.optim.SGD(parameters, lr=1e-3))

    def step(call):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if clips:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if cm.device().type == "cuda":
            torch.cuda.synchronize()

    return step


def contenders(model, width, clips=False):
    """Steps of DDP and of `auto_model`, which have been seen to give the same weights."""
    plain, ours = DistributedDataParallel(copy.deepcopy(model).to(cm.device())), cm.auto_model(model)
    steps = {"DDP": stepper(plain, width, clips), "compmodel": stepper(ours, width, clips, cm.auto_optim)}
    for step in steps.values():
        step(0)
    torch.testing.assert_close(list(ours.parameters()), list(plain.parameters()))
    for step in 2 * [*steps.values()]:  # Both lay out their buckets in the first steps.
        step(0)
    return steps


def report(name, theirs, ours):
    show(name, theirs, ours, f"{theirs / ours:.2f}x")
    return theirs / ours


def time_steps():
    show("a training step, microseconds", "DDP", "compmodel", "speed-up")
    ratios = []
    for name, build in MODELS.items():
        for clips in (False, True):
            model = build()
            seconds = compare(contenders(model, model[0].in_features, clips), samples=11)
            ratios.append(report(name + ", clipped" * clips, *seconds.values()))
    show("geometric mean, and the least", "", f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x")


def time_parameters():
    """What one more parameter adds to a step, beyond what it adds with no wrapper. A GPU waits for this."""
    added = {}
    for count in (FEW, MANY):
        steps = {"alone": stepper(Scalars(count).to(cm.device()), CLASSES), **contenders(Scalars(count), CLASSES)}
        seconds = compare(steps, samples=15)
        added[count] = [seconds[name] - seconds["alone"] for name in ("DDP", "compmodel")]
    show("the host's work, microseconds", "DDP", "compmodel", "speed-up")
    report("for each parameter", *((many - few) / (MANY - FEW) for few, many in zip(*added.values(), strict=True)))


def time_metrics():
    import ignite.distributed as idist
    from ignite import metrics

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
    report(f"{len(chosen)} metrics", *seconds.values())


def main():
    cm.initialize()
    cm.seed(0)
    show(f"transport: {cm.runtime.session.joined().world.transport}")
    time_steps()
    time_parameters()
    if importlib.util.find_spec("ignite"):
        time_metrics()
    else:
        show("Ignite is not installed, so its metrics are not timed.")


if __name__ == "__main__":
    main()
