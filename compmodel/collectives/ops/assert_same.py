"""`assert_same`. Equal values can pickle differently, so the last word is with a canonical account of each."""

import copyreg
import hashlib
import reprlib
from collections.abc import Iterator
from pathlib import PurePath
from types import NoneType
from typing import Any

import numpy as np
import torch

from compmodel import limits
from compmodel.collectives.call import Call
from compmodel.collectives.ops.all_gather import all_gather_now
from compmodel.collectives.signature import Finish, Operation, digest
from compmodel.reporting import Attribute, name_path, name_type
from compmodel.tree.pairing import Disagreement, describe_node
from compmodel.tree.walker import Path, branch_of
from compmodel.wire.buffers.dtypes import QUANTIZED
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.encode.names import NAMED_TYPES
from compmodel.wire.encode.pickler import Pickler
from compmodel.wire.messages import is_inline

_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray)

Fact = tuple[Path, str]
"""A place in a value, and words that are equal on two ranks exactly when that place is."""


def assert_same(call: Call, value: Any) -> Finish:
    """Raise on every rank unless all hold the same types and bits. The order of a mapping or set does not count."""
    try:
        message, attachments = call.comm.encoder.encode(value)
    except Exception as error:
        call.refuse(error)
    # Equal messages prove equal values, and cost far less than an account. Different ones prove nothing.
    is_whole = attachments is None or is_inline(message)
    proofs = call.agree(hashlib.sha256(message).digest() if is_whole else b"")
    if is_whole and len(set(map(bytes, proofs))) == 1:
        return NoneType
    try:
        mine = account(value)
    except Exception as error:
        call.refuse(error)
    if call.agree_on_layout(digest(call.signature.key, sorted(mine.items())), b"") is not None:
        return NoneType
    accounts = dict(zip(call.comm.ranks, all_gather_now(call, mine), strict=True))
    for name in {name: None for theirs in accounts.values() for name in theirs}:
        found = {rank: theirs.get(name, "nothing") for rank, theirs in accounts.items()}
        if len(set(found.values())) > 1:
            raise Disagreement(name, found, "The value must be the same on every rank. Broadcast it.")
    return NoneType


ASSERT_SAME = Operation("assert_same", assert_same)


def account(value: Any) -> dict[str, str]:
    """Words for each place in a value. Two values have equal accounts exactly when they are the same."""
    places: dict[str, list[str]] = {}
    for path, words in _facts(value, (), {}):
        places.setdefault(name_path(path), []).append(words)  # Different keys may print alike, as NaNs do.
    return {name: "; ".join(sorted(words)) for name, words in places.items()}


def _facts(node: Any, path: Path, ancestors: dict[int, Path]) -> Iterator[Fact]:
    kind = type(node)
    if kind in _ATOMS:
        yield path, _atom(node)
    elif id(node) in ancestors:
        yield path, f"a cycle back to {name_path(ancestors[id(node)])}"
    elif _is_dense(node):
        yield path, f"{describe_node(node)}{_preview(node)}, hash {_hash_array(node)}"
    elif isinstance(node, PurePath):  # Its pickle lists the pieces that it was joined from.
        yield path, f"{name_type(kind)} {_atom(str(node))}"
    elif isinstance(node, NAMED_TYPES):
        yield path, name_type(node)
    elif isinstance(node, set | frozenset):
        yield path, f"{name_type(kind)} of {len(node)}, hash {digest(sorted(map(_summary, node))).hex()}"
    else:
        yield path, name_type(kind)
        ancestors[id(node)] = path
        for step, child in _children(node):
            yield from _facts(child, (*path, step), ancestors)
        del ancestors[id(node)]


def _children(node: Any) -> Iterator[tuple[object, Any]]:
    if branch := branch_of(type(node)):
        for key, child in zip(branch.keys(node), branch.values(node), strict=True):
            # Another key's repr may hold its address, or list a set in this process's order.
            yield key if isinstance(key, _ATOMS) else Attribute(f"<key {_summary(key)}>"), child
        return
    recipe = Pickler(len).reducer_override(node) if isinstance(node, torch.Tensor | np.generic) else NotImplemented
    if recipe is NotImplemented:
        reducer = copyreg.dispatch_table.get(type(node))
        recipe = reducer(node) if reducer else node.__reduce_ex__(4)
    if isinstance(recipe, str):
        yield Attribute("__name__"), recipe
        return
    _, arguments, state, items, entries = (*recipe, None, None, None)[:5]
    if isinstance(state, dict):
        yield from ((Attribute(name), child) for name, child in state.items())
        state = None
    yield Attribute("__reduce__()"), (arguments, state, list(items or ()), dict(entries or ()))


def _summary(node: Any) -> str:
    return digest(sorted(account(node).items())).hex()


def _atom(value: Any) -> str:
    if type(value) is int and value.bit_length() > 256:  # Python refuses to print the longest integers.
        value = hex(value).encode()
    if isinstance(value, str | bytes | bytearray) and len(value) > 60:
        data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        return f"{reprlib.repr(value[:60])} of length {len(value)}, hash {hashlib.sha256(data).hexdigest()[:16]}"
    return ascii(value)


def _is_dense(node: Any) -> bool:
    if type(node) is np.ndarray:
        return not node.dtype.hasobject
    is_plain = type(node) is torch.Tensor or type(node) is torch.nn.Parameter
    return is_plain and node.layout is torch.strided and not node.is_nested and node.dtype not in QUANTIZED


def _preview(array: Any) -> str:
    return f", {array.item()!r}" if array.shape == () and not getattr(array, "is_meta", False) else ""


def _hash_array(array: Any) -> str:
    hashed, stream = hashlib.sha256(), Stream([array])
    nbytes = 0 if getattr(array, "is_meta", False) else array.nbytes
    for start in range(0, nbytes, limits.STAGE_BYTES):
        for span in stream.take(min(limits.STAGE_BYTES, nbytes - start)):
            hashed.update(span)
    return hashed.hexdigest()[:16]
