"""Gives torch the backend `"compmodel"`, and for `compmodel run` puts it in gloo's place."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from compmodel import limits, torch_private
from compmodel.collectives.group import Group
from compmodel.errors import SetupError
from compmodel.runtime.standalone import group_from_store

NAME = "compmodel"


def obstacle() -> str | None:
    """Why torch cannot have this backend, or `None` if it can."""
    reason = torch_private.backend_obstacle()
    return reason and f'the torch backend "{NAME}" cannot start: {reason}'


def register(name: str = NAME) -> None:
    """torch calls this, by its entry point, when a program first names the backend."""
    dist.Backend.register_backend(name, functools.partial(_create, name), extended_api=True, devices=["cpu", "cuda"])
    # A group keeps one backend of each type. As CUSTOM, this one would displace any other plugin in a mixed group.
    dist.Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.UNDEFINED


def _create(name: str, options: Any, backend_options: Any) -> Any:
    if reason := obstacle():
        raise SetupError(reason)
    from compmodel.c10d.backend import Backend

    ranks = options.global_ranks_in_group or range(options.group_size)
    return Backend(name, options.store, options.group_rank, ranks, options.timeout)


def replace_gloo() -> None:
    """From now on, where torch would use gloo it uses compmodel. That keeps gloo's name, for code that asks."""
    if reason := obstacle():
        raise SetupError(reason)
    register("gloo")
    torch_private.wrap_init_process_group(functools.partial(_init_and_watch, []))


def _init_and_watch(watchers: list[Group], init: Callable[[], None]) -> None:
    """A job that is all on another backend gets a group too, only so that `compmodel status` can see it."""
    init()
    while watchers:
        watchers.pop().end(None)
    backends = {pair.partition(":")[2] for pair in dist.get_backend_config().split(",")}
    if (size := dist.get_world_size()) > 1 and backends.isdisjoint({"gloo", NAME, "fake", "mpi"}):
        store = dist.PrefixStore(NAME, torch_private.store_of(dist.group.WORLD))
        try:
            watchers.append(group_from_store(store, dist.get_rank(), range(size), "gloo", limits.DEFAULT_TIMEOUT))
        except SetupError as error:
            logging.getLogger("compmodel").warning("compmodel status will not see this job: %s", error)
