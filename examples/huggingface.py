"""Generates text on every rank, from a model that rank 0 alone loads.

torchrun --nproc-per-node 2 examples/huggingface.py "Once upon a time" "The sea" "My favourite number is"
"""

import argparse

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import compmodel as cm

PROMPTS = ["Once upon a time", "The sea", "A café in Paris is", "My favourite number is", "To be, or not to be,"]


def load(name):
    """The tokenizer and the model, on every rank. The others touch neither the network nor the disk."""
    tokenizer = config = generation_config = None
    if cm.get_rank() == 0:
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
        config, generation_config = model.config, model.generation_config
    tokenizer, config, generation_config = cm.broadcast((tokenizer, config, generation_config))
    if cm.get_rank() != 0:
        with torch.device("meta"):  # No memory and no time go to weights that are about to be replaced.
            model = AutoModelForCausalLM.from_config(config)
        model.generation_config = generation_config
    cm.broadcast_parameters(model)
    return tokenizer, model.to(cm.device()).eval()


def main(name, prompts, new_tokens):
    tokenizer, model = load(name)
    padding = tokenizer.eos_token_id
    rows = []
    # The ranks get different numbers of prompts, of different lengths, and some may get none.
    for prompt in tqdm(cm.shard(prompts), "generating", disable=cm.get_rank() != 0):
        inputs = tokenizer(prompt, return_tensors="pt").to(cm.device())
        rows.append(model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, pad_token_id=padding)[0])

    own = {
        "tokens": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding) if rows else None,
        "texts": [tokenizer.decode(row, skip_special_tokens=True) for row in rows],
    }
    everything = cm.all_gather_cat(own, pad_value=padding)
    if cm.get_rank() == 0:
        for tokens, text in zip(everything["tokens"], everything["texts"], strict=True):
            print(f"{text!r}\n  {tokens.tolist()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", dest="name", default="distilbert/distilgpt2")
    parser.add_argument("--new-tokens", type=int, default=12)
    main(**vars(parser.parse_args()))
