"""Connections that close at the moments at which gloo wakes no one. No watchdog helps here, as on another host."""

import contextlib
import os
import socket
import struct
import threading
import time

import psutil
import pytest
import torch
from forked import forked, join

import compmodel as cm
from compmodel.model import PeerLost
from compmodel.runtime import session


def cells(count):
    return torch.zeros(count, dtype=torch.int32)


def trade(model, rank):
    outputs, inputs = [cells(9 * (peer != rank)) for peer in (0, 1)], [cells(9 * (peer != rank)) for peer in (0, 1)]
    model.all_to_all(outputs, inputs, 36)()


PRIMITIVES = {
    "frame": lambda model, rank: model.merge_frame(cells(9)),
    "small broadcast": lambda model, rank: model.broadcast(cells(9), 1)(),
    "small trade": trade,
    "half sent": lambda model, rank: model.broadcast(cells(20_000_000), 1)(),
    "half received": lambda model, rank: model.broadcast(cells(20_000_000), 0)(),
}


def reset_on_close(peer):
    """As the kernel does to the connections of a process that dies with data unread."""
    connections = psutil.net_connections("tcp")
    ends = {connection.laddr for connection in connections if connection.pid == peer.pid}
    for connection in connections:
        if connection.pid == os.getpid() and connection.raddr in ends:
            with socket.socket(fileno=os.dup(connection.fd)) as copy:
                copy.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize("name", PRIMITIVES)
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_peer_that_begins_a_transfer_and_goes_is_named(pair, name):
    def check():
        rank, model = cm.get_rank(), session.current.session.model
        peer = psutil.Process(cm.all_gather(os.getpid())[1 - rank])
        if rank:
            with pytest.raises(PeerLost) as caught:
                PRIMITIVES[name](model, rank)
            assert caught.value.rank == 0
            return

        def begin():
            with contextlib.suppress(OSError):
                PRIMITIVES[name](model, rank)

        time.sleep(0.3)
        peer.suspend()  # So that it reads "ready" only when the connection is gone.
        try:
            time.sleep(0.1)
            threading.Thread(target=begin, daemon=True).start()
            time.sleep(0.3)
            reset_on_close(peer)
            model.interrupt()
        finally:
            peer.resume()

    pair.run(check, timeout=20)


@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_a_peer_that_has_done_its_part_may_go_while_another_is_awaited(trio):
    def check():
        rank, model = cm.get_rank(), session.current.session.model
        shares = [torch.full((100_000 * (peer != rank and 0 in (peer, rank)),), rank) for peer in range(3)]
        rooms = list(map(torch.empty_like, shares))
        time.sleep(2 * (rank == 1))
        model.all_to_all(rooms, shares, 800_000)()
        model.interrupt()
        return [room.unique().tolist() for room in rooms]

    assert trio.run(check, timeout=20) == [[[], [1], [2]], [[0], [], []], [[0], [], []]]


def times_out_on_two_interfaces(rank, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo,lo", "COMPMODEL_SHM": "0"}
    join(rank, 2, folder)
    time.sleep(60 * rank)
    with pytest.raises(cm.CollectiveTimeout):
        cm.barrier(timeout=0.2)
    cm.finalize()


def test_a_wait_is_ended_whichever_interface_it_is_on(tmp_path):
    with forked(2, times_out_on_two_interfaces, tmp_path) as (waiting, _):
        waiting.join(8)
        assert waiting.exitcode == 0
