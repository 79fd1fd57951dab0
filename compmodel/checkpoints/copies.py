"""Kept copies: the ranks compare their states, and copy them into the memory of their hosts."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from compmodel import limits
from compmodel.api import broadcast
from compmodel.checkpoints import comparison
from compmodel.checkpoints.capture import Capture, Drafter, Members
from compmodel.checkpoints.errors import CheckpointError, together
from compmodel.checkpoints.manifest import REPLICATED, own_part, shards_part
from compmodel.checkpoints.parts import Draft, dump_json
from compmodel.checkpoints.slots import Slot, share_slots
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.training import randomness

# A rank's own part goes to the other hosts too, so that they can save without it, if it is within one of these.
_SMALL_BYTES, _SMALL_BYTES_TOGETHER = 64 * limits.KIB, 16 * limits.MIB


@dataclass(eq=False)
class Copy:
    """The state of all ranks at one moment, as far as this host holds it."""

    id: str
    ranks: int
    parts: list[str]
    """The names of all its parts."""
    images: dict[str, memoryview]
    """Those that this host holds."""
    mine: list[str]
    """Those that this rank's state is in."""
    named: Mapping[str, Any] = field(default_factory=dict)
    """The classes and functions that they name, if this process made the copy."""
    slot: Slot | None = None


class _Report(NamedTuple):
    """What a rank tells the others of its drafts."""

    digest: bytes
    replicated_bytes: int
    shards: bytes | None
    """Equal for ranks that hold the same shards."""
    shards_bytes: int
    own_bytes: int
    own_image: bytearray | None
    buffers: dict[str, torch.Tensor]
    """From the first rank: its buffers that differ from the others'."""
    id: str


class _Drafts(NamedTuple):
    capture: Capture
    named: dict[str, Any]
    replicated: Draft
    shards: Draft | None
    own: Draft


class Keeper:
    """Makes the kept copies of one `State`."""

    def __init__(self, group: Group, members: Members, own: Members, has_one_folder: bool) -> None:
        self._group, self._members, self._own, self._has_one_folder = group, members, own, has_one_folder
        self._me = group.ranks.index(group.global_rank)
        self.host, self.slots = share_slots(group)
        """The members that share this rank's memory, and that memory."""
        self._drafter = Drafter()
        self._differing: set[str] = set()
        """Buffers in which the ranks differ, as they do in a batch norm's statistics. Each keeps its own."""

    def free_slot(self, in_use: Collection[Copy | None]) -> Slot | None:
        """A slot that holds none of these copies."""
        return next((slot for slot in self.slots if all(not copy or copy.slot is not slot for copy in in_use)), None)

    def keep(self, slot: Slot, tag: str) -> Copy:
        """A collective. Once it has returned on any rank, the copy is whole on every host."""
        group, made = self._group, list[_Drafts]()
        while True:
            reports = [_Report(*report) for report in together(group, tag, lambda: self._report(made))]
            drafts = made.pop()
            if len({report.digest for report in reports}) == 1:
                break
            if comparison.align_loaders(drafts.capture, group, tag):
                continue
            differing = comparison.differing_buffers(drafts.capture, group, tag)
            if differing <= self._differing:  # Only the order of a dict's keys differs.
                drafts.replicated.text = broadcast(drafts.replicated.text, group=group, tag=tag)
                break
            self._differing |= differing
        drafts.replicated.replace(reports[0].buffers)

        holders: dict[bytes, list[int]] = {}
        for member, report in enumerate(reports):
            if report.shards:
                holders.setdefault(report.shards, []).append(member)
        own_shards = reports[self._me].shards
        twins = holders[own_shards] if own_shards else []
        parts = [REPLICATED, *(shards_part(held[0]) for held in holders.values()), *map(own_part, range(group.size))]
        mine = [REPLICATED, *map(shards_part, twins[:1]), own_part(self._me)]
        copy = Copy(reports[0].id, group.size, parts, {}, mine, drafts.named, slot)

        def fill() -> bytes | None:
            copy.images = self._lay_out(slot, reports, holders.values())
            self._write(copy, drafts, reports, twins)
            return drafts.shards.digest() if drafts.shards and len(twins) > 1 else None

        digests = together(group, tag, fill)
        for held in holders.values():
            if len({digests[member] for member in held}) > 1:
                ranks = [group.ranks[member] for member in held]
                raise MismatchError(f"{name_ranks(ranks)} hold the same shards, but with different values", ranks=ranks)
        return copy

    def _report(self, made: list[_Drafts]) -> tuple[Any, ...]:
        capture, own, size = self._members.capture(), self._own.capture(), self._group.size
        if capture.is_sharded and not self._has_one_folder:
            raise CheckpointError(
                "sharded state needs a folder that all hosts share, and these ranks see different ones under its name"
            )
        prefix, encoder = f"rank{self._me}.", own.encoder
        buffers = {
            name: tensor
            for name in sorted(self._differing)
            if (tensor := capture.encoder.tensors.get(name)) is not None
        }
        values = {
            "own": own.nodes,
            "generators": encoder.apart(randomness.get_states(), f"{prefix}generators"),
            "buffers": {name: encoder.add(prefix + name, tensor) for name, tensor in buffers.items()},
        }
        replicated, shards = self._drafter.replicated(capture), self._drafter.shards(capture)
        draft = self._drafter.draft("own", values, encoder)
        made.append(_Drafts(capture, capture.named | own.named, replicated, shards, draft))
        own_bytes = draft.size(own_part(self._me))
        is_small = own_bytes <= max(_SMALL_BYTES, _SMALL_BYTES_TOGETHER // size)
        travels = len(self.host) < size and (is_small or not self._has_one_folder)
        return (
            replicated.digest(buffers) if size > 1 else b"",
            replicated.size(REPLICATED),
            shards
            and shards.table.digest + dump_json([[key for key, _ in held] for held in capture.shards.spread.values()]),
            shards.size(_label(shards)) if shards else 0,
            own_bytes,
            draft.image(own_part(self._me)) if travels else None,
            {name: tensor.detach().cpu() for name, tensor in buffers.items()} if self._me == 0 else {},
            secrets.token_hex(8),
        )

    def _lay_out(self, slot: Slot, reports: list[_Report], holders: Collection[list[int]]) -> dict[str, memoryview]:
        host, sizes = set(self.host), {REPLICATED: reports[0].replicated_bytes}
        sizes |= {shards_part(held[0]): reports[held[0]].shards_bytes for held in holders if not host.isdisjoint(held)}
        sizes |= {own_part(m): report.own_bytes for m, report in enumerate(reports) if m in host or report.own_image}
        return slot.divide(sizes)

    def _write(self, copy: Copy, drafts: _Drafts, reports: list[_Report], twins: list[int]) -> None:
        """The ranks of a host share the work on whatever they all have."""
        images, me, host = copy.images, self._me, self.host
        drafts.replicated.write(REPLICATED, images[REPLICATED], host.index(me), len(host))
        if drafts.shards:
            near = [member for member in twins if member in host]
            drafts.shards.write(_label(drafts.shards), images[shards_part(twins[0])], near.index(me), len(near))
        if not reports[me].own_image:
            drafts.own.write(own_part(me), images[own_part(me)])
        for member in range(host.index(me), len(reports), len(host)):
            if image := reports[member].own_image:
                images[own_part(member)][:] = image


def _label(shards: Draft) -> str:
    """Ranks with the same shards must make the same bytes, before they know which of them is the first."""
    return f"shards-{shards.table.digest.hex()[:16]}"
