"""Loaders with Hugging Face's datasets, Accelerate and Lightning, which each have their own way to split data."""

import json
import os

import pytest
import torch
from loader_kinds import epoch, flat, make, steps

import compmodel as cm

pytestmark = pytest.mark.slow


def ids(samples):
    return torch.tensor([int(sample["id"]) for sample in samples])


def test_hugging_face_datasets(rank_pools):
    datasets = pytest.importorskip("datasets")

    def check():
        from datasets.distributed import split_dataset_by_node

        table, everything = datasets.Dataset.from_dict({"id": list(range(62))}), list(range(62))
        for whole, options in ((table, {"shuffle": True}), (table.to_iterable_dataset(4), {})):
            own = split_dataset_by_node(whole, cm.get_rank(), 2)
            with pytest.raises(cm.MismatchError, match="split='none'"):
                epoch(cm.auto_dataloader(own, 4, collate_fn=ids, **options))
            assert (
                sorted(flat(steps(cm.auto_dataloader(own, 4, collate_fn=ids, split="none", **options)))) == everything
            )
            assert sorted(flat(steps(cm.auto_dataloader(whole, 4, collate_fn=ids, **options)))) == everything

        reads = []
        streams = {
            "counted": lambda stream: stream.map(lambda row: reads.append(row) or row),
            "batched": lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=7).with_format("torch"),
            "filtered": lambda stream: stream.filter(lambda row: True),
            "shuffled": lambda stream: stream.shuffle(seed=0, buffer_size=16),
            "workers": lambda stream: stream,
        }
        for name, build in streams.items():
            options = {"collate_fn": ids, "num_workers": 2 * (name == "workers")}
            loader, resumed = (cm.auto_dataloader(build(table.to_iterable_dataset(4)), n, **options) for n in (5, 4))
            loader.set_epoch(1)
            head = steps(loader, 9)
            resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            next(iter(resumed))
            reads.clear()
            assert sorted(flat(head + steps(resumed))) == everything and len(reads) < 30, name
            resumed.set_epoch(1)
            assert sorted(flat(steps(resumed))) == everything, name

    (pair := rank_pools(2, "gloo")).restart(timeout=60)
    pair.run(check)


def with_accelerate():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    for kind in ("sequential", "shuffled", "token budget", "stream", "own stream"):
        assert sorted(flat(steps(accelerator.prepare(make(kind, 23, 4))))) == list(range(23)), kind
    with pytest.raises(ValueError, match="BatchSamplerShard would divide"):
        epoch(prepare_data_loader(make("sequential", 23, 4)))


def with_lightning(folder):
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self, kind, stop_after=None):
            super().__init__()
            self.layer, self.kind, self.stop_after, self.seen = torch.nn.Linear(1, 1), kind, stop_after, []

        def train_dataloader(self):
            return make(self.kind, 23, 4)

        def training_step(self, batch, number):
            self.seen += batch.tolist()
            return self.layer(batch.float().unsqueeze(1)).mean()

        def on_train_batch_end(self, *_):
            if self.global_step == self.stop_after:
                self.trainer.save_checkpoint(folder / "last.ckpt")

        def predict_step(self, batch):
            return batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def trainer(**options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet, **options)

    twice = sorted(2 * list(range(23)))
    for kind in ("shuffled", "token budget", "stream", "own data", "own stream"):
        trainer().fit(model := Recorder(kind))
        assert sorted(cm.all_gather_cat(model.seen)) == twice, kind
    for kind in ("shuffled", "stream of whole batches"):
        trainer(max_steps=8).fit(first := Recorder(kind, stop_after=8))
        trainer().fit(second := Recorder(kind), ckpt_path=folder / "last.ckpt")
        assert sorted(cm.all_gather_cat(first.seen + second.seen)) == twice, kind
    for kind in ("sequential", "stream"):
        predictions = trainer().predict(Recorder(kind), make(kind, 23, 4))
        assert sorted(cm.all_gather_cat(flat(predictions))) == list(range(23)), kind

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    (loader := make("shuffled", 23, 4)).set_epoch(3)
    head = steps(loader, 2)
    (resumed := make("shuffled", 23, 4)).load_state_dict(loader.state_dict())
    assert sorted(flat(head + steps(fabric.setup_dataloaders(resumed)))) == list(range(23))


def test_accelerate_and_lightning_do_not_split_the_data_again(tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")

    def check(local_rank):
        # As torchrun would. Both libraries then use the process group that is there.
        place = {"RANK": local_rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
        os.environ |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        os.environ |= {name: str(value) for name, value in place.items()}
        with_lightning(tmp_path)
        with_accelerate()

    cm.spawn("gloo", check, nproc_per_node=2)  # Its own ranks, since both libraries keep global state.
