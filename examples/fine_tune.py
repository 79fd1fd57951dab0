"""Fine-tunes a pretrained language model on a text. Stop it at any time, and it goes on when you run it again.

torchrun --nproc-per-node 2 examples/fine_tune.py --output checkpoints

The default text is the Python language reference, which comes with Python.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import compmodel as cm

BATCHES_IN_A_STEP = 2


def load(name, text, length):
    """The model, and the text as rows of tokens: nine in ten to train on, and the rest held out."""
    with cm.one_rank_first(local=True):  # One download for each host.
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and two rows take {2 * length}")
    rows = tokens.unfold(0, length, length)
    return model, *rows.tensor_split([len(rows) * 9 // 10])


@torch.no_grad()
def held_out_loss(model, rows):
    model.eval()
    losses = [model(row[None], labels=row[None]).loss.item() for row in cm.shard(rows).to(cm.device())]
    return cm.all_reduce(sum(losses, 0.0)) / len(rows)


def main(name, text, output, epochs, length, batch_size):
    cm.seed(0)
    model, rows, held_out = load(name, text.read_text("utf-8") if text else "\n".join(topics.values()), length)
    loader = cm.auto_dataloader(rows, batch_size=batch_size, shuffle=True)
    model = cm.auto_model(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    steps = epochs * math.ceil(len(loader) / BATCHES_IN_A_STEP)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    is_first = cm.get_rank() == 0

    members = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "step": 0}
    with cm.State(members, output, save_every=120) as state:
        if state.resumed and is_first:
            print(f"resuming after step {state['step']}, from {state.resumed}")
        with tqdm(total=steps, initial=state["step"], unit="step", disable=not is_first) as bar:
            while loader.epoch < epochs:
                for window in cm.accumulate(loader, model, BATCHES_IN_A_STEP):
                    for batch, weight in window:
                        tokens = batch.to(cm.device())
                        (model(tokens, labels=tokens).loss * weight).backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                    state["step"] += 1
                    state.commit()
                    bar.update()

    loss = held_out_loss(cm.unwrap(model), held_out)
    if is_first:
        print(f"held-out loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", dest="name", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=8, help="rows in a batch, over all ranks")
    main(**vars(parser.parse_args()))
