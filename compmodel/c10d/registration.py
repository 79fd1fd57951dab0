"""Gives torch the backend `"compmodel"`, and for `compmodel run` puts it in gloo's place."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from compmodel import torch_private
from compmodel.c10d.process_group import NAME, CompmodelGroup
from compmodel.collectives.group import Group
from compmodel.errors import SetupError
from compmodel.runtime.standalone import group_from_store


def register() -> None:
    """This changes none of torch's defaults."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: Any) -> CompmodelGroup:
    if torch_private.backends_in(asked := torch_private.backend_being_created() or NAME) != {NAME}:
        raise ValueError(
            f"backend={asked!r} cannot be made: torch lets a backend that is written in Python serve only a whole "
            f"group. Use {NAME!r} alone, and make another group for the other backend."
        )
    ranks = options.global_ranks_in_group or range(options.group_size)
    return CompmodelGroup(_meet(options.store, options.group_rank, ranks, options.timeout))


def _meet(store: Any, position: int, ranks: Sequence[int], timeout: timedelta) -> Group:
    return group_from_store(store, position, ranks, "gloo", timeout.total_seconds())


def replace_gloo() -> None:
    """From now on the gloo groups that torch makes are compmodel's. They keep gloo's name, for code that asks."""
    watchers: list[Group] = []

    def create(make: Any, backend: Any, ranks: Sequence[int], timeout: timedelta) -> Any:
        is_gloo = torch_private.backends_in(backend) == {"gloo"}
        group, store = make(dist.Backend(NAME) if is_gloo else backend)
        if is_gloo and isinstance(group, CompmodelGroup):
            group.backend_name = "gloo"
            torch_private.rename_backend(group, backend)
        elif not ranks and not isinstance(group, CompmodelGroup) and group.size() > 1 and backend != "fake":
            # Another backend's job has this group only so that `compmodel status` can see it.
            while watchers:
                watchers.pop().end(None)
            try:
                watchers.append(_meet(dist.PrefixStore(NAME, store), group.rank(), range(group.size()), timeout))
            except SetupError as error:
                logging.getLogger("compmodel").warning("compmodel status will not see this job: %s", error)
        return group, store

    torch_private.wrap_group_creation(create)
