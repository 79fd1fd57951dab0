"""Only the job gets in. Every connection here goes to the listener of a rank that the test has started."""

import contextlib
import os
import random
import socket
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from forked import run_job
from support import BACKEND

import compmodel as cm
from compmodel.runtime.session import current
from compmodel.transport import features
from compmodel.transport.channel import opening, sockets

over_tcp = pytest.mark.parametrize("pair", ["direct"], indirect=True)


def channel():
    return current.world.comm.monitor.membership.channel


def is_dropped(connection):
    connection.settimeout(20)
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(100) == b""
    return True


def works():
    peer = 1 - cm.get_rank()
    sent = cm.send(torch.ones(99_999), peer, async_op=True)
    return cm.all_reduce(cm.recv(peer).sum().item()) == 199_998 and sent.result() is None


@over_tcp
def test_a_stranger_gets_no_answer_and_the_job_goes_on(pair):
    endpoint, real = pair.run(lambda: (channel().endpoint, channel()._greeting(1, 0, 0)))[0]
    assert endpoint[0] == "127.0.0.1"
    noise = random.Random(0).randbytes
    for said in (b"GET / HTTP/1.1\r\n" * 9, noise(37), noise(50_000), real[:-1] + bytes([real[-1] ^ 1]), b"\1" + real):
        with socket.create_connection(endpoint) as stranger:
            with contextlib.suppress(OSError):
                stranger.sendall(said)
            assert is_dropped(stranger)
    with socket.create_connection(endpoint) as replaying:
        replaying.sendall(real + noise(999))
        with contextlib.suppress(ConnectionResetError):
            replaying.recv(37)  # "You have a connection already."
        assert is_dropped(replaying)
    assert pair.run(works) == [True] * 2


@over_tcp
def test_silent_connections_and_a_flood_cost_a_bounded_amount(pair):
    def held():
        return psutil.Process().num_fds(), psutil.Process().memory_info().rss

    assert pair.run(works) == [True] * 2
    endpoint, (files, memory) = pair.run(lambda: (channel().endpoint, held()))[0]
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(endpoint)) for _ in range(600)]
        for connection in silent[::2]:
            connection.sendall(b"half a greeting")
        assert is_dropped(silent[500])
        assert pair.run(works) == [True] * 2
        now_files, now_memory = pair.run(held)[0]
        assert now_files - files <= sockets.MOST_STRANGERS + 8 and now_memory - memory < 8 << 20
        pair.run(lambda: setattr(sockets, "_STRANGER_SECONDS", 0.1))
        try:
            assert is_dropped(silent[-1])
        finally:
            pair.run(lambda: setattr(sockets, "_STRANGER_SECONDS", 10.0))


def talks_to_all_at_once():
    rank, size = cm.get_rank(), cm.get_world_size()
    peers, links = [peer for peer in range(size) if peer != rank], len(channel().links)
    cm.barrier()
    sent = [cm.send(torch.full((150_000,), rank), peer, async_op=True) for peer in peers]
    received = [cm.recv_any(async_op=True) for _ in peers]
    assert sorted((src, int(value[-1])) for src, value in (f.result(60) for f in received)) == [(p, p) for p in peers]
    assert [future.result() for future in sent] == [None] * len(peers)
    cm.barrier()
    return links, len(channel()._selector.get_map()) - len(channel()._strangers) - 1, threading.active_count()


@pytest.mark.slow
def test_links_are_made_at_first_use_and_threads_do_not_grow_with_them(tmp_path):
    results = run_job(20, tmp_path, "abcdefghijklmnopqrst", talks_to_all_at_once)
    assert {(links, connections) for links, connections, _ in results} == {(8, 19)}
    assert max(threads for *_, threads in results) <= 10


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND == "xla", reason="its ranks are threads, which would share the patch")
@pytest.mark.parametrize("fault", ["listen", "connect"])
@over_tcp
def test_ranks_that_cannot_connect_fall_back_together_and_say_so_once(pair, fault):
    def check():
        rank = cm.get_rank()
        cm.finalize()
        with (
            socket.socket() as closed,
            mock.patch("logging.Logger.warning") as warning,
            contextlib.ExitStack() as stack,
        ):
            closed.bind(("127.0.0.1", 0))
            if rank and fault == "listen":
                stack.enter_context(mock.patch.object(opening, "choose_address", side_effect=OSError("refused")))
            elif rank:
                wrong = property(lambda _: closed.getsockname(), lambda *_: None)
                stack.enter_context(mock.patch.object(sockets.SocketChannel, "endpoint", wrong, create=True))
            cm.initialize(BACKEND)
        assert cm.all_reduce(torch.ones(99_999)).sum() == 199_998
        if BACKEND == "mpi":
            assert works()
        else:
            with pytest.raises(cm.NotSupportedError, match=f"no messages to rank {1 - rank}: .*cannot {fault}"):
                cm.recv(1 - rank)
        assert cm.map(abs, [-1, -2, -3]) == [1, 2, 3]
        return cm.get_transport(), features._failures.pop("direct connections"), warning.call_count

    for rank, (transport, reason, warnings) in enumerate(pair.run(check)):
        assert transport.startswith("backend") and f"cannot {fault}" in reason and warnings == 1 - rank


@over_tcp
def test_a_forked_child_holds_none_of_the_channels_sockets(pair):
    def check():
        ours = [key.fd for key in channel()._selector.get_map().values()]
        if not (child := os.fork()):
            os._exit(sum(os.path.exists(f"/proc/self/fd/{descriptor}") for descriptor in ours))
        time.sleep(0.1)
        return len(ours), os.waitpid(child, 0)[1], works()

    assert pair.run(check) == [(2, 0, True)] * 2


@pytest.mark.parametrize(("typed", "seconds"), [("", 30), (" 5\r\n", 5), ("1e2", 100), ("inf", float("inf"))])
def test_the_silence_timeout_as_people_type_it(monkeypatch, typed, seconds):
    monkeypatch.setenv("COMPMODEL_SILENCE_TIMEOUT", typed)
    assert opening.check_silence_timeout() == seconds


@pytest.mark.parametrize("typed", ["30s", "0", "-1", "nan", "2,5"])
def test_a_silence_timeout_that_is_none_names_its_variable(monkeypatch, typed):
    monkeypatch.setenv("COMPMODEL_SILENCE_TIMEOUT", typed)
    with pytest.raises(cm.SetupError, match=f"COMPMODEL_SILENCE_TIMEOUT='{typed}' is not a number of seconds"):
        opening.check_silence_timeout()
