"""Programs that know nothing of compmodel. Rank 0 prints what one of them has computed, and its group's class."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

PROGRAM, FOLDER = sys.argv[1:]
RANK = int(os.environ["RANK"])
torch.manual_seed(0)
INPUTS, LABELS = torch.randn(64, 8), torch.randint(4, (64,))
DATA = torch.utils.data.TensorDataset(INPUTS, LABELS)


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def numbers(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([parameter.flatten() for parameter in whole]).tolist()


def trained(model, rows=slice(RANK, None, 2)):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model


def with_torch():
    import torch.distributed.checkpoint as checkpoint
    import torchmetrics
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    assert dist.get_backend() == "gloo" and type(dist.get_backend_impl(dist.new_group())) is type(
        dist.get_backend_impl()
    )
    dist.monitored_barrier()
    mesh, results = init_device_mesh("cpu", (2,)), {}
    results["ddp"] = numbers(trained(nn.parallel.DistributedDataParallel(network())))
    compressed = nn.parallel.DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    compressed.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    results["powersgd"] = numbers(trained(compressed)) if not torch.cuda.is_available() else []
    results["fsdp"] = numbers(sharded := trained(fully_shard(network(), mesh=mesh)))
    split = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    results["tensor parallel"] = numbers(trained(split, slice(None)))
    checkpoint.async_save(sharded.state_dict(), checkpoint_id=FOLDER).result()
    checkpoint.load(split.state_dict(), checkpoint_id=FOLDER)
    results["checkpoint"] = numbers(split)
    assert results["checkpoint"] == results["fsdp"]
    metric = torchmetrics.AUROC("multiclass", num_classes=4)
    rows = slice(20) if RANK else slice(20, None)
    metric.update(network()(INPUTS[rows]), LABELS[rows])
    return {**results, "torchmetrics": [metric.compute().item()]}


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(DATA, 12)
    )
    seen = []
    for inputs, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        seen += accelerator.gather_for_metrics(labels).tolist()
    return {"weights": numbers(model), "labels": seen}


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=FOLDER, **quiet
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(DATA, 8))
    return {"weights": numbers(module), "loss": [trainer.callback_metrics["loss"].item()]}


def with_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": row, "labels": row} for row in LABELS.view(16, 4)]
    arguments = TrainingArguments(
        FOLDER, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, report_to=[], disable_tqdm=True
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return {"weights": numbers(model), "loss": [trainer.evaluate()["eval_loss"]]}


if __name__ == "__main__":
    computed = globals()[f"with_{PROGRAM}"]()
    dist.barrier()
    kind = type(dist.get_backend_impl()).__name__
    if RANK == 0:
        print("\nresult", json.dumps([kind, computed]), flush=True)
    dist.destroy_process_group()
    if kind == "ProcessGroup":  # One of gloo's threads may abort the process if Python ends while it frees a tensor.
        os._exit(0)
