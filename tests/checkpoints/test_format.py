"""Stored checkpoints open in every later release, and a stranger's runs no code."""

import collections
import dataclasses
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from support import BACKEND, ROOT
from torch import nn

import compmodel as cm
from compmodel.checkpoints import manifest
from compmodel.checkpoints.parts import Draft, Table
from compmodel.collectives.fingerprint import labels_by_path

SAMPLES = ROOT / "tests" / "samples" / "checkpoints"


def values():
    grid, shared = torch.arange(24.0).view(2, 3, 2, 2), [1]
    return {
        "atoms": [None, True, 3, 2**70, 0.1, float("-inf"), "é\ud800", b"\0\xff"],
        "containers": [(1,), {2}, frozenset("a"), {(1, 2): 3}, shared, shared, collections.deque([1], 5)],
        "objects": [collections.Counter("aab"), collections.defaultdict(list, a=[]), Path("a/b"), torch.float16],
        "tensors": [
            grid,
            grid,
            grid.mT.bfloat16(),
            grid.cdouble(),
            nn.Parameter(torch.ones(1)),
            torch.eye(2).to_sparse(),
        ],
        "arrays": [np.arange(4, dtype="<i2").reshape(2, 2), np.float32(1.5), np.array([None, "a"], object)],
    }


def sample(folder, is_fresh):
    """The State that wrote the sample, on two ranks. Fresh, it has the same members with other contents."""
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    rank, factor = cm.get_rank(), 0 if is_fresh else 1
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) * factor)
        parameter.grad = torch.full_like(parameter, 2.0)
    model[1].running_mean.fill_(rank * factor)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.25, momentum=0.5)
    if not is_fresh:
        optimizer.step()
    mesh = init_device_mesh("cpu", (cm.get_world_size(),))
    table = distribute_tensor(torch.arange(15.0).view(3, 5) * factor, mesh, [Shard(1)])
    random.seed(rank * factor), np.random.seed(rank * factor), torch.manual_seed(rank * factor)
    members = {"model": model, "optimizer": optimizer, "table": table, "values": None if is_fresh else values()}
    return cm.State(members, folder, own={"mine": rank * factor})


@pytest.mark.skipif(BACKEND != "gloo", reason="meshes need torch's process groups")
def test_version_1_resumes(rank_pools, tmp_path):
    def body():
        with sample(tmp_path, is_fresh=True) as state:
            rank, model = cm.get_rank(), state["model"]
            assert random.random() == random.Random(rank).random()
            assert np.random.rand() == np.random.RandomState(rank).rand()
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
            assert state["mine"] == rank and model[1].running_mean.tolist() == [rank, rank]
            assert model[0].weight.tolist() == [[-0.5, 0.5], [1.5, 2.5]]
            assert state["table"].full_tensor().flatten().tolist() == list(range(15))
            assert labels_by_path(state["values"]) == labels_by_path(values())
            return [entry["momentum_buffer"].mean().item() for entry in state["optimizer"].optim.state.values()]

    shutil.copytree(SAMPLES / "v1", tmp_path, dirs_exist_ok=True)
    (ranks := rank_pools(2, BACKEND)).restart(timeout=60)
    assert [momentum for found in ranks.run(body) for momentum in found] == [2] * 4


def test_version_1_loads_in_one_process():
    loaded = cm.load_checkpoint(SAMPLES / "v1")
    assert labels_by_path(loaded["values"]) == labels_by_path(values())
    assert loaded["table"].equal(torch.arange(15.0).view(3, 5)) and list(loaded["optimizer"]["state"]) == [0, 1, 2, 3]
    assert (SAMPLES / f"v{manifest.VERSION}").is_dir()


def test_the_safetensors_library_reads_every_file():
    library = pytest.importorskip("safetensors.torch")
    tensors = {name: t for file in SAMPLES.glob("v1/*/*.safetensors") for name, t in library.load_file(file).items()}
    assert tensors["model.0.weight"].tolist() == [[-0.5, 0.5], [1.5, 2.5]]


