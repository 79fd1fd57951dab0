"""The one tree walker. Mappings, lists, tuples, dataclasses and torch's pytree nodes are branches."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from compmodel import limits, torch_private
from compmodel.recursion import raised_recursion_limit
from compmodel.reporting import Attribute, name_type
from compmodel.tree import containers

_CACHED_TYPES = 1024

type Path = tuple[object, ...]


class Kind(NamedTuple):
    """What other ranks are told of a branch's type."""

    family: str
    """Branches of one family can be paired with each other."""
    name: str


type TreeSpec = tuple[tuple[Kind, Any] | None, ...]
"""A tree's nodes, parents first: `None` for a leaf, and for a branch its kind and its keys. It can be hashed."""


class Branch(NamedTuple):
    """How to take one type of container apart and put it together."""

    kind: Kind
    keys: Callable[[Any], Any]
    values: Callable[[Any], Iterable[Any]]
    build: Callable[[Any, dict[Any, Any]], Any]
    """From a container of this type and new entries, a new container. The old one is left as it was."""


def _make_branch(cls: type) -> Branch | None:
    def branch(family: str, *functions: Any) -> Branch:
        return Branch(Kind(family, name_type(cls)), *functions)

    def by_attribute(family: str, fields: Iterable[str], build: Any) -> Branch:
        names = tuple(map(Attribute, fields))
        return branch(family, lambda _: names, lambda node: [getattr(node, name) for name in names], build)

    if cls is dict:
        return branch("mapping", tuple, dict.values, lambda _, entries: entries)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return by_attribute("named tuple", cls._fields, containers.build_named_tuple)
    if issubclass(cls, list | tuple):
        family = "list" if issubclass(cls, list) else "tuple"
        return branch(family, lambda node: range(len(node)), iter, containers.build_sequence)
    # A registration says more than a base class does: a TensorDict is a mapping that iterates over its batch.
    if (definition := torch_private.pytree_node(cls)) and not issubclass(cls, dict | deque):
        return branch(name_type(cls), *_registered(definition))
    # Before dataclasses: Hugging Face's outputs are both, with fields that are not among their keys.
    if issubclass(cls, Mapping):
        return branch("mapping", tuple, lambda node: [node[key] for key in node], containers.build_mapping)
    if dataclasses.is_dataclass(cls):
        return by_attribute(name_type(cls), [f.name for f in dataclasses.fields(cls)], containers.build_dataclass)
    return None


def _registered(definition: Any) -> tuple[Callable[..., Any], ...]:
    """The keys, values and builder of a type that is registered with torch's pytree."""

    def keys(node: Any) -> tuple[object, ...]:
        if definition.flatten_with_keys_fn is None:  # Its context is all that says which child is which.
            children, context = definition.flatten_fn(node)
            return tuple(index if context is None else (repr(context), index) for index in range(len(children)))
        entries = [entry for entry, _ in definition.flatten_with_keys_fn(node)[0]]
        return tuple(
            Attribute(entry.name) if hasattr(entry, "name") else getattr(entry, "key", index)
            for index, entry in enumerate(entries)
        )

    def build(node: Any, entries: dict[Any, Any]) -> Any:
        return definition.unflatten_fn([entries[key] for key in keys(node)], definition.flatten_fn(node)[1])

    return keys, lambda node: definition.flatten_fn(node)[0], build


class _Branches(dict[type, Branch | None]):
    """A cache that is consulted for every node of every call, and is quicker at that than `lru_cache`."""

    def __missing__(self, cls: type) -> Branch | None:
        if len(self) > _CACHED_TYPES:
            self.clear()
        return self.setdefault(cls, _make_branch(cls))


branch_of = _Branches().__getitem__
"""How to walk instances of a type, or `None` if they are leaves."""


def children(node: Any) -> Iterator[tuple[object, Any]]:
    """What any object holds, each with its step in a path: a branch's entries, and then its attributes."""
    if branch := branch_of(type(node)):
        yield from zip(branch.keys(node), branch.values(node), strict=True)
    yield from ((Attribute(name), child) for name, child in containers.attributes_of(node).items())


def flatten(tree: Any, leaves: list[Any]) -> TreeSpec:
    """Add the leaves of a tree to `leaves`, and return its spec. Raises `RecursionError` past the limit of nesting."""
    if (branch := branch_of(type(tree))) is None:
        leaves.append(tree)
        return (None,)
    spec: list[Any] = []
    start = len(leaves)
    try:
        _flatten(tree, branch, leaves, spec, 1)
    except RecursionError:
        del leaves[start:], spec[:]
        with raised_recursion_limit():
            _flatten(tree, branch, leaves, spec, 1)
    return tuple(spec)


def _flatten(node: Any, branch: Branch, leaves: list[Any], spec: list[Any], depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise RecursionError(f"a value is nested past the limit of {limits.MAX_NESTING} levels, or holds itself")
    spec.append((branch.kind, branch.keys(node)))
    for child in branch.values(node):
        if inner := branch_of(type(child)):
            _flatten(child, inner, leaves, spec, depth + 1)
        else:
            leaves.append(child)
            spec.append(None)


def rebuild(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree like `tree`, with `leaves` in the places of its own."""
    leaves = list(leaves)
    try:
        return _rebuild(tree, iter(leaves))
    except RecursionError:
        with raised_recursion_limit():
            return _rebuild(tree, iter(leaves))


def _rebuild(node: Any, leaves: Iterator[Any]) -> Any:
    branch = branch_of(type(node))
    if branch is None:
        return next(leaves)
    entries = {}
    for key, child in zip(branch.keys(node), branch.values(node), strict=True):
        entries[key] = _rebuild(child, leaves) if branch_of(type(child)) else next(leaves)
    return branch.build(node, entries)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree like `tree`, with `function` applied to each leaf."""
    leaves: list[Any] = []
    flatten(tree, leaves)
    return rebuild(tree, map(function, leaves))


def nodes(spec: TreeSpec) -> Iterator[tuple[Path, Kind | None]]:
    """The path of every node, with its kind of branch. Leaves have `None`, and come in `flatten`'s order."""
    paths: list[Path] = [()]
    for node in spec:
        path = paths.pop()
        yield path, node and node[0]
        if node:
            paths += [(*path, key) for key in reversed(node[1])]
