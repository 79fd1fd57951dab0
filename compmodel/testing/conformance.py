"""The one suite that every backend must pass."""

import collections
import contextlib
import dataclasses
import os
import reprlib
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compmodel import api, limits
from compmodel.errors import MismatchError, UnsupportedValueError
from compmodel.model import Subgroups
from compmodel.runtime import getters, session
from compmodel.runtime.spawn import spawn

_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_DTYPES += (torch.float64, torch.complex64)  # type: ignore[assignment]


@dataclasses.dataclass
class _Record:
    name: str
    weights: torch.Tensor


def check_backend(name: str, nproc: int = 3, *, requires: Collection[str] = (), **options: Any) -> None:
    """Run every kind of call on a backend, with shared memory and direct connections off, and then on.

    It raises at the first wrong result. Under a launcher, every rank calls this, and the launcher's ranks are used.
    Otherwise `nproc` ranks are spawned. Groups are checked if the backend defines their methods. Name `groups` in
    `requires`, to fail if it does not. `options` go to `cm.initialize`.
    """
    if unknown := set(requires) - set(_ABILITIES):
        raise ValueError(f"requires= takes a list of {' and '.join(map(repr, _ABILITIES))}, not {sorted(unknown)}")
    if getters.get_world_size() > 1 or name == "serial":
        _check_both_transports(0, name, requires, options)
    else:
        spawn(name, _check_both_transports, (name, requires, options), nproc, **options)


