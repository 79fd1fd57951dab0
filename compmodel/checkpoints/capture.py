"""One rank's state as parts, and the way back. Nothing here communicates."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from compmodel.checkpoints import names
from compmodel.checkpoints.decoding import Decoder, Wanted
from compmodel.checkpoints.encoding import Encoder
from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.given import Given
from compmodel.checkpoints.members import check_fit, check_keys, entries_needed, holds_saved, parameters_of, take
from compmodel.checkpoints.parts import Draft, Part, Table
from compmodel.checkpoints.shards import Split
from compmodel.collectives.dtensors import is_dtensor
from compmodel.errors import UnsupportedValueError
from compmodel.runtime import getters
from compmodel.training import randomness
from compmodel.training.modules import named_tensors, unwrap
from compmodel.wire.buffers.memory import CPU, tensor_over
from compmodel.wire.garbage import without_gc

# What a file that has its checksum but was not written by us can make the decoder raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Members:
    """Some of a program's objects, by name. `prefix` opens the names of their tensors."""

    def __init__(
        self, objects: Mapping[str, Any], is_stored: bool, ranks: Sequence[int] | None, prefix: str = ""
    ) -> None:
        """The `ranks` hold all shards together. With `None`, nothing may be sharded."""
        self.objects, self.prefix = dict(objects), prefix
        self.is_stored, self.ranks = is_stored, ranks
        self._given = Given(self.objects)

    def set(self, name: str, value: Any) -> None:
        """Put another object in a member's place."""
        self._given.forget(name, value)
        self.objects[name] = value

    def capture(self) -> "Capture":
        """Their state as it is now."""
        return Capture(self)

    def load(
        self, nodes: Mapping[str, Any], parts: Sequence[Part], named: Mapping[str, Any], keys: Mapping[str, str] = {}
    ) -> None:
        """Give them a state. It may name what is `named`. `keys` has the tensors that are stored under other names."""
        without_gc(self._load, nodes, parts, named, keys)

    def _load(self, nodes: Any, parts: Sequence[Part], named: Any, keys: Mapping[str, str]) -> None:
        live = Capture(self, is_replaced=True)
        check_keys(self.objects, nodes, "own=" if self.prefix else "the members")
        wanted = _Wanted(live.encoder, keys)
        decoder = Decoder(parts, functools.partial(names.find, held=live.named | named), wanted)
        loaded = {name: decode(decoder, nodes[name], name) for name in self.objects}
        for name, value in loaded.items():
            check_fit(live.taken[name], value, name)
        try:
            self._given.put(self.objects, loaded)
        finally:
            for saved in live.encoder.saved.values():
                if saved.is_module:
                    _let_go(saved.owner, parts)


def decode(decoder: Decoder, node: Any, name: str) -> Any:
    """The value of a member's node."""
    try:
        return decoder.apart(node)
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except MALFORMED as error:
        raise CheckpointError(f"{name} cannot be rebuilt: {type(error).__name__}: {error}") from error


def load_generators(node: Any, part: Part) -> None:
    """Set the global generators."""
    randomness.set_states(decode(Decoder([part], functools.partial(names.find, held={}), Wanted()), node, "generators"))


def _let_go(module: torch.nn.Module, parts: Sequence[Part]) -> None:
    """A module that loads in its own way may have kept a view of the stored bytes, which are not its own."""
    starts = [(tensor_over(part.image, torch.uint8).data_ptr(), len(part.image)) for part in parts]
    for tensor in named_tensors(unwrap(module)).values():
        if type(tensor) in (torch.Tensor, Parameter) and tensor.is_cpu and tensor.layout is torch.strided:
            address = tensor.data_ptr()
            if any(0 <= address - start < size for start, size in starts):
                tensor.data = tensor.data.clone()


