"""A loader's position, and the stored form of it. Every release must read every version of that form."""

import base64
import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

VERSION = 2
SEEDS = 1 << 63
_EXACT_IN_A_DOUBLE = 1 << 53
_FIELDS = {"version", "kind", "presplit", "length", "seed", "seed_per_rank", "epoch", "parts"}
_PART_SEEDS = ("seed", "order_seed")
_FIELDS_V1 = {"seed", "epoch", "step", "order"}
_CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


@dataclass(frozen=True, eq=False)
class Draw:
    """What the user's sampler drew for an epoch, which it might not draw again."""

    indices: npt.NDArray[Any]
    sizes: npt.NDArray[Any] | None = None
    """The length of each batch, if it is a batch sampler."""
    taken: int = 0
    """If the sampler has not ended, how many items it has given in this epoch. These are the latest of them."""
    start: int = 0
    """How many indices of the epoch came before these."""

    @cached_property
    def text(self) -> str:
        """Encoded once, however often the epoch is saved."""
        return encode([self.indices, self.sizes, self.taken, *[self.start] * bool(self.start)])


@dataclass(frozen=True)
class OrderPart:
    """What is left of one order of a map-style dataset."""

    size: int
    unread: tuple[range, ...]
    draw: Draw | None = None

    @classmethod
    def whole(cls, size: int, draw: Draw | None = None) -> "OrderPart":
        """An order of which nothing has been read."""
        return cls(size, (range(size),), draw)

    @property
    def left(self) -> int:
        """The number of samples that have not been read."""
        return sum(map(len, self.unread))

    def dump(self) -> dict[str, Any]:
        """The stored form."""
        unread = [[span.start, span.stop] for span in self.unread]
        return {"size": self.size, "unread": unread, "draw": self.draw and self.draw.text}

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "OrderPart":
        """The inverse of `dump`."""
        size = whole_number("size", stored["size"])
        edges = [whole_number("unread", edge) for start, stop in stored["unread"] for edge in (start, stop)]
        if edges != sorted(edges) or not edges or edges[-1] > size:
            raise ValueError(f"unread={stored['unread']} are not ascending ranges within {size} samples")
        draw = None if stored["draw"] is None else Draw(*decode(stored["draw"]))
        if draw and not size == len(draw.indices) == (size if draw.sizes is None else draw.sizes.sum()):
            raise ValueError(f"the draw is not one of {size} samples")
        return cls(size, tuple(map(range, edges[::2], edges[1::2])), draw)


@dataclass(frozen=True)
class Cursor:
    """How far one worker's copy of a stream has been read."""

    offset: int = 0
    snapshot: str | None = None
    """The stream's own `state_dict`, encoded."""
    snapshot_offset: int = 0
    head: str = ""
    """Short hashes of the fields of its first samples, which tell whether a second reading is the same."""


@dataclass(frozen=True)
class StreamPart:
    """How far one rank's stream has been read."""

    cursors: tuple[Cursor, ...]
    turn: int = 0
    """The worker that gives the next sample."""
    seed: int | None = None
    """What its random numbers follow from, if that is not the position's seed for its rank."""
    order_seed: int | None = None
    """What they follow from up to its first sample, if the ranks are to draw alike there."""

    def dump(self) -> dict[str, Any]:
        """The stored form."""
        stored = {"cursors": [dict(vars(cursor)) for cursor in self.cursors], "turn": self.turn}
        return stored | {name: str(seed) for name in _PART_SEEDS if (seed := getattr(self, name)) is not None}

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "StreamPart":
        """The inverse of `dump`."""
        cursors = []
        for cursor in stored["cursors"]:
            offset = whole_number("offset", cursor["offset"])
            snapshot_offset = whole_number("snapshot_offset", cursor["snapshot_offset"], offset + 1)
            if snapshot_offset:
                decode(cursor["snapshot"])
            if not isinstance(head := cursor.get("head", ""), str):
                raise ValueError(f"head={head!r} is not a string")
            cursors.append(Cursor(offset, cursor["snapshot"] if snapshot_offset else None, snapshot_offset, head))
        seeds = (_parse_seed(stored[name]) if name in stored else None for name in _PART_SEEDS)
        return cls(tuple(cursors), whole_number("turn", stored["turn"], len(cursors)), *seeds)


@dataclass(frozen=True)
class Position:
    """A place in the run, counted in samples. It covers all ranks, so any rank's serves for all."""

    seed: int
    seed_per_rank: bool = False
    epoch: int = 0
    parts: tuple[Any, ...] = ()
    """Empty at the start of an epoch. Otherwise one part or, if each rank has its own data, one for each rank."""
    steps_v1: int = 0
    """For a stream's state of version 1: the steps to skip, whose samples only reading can count."""
    ends_pass: bool = False
    """At the start of an epoch: whether the loop over the epoch before has had its last batch, but has yet to end."""

    @property
    def is_mid_epoch(self) -> bool:
        """Whether some of the epoch has been read."""
        return bool(self.parts or self.steps_v1)

    def start_of(self, epoch: int) -> "Position":
        """The start of an epoch of the same run."""
        return Position(self.seed, self.seed_per_rank, epoch)

    def seed_for(self, rank: int) -> int:
        """The seed that a rank's epochs follow from."""
        return derive_seed(self.seed, rank * self.seed_per_rank)


def derive_seed(seed: int, number: int) -> int:
    """The seed of a rank or a worker. Epochs count up from it, so it lies far from its neighbours'."""
    return seed if number == 0 else int(np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)[0]) >> 1


