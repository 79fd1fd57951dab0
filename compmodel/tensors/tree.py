"""The one tree walker: mappings, lists, tuples and dataclasses are branches, and all else is a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from compmodel.reporting import Attribute, name_path, name_type

_CACHED_TYPES = 1024

Path: TypeAlias = tuple[object, ...]
Structure: TypeAlias = "tuple[str, Any, tuple[Structure, ...]] | None"
"""`None` for a leaf, and for a branch its kind, its keys and its children's structures. It can be hashed."""


class Branch(NamedTuple):
    """How to take one type of container apart and put it together."""

    kind: str
    """Branches of one kind can be paired with each other."""
    keys: Callable[[Any], Any]
    values: Callable[[Any], Iterable[Any]]
    build: Callable[[Any, Any, list[Any]], Any]
    """From a container of this type, keys and values, a new container. The old one is left as it was."""


class Disagreement(Exception):
    """The trees differ at `path`. `found` says what each one has there."""

    def __init__(self, path: Path | str, found: Mapping[int, str], remedy: str) -> None:
        super().__init__(path, found, remedy)
        self.where = path if isinstance(path, str) else name_path(path)
        self.found, self.remedy = found, remedy


def _make_branch(kind: type) -> Branch | None:
    # Mappings come first: Hugging Face's outputs are dataclasses too, with fields that are not among their keys.
    if kind is dict:
        return Branch("mapping", tuple, dict.values, lambda _, keys, values: dict(zip(keys, values, strict=True)))
    if issubclass(kind, Mapping):
        return Branch("mapping", tuple, lambda node: [node[key] for key in node], _build_mapping)
    if issubclass(kind, list | tuple):
        make = getattr(kind, "_make", kind)
        name = "list" if issubclass(kind, list) else "tuple"
        return Branch(name, lambda node: range(len(node)), iter, lambda _, keys, values: make(values))
    if dataclasses.is_dataclass(kind):
        names = tuple(Attribute(field.name) for field in dataclasses.fields(kind))
        return Branch(
            name_type(kind), lambda _: names, lambda node: [getattr(node, n) for n in names], _build_dataclass
        )
    return None


class _Branches(dict[type, Branch | None]):
    """A cache that is consulted for every node of every call, and is quicker at that than `lru_cache`."""

    def __missing__(self, kind: type) -> Branch | None:
        if len(self) > _CACHED_TYPES:
            self.clear()
        return self.setdefault(kind, _make_branch(kind))


branch_of = _Branches().__getitem__
"""How to walk instances of a type, or `None` if they are leaves."""


def flatten(node: Any, leaves: list[Any]) -> Structure:
    """Add the leaves of a tree to `leaves`, and return its structure."""
    branch = branch_of(type(node))
    if branch is None:
        leaves.append(node)
        return None
    children: list[Structure] = []
    for child in branch.values(node):
        children.append(flatten(child, leaves) if branch_of(type(child)) else leaves.append(child))  # type: ignore[func-returns-value]
    return branch.kind, branch.keys(node), tuple(children)


def rebuild(node: Any, leaves: Iterator[Any]) -> Any:
    """A tree like `node`, with the next of `leaves` in each leaf's place."""
    branch = branch_of(type(node))
    if branch is None:
        return next(leaves)
    values = [rebuild(child, leaves) if branch_of(type(child)) else next(leaves) for child in branch.values(node)]
    return branch.build(node, branch.keys(node), values)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree like `tree`, with `function` applied to each leaf."""
    leaves: list[Any] = []
    flatten(tree, leaves)
    return rebuild(tree, map(function, leaves))


def nodes(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, str | None]]:
    """The path of every node, with its kind of branch. Leaves have `None`, and come in `flatten`'s order."""
    yield path, structure and structure[0]
    if structure:
        for key, child in zip(structure[1], structure[2], strict=True):
            yield from nodes(child, (*path, key))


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


def _build_mapping(node: Any, keys: Any, values: list[Any]) -> Any:
    items = dict(zip(keys, values, strict=True))
    # A dict's subclass is safe to copy, and keeps its attributes so. Any other mapping's copy may share its entries.
    ways = (_copied, _constructed) if isinstance(node, dict) else (_constructed, _deep_copied)
    try:
        return ways[0](node, items)
    except (TypeError, ValueError):
        return ways[1](node, items)


def _constructed(node: Any, items: dict[Any, Any]) -> Any:
    built = type(node)(items)
    if len(built) != len(items):
        raise TypeError(f"{name_type(type(node))} is not built from its items")
    return built


def _copied(node: Any, items: dict[Any, Any], copier: Callable[[Any], Any] = copy.copy) -> Any:
    built = copier(node)
    for key, value in items.items():
        built[key] = value
    return built


def _deep_copied(node: Any, items: dict[Any, Any]) -> Any:
    return _copied(node, items, lambda _: copy.deepcopy(node, {id(value): value for value in node.values()}))


def _build_dataclass(node: Any, names: Any, values: list[Any]) -> Any:
    # Not through `__init__`: fields may be frozen or `init=False`, and `__post_init__` has already run.
    built = copy.copy(node)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(built, str(name), value)
    return built
