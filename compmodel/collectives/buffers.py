"""The bulk step of a call: allocating the buffers that messages announce, and filling them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from compmodel.collectives.call import Call
from compmodel.errors import UnsupportedValueError
from compmodel.transport import algorithms
from compmodel.transport.path import DataPath
from compmodel.wire.buffers.manifest import IN_GRAPH, Entry
from compmodel.wire.buffers.memory import bytes_of
from compmodel.wire.buffers.streams import Stream, fill
from compmodel.wire.copies import Parts, around
from compmodel.wire.decode.allocation import allocate_buffers
from compmodel.wire.decode.decoder import assemble, decode
from compmodel.wire.encode.refusals import refusal_to_rebuild
from compmodel.wire.garbage import without_gc
from compmodel.wire.messages import BufferMessage, Message, is_inline


class Buffers:
    """Tensors and arrays that are still to travel: where they are read from or written to, and what each one is."""

    __slots__ = ("entries", "memory", "nbytes", "writing")

    def __init__(self, entries: Sequence[Entry], nbytes: int, memory: Sequence[Any] | None, writing: bool) -> None:
        self.entries, self.nbytes, self.writing = entries, nbytes, writing
        self.memory = memory
        """`None` if this rank could not allocate them, and drops the bytes."""

    def holds(self, device_type: str | None) -> bool:
        """Whether there is data for this type of device."""
        return device_type is not None and any(entry.device == device_type and entry.nbytes for entry in self.entries)

    def stream(self, path: DataPath, direct_type: str | None) -> tuple[Stream, int]:
        """The part that goes by `path`, and its size, when tensors of `direct_type` have a path of their own."""
        memory, nbytes = self.memory, self.nbytes
        if direct_type:
            chosen = [i for i, e in enumerate(self.entries) if (e.device == direct_type) == (path.device is not None)]
            nbytes = sum(self.entries[index].nbytes for index in chosen)
            memory = memory and [memory[index] for index in chosen]
        if memory is None:
            return algorithms.discarding(path), nbytes
        return Stream(memory, writing=self.writing, device=path.device), nbytes


NO_BUFFERS = Buffers((), 0, (), False)


def outgoing(message: Message, sources: Sequence[Any]) -> Buffers:
    """What must follow a message that this rank sends. Its own sources are the last of `sources`."""
    if is_inline(message):
        return NO_BUFFERS
    header = BufferMessage(message)
    return Buffers(header.entries, header.nbytes, sources[len(sources) - len(header.entries) :], False)


class IncomingValue:
    """A value that is arriving from one rank. If it cannot be taken, the error waits until the ranks are in step."""

    __slots__ = ("_call", "_sender", "arrays", "buffers", "error", "header")

    def __init__(self, call: Call, sender: int, message: Message) -> None:
        self._call, self._sender = call, sender
        self.arrays: list[Any] = []
        self.error: Exception | None = None
        self.take(message)

    def take(self, message: Message) -> None:
        """Take the value's next message. Its inline data is put in place, and the rest becomes `buffers`."""
        header = self.header = BufferMessage(message)
        sinks = None
        try:
            call, entries = self._call, header.entries
            if (out := call.out) is not None and [(e.dtype, e.nbytes) for e in entries] == [(out.dtype, out.nbytes)]:
                self.arrays, sinks = [out], [bytes_of(out) or out]
            elif self.error is None:
                sinks = without_gc(allocate_buffers, entries, self.arrays, call.comm.own_device, call.device)
            if sinks and header.data:
                fill(sinks, header.data)
        except Exception as error:  # No such device here, or no memory on it.
            self.error = error
        self.buffers = NO_BUFFERS if header.data is not None else Buffers(header.entries, header.nbytes, sinks, True)

    def value(self, more: Callable[[], Message] | None = None, texts: Sequence[str] = ()) -> Any:
        """The value, once its buffers are filled."""
        try:
            if self.error:
                raise self.error
            return assemble(self.header.skeleton, self.arrays, more, texts)
        except Exception as error:
            raise _cannot_rebuild(self._call, self._sender, error) from error

    def take_apart(self) -> Parts:
        """A value of one message, before it is built."""
        entries = () if self.error else self.header.entries
        return around(self.arrays, [index for index, entry in enumerate(entries) if entry.grad == IN_GRAPH], self.value)


def decoded(call: Call, sender: int, message: Message) -> Any:
    """The value in a message that has no buffers."""
    try:
        return decode(message)
    except Exception as error:
        raise _cannot_rebuild(call, sender, error) from error


def all_gather_buffers(call: Call, by_rank: Mapping[int, Buffers]) -> None:
    """Move each rank's buffers to all the others. `by_rank` holds this rank's sources, and its sinks for the others."""
    everyone = [by_rank.get(rank, NO_BUFFERS) for rank in range(call.comm.size)]
    call.line.nbytes += everyone[call.comm.rank].nbytes
    for path, direct_type in data_paths(call, any(b.holds(call.comm.direct_type) for b in by_rank.values())):
        streams, sizes = zip(*[buffers.stream(path, direct_type) for buffers in everyone], strict=True)
        algorithms.all_gather(path, call, sizes, streams)


def data_paths(call: Call, has_direct_tensors: bool) -> Iterator[tuple[DataPath, str | None]]:
    """The paths of a bulk step, each with the type of device whose tensors go by their own."""
    direct = call.direct_path() if has_direct_tensors else None
    yield call.comm.transport.host, call.comm.direct_type if direct else None
    if direct:
        yield direct, call.comm.direct_type


def _cannot_rebuild(call: Call, sender: int, error: Exception) -> UnsupportedValueError:
    return UnsupportedValueError(f"{call.describe()}: {refusal_to_rebuild(call.comm.ranks[sender], error)}")
