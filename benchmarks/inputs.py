"""The values that the benchmarks move. Each is built from a seed, so any rank can build another's to check a result."""

import dataclasses
import random
import string

import numpy as np
import torch
from torch import nn


@dataclasses.dataclass
class Config:
    name: str = "resnet50"
    learning_rate: float = 3e-4
    batch_size: int = 256
    betas: tuple = (0.9, 0.999)
    milestones: list = dataclasses.field(default_factory=lambda: [30, 60, 90])
    output: str = "runs/2024-05-01"
    amp: bool = True
    seed: int = 0


def status(seed):
    return {"rank": seed, "step": 1200, "loss": 0.25 + seed, "phase": "train", "done": False}


def metrics(seed):
    names = "loss", "top1", "top5", "norm", "lr", "seen"
    return {name: torch.tensor(float(seed + index)) for index, name in enumerate(names)}


def text(seed, length=2_000_000, alphabet=string.ascii_lowercase + "    "):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def non_ascii_text(seed):
    return text(seed, 500_000, "模型训练数据 naïveéü ж")


def records(seed, count=8000):
    rng = random.Random(seed)
    return [
        {"id": i, "label": f"class {i % 97}", "score": rng.random(), "box": [i, i + 1, 40, 60]} for i in range(count)
    ]


def noise(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(0, 8, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def image_batch(seed):
    return {"image": noise(seed, 32, 3, 64, 64), "label": noise(seed, 32, dtype=torch.int64)}


def token_batch(seed):
    return {name: noise(seed, 16, 128, dtype=torch.int64) for name in ("input_ids", "attention_mask", "labels")}


def ragged(seed, count=600):
    rng = random.Random(seed)
    return [noise(index, rng.randint(1, 60), 4) for index in range(count)]


def detections(seed):
    counts = random.Random(seed).choices(range(100), k=64)
    return [{"boxes": noise(n, n, 4), "scores": noise(n, n), "labels": noise(n, n, dtype=torch.int64)} for n in counts]


def small_arrays(seed):
    return [np.full(index % 50 + 1, seed, np.float32) for index in range(2000)]


def transformer(seed, width=512, layers=6):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(layers)))


def state_dict(seed):
    return transformer(seed).state_dict()


def optimizer_state(seed):
    model = transformer(seed, 256, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer.state_dict()


def gradients(seed):
    return [noise(seed, *parameter.shape) for parameter in transformer(0, 256, 4).parameters()]


def data_frame(seed):
    import pandas as pd

    rng = np.random.default_rng(seed)
    columns = {
        "id": np.arange(50_000),
        "score": rng.random(50_000),
        "class": pd.Categorical(rng.choice(list("abc"), 50_000)),
    }
    return pd.DataFrame(columns)
