"""`assert_same`: compares the ranks' messages, then their fingerprints, and then looks for the first difference."""

import contextlib
import hashlib
from types import NoneType
from typing import Any, NamedTuple

from compmodel import tree
from compmodel.collectives.call import Call
from compmodel.collectives.dtensors import is_dtensor, local, shard_of
from compmodel.collectives.fingerprint import CachedStep, Node, fingerprint
from compmodel.collectives.layout import flatten
from compmodel.collectives.ops.all_gather import all_gather_now
from compmodel.collectives.signature import Finish, Operation, digest
from compmodel.reporting import name_path
from compmodel.tree.pairing import Disagreement
from compmodel.wire.messages import is_inline

_REMEDY = "The value must be the same on every rank. Broadcast it."


class _Outline(NamedTuple):
    """What a rank tells the others of the node that it has at one path."""

    identity: int
    label: str
    hashes: dict[str, str]
    """Of the children, by step. The members of a set share one step."""
    cached: set[str]


def assert_same(call: Call, value: Any) -> Finish:
    """Raise on every rank unless all hold the same value."""
    dtensors: dict[str, Any] = {}
    try:
        message, attachments = call.comm.encoder.encode(value, is_sent=False)
    except Exception as error:
        with contextlib.suppress(Exception):
            leaves, layout = flatten(value)
            dtensors = {
                name_path(path): leaf for path, leaf in zip(layout.paths, leaves, strict=True) if is_dtensor(leaf)
            }
        if dtensors:
            outlines = [shard_of(leaf).layout if is_dtensor(leaf) else leaf for leaf in leaves]
            assert_same(call, tree.rebuild(value, outlines))
            return _compare_shards(call, dtensors)
        call.refuse(error)
    # Equal messages prove equal values, and cost far less than a fingerprint. Different ones prove nothing.
    is_whole = attachments is None or is_inline(message)
    hashes = call.agree(hashlib.sha256(message).digest() if is_whole else b"")
    if is_whole and len(set(map(bytes, hashes))) == 1:
        return NoneType
    try:
        root = fingerprint(value)
    except Exception as error:
        call.refuse(error)
    if call.agree_on_layout(digest(call.signature.key, root.hash), b"") is not None:
        return NoneType
    if difference := _first_difference(call, root):
        raise Disagreement(difference[0], dict(zip(call.comm.ranks, difference[1], strict=True)), _REMEDY)
    return NoneType


ASSERT_SAME = Operation("assert_same", assert_same)


def _compare_shards(call: Call, dtensors: dict[str, Any]) -> Finish:
    """The ranks that hold the same part of a DTensor must hold the same bits."""
    own = {path: (shard_of(tensor).part, fingerprint(local(tensor).detach()).hash) for path, tensor in dtensors.items()}
    everyone = all_gather_now(call, own)
    for path in everyone[0]:
        if len({theirs.get(path) for theirs in everyone}) > len(
            {theirs[path][0] for theirs in everyone if path in theirs}
        ):
            found = ["shard {}, hash {}".format(*theirs.get(path, "--")) for theirs in everyone]
            raise Disagreement(path, dict(zip(call.comm.ranks, found, strict=True)), _REMEDY)
    return NoneType


def _first_difference(call: Call, root: Node) -> tuple[str, list[str]] | None:
    """A path, and what each rank has there. The ranks walk down together, to the children whose hashes differ.

    There is none if they differ only in which cached properties they have read.
    """
    visited = set()
    stack = [("value", [root])]
    while stack:
        path, nodes = stack.pop()
        children: dict[str, list[Node]] = {}
        for step, child in nodes[0].children if len(nodes) == 1 else ():
            children.setdefault(step, []).append(child)
        outlines = all_gather_now(call, _outline(nodes, children))
        if len({outline.label for outline in outlines}) > 1:
            return path, [outline.label for outline in outlines]
        if (identities := tuple(outline.identity for outline in outlines)) in visited:  # The value has a cycle.
            continue
        visited.add(identities)
        below = []
        for step in {step: None for outline in outlines for step in outline.hashes}:
            hashes = [outline.hashes.get(step) for outline in outlines]
            is_cached = any(step in outline.cached for outline in outlines)
            if len(set(filter(None, hashes) if is_cached else hashes)) > 1:
                below.append((path + step, children.get(step, [])))
        stack += reversed(below)
    return None


def _outline(nodes: list[Node], children: dict[str, list[Node]]) -> _Outline:
    if len(nodes) != 1:
        label = f"a set of {len(nodes)}, hash {_hash(nodes)}" if nodes else "nothing"
        return _Outline(0, label, {}, set())
    hashes = {str(step): _hash(found) for step, found in children.items()}
    return _Outline(id(nodes[0]), nodes[0].label, hashes, {str(s) for s in children if isinstance(s, CachedStep)})


def _hash(nodes: list[Node]) -> str:
    return nodes[0].hash if len(nodes) == 1 else digest(sorted(node.hash for node in nodes)).hex()
