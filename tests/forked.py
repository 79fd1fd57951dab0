"""Jobs of many ranks. Each is forked from a server that has imported torch, and so starts in milliseconds."""

import contextlib
import multiprocessing
import os
import pickle

import torch
from support import pretend_hosts, shrink_limits

import compmodel as cm


@contextlib.contextmanager
def forked(size, function, *args):
    """`size` processes that run `function(rank, *args)`, and are ended afterwards."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["compmodel", "pytest"])
    processes = [context.Process(target=function, args=(rank, *args)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def join(rank, size, folder, hosts=None, timeout=60):
    torch.set_num_threads(1)
    pretend_hosts(hosts, rank)
    cm.initialize("gloo", rank=rank, world_size=size, init_method=(folder / "store").as_uri(), timeout=timeout)


def join_on(network, rank, hosts, **options):
    """As `join`, on the nodes of a `Cluster`. The first is host `a`."""
    names, first_address = network
    with open(f"/run/netns/{names[ord(hosts[rank]) - ord('a')]}") as namespace:
        os.setns(namespace, os.CLONE_NEWNET)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    torch.set_num_threads(1)
    pretend_hosts(hosts, rank)
    cm.initialize("gloo", rank=rank, world_size=len(hosts), init_method=f"tcp://{first_address}:29500", **options)


def run_job(size, folder, hosts, function, *args, is_tiny=False):
    """Each rank's result of `function(*args)`. `hosts` has a letter for each rank's host."""
    with forked(size, _rank_main, size, folder, hosts, is_tiny, function, args) as processes:
        for process in processes:
            process.join(200)
        assert [process.exitcode for process in processes] == [0] * size
    return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(size)]


def _rank_main(rank, size, folder, hosts, is_tiny, function, args):
    if is_tiny:
        shrink_limits()
    join(rank, size, folder, hosts)
    (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
    cm.finalize()
