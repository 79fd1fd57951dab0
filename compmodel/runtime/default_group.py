"""torch's default process group for a job that has none, so that libraries which ask torch see all the ranks.

The program has not asked for this group. So it gives way when the program calls `init_process_group` itself.
"""

import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compmodel import torch_private
from compmodel.collectives.call import Call
from compmodel.collectives.group import Group
from compmodel.collectives.ops.all_gather import ALL_GATHER, all_gather_now
from compmodel.errors import SetupError
from compmodel.model import ComputationModel
from compmodel.reporting import call_site
from compmodel.runtime import registry
from compmodel.topology import Launch
from compmodel.transport.channel.addresses import choose_address, own_addresses
from compmodel.transport.health.activity import Line

# For ranks that are all known to be there.
_REACHING = timedelta(seconds=20)


class _Offer:
    """A process has one default group, so it has one of these."""

    model: ComputationModel | None = None
    """The model that has made the group."""
    is_beside = False
    """Whether that model was started only for this, because the job's own has no process groups."""
    obstacle: str | None = None


def offer(world: Group) -> None:
    """On all ranks of a job that has just started."""
    model, excepthook = world.comm.model, sys.excepthook
    if world.size == 1 or not dist.is_available() or dist.is_initialized():
        return
    if model.ranks_are_threads or model.shares_programs_queue:
        _Offer.obstacle = "torch has one default group for a process, and none that shares XLA's queue"
        return
    _give_way_from_now_on()
    if model.offer_process_group():
        _Offer.model = model
    elif beside := _start_beside(world):
        beside.offer_process_group()
        _Offer.model, _Offer.is_beside = beside, True
    sys.excepthook = excepthook  # torch's marks each line with the rank, and would do so again for the program's group.


def obstacle() -> str | None:
    """Why torch does not see the job, if that was tried and has failed."""
    return _Offer.obstacle


def end(failed: bool) -> None:
    """As the job ends. The job's own model ends its group itself."""
    model, is_beside = _Offer.model, _Offer.is_beside
    _Offer.model, _Offer.is_beside, _Offer.obstacle = None, False, None
    if model and is_beside:
        model.close(failed)


def disown() -> ComputationModel | None:
    """In a forked child: forget the parent's model, and return it."""
    model, _Offer.model = _Offer.model, None
    return model


@functools.cache
def _give_way_from_now_on() -> None:
    def give_way(init: Callable[[], None]) -> None:
        if _Offer.model:
            _Offer.model.withdraw_process_group()
        init()

    torch_private.wrap_init_process_group(give_way)


def _start_beside(world: Group) -> ComputationModel | None:
    """A model of gloo or NCCL, whose ranks meet in a store that rank 0 opens. If one rank fails, all go on without."""
    place = world.comm.model.topology
    # It is part of joining, so it has no number among the program's calls.
    call = Call(world, world.comm, world.timeout)
    call.line, call.signature = Line("initialize", call_site(), None), world.comm.sign(ALL_GATHER, "torch's group")

    def on_all_ranks(step: Callable[[], Any]) -> list[Any]:
        try:
            outcome: tuple[Any, str | None] = step(), None
        except (OSError, RuntimeError) as error:
            outcome = None, f"on rank {place.rank}, {str(error).partition('\n')[0]}"
        results, errors = zip(*all_gather_now(call, outcome), strict=True)
        if any(errors):
            raise SetupError(next(filter(None, errors)))
        return list(results)

    def describe() -> tuple[list[str], bool]:
        has_own_gpu = torch.cuda.device_count() >= place.nproc_per_node and not registry.load("nccl").obstacle()
        return own_addresses(os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip() or None), has_own_gpu

    def listen() -> int:
        if place.rank == 0:
            listener = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=place.world_size
            )
            port = listener.getsockname()[1]
            options: dict[str, Any] = {
                "timeout": _REACHING,
                "wait_for_workers": False,
                "master_listen_fd": listener.detach(),
            }
            made["store"] = dist.TCPStore(host, port, is_master=True, **options)
        return made["store"].port if made else 0

    def reach() -> None:
        if place.rank != 0:
            socket.create_connection((host, port), _REACHING.total_seconds()).close()  # torch would retry, noisily.
            made["store"] = dist.TCPStore(host, port, timeout=_REACHING)

    def connect() -> None:
        launch = Launch("a store", place, (), store=made["store"])
        made["model"] = registry.load("nccl" if all(own_gpus) else "gloo")(launch, world.timeout)
        made["model"].timeout = world.timeout

    made: dict[str, Any] = {}
    try:
        addresses, own_gpus = zip(*on_all_ranks(describe), strict=True)
        host = on_all_ranks(lambda: place.rank or choose_address(addresses[0], addresses))[0]
        port = on_all_ranks(listen)[0]
        on_all_ranks(reach)
        on_all_ranks(connect)
    except SetupError as error:
        if "model" in made:
            made["model"].close(False)
        _Offer.obstacle = f"it could not be made: {error}"
        if place.rank == 0:
            logging.getLogger("compmodel").warning(
                "compmodel: libraries that ask torch, such as torchmetrics, will see each rank alone, because torch's "
                "default process group could not be made: %s",
                error,
            )
        return None
    return made["model"]  # type: ignore[no-any-return]