def rewrite(folder, node=None, **fields):
    """A checkpoint with right checksums, whose member "value" is `node`, and whose manifest has these `fields`."""
    cm.State({"value": 0}, folder).close()
    (path,) = folder.glob("checkpoint-*")
    tensors = {"bytes": torch.ones(8, dtype=torch.uint8)}
    image = Draft({"members": {"value": node}}, tensors, Table(tensors, {})).image("values")
    (path / manifest.REPLICATED).write_bytes(image)
    stored = json.loads((path / manifest.MANIFEST).read_text())
    stored["files"][manifest.REPLICATED] = {"bytes": len(image), "xxh3_128": xxhash.xxh3_128_hexdigest(image)}
    stored = {key: value for key, value in stored.items() if key != "checksum"} | fields
    (path / manifest.MANIFEST).write_text(json.dumps(stored | {"checksum": manifest._checksum(stored)}))
    return path


@dataclasses.dataclass
class Touch:
    path: str

    def __post_init__(self):
        Path(self.path).touch()


@pytest.mark.parametrize(
    "node",
    [
        lambda path: {"object": "os:system", "call": [f"touch {path}"]},
        lambda path: {"object": "builtins:open", "call": [path, "w"]},
        lambda path: {"object": "pathlib:Path.touch", "call": [{"object": "pathlib:Path", "call": [path]}]},
        lambda path: {"object": "torch:save", "call": [0, path]},
        lambda path: {"object": "logging:FileHandler", "call": [path]},
        lambda path: {"object": f"{__name__}:Touch", "call": [path]},
        lambda path: {"object": "collections:defaultdict", "call": [{"name": "builtins:exit"}]},
        lambda path: {"name": "this:s"},
        lambda path: {"array": "bytes", "of": "|O", "shape": [1]},
        lambda path: {"sparse": [{"tensor": "bytes"}, {"tensor": "bytes"}], "shape": [1], "coalesced": True},
        lambda path: {"tensor": "missing"},
        lambda path: {"unknown": 1},
    ],
)
def test_a_checkpoint_that_names_code_or_is_malformed_is_refused(tmp_path, node, capsys):
    rewrite(tmp_path, node(str(tmp_path / "ran")))
    cm.allow_pickle()
    try:
        for load in (lambda: cm.State({"value": 0}, tmp_path), lambda: cm.load_checkpoint(tmp_path)):
            with pytest.raises(cm.CheckpointError, match=r"first call cm\.allow|value cannot be rebuilt"):
                load()
    finally:
        cm.allow_pickle(False)
    assert not (tmp_path / "ran").exists() and not capsys.readouterr().out


class Tally:
    count = 0


def test_a_class_passes_once_the_members_use_it_or_it_is_allowed(tmp_path, monkeypatch):
    (tally := Tally()).count = 3
    cm.State({"value": tally}, tmp_path).close()
    with cm.State({"value": Tally()}, tmp_path) as state:
        assert state["value"].count == 3
    with pytest.raises(cm.CheckpointError, match=r"cm\.allow\(Tally\)"):
        cm.State({"value": None}, tmp_path)
    for table in ("allowed", "known"):
        monkeypatch.setattr(f"compmodel.wire.guard.policy.{table}", {})
    cm.allow(Tally)
    assert cm.load_checkpoint(tmp_path)["value"].count == 3


def test_a_later_version_is_an_error_and_no_reason_to_go_back(tmp_path):
    shutil.copytree(rewrite(tmp_path / "later", version=2), tmp_path / "checkpoint-000002")
    cm.State({"value": 0}, tmp_path / "earlier").close()
    (tmp_path / "earlier/checkpoint-000001").rename(tmp_path / "checkpoint-000001")
    with pytest.raises(cm.CheckpointError, match="has version 2, and needs a later compmodel"):
        cm.State({"value": 0}, tmp_path)


def test_a_manifest_cannot_name_a_file_outside_its_checkpoint(tmp_path):
    entry = {"bytes": 0, "xxh3_128": ""}
    rewrite(tmp_path, files=dict.fromkeys([manifest.REPLICATED, manifest.own_part(0), "../notes.txt"], entry))
    with pytest.raises(cm.CheckpointError, match="does not list the files of a checkpoint"):
        cm.load_checkpoint(tmp_path)


def test_a_manifest_that_an_editor_has_saved_again_is_still_whole(tmp_path):
    file = rewrite(tmp_path, 5) / manifest.MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert cm.load_checkpoint(tmp_path) == {"value": 5}
