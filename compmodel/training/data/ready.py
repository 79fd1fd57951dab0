"""The ready batches of a stream: counting their samples, and dividing them among ranks that would have none."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from compmodel import tree
from compmodel.api import all_gather, all_to_all
from compmodel.training.data import partition
from compmodel.training.data.members import Members

_TAG = "ready batches of a stream"


def share(batches: list[Any], held: Sequence[int], members: Members, fills: bool) -> tuple[list[Any], float]:
    """This rank's batch, if it has one, and its size over the mean size. `held` says which ranks have one.

    With `fills`, the batches are split until every rank has one.
    """
    sizes: list[Any] = all_gather(_count(batches[0]) if batches else 0, group=members.group, tag=_TAG)
    if all(held) or not fills:
        return batches, members.size * (sizes[members.rank] / sum(sizes) if None not in sizes else 1 / sum(held))
    if None in sizes or sum(sizes) < members.size:
        cause = "which of their parts are samples cannot be told" if None in sizes else "they have too few samples"
        raise ValueError(
            f"this stream ends with {sum(held)} ready batches for {members.size} ranks. They cannot be split to give "
            f"each rank one, since {cause}. Pass drop_last=True to leave them out or, if the ranks need not take the "
            "same steps, even_batches=False."
        )
    pieces = partition.regroup(list(filter(None, sizes)), members.size)
    offset, outgoing = sum(sizes[: members.rank]), []
    for start, stop in itertools.pairwise(itertools.accumulate(pieces, initial=-offset)):
        outgoing.append([_take(batches[0], slice(start, stop))] if 0 <= start < sizes[members.rank] else [])
    with torch.no_grad():  # The gradient of a piece is not to flow back to the rank that held it.
        incoming = all_to_all(outgoing, group=members.group, tag=_TAG)
    return list(itertools.chain(*incoming)), members.size * pieces[members.rank] / sum(sizes)


def _count(batch: Any) -> int | None:
    """The length that all of a batch's columns have."""
    lengths = _lengths(batch)
    return lengths.pop() or None if len(lengths) == 1 else None


def _lengths(node: Any) -> set[int | None]:
    if (is_column := _is_column(node)) is None:
        return {None}
    if is_column:
        return {len(node)}
    if branch := tree.branch_of(type(node)):
        return set().union(*map(_lengths, branch.values(node)))
    return set() if node is None or isinstance(node, str) else {None}  # A number may be a count, and would go stale.


def _take(node: Any, rows: slice) -> Any:
    if _is_column(node):
        return node[rows]
    if branch := tree.branch_of(type(node)):
        return branch.build(
            node, {key: _take(part, rows) for key, part in zip(branch.keys(node), branch.values(node), strict=True)}
        )
    return node


def _is_column(node: Any) -> bool | None:
    """Whether it has an item for each sample. `None` if that cannot be told."""
    if type(node) is tuple:
        return bool(node) and all(isinstance(item, str) for item in node)  # As torch collates strings.
    if type(node) is not list:
        return bool(getattr(node, "shape", None))
    shapes = [getattr(item, "shape", None) for item in node]
    if len(node) < 2 or not all(shapes):
        return None if any(shapes) and len(node) < 2 else not any(shapes)
    # torch collates the pair (x, y) as a list, which must be told from a list of samples.
    if len({(item.ndim, str(getattr(item, "dtype", ""))) for item in node}) > 1:
        return False
    return len(set(map(tuple, shapes))) > 1 or None  # type: ignore[arg-type]
