"""Finds where the ranks' states differ, once their digests have shown that they do."""

import json
from collections.abc import Callable
from typing import Any

import xxhash

from compmodel.api import all_gather, all_reduce, assert_same, broadcast
from compmodel.checkpoints.capture import Capture
from compmodel.checkpoints.parts import feed, name_dtype
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.training.data import Loader


def align_loaders(capture: Capture, group: Group, tag: str) -> bool:
    """Give each loader the first rank's seed, as its first pass would. Returns whether any rank's had another."""
    loaders = {path: saved for path, saved in capture.encoder.saved.items() if isinstance(saved.owner, Loader)}
    firsts = broadcast({path: saved.state for path, saved in loaders.items()}, group=group, tag=tag)
    has_changed = False
    for path, saved in loaders.items():
        first = firsts.get(path, saved.state)
        if first != saved.state and first == saved.state | {"seed": first["seed"]}:
            saved.owner.load_state_dict(first)
            has_changed = True
    return all_reduce(has_changed, "any", group=group, tag=tag)


def differing_buffers(capture: Capture, group: Group, tag: str) -> set[str]:
    """The buffers of modules in which the ranks differ. Any other difference is a `MismatchError`."""
    tensors, buffers, hashes = capture.encoder.tensors, set(capture.buffers()), {}
    for name, tensor in tensors.items():
        feed(hashed := xxhash.xxh3_128(), tensor)
        hashes[name] = hashed.hexdigest()[:16]

    def describe(name: str) -> str:
        if (tensor := tensors.get(name)) is None:
            return "sharded"
        return f"{name_dtype(tensor.dtype)} {list(tensor.shape)}" + f", hash {hashes[name]}" * (name not in buffers)

    try:
        assert_same({name: _outline(node, describe) for name, node in capture.nodes.items()}, group=group, tag=tag)
        assert_same({name: describe(name) for name in tensors}, group=group, tag=tag)
    except MismatchError as error:
        advice = "A State's members must be the same on all ranks. Put what differs by rank in own=."
        raise MismatchError(f"{error}\n{advice}", ranks=error.ranks) from None
    everyone = all_gather({name: hashes[name] for name in buffers}, group=group, tag=tag)
    return {name for name in everyone[0] if len({theirs.get(name) for theirs in everyone}) > 1}


def _outline(node: Any, describe: Callable[[str], str]) -> Any:
    """A value with the paths of the one that a node encodes, and a line of text for each tensor."""
    match node:
        case list():
            return [_outline(item, describe) for item in node]
        case {"state": inner} | {"tuple": inner}:
            return _outline(inner, describe)
        case {"dict": [keys, items]} | {"object": "collections:OrderedDict", "entries": [keys, items]}:
            keys = (key if type(key) in (str, int) else json.dumps(key) for key in keys)
            return dict(zip(keys, _outline(items, describe), strict=True))
        case {"tensor": str(name)} | {"array": str(name)}:
            return describe(name)
        case dict():
            return {key: _outline(item, describe) for key, item in node.items()}
    return node
