"""`compmodel doctor`: run it as you would run your script, to see what a job gets and whether it works."""

import importlib
import platform
import sys
import time
from collections.abc import Callable

import torch

from compmodel import api, limits
from compmodel.errors import Error
from compmodel.reporting import name_ranks, rank_table
from compmodel.runtime import getters, session
from compmodel.testing.conformance import expect, sample_values

_LARGE_BYTES = 32 * limits.MIB


def doctor(backend: str, timeout: float) -> int:
    """Print the findings, and return the exit code."""
    try:
        session.initialize(backend, timeout=timeout)
        _describe()
        faults = _version_faults() + _value_faults()
        _measure()
        _name_missing_features()
    except (Error, ValueError) as error:
        sys.stderr.write(f"FAULT: {type(error).__name__}: {error}\n")  # One write, since every rank may be here.
        return 1
    for fault in faults:
        _say(f"FAULT: {fault}")
    _say("result: " + ("faults found" if faults else "no faults"))
    api.barrier()  # A launcher ends the job when any rank fails, perhaps before rank 0 has printed.
    return int(bool(faults))


def _say(text: str) -> None:
    if getters.get_rank() == 0:
        print(text, flush=True)


def _describe() -> None:
    configuration = getters.configuration()
    for name in ("launcher", "backend", "transport", "world size", "nnodes"):
        _say(f"{name}: {configuration[name]}")
    places = api.all_gather((configuration["hostname"], configuration["device"]))
    _say(f"hosts and devices:\n{rank_table(dict(enumerate(places)))}")


def _name_missing_features() -> None:
    """They are no faults, since a job is right without them."""
    ranks_by_line: dict[str, list[int]] = {}
    for rank, missing in enumerate(api.all_gather(getters.missing_features())):
        for feature, reason in missing.items():
            ranks_by_line.setdefault(f"{feature} ({reason})", []).append(rank)
    for line, ranks in ranks_by_line.items():
        _say(f"missing on {name_ranks(ranks)}: {line}")
    if not ranks_by_line:
        _say("missing: nothing")


def _version_faults() -> list[str]:
    versions = (
        f"python {platform.python_version()}",
        *(f"{name} {_version(name)}" for name in ("compmodel", "torch", "numpy")),
    )
    everyone = api.all_gather(versions)
    _say(f"versions:\n{rank_table(dict(enumerate(everyone)))}")
    odd = {rank: tuple(sorted(set(theirs) - set(everyone[0]))) for rank, theirs in enumerate(everyone)}
    return [f"rank {rank} has {', '.join(differing)}, unlike rank 0" for rank, differing in odd.items() if differing]


def _version(name: str) -> str:
    return str(getattr(importlib.import_module(name), "__version__", "unknown"))


def _value_faults() -> list[str]:
    rank, size = getters.get_rank(), getters.get_world_size()
    faults: list[str] = []
    values = sample_values(rank)
    results: list[tuple[str, object, object]] = [
        ("broadcast", api.broadcast(values, size - 1), sample_values(size - 1)),
        ("all_gather", api.all_gather((rank, str(rank))), [(other, str(other)) for other in range(size)]),
        ("all_reduce", api.all_reduce(torch.ones(99999, device=getters.device())).cpu(), torch.ones(99999) * size),
    ]
    for result in results:
        try:
            expect(*result)
        except AssertionError as error:
            faults.append(f"on rank {rank}, {error}")
    faults = [fault for theirs in api.all_gather(faults) for fault in theirs]
    _say(f"values: {len(values)} kinds sent, " + ("some were changed" if faults else "all exact"))
    return faults


def _measure() -> None:
    size = getters.get_world_size()
    if size > 1:
        large = torch.ones(_LARGE_BYTES, dtype=torch.uint8)
        latency = _seconds(lambda call: api.broadcast(call, call % size), 200)
        seconds = _seconds(lambda call: api.broadcast(large, call % size), 4)
        _say(f"latency: {latency * 1e6:,.1f} us for a small broadcast")
        _say(f"bandwidth: {_LARGE_BYTES / seconds / 1e9:,.2f} GB/s for a broadcast of {_LARGE_BYTES // limits.MIB} MiB")


def _seconds(call: Callable[[int], object], count: int) -> float:
    call(0)
    start = time.perf_counter()
    for number in range(count):
        call(number)
    return api.all_reduce((time.perf_counter() - start) / count, "max")
