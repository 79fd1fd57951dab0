"""Walks the trees of several ranks together, and says where they differ."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compmodel.reporting import name_path, name_type
from compmodel.tree.walker import Path, branch_of


class Disagreement(Exception):
    """The trees differ at `path`. `found` says what each one has there."""

    def __init__(self, path: Path | str, found: Mapping[int, str], remedy: str) -> None:
        super().__init__(path, found, remedy)
        self.where = path if isinstance(path, str) else name_path(path)
        self.found, self.remedy = found, remedy


class Pairing(NamedTuple):
    """How `combine` walks several trees at once."""

    merge: Callable[[Path, dict[int, Any]], Any]
    """Makes one leaf from the leaves that the trees have at a path."""
    is_absent: Callable[[Any], bool] = lambda node: False
    """Whether a node stands for nothing, where other trees have a branch."""
    skip_missing: bool = False
    """Whether a key that only some mappings have is taken from those, or is a `Disagreement`."""
    lists_are_leaves: bool = False
    missing_remedy: str = "Give every rank the same keys."


def combine(trees: dict[int, Any], pairing: Pairing, path: Path = ()) -> Any:
    """One tree from the trees of several ranks, with the containers of the first. Entries are paired by key."""
    branches = {rank: branch for rank, node in trees.items() if (branch := branch_of(type(node)))}
    if pairing.lists_are_leaves:
        branches = {rank: branch for rank, branch in branches.items() if branch.kind != "list"}
    if not branches:
        return pairing.merge(path, trees)

    first, branch = next(iter(branches.items()))
    children = {r: dict(zip(b.keys(trees[r]), b.values(trees[r]), strict=True)) for r, b in branches.items()}
    has_odd_leaf = any(rank not in branches and not pairing.is_absent(node) for rank, node in trees.items())
    has_odd_length = branch.kind != "mapping" and len(set(map(len, children.values()))) > 1
    if has_odd_leaf or has_odd_length or any(other.kind != branch.kind for other in branches.values()):
        found = {rank: describe_node(node) for rank, node in trees.items()}
        raise Disagreement(path, found, "Every rank must pass a value of the same structure.")

    keys = list({key: None for entries in children.values() for key in entries})
    values = []
    for key in keys:
        holders = {rank: entries[key] for rank, entries in children.items() if key in entries}
        if len(holders) < len(children) and not pairing.skip_missing:
            found = {rank: "has this key" if rank in holders else "lacks this key" for rank in children}
            raise Disagreement((*path, key), found, pairing.missing_remedy)
        values.append(combine(holders, pairing, (*path, key)))
    return branch.build(trees[first], keys, values)


def describe_node(node: Any) -> str:
    """A few words on a node, for a message about trees that differ."""
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        return f"{node.dtype} of shape {tuple(node.shape)}"
    if isinstance(node, Mapping | list | tuple):
        return f"{name_type(type(node))} of length {len(node)}"
    return "None" if node is None else name_type(type(node))
