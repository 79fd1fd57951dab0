"""The workspace: cells by name, and its whole state with that of the objects that it tracks."""

import contextlib
import difflib
import itertools
import threading
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypedDict

import numpy as np
import torch

from compmodel import api
from compmodel.api import GroupLike, ranks_of
from compmodel.checkpoints.capture import Members, keep_locally
from compmodel.checkpoints.members import Composite, is_stateful, load_state, state_of
from compmodel.reporting import call_site, name_type
from compmodel.runtime.getters import get_rank
from compmodel.workspace.cells import Cell, Reference
from compmodel.workspace.scopes import scoped, setting

type Target = Reference | str


class Stateful(Protocol):
    """A module, an optimizer, a scheduler, or anything else with their two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class _Contents(TypedDict):
    values: dict[str, torch.Tensor]
    named: list[str]
    unnamed: dict[str, str | None]
    unnamed_count: int
    aliases: dict[str, str]


class _Cells(NamedTuple):
    """A workspace without what it tracks, as one more object with a state."""

    state_dict: Callable[[], _Contents]
    load_state_dict: Callable[[_Contents], None]


class Workspace(Composite):
    """Named state that ranks keep in step. A target is a handle, its `id`, or an alias.

    Only `sync` communicates. The value of a handle that has neither name nor alias is freed with the handle.
    """

    def __init__(self) -> None:
        self._cells: weakref.WeakValueDictionary[str, Cell] = weakref.WeakValueDictionary()
        self._named: dict[str, Cell] = {}
        self._aliases: dict[str, Cell] = {}
        self._loaded: list[Cell] = []
        """Keeps unnamed values that came without a handle, until the next load."""
        self._tracked: dict[str, Stateful] = {}
        self._committed: tuple[list[str], Callable[[Members], None]] | None = None
        """What was tracked at the last commit, and the function that restores it."""
        self._unnamed_count = 0

    def __repr__(self) -> str:
        return f"<Workspace of {len(self.keys())} values>"

    def __contains__(self, target: Target) -> bool:
        """Whether the target has a value here."""
        try:
            return self._find(target).value is not None
        except KeyError:
            return False

    def keys(self) -> list[str]:
        """The ids that have a value."""
        return sorted(self._values())

    def as_default(self) -> contextlib.AbstractContextManager["Workspace"]:
        """Handles that this thread makes inside belong to this workspace, and go on doing so afterwards."""
        return setting(_chosen, self)

    def feed_tensor(self, target: Target, value: Any) -> None:
        """Store a copy of `value`, in the target's dtype. A string that is not yet a target becomes a name."""
        if isinstance(target, str) and target not in self._aliases and target not in self._cells:
            cell = Cell(target)
            cell.feed(value)
            self._cells[target] = self._named[target] = cell
        else:
            self._find(target).feed(value)

    def fetch_tensor(self, target: Target) -> np.ndarray[Any, Any]:
        """A copy of the target's value, or `KeyError` if it has none. bfloat16 comes as float32."""
        return self._find(target).fetch()

    def register_alias(self, target: Target, alias: str) -> None:
        """Let `alias` stand for the target, instead of whatever it stood for before."""
        cell = self._find(target)
        if not isinstance(alias, str):
            raise TypeError(f"an alias must be a string, not {alias!r}")
        if self._cells.get(alias, cell) is not cell:
            raise ValueError(f"{alias!r} is the id of another tensor, which the alias would hide. Choose another.")
        self._aliases[alias] = cell

    def reset_tensor(self, target: Target) -> None:
        """Free the target's value. Its handle survives, with `size` 0."""
        self._find(target).reset()

    def clear(self) -> None:
        """Free every value. Handles survive with `size` 0, and so do aliases, tracked objects and the last commit."""
        for cell in list(self._cells.values()):
            cell.reset()

    def track(self, name: str, stateful: Stateful) -> None:
        """Include a module, optimizer or scheduler in `sync`, `commit` and `restore`, by its `state_dict`."""
        if not is_stateful(stateful):
            raise TypeError(
                f"{name_type(type(stateful))} lacks state_dict or load_state_dict. For a tensor, use EagerTensor."
            )
        self._tracked[scoped(name)] = stateful

    def sync(self, src: int | None = None, *, group: GroupLike = None, timeout: api.Timeout = None) -> None:
        """Make every member's values, aliases and tracked objects those of rank `src`, in one broadcast.

        `src` defaults to the group's first member. What it lacks is reset on the others. Commits stay with their rank.
        """
        first = ranks_of(group)[0]
        is_source = get_rank() == (first if src is None else src)
        with torch.no_grad():
            own = self.state_dict() if is_source else None
            state = api.broadcast(own, src, group=group, tag="sync", timeout=timeout)
        if not is_source:
            self._check_tracked(state["tracked"], "the source's workspace", "Track the same objects on every rank.")
            self.load_state_dict(state)

    def commit(self) -> None:
        """Keep a copy of this rank's state in the host's memory, in place of the last one."""
        self._committed = list(self._tracked), keep_locally(self._as_members())

    def restore(self) -> None:
        """Return to the last commit, which stays for another time. Values that it lacks are reset."""
        if self._committed is None:
            raise RuntimeError("there is nothing to restore. Call commit() first.")
        tracked, restore = self._committed
        self._check_tracked(tracked, "the commit", "Commit again after track().")
        restore(self._as_members())

    def state_dict(self) -> dict[str, Any]:
        """Its values and aliases, and the states of the tracked objects. Nothing is copied."""
        return {"cells": self._contents(), "tracked": {name: state_of(one) for name, one in self._tracked.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a state, and perhaps its tensors. Values that it lacks are reset."""
        self._check_tracked(state["tracked"], "the state", "Track the same objects before loading it.")
        self._load(state["cells"])
        for name, stateful in self._tracked.items():
            load_state(stateful, state["tracked"][name])

    def _members(self) -> dict[str, Any]:
        return {"cells": _Cells(self._contents, self._load), "tracked": self._tracked}

    def _as_members(self) -> Members:
        return Members({"workspace": self}, False, ranks_of(None))

    def _check_tracked(self, names: Collection[str], origin: str, remedy: str) -> None:
        if set(names) != set(self._tracked):
            raise ValueError(f"{origin} tracks {sorted(names)}, but this one tracks {sorted(self._tracked)}. {remedy}")

    def _claim(self, name: str | None) -> Cell:
        """The cell for a new handle. It may hold a value that was fed or synced first, but is never another handle's.

        Ids depend on nothing but the order of these calls, so ranks that run the same code agree on them.
        """
        if name is None:
            ids = (f"#{number}" for number in itertools.count(self._unnamed_count))
        else:
            ids = (f"{name}#{number}" if number else name for number in itertools.count())
        cells = (self._cells.get(key) or Cell(key) for key in ids if key not in self._aliases)
        return next(cell for cell in cells if not cell.claimed_at)

    def _enter(self, cell: Cell, is_named: bool) -> None:
        """Complete a claim, once the handle's arguments have passed their checks."""
        cell.claimed_at, cell.was_reset = call_site(), False
        self._cells[cell.id] = cell
        if is_named:
            self._named[cell.id] = cell
        else:
            self._unnamed_count += 1

    def _find(self, target: Target) -> Cell:
        if isinstance(target, Reference):
            if self._cells.get(target._cell.id) is not target._cell:
                raise KeyError(
                    f"{target!r} belongs to another workspace. Make it inside `with workspace.as_default()`."
                )
            return target._cell
        if not isinstance(target, str):
            raise TypeError(f"a target is a handle, its id or an alias, not {name_type(type(target))}")
        if cell := self._aliases.get(target) or self._cells.get(target):
            return cell
        known = [*self._named, *self._aliases]
        close = [key for key in known if key.endswith(f"/{target}")] or difflib.get_close_matches(target, known, 1)
        raise KeyError(f"this workspace has no {target!r}." + (f" Did you mean {close[0]!r}?" if close else ""))

    def _values(self) -> dict[str, torch.Tensor]:
        return {key: cell.value.detach() for key, cell in list(self._cells.items()) if cell.value is not None}

    def _contents(self) -> _Contents:
        return {
            "values": self._values(),
            "named": list(self._named),
            "unnamed": {key: cell.claimed_at for key, cell in list(self._cells.items()) if key not in self._named},
            "unnamed_count": self._unnamed_count,
            "aliases": {alias: cell.id for alias, cell in self._aliases.items()},
        }

    def _load(self, state: _Contents) -> None:
        """Take over contents that nothing else refers to. If they do not fit, nothing is changed."""
        ids = [*state["values"], *state["named"], *state["aliases"].values()]
        cells = {key: self._cells.get(key) or Cell(key) for key in ids}
        for key, tensor in state["values"].items():
            cells[key].check_adoptable(tensor)
        if state["unnamed_count"] != self._unnamed_count:
            self._check_pairing(state["unnamed"])

        self._cells.update(cells)
        for key, cell in list(self._cells.items()):
            if key in state["values"]:
                cell.adopt(state["values"][key])
            elif cell.value is not None:
                cell.reset()
        self._named.update({key: cells[key] for key in state["named"]})
        self._aliases = {alias: cells[key] for alias, key in state["aliases"].items()}
        self._loaded = [cell for cell in cells.values() if not cell.claimed_at]
        self._unnamed_count = max(self._unnamed_count, state["unnamed_count"])

    def _check_pairing(self, sites: dict[str, str | None]) -> None:
        """Unnamed handles pair up by number, which goes wrong after one that only some ranks made."""
        for key, theirs in sites.items():
            ours = cell.claimed_at if (cell := self._cells.get(key)) else None
            if ours and theirs and ours != theirs:
                raise ValueError(
                    f"the ranks made different unnamed handles: {key!r} is from {ours} here, and from {theirs} on the "
                    "source. Give name= to the handles that hold state."
                )


class _Fallback(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()


_fallback = _Fallback()
_chosen: ContextVar[Workspace] = ContextVar("compmodel workspace")


def get_workspace() -> Workspace:
    """The workspace of the innermost `as_default()`, or else this thread's own."""
    return _chosen.get(_fallback.workspace)
