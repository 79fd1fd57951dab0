"""A column is what the ranks have at one path of a reduction, by their positions in the group."""

from collections.abc import Sequence
from typing import Any

from compmodel.collectives.channel import Channel
from compmodel.collectives.folds import Weights, counted, fold_leaves
from compmodel.collectives.layouts import Stub
from compmodel.tree.pairing import Disagreement, describe_node
from compmodel.tree.walker import Path

SKIP = "Give every rank the same entries, or pass missing='skip' to reduce each over the ranks that have it."


def fold_column(channel: Channel, path: Path, column: dict[int, Any], weights: Sequence[float] | None) -> Any:
    """Reduce a column that holds no dense leaf. Raises `Disagreement`."""
    column = present(channel, path, column)
    if not column:
        return None
    leaves, factors = list(column.values()), None
    if weights:
        chosen = counted_or_refused(channel, list(column), weights)
        leaves, factors = [column[rank] for rank in chosen], list(chosen.values())
    try:
        if len({tuple(leaf.shape) for leaf in leaves if getattr(leaf, "ndim", 0)}) > 1:
            raise ValueError("the shapes differ")
        return fold_leaves(channel.call.op, leaves, factors)
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise disagreement(channel, path, column, f"These have no {channel.call.op}: {error}.") from None


def present(channel: Channel, path: Path, column: dict[int, Any]) -> dict[int, Any]:
    """The column without its `None`s, which must be all or none of it unless the call skips what is missing."""
    leaves = {rank: leaf for rank, leaf in column.items() if leaf is not None}
    if 0 < len(leaves) < len(column) and channel.call.missing != "skip":
        raise disagreement(channel, path, column, SKIP)
    return leaves


def counted_or_refused(channel: Channel, holders: Sequence[int], weights: Sequence[float] | None) -> Weights:
    """The ranks that count. Every rank has all the weights, so if none counts, all raise here."""
    try:
        return counted(holders, weights)
    except ValueError as error:
        channel.refuse(error)


def disagreement(channel: Channel, path: Path, column: dict[int, Any], remedy: str) -> Disagreement:
    """Says what each rank has in a column that cannot be reduced."""
    found = {
        channel.ranks[r]: str(leaf) if isinstance(leaf, Stub) else describe_node(leaf) for r, leaf in column.items()
    }
    return Disagreement(path, found, remedy)
