"""Pairs the trees of several ranks by key, and says where they differ."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.recursion import raised_recursion_limit
from compmodel.reporting import name_path, name_type
from compmodel.tree.walker import Kind, Path, TreeSpec, branch_of

_BUILTINS: dict[str, Any] = {"dict": {}, "list": [], "tuple": ()}


class Disagreement(Exception):
    """The trees differ at `path`. `found` says what each one has there."""

    def __init__(self, path: Path | str, found: Mapping[int, str], remedy: str) -> None:
        super().__init__(path, found, remedy)
        self.where = path if isinstance(path, str) else name_path(path)
        self.found, self.remedy = found, remedy


class Node(NamedTuple):
    """A branch without its container."""

    kind: Kind
    children: dict[Any, Any]


class Pairing(NamedTuple):
    """How `pair` walks several trees at once."""

    merge: Callable[[Path, dict[int, Any]], Any]
    """Makes one leaf from the leaves that the trees have at a path."""
    is_absent: Callable[[Any], bool] = lambda node: False
    """Whether a leaf stands for nothing, where other trees have a branch."""
    skip_missing: bool = False
    """Whether a key that only some mappings have is taken from those, or is a `Disagreement`."""
    is_leaf: Callable[[Any], bool] = lambda node: False
    """Whether a branch goes to `merge` whole."""
    missing_remedy: str = "Give every rank the same keys."


def unflatten(spec: TreeSpec, leaves: Iterable[Any]) -> Any:
    """The tree of `Node`s that a `TreeSpec` describes."""
    root: dict[Any, Any] = {}
    places, rest = [(root, None)], iter(leaves)
    for branch in spec:
        parent, key = places.pop()
        parent[key] = child = Node(branch[0], {}) if branch else next(rest)
        places += [(child.children, inner) for inner in reversed(branch[1])] if branch else ()
    return root[None]


def pair(trees: dict[int, Any], pairing: Pairing) -> Any:
    """One tree of `Node`s from the trees of several ranks, which may be of `Node`s too."""
    with raised_recursion_limit():
        return _pair(trees, pairing, ())


def _pair(trees: dict[int, Any], pairing: Pairing, path: Path) -> Any:
    branches = {rank: node for rank, tree in trees.items() if not pairing.is_leaf(tree) and (node := _opened(tree))}
    if not branches:
        return pairing.merge(path, trees)
    if len(path) >= limits.MAX_NESTING:
        raise RecursionError
    kind = next(iter(branches.values())).kind
    has_odd_leaf = any(rank not in branches and not pairing.is_absent(tree) for rank, tree in trees.items())
    has_odd_length = kind.family in ("list", "tuple") and len({len(node.children) for node in branches.values()}) > 1
    if has_odd_leaf or has_odd_length or any(node.kind.family != kind.family for node in branches.values()):
        found = {rank: describe_node(tree) for rank, tree in trees.items()}
        raise Disagreement(path, found, "Every rank must pass a value of the same structure.")

    paired = Node(kind, {})
    for key in {key: None for node in branches.values() for key in node.children}:
        holders = {rank: node.children[key] for rank, node in branches.items() if key in node.children}
        if len(holders) < len(branches) and not (pairing.skip_missing and kind.family == "mapping"):
            found = {rank: "has this key" if rank in holders else "lacks this key" for rank in branches}
            raise Disagreement((*path, key), found, pairing.missing_remedy)
        paired.children[key] = _pair(holders, pairing, (*path, key))
    return paired


def build(tree: Any, templates: Iterable[Any], change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """The value for a tree of `Node`s. Each container is like that of the first of `templates` to have one there."""
    with raised_recursion_limit():
        return _build(tree, templates, change)


def _build(tree: Any, templates: Iterable[Any], change: Callable[[Any], Any]) -> Any:
    if type(tree) is not Node:
        return change(tree)
    opened = [(t, node) for t in templates if (node := _opened(t)) and node.kind.family == tree.kind.family]
    entries = {}
    for key, child in tree.children.items():
        entries[key] = _build(child, [node.children[key] for _, node in opened if key in node.children], change)
    template = opened[0][0] if opened else _BUILTINS[tree.kind.name]
    branch = branch_of(type(template))
    assert branch is not None
    return branch.build(template, entries)


def has_own_containers(spec: TreeSpec) -> bool:
    """Whether `build` needs a template for some branch."""
    return any(node and node[0].name not in _BUILTINS for node in spec)


def describe_node(node: Any) -> str:
    """A few words on a node, for a message about trees that differ."""
    if type(node) is Node:
        return f"{node.kind.name} of length {len(node.children)}"
    if getattr(node, "is_nested", False) is True:
        return f"nested {node.dtype}"
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        return f"{node.dtype} of shape {tuple(node.shape)}"
    if isinstance(node, Mapping | list | tuple):
        return f"{name_type(type(node))} of length {len(node)}"
    return "None" if node is None else getattr(node, "description", None) or name_type(type(node))


def _opened(tree: Any) -> Node | None:
    if type(tree) is Node:
        return tree
    branch = branch_of(type(tree))
    return branch and Node(branch.kind, dict(zip(branch.keys(tree), branch.values(tree), strict=True)))
