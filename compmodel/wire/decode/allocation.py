"""Allocates the buffers that a manifest lists."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from compmodel.wire.buffers.manifest import UNTIED, Entry
from compmodel.wire.buffers.memory import CPU, NO_BYTES, allocate, bytes_at, bytes_of, permuted

Placement = Callable[[str], torch.device]
"""Gives this rank's device for a kind of device."""


def allocate_buffers(
    entries: Iterable[Entry], arrays: list[Any], place: Placement, device: torch.device | None
) -> list[Any]:
    """Allocate each entry, on `device` if given, and add it to `arrays`. Returns where each one's bytes go."""
    outputs: list[Any] = []
    for entry in entries:
        if entry.like is not None and device is None:
            arrays.append(tensor := torch.empty_like(entry.like))
            outputs.append(bytes_at(tensor.data_ptr(), entry.nbytes))
            continue
        dtype, shape, kind, requires_grad, tie, order, nbytes, _ = entry
        if tie != UNTIED:
            if not (0 <= tie < len(arrays) and isinstance(arrays[tie], torch.Tensor) and arrays[tie].dtype is dtype):
                raise ValueError(f"a manifest ties a buffer to buffer {tie}, which is no earlier tensor of its dtype")
            array = arrays[tie].detach()
        elif kind == "cpu":
            array = allocate(dtype, shape, device or CPU, order)
        else:  # A meta tensor has no data to put on another device.
            array = allocate(dtype, shape, device if device and kind != "meta" else place(kind), order)
        arrays.append(array)
        if not nbytes:
            outputs.append(NO_BYTES)
        else:
            outputs.append(permuted(array, order) if order else bytes_of(array) or array)
        if requires_grad:
            array.requires_grad_()
    return outputs
