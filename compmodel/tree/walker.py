"""The one tree walker: mappings, lists, tuples and dataclasses are branches, and all else is a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from compmodel.reporting import Attribute, name_type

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
