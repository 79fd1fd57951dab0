"""Gives every rank the buffers of one, when DDP would, though a forward pass does not communicate.

They travel at the end of a backward pass, and wait. They replace a rank's own at its next forward pass or
`state_dict()`, unless the program has written to those meanwhile, as by summing them over the ranks.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from compmodel.api import broadcast
from compmodel.collectives.group import Group
from compmodel.torch_private import copy_each, flatten, unflatten, version
from compmodel.training.gradients.reduction import by_size
from compmodel.training.modules import is_dense, place_of

_HOOK_ID = 0x636D01
_waiting: "weakref.WeakSet[SharedBuffers]" = weakref.WeakSet()


class SharedBuffers:
    """The saved buffers of a module. The others are caches, which may well differ in size between the ranks."""

    def __init__(self, module: nn.Module, ignored: frozenset[str]) -> None:
        saved = module.state_dict(keep_vars=True).keys() - ignored
        names = [name for name, buffer in module.named_buffers() if name in saved and is_dense(buffer)]
        self.places = [(weakref.ref(owner), name) for owner, name in (place_of(module, name) for name in names)]
        self.reduced: set[int] = set()
        """The addresses of the tensors that torch's collectives have had since the pass."""
        self._received: list[tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]] = []
        """Lists of buffers, each with this rank's values after the pass, and the source's."""
        self._versions: dict[int, int] = {}

    def share(self, src: int, group: Group) -> None:
        """After a backward pass: fetch the values of rank `src`."""
        buffers = [buffer for owner, name in self.places if (buffer := getattr(owner(), name, None)) is not None]
        large, small = by_size(buffers)
        parts = [*small, *([buffer] for buffer in large)]
        own, self._received = list(map(flatten, parts)), []
        theirs = own if group.global_rank == src else list(map(torch.empty_like, own))
        broadcast(theirs, src, inplace=True, group=group, tag="buffers")
        if theirs is not own:
            own = [flat.clone() if len(part) == 1 else flat for flat, part in zip(own, parts, strict=True)]
            self._received, self.reduced = list(zip(parts, own, theirs, strict=True)), set()
            self._versions = {id(buffer): version(buffer) for buffer in buffers if not buffer.is_inference()}
            _waiting.add(self)

    def take(self) -> None:
        """Put in the values that have been fetched. This waits for no GPU."""
        received, self._received = self._received, []
        if not received:
            return
        _waiting.discard(self)
        with torch.no_grad():
            for buffers, own, theirs in received:
                self._take(buffers, own, theirs)

    def _take(self, buffers: list[torch.Tensor], own: torch.Tensor, theirs: torch.Tensor) -> None:
        if any(buffer.dtype != own.dtype or buffer.device != own.device for buffer in buffers[:1]):
            return  # The model has been cast or moved.
        if (now := flatten(buffers)).shape != own.shape:
            return
        # A write through `data` shows only in the values.
        if not (now.is_cpu and torch.equal(now, own)):
            differs = (now != own) & (now == now)
            if len(buffers) == 1:
                is_written = differs.any()
            else:
                owners = _owners(tuple([buffer.numel() for buffer in buffers]), now.device)
                counts = torch.zeros(len(buffers), device=now.device)
                is_written = counts.index_add_(0, owners, differs.to(counts.dtype))[owners] > 0
            theirs = torch.where(is_written, now, theirs)
        versions, reduced = self._versions, self.reduced
        # Through `data`, so that a graph that has saved a buffer can still be differentiated.
        pairs = [
            (buffer.data, values)
            for buffer, values in zip(buffers, unflatten(theirs, buffers), strict=True)
            if id(buffer) in versions
            and versions[id(buffer)] == version(buffer)
            and not (reduced and buffer.data_ptr() in reduced)
        ]
        copy_each([buffer for buffer, _ in pairs], [values for _, values in pairs])


@functools.lru_cache(64)
def _owners(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """For each element of flattened tensors, the place of its tensor."""
    with torch.inference_mode(False):
        return torch.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device, non_blocking=True)


def follow_collectives(process_group: Any) -> None:
    """torch's collectives count as no write. Yet a maximum is one, also on the rank whose values it leaves."""
    if hasattr(process_group, "register_pre_hook"):  # Not in torch 2.9.
        process_group.register_pre_hook(_HOOK_ID, _before_collective)


def _before_collective(call: Any) -> None:
    if _waiting and call.name.name in ("ALLREDUCE", "BROADCAST"):
        for shared in list(_waiting):
            shared.reduced.update(tensor.data_ptr() for tensor in call.input_tensors if is_dense(tensor))
