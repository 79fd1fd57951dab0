"""A backend that passes tensors through files in a folder, such as one on a shared disk.

It gives only a topology and `all_reduce`. compmodel builds every collective on those.

    python examples/custom_backend.py
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch

import compmodel as cm
from compmodel.testing import check_backend


class FolderModel(cm.ComputationModel):
    starts = 0  # Keeps the files of one `cm.initialize` apart from those of the next.

    def __init__(self, launch, timeout, folder):
        # The launcher has said which rank this is. A backend that knows better builds its own cm.Topology.
        self.topology = launch.topology
        FolderModel.starts += 1
        self.prefix = Path(folder, str(FolderModel.starts))
        self.steps = itertools.count()

    def path(self, step, rank):
        return Path(f"{self.prefix}-{step}-{rank}")

    def all_reduce(self, tensor, op):
        step, rank = next(self.steps), self.topology.rank
        draft = self.path("draft", rank)
        tensor.numpy().tofile(draft)
        draft.rename(self.path(step, rank))  # A reader sees all of the file or none of it.

        paths = [self.path(step, other) for other in range(self.topology.world_size)]
        # Waiting this way is what gives the backend timeouts, and errors when a rank dies.
        self.wait_until(lambda: all(path.exists() for path in paths))
        parts = torch.stack([torch.from_numpy(np.fromfile(path, tensor.numpy().dtype)) for path in paths])
        tensor.copy_(parts.amax(0) if op == "max" else parts.sum(0))

        # Every rank has written this step, so all have read the last.
        self.path(step - 1, rank).unlink(missing_ok=True)


if __name__ == "__main__":
    cm.register_backend("folder", FolderModel)
    with tempfile.TemporaryDirectory() as folder:
        check_backend("folder", folder=folder)
    print("the folder backend conforms")