def sample_values(rank: int) -> list[Any]:
    """Values that careless transports change, and that differ between ranks."""
    bits = torch.tensor([-(2**31), -1, 0x7FC00001, 2**24 + 1, rank], dtype=torch.int32)
    return [
        None,
        *(16777217 + rank, 2**70, 0.1, -0.0, True, Fraction(1, 3 + rank)),
        *("", "naïve 模型 \ud800" * (rank + 1), b"\x00\xff", Path("a", str(rank))),
        *(bits, bits.view(torch.float32), torch.empty(0, rank), torch.arange(12.0).reshape(3, 4)[:, ::2] + rank),
        *((torch.arange(3) + rank).to(dtype) for dtype in _DTYPES),
        np.arange(rank + 3, dtype=np.uint64) + 2**63,
        collections.OrderedDict(record=_Record(str(rank), torch.ones(rank + 1)), rest=[{1, 2}, (3,)]),
        [str(index) for index in range(limits.FRAME_BYTES // 2 + rank)],
        torch.arange(limits.CHUNK_BYTES // 8 + 1001 * (rank + 1)),
    ]


def expect(what: str, actual: Any, expected: Any) -> None:
    """Raise `AssertionError` unless two values have the same types and bits. It shares no code with what it judges."""
    if type(actual) is not type(expected):
        raise AssertionError(f"{what} is of type {type(actual).__name__}, not {type(expected).__name__}")
    if isinstance(expected, _Record):
        actual, expected = vars(actual), vars(expected)
    if isinstance(expected, dict):
        actual, expected = list(actual.items()), list(expected.items())
    if isinstance(expected, list | tuple) and len(actual) == len(expected):
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            expect(f"{what}[{index}]", got, wanted)
    elif _bits(actual) != _bits(expected):
        raise AssertionError(f"{what} is {reprlib.repr(actual)}, not {reprlib.repr(expected)}")


def _bits(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)
        return value.dtype, value.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return len(value) if isinstance(value, list | tuple) else value.hex() if isinstance(value, float) else value


def _check_both_transports(local_rank: int, name: str, requires: Collection[str], options: dict[str, Any]) -> None:
    settings = {name: os.environ.get(name, "1") for name in ("COMPMODEL_SHM", "COMPMODEL_DIRECT")}
    try:
        for setting in ("0", "1"):  # With both off, the backend carries everything.
            session.finalize()
            os.environ |= dict.fromkeys(settings, setting)
            session.initialize(name, **options)
            checks = [_check_topology, _check_moves, _check_reductions, _check_errors]
            for ability, (protocol, check) in _ABILITIES.items():
                if isinstance(session.joined().model, protocol):
                    checks.append(check)
                elif ability in requires:
                    raise AssertionError(f"the {name} backend has no {ability}")
            for check in checks:
                check(getters.get_rank(), getters.get_world_size())
            api.barrier()
    except Exception as error:
        session.end(session.describe_failure(error))  # Or else the other ranks would wait for this one.
        raise
    finally:
        os.environ |= settings
    session.finalize()


def _check_topology(rank: int, size: int) -> None:
    expect("the ranks", api.all_gather((rank, size)), [(other, size) for other in range(size)])
    places = api.all_gather((getters.get_node_rank(), getters.get_local_rank()))
    expect("the number of distinct places", len(set(places)), size)


def _check_moves(rank: int, size: int) -> None:
    values, last = [sample_values(other) for other in range(size)], size - 1
    for index, value in enumerate(values[rank]):
        column, root = [theirs[index] for theirs in values], index % size
        expect(f"broadcast of sample {index}", api.broadcast(value, root), column[root])
        expect(f"all_gather of sample {index}", api.all_gather(value), column)
    expect("gather", api.gather(values[rank], last), values if rank == last else None)
    expect("scatter", api.scatter(values if rank == last else None, last), values[rank])
    dealt = api.all_to_all([torch.full((9000 * other + 1,), rank) for other in range(size)])
    expect("all_to_all", dealt, [torch.full((9000 * rank + 1,), other) for other in range(size)])
    joined = torch.cat([torch.full((other, 2), other) for other in range(size)])
    expect("all_gather_cat", api.all_gather_cat(torch.full((rank, 2), rank)), joined)
    state = {"weight": torch.full((20000,), float(rank)), "step": rank}
    expect("broadcast in place", api.broadcast(state, last, inplace=True)["step"], last)
    expect("broadcast in place", state["weight"], torch.full((20000,), float(last)))
    expect("an async call", api.all_gather(rank, async_op=True).result(), list(range(size)))
    on_device = api.broadcast(torch.tensor([2**24 + 1, rank], dtype=torch.int32).to(getters.device()), last)
    expect("a tensor's device", on_device.device, getters.device())
    expect("a tensor on the device", on_device.cpu(), torch.tensor([2**24 + 1, last], dtype=torch.int32))


def _check_reductions(rank: int, size: int) -> None:
    expect(
        "a sum of numbers", api.all_reduce({"big": 2**62, "rank": rank}), {"big": size << 62, "rank": sum(range(size))}
    )
    for length in (5, limits.INLINE_BYTES + 3):
        for dtype in _DTYPES:
            stack = torch.stack([((torch.arange(length) + other) % 3).to(dtype) for other in range(size)])
            total = stack.sum(0, dtype=torch.int64 if dtype is torch.bool else dtype)
            expect(f"a sum of {length} {dtype}", api.all_reduce(stack[rank]), total)
            if not dtype.is_complex:
                expect(f"a maximum of {length} {dtype}", api.all_reduce(stack[rank], "max"), stack.amax(0))
    large = torch.arange(limits.CHUNK_BYTES // 8 + 7, dtype=torch.float64)
    expect("a mean in place", api.all_reduce(large + 2 * rank, "mean", inplace=True), large + (size - 1))
    expect("reduce_scatter", api.reduce_scatter(large), (large * size).tensor_split(size)[rank])
    expect("reduce", api.reduce(large, dst=size - 1), large * size if rank == size - 1 else None)


def _check_errors(rank: int, size: int) -> None:
    with _raising(UnsupportedValueError):
        api.broadcast(lambda: None)
    if size > 1:
        mismatched: list[Callable[[], object]] = [
            lambda: api.barrier() if rank else api.all_reduce(1),
            lambda: api.all_reduce(torch.ones(rank + 1)),
        ]
        for call in mismatched:
            with _raising(MismatchError):
                call()
    expect("a call after errors", api.all_reduce(1), size)


def _check_groups(rank: int, size: int) -> None:
    first, second = api.new_group(range(min(size - 1, 1), size)), api.new_group(range(min(size - 1, 1), size))
    if first.is_member:
        # In a different order on each rank, which groups that shared anything would mix up.
        futures = {
            g: api.all_gather((g is first, rank), group=g, async_op=True) for g in [first, second][:: rank % 2 * 2 - 1]
        }
        for group, future in futures.items():
            expect("all_gather in a group", future.result(), [(group is first, other) for other in group.ranks])
        expect("broadcast in a group", api.broadcast(sample_values(rank), group=first), sample_values(first.ranks[0]))


def _check_send(rank: int, size: int) -> None:
    if rank == size - 1 > 0:
        api.send(sample_values(rank), 0)
    elif rank == 0 < size - 1:
        expect("recv", api.recv(size - 1), sample_values(size - 1))
    if size > 1:
        sent = api.send(sample_values(rank), (rank + 1) % size, tag="ring", async_op=True)
        api.barrier()
        before = (rank - 1) % size
        expect("recv_any beside a send", api.recv_any(tag="ring"), (before, sample_values(before)))
        sent.result()


_ABILITIES = {"groups": (Subgroups, _check_groups), "send": (object, _check_send)}


@contextlib.contextmanager
def _raising(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__} was raised")
