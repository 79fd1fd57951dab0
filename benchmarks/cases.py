"""What is measured: an operation of `peers`, and how a rank builds its value."""

import inputs
import peers
import torch
from inputs import noise

KB, MB = 1000 // 4, 1000_000 // 4

# Half small values, and the rest large plain values, tensor trees and tensor reductions.
HEADLINE = {
    "barrier": (peers.barrier, lambda rank: None),
    "broadcast a number": (peers.broadcast_fixed, lambda rank: 0.5 + rank),
    "broadcast a short string": (peers.broadcast, lambda rank: f"runs/experiment-{rank}"),
    "broadcast a config": (peers.broadcast, lambda rank: inputs.Config(seed=rank)),
    "all_gather a number": (peers.all_gather_fixed, lambda rank: 0.5 + rank),
    "all_gather a status dict": (peers.all_gather, inputs.status),
    "all_gather 6 metric tensors": (peers.all_gather_fixed, inputs.metrics),
    "all_reduce a number": (peers.all_reduce, lambda rank: 0.5 + rank),
    "all_reduce 6 metric tensors": (peers.all_reduce, inputs.metrics),
    "broadcast 2 MB of text": (peers.broadcast, inputs.text),
    "broadcast 8,000 records": (peers.broadcast, inputs.records),
    "all_gather 8,000 records": (peers.all_gather, inputs.records),
    "broadcast a 1.6 MB batch": (peers.broadcast_fixed, inputs.image_batch),
    "all_gather 600 ragged tensors": (peers.all_gather, inputs.ragged),
    "broadcast a 76 MB state_dict": (peers.broadcast_fixed, inputs.state_dict),
    "all_reduce 4 kB": (peers.all_reduce, lambda rank: noise(rank, 4 * KB)),
    "all_reduce 1 MB in place": (peers.all_reduce_in_place, lambda rank: noise(rank, MB)),
    "all_reduce 48 MB in place": (peers.all_reduce_in_place, lambda rank: noise(rank, 48 * MB)),
}

# Every other call and interface, and inputs of other shapes.
WIDE = {
    "gather a status dict": (peers.gather, inputs.status),
    "gather 64 detection results": (peers.gather, inputs.detections),
    "scatter a status dict": (peers.scatter, inputs.status),
    "scatter a 1.6 MB batch": (peers.scatter, inputs.image_batch),
    "all_to_all a status dict": (peers.all_to_all, inputs.status),
    "all_to_all a token batch": (peers.all_to_all, inputs.token_batch),
    "send a status dict": (peers.send, inputs.status),
    "send a 1.6 MB batch": (peers.send, inputs.image_batch),
    "reduce 4 kB": (peers.reduce, lambda rank: noise(rank, 4 * KB)),
    "reduce 8 MB": (peers.reduce, lambda rank: noise(rank, 8 * MB)),
    "reduce_scatter 8 MB": (peers.reduce_scatter, lambda rank: noise(rank, 8 * MB)),
    "all_gather_cat 100 rows": (peers.all_gather_cat, lambda rank: noise(rank, 100 + rank, 10)),
    "all_gather_cat 10 MB of logits": (peers.all_gather_cat, lambda rank: noise(rank, 2500 + rank, 1000)),
    "assert_same a config": (peers.assert_same, lambda rank: inputs.Config()),
    "all_reduce 4 kB async": (peers.all_reduce_async, lambda rank: noise(rank, 4 * KB)),
    "all_reduce 8 MB async": (peers.all_reduce_async, lambda rank: noise(rank, 8 * MB)),
    "all_gather a status dict on a group": (peers.all_gather_on_a_group, inputs.status),
    "all_reduce 48 gradients, 13 MB": (peers.all_reduce, inputs.gradients),
    "all_reduce 4 MB of bfloat16": (peers.all_reduce, lambda rank: noise(rank, 2 * MB, dtype=torch.bfloat16)),
    "broadcast a state_dict in place": (peers.broadcast_in_place, inputs.state_dict),
    "broadcast AdamW's state, 25 MB": (peers.broadcast, inputs.optimizer_state),
    "broadcast a token batch": (peers.broadcast_fixed, inputs.token_batch),
    "broadcast non-ASCII text": (peers.broadcast, inputs.non_ascii_text),
    "broadcast 2 MB of text in a dict": (peers.broadcast, lambda rank: {"id": rank, "text": inputs.text(rank)}),
    "broadcast 8 MB of bytes": (peers.broadcast, lambda rank: bytes([rank]) * 8_000_000),
    "broadcast a DataFrame": (peers.broadcast, inputs.data_frame),
    "broadcast a strided 4 MB view": (peers.broadcast_fixed, lambda rank: noise(rank, 1000, 2000)[:, ::2]),
    "broadcast 8 MB of bfloat16": (peers.broadcast_fixed, lambda rank: noise(rank, 4 * MB, dtype=torch.bfloat16)),
    "broadcast 256 MB": (peers.broadcast_fixed, lambda rank: torch.full((256 * MB,), float(rank))),
    "all_gather 2 MB of text": (peers.all_gather, inputs.text),
    "all_gather 2,000 small arrays": (peers.all_gather, inputs.small_arrays),
}

# Half small calls, and half of 12 MB.
HOSTS = {
    **{
        name: HEADLINE[name]
        for name in ("barrier", "broadcast a config", "all_gather a status dict", "all_reduce 6 metric tensors")
    },
    "broadcast 12 MB": (peers.broadcast_fixed, lambda rank: noise(rank, 12 * MB)),
    "all_gather 12 MB": (peers.all_gather_fixed, lambda rank: noise(rank, 12 * MB // peers.SIZE)),
    "all_reduce 12 MB in place": (peers.all_reduce_in_place, lambda rank: noise(rank, 12 * MB)),
    "reduce_scatter 12 MB": (peers.reduce_scatter, lambda rank: noise(rank, 12 * MB)),
}

# gloo's own tensor calls, in place.
BUSY = {
    f"{name} {size} in place": (operation, lambda rank, length=length: noise(rank, length))
    for size, length in {"8 B": 2, "40 kB": 40 * KB, "2 MB": 2 * MB, "30 MB": 30 * MB}.items()
    for name, operation in {"broadcast": peers.broadcast_in_place, "all_reduce": peers.all_reduce_in_place}.items()
}

PAIR = {
    "barrier": HEADLINE["barrier"],
    **{
        case.replace("broadcast", "send").removesuffix(" in place"): (peers.send_tensor, make)
        for case, (_, make) in BUSY.items()
        if case.startswith("broadcast")
    },
    **BUSY,
}