@dataclass(frozen=True)
class Identity:
    """What a state must have in common with the loader that it is loaded into."""

    kind: str
    presplit: bool
    length: int | None


def dump(position: Position, identity: Identity) -> dict[str, Any]:
    """The stored form of a position."""
    if position.steps_v1:
        return {"seed": position.seed, "epoch": position.epoch, "step": position.steps_v1, "order": None}
    return {
        "version": VERSION,
        **vars(identity),
        "seed": str(position.seed),  # A JSON reader with doubles would round the number.
        "seed_per_rank": position.seed_per_rank,
        "epoch": position.epoch,
        "parts": [part.dump() for part in position.parts],
        **({"ends_pass": True} if position.ends_pass else {}),
    }


def version_of(state: Any) -> int:
    """The version of a stored form that this release can read."""
    fields = set(state) if isinstance(state, Mapping) else set()
    if fields == _FIELDS_V1:
        return 1
    if "version" in fields and whole_number("version", state["version"]) > VERSION:
        raise ValueError(f"it has version {state['version']}, which needs a later release of compmodel")
    if fields - {"ends_pass"} != _FIELDS or state["version"] != VERSION:
        raise ValueError("it is not the state of a compmodel loader. Pass what loader.state_dict() returned")
    return VERSION


def parse(state: Mapping[str, Any], identity: Identity) -> Position:
    """The inverse of `dump`."""
    length = None if state["length"] is None else whole_number("length", state["length"])
    if length != identity.length and (state["parts"] or None not in (length, identity.length)):
        saved, own = ("unknown length" if n is None else f"{n} samples" for n in (length, identity.length))
        raise ValueError(f"it was saved for a dataset of {saved}, and this one is of {own}")
    if state["parts"] and (state["kind"], state["presplit"]) != (identity.kind, identity.presplit):
        saved, own = (f"{of['kind']!r}" + " with split='none'" * bool(of["presplit"]) for of in (state, vars(identity)))
        raise ValueError(f"it was saved in mid-epoch by a loader of kind {saved}, and this one is {own}")
    seed = _parse_seed(state["seed"])
    parts = tuple((StreamPart if identity.kind == "stream" else OrderPart).parse(part) for part in state["parts"])
    epoch, ends_pass = whole_number("epoch", state["epoch"]), bool(state.get("ends_pass"))
    if ends_pass and (parts or not epoch):
        raise ValueError("ends_pass is set, but it is not at the end of an epoch")
    return Position(seed, bool(state["seed_per_rank"]), epoch, parts, ends_pass=ends_pass)


def _parse_seed(text: Any) -> int:
    if not (isinstance(text, str) and text.isdecimal() and int(text) < SEEDS):
        raise ValueError(f"seed={text!r} is not a string of digits below 2**63")
    return int(text)


def parse_v1(state: Mapping[str, Any]) -> tuple[Position, int, Any]:
    """The start of the saved epoch, the number of steps that were taken in it, and what the sampler drew."""
    if isinstance(state["seed"], float) and state["seed"] > _EXACT_IN_A_DOUBLE:
        raise ValueError("its seed was rounded by a JSON reader with doubles. Load the original")
    start = Position(whole_number("seed", state["seed"], SEEDS), False, whole_number("epoch", state["epoch"]))
    return start, whole_number("step", state["step"]), state["order"]


def whole_number(name: str, value: Any, limit: int = SEEDS) -> int:
    """`value` as an integer below `limit`. A JSON reader with doubles makes 2.0 of 2."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.integer)
        or value % 1
        or not 0 <= value < limit
    ):
        raise ValueError(f"{name}={value!r} is not an integer from 0 to {'2**63 - 1' if limit == SEEDS else limit - 1}")
    return int(value)


def encode(value: Any) -> str:
    """Plain values, arrays and tensors as one string, which no checkpoint format changes. `TypeError` for others."""
    return json.dumps(_tag(value), separators=(",", ":"))


def decode(text: str) -> Any:
    """The inverse of `encode`. Unlike unpickling, it cannot run code."""
    return json.loads(text, object_hook=_untag)


def _tag(value: Any) -> Any:
    """Every JSON object that this makes has one key, which names a type."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_tag(item) for item in value]
    if kind is dict:
        return {"dict": [[_tag(key), _tag(item)] for key, item in value.items()]}
    if kind in _CONTAINERS.values():
        return {kind.__name__: [_tag(item) for item in value]}
    if kind is deque:
        return {"deque": [_tag(list(value)), value.maxlen]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is np.ndarray and value.dtype == object and value.ndim == 1:
        return {"objects": _tag(value.tolist())}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        return {"array" if kind is np.ndarray else "scalar": [value.dtype.str, value.shape, _tag(value.tobytes())]}
    if kind is torch.Tensor:
        return {"tensor": _tag(value.detach().numpy())}
    raise TypeError(f"a {kind.__name__} cannot be part of a loader's state")


def _untag(tagged: dict[str, Any]) -> Any:
    ((tag, value),) = tagged.items()
    match tag:
        case "dict":
            return dict(value)
        case "deque":
            return deque(*value)
        case "bytes":
            return base64.b64decode(value)
        case "objects":
            return np.fromiter(value, object, len(value))
        case "array" | "scalar":
            array = np.frombuffer(value[2], value[0]).reshape(value[1]).copy()
            return array if tag == "array" else array[()]
        case "tensor":
            return torch.from_numpy(value)
    return _CONTAINERS[tag](value)