class Capture:
    """The encoded state of some members. Its tensors are still the program's."""

    def __init__(self, members: Members, is_replaced: bool = False) -> None:
        """A value that `is_replaced` next need not be one that can be stored."""
        self.shards = Encoder(members.is_stored)
        self.encoder = Encoder(members.is_stored, None if members.ranks is None else self.shards, members.ranks or ())
        self.taken, self.nodes = dict[str, Any](), dict[str, Any]()
        for name, member in members.objects.items():
            try:
                self.taken[name] = take(member)
                self.nodes[name] = self.encoder.apart(self.taken[name], members.prefix + name)
            except (UnsupportedValueError, RecursionError) as error:
                if is_replaced and not holds_saved(self.taken.setdefault(name, None)):
                    continue
                if isinstance(error, RecursionError):
                    raise UnsupportedValueError(f"cannot store {name}: it is nested too deeply") from None
                raise

    @property
    def named(self) -> dict[str, Any]:
        """The classes and functions that it names."""
        return self.encoder.named | self.shards.named

    @property
    def is_sharded(self) -> bool:
        """Whether no one rank need have all of it."""
        return bool(self.shards.spread) or any(name not in self.encoder.tensors for name in self.encoder.splits)

    def buffers(self) -> Collection[str]:
        """The names of the tensors that are buffers of modules."""
        modules = {path: unwrap(saved.owner) for path, saved in self.encoder.saved.items() if saved.is_module}
        found = (f"{path}.{name}" for path, module in modules.items() for name, _ in module.named_buffers())
        return [name for name in found if name in self.encoder.tensors]


class Drafter:
    """Makes the drafts of parts, with the table of the last one of each kind if that still fits."""

    def __init__(self) -> None:
        self._tables: dict[str, Table] = {}

    def draft(self, kind: str, values: Any, encoder: Encoder) -> Draft:
        """The part with these values and the encoder's tensors."""
        table = self._tables.get(kind)
        if table is None or not table.fits(encoder.tensors, encoder.places):
            table = self._tables[kind] = Table(encoder.tensors, encoder.places)
        return Draft(values, encoder.tensors, table, encoder.addresses)

    def replicated(self, capture: Capture) -> Draft:
        """What all ranks have."""
        return self.draft("replicated", {"members": capture.nodes}, capture.encoder)

    def shards(self, capture: Capture) -> Draft | None:
        """This rank's shards, if it has any."""
        shards = capture.shards
        has_any = shards.tensors or any(shards.spread.values())
        return self.draft("shards", {"spread": shards.spread}, shards) if has_any else None


def keep_locally(members: Members) -> Callable[[Members], None]:
    """Copy the state of the members into this process's memory. Returns the function that gives it back to them."""
    capture, drafter = members.capture(), Drafter()
    drafts = filter(None, (drafter.replicated(capture), drafter.shards(capture)))
    parts, named = [Part(memoryview(draft.image("values"))) for draft in drafts], capture.named
    return lambda target: target.load(parts[0].values["members"], parts, named)


class _Wanted(Wanted):
    """Tensors that fit the program as it is now."""

    def __init__(self, live: Encoder, keys: Mapping[str, str]) -> None:
        self._live, self._keys = live, keys
        self._modules = tuple(f"{path}." for path, saved in live.saved.items() if saved.is_module)
        optimizers = {f"{path}.state": s.owner for path, s in live.saved.items() if hasattr(s.owner, "param_groups")}
        self._needed = {path: entries_needed(optimizer) for path, optimizer in optimizers.items()}
        self._parameters = {
            f"{path}.{number}": parameter
            for path, optimizer in optimizers.items()
            for number, parameter in enumerate(parameters_of(optimizer))
        }

    def device(self, kind: str) -> torch.device:
        if kind == (device := getters.device()).type:
            return device
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator if accelerator and accelerator.type == kind else CPU

    def key(self, name: str) -> str:
        return self._keys.get(name, name)

    def split(self, name: str, shape: list[int], dims: list[int | None] | None) -> Split | None:
        splits = self._live.splits
        if name in splits or name in self._live.tensors:
            return splits.get(name)
        # An optimizer has no state before its first step. It would lay that out as the parameter.
        path, _, key = name.rpartition(".")
        if (parameter := self._parameters.get(path)) is not None:
            if not is_dtensor(parameter) or (dims is None and (key == "step" or not shape)):
                return None
            split = Split.of(parameter)
            return split if list(parameter.shape) == shape else Split.along(split.mesh, dims or [])
        return Split.along(next(iter(splits.values())).mesh, dims) if splits and dims is not None else None

    def is_only_copied(self, name: str) -> bool:
        return type(self._live.tensors.get(name)) is Parameter and name.startswith(self._modules)

    def has_entry(self, path: str, key: Any) -> bool:
        return path not in self._needed or key in self._needed[path]
