"""Where a late rank is, as errors and `compmodel status` tell it."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from forked import forked, join
from support import run, write_script

import compmodel as cm
from compmodel import cli
from compmodel.transport.health import page


def read_shard(folder):
    secret = "hunter2"
    while not (folder / "done").exists() and secret:
        time.sleep(0.02)


def timed_out(folder, seconds=0.5):
    with pytest.raises(cm.CollectiveTimeout) as caught:
        cm.all_reduce(1, timeout=seconds)
    (folder / "done").touch()
    return str(caught.value)


@pytest.mark.every_backend
@pytest.mark.parametrize("pair", ["shm", "backend", "ab"], indirect=True)
def test_a_timeout_shows_the_late_ranks_stack(pair, tmp_path):
    def check():
        cm.barrier()
        return read_shard(tmp_path) if cm.get_rank() else timed_out(tmp_path)

    text = pair.run(check)[0]
    assert re.search(r"rank 1   not in a call for \d+ s.*\n.*last call: barrier at test_late", text)
    assert re.search(r"in check\n +test_late_ranks.py:\d+ in read_shard", text)


@pytest.mark.parametrize("pair", ["shm", "ab"], indirect=True)
def test_also_when_it_is_in_a_collective_of_torchs(pair, tmp_path):
    def check():
        text = None if cm.get_rank() else timed_out(tmp_path)
        dist.all_reduce(torch.ones(1))
        return text

    assert re.search(r"distributed_c10d.py:\d+ in all_reduce", pair.run(check)[0])


@pytest.mark.parametrize(
    ("trio", "how", "expected"),
    [
        ("shm", "stop", r"cannot answer: it is stopped.*\n +last call: all_gather at test_late"),
        ("shm", "lock", r"cannot answer: it holds the interpreter lock.*\n +last call: all_gather at test_late"),
        ("abb", "stop", r"cannot answer: it is stopped.*\n +last call: all_gather at test_late"),
        ("aab", "stop", r"does not answer.*\n +last call: all_gather, which rank \d made at test_late"),
    ],
    indirect=["trio"],
)
def test_a_rank_that_cannot_answer(trio, tmp_path, how, expected):
    def check():
        pids = cm.all_gather(os.getpid())
        if cm.get_rank() == 2:
            return os.kill(pids[2], signal.SIGSTOP) if how == "stop" else ctypes.PyDLL(None).sleep(3)
        try:
            return timed_out(tmp_path, 0.7 + 2 * cm.get_rank())
        finally:
            os.kill(pids[2], signal.SIGCONT)

    assert re.search(rf"rank 2   {expected}", trio.run(check)[0])


def test_a_mismatch_shows_where_the_lines_parted(pair):
    library = compile("def reduce(x):\n    return cm.all_reduce(x)", "operations.py", "exec")
    program = """
cm.broadcast(1) if rank else None
None if rank else cm.broadcast(1)
for step in range(100):
    if step == 3 and rank == 0:
        reduce(0.5)
    reduce(0.25)
cm.barrier()
"""

    def check():
        exec(library, names := {"cm": cm, "__name__": "accelerate.utils.operations"})
        with pytest.raises(cm.MismatchError) as caught:
            exec(compile(program, "train.py", "exec"), {**names, "rank": cm.get_rank(), "__name__": "train"})
        return str(caught.value)

    parted = "first parted at collective 5\n  rank 0   train.py:6 in <module>\n  rank 1   train.py:7 in <module>"
    assert all(text.endswith(parted) for text in pair.run(check))


def waits_for_rank_1(rank, folder, hosts, timeout):
    join(rank, 3, folder, hosts, timeout)
    cm.barrier()
    (folder / f"in{rank}").touch()
    if rank == 1:
        read_shard(folder)
    cm.all_reduce(1, tag="hunter2")


def all_are_in(folder):
    while len(list(folder.glob("in?"))) < 3:
        time.sleep(0.02)
    time.sleep(0.3)


@pytest.mark.parametrize("hosts", [None, "abb", "abc"])
def test_a_job_that_is_suspended_past_its_timeout_goes_on(tmp_path, hosts):
    with forked(3, waits_for_rank_1, tmp_path, hosts, 3) as processes:
        all_are_in(tmp_path)
        for number, pause in ((signal.SIGSTOP, 6.5 if hosts == "abc" else 3), (signal.SIGCONT, 0.4)):
            for process in processes:
                os.kill(process.pid, number)
            time.sleep(pause)
        (tmp_path / "done").touch()
        assert [process.join(30) or process.exitcode for process in processes] == [0] * 3


def own_job(capsys, processes):
    assert cli.main(["status", "--json"]) == 0
    pids = {process.pid for process in processes}
    return [job for job in json.loads(capsys.readouterr().out)["jobs"] if pids & {r["pid"] for r in job["ranks"]}]


@pytest.mark.parametrize("hosts", [None, "abc"])
def test_status(tmp_path, capsys, hosts):
    with forked(3, waits_for_rank_1, tmp_path, hosts, 60) as processes:
        all_are_in(tmp_path)
        (job,) = own_job(capsys, processes)
        assert [[call["name"] for call in rank["calls"]] for rank in job["ranks"]] == [
            ["all_reduce"],
            [],
            ["all_reduce"],
        ]
        assert job["ranks"][1]["threads"][0]["stack"][-1].endswith("in read_shard")
        text = run([sys.executable, "-m", "compmodel", "status"]).partition(job["id"])[2]
        assert re.search(r"ranks 0, 2   in all_reduce for \d+ s", text) and "in read_shard" in text
        assert "hunter2" not in text + json.dumps(job)

        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)
        (job,) = own_job(capsys, processes)
        assert [rank["silence"] for rank in job["ranks"]] == ["cannot answer: it is stopped"] * 3
        assert job["ranks"][1]["last_call"].startswith("barrier at test_late_ranks.py")
    assert own_job(capsys, processes) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_cannot_read_a_page():
    own = page.Page()
    path = f"/proc/{own.handle.pid}/fd/{own.handle.descriptor}"
    assert subprocess.run(["cat", path], capture_output=True, check=False).returncode == 0
    assert b"denied" in subprocess.run(["cat", path], capture_output=True, check=False, user=65534).stderr
    own.close()


def test_an_inbox_gives_back_its_memory(monkeypatch):
    monkeypatch.setattr(page, "_KEPT_SECONDS", 0)
    own = page.Page()
    for _ in range(3):
        page.post(own.handle, letter := page.pack({"filler": "x" * 999_999}))
        assert (own.collect(), own.collect()) == (letter, b"")
    assert os.fstat(own.handle.descriptor).st_blocks * 512 < 99_999
    own.close()


def test_the_others_end_quietly_when_rank_0_held_the_store_and_has_gone(tmp_path):
    script = """
        import os, sys, time, psutil, compmodel as cm
        from support import pretend_hosts
        pretend_hosts("ab")
        first = cm.broadcast(os.getpid())
        cm.barrier(group=(group := cm.new_group([0, 1])))
        while cm.get_rank() and psutil.Process(first).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
        time.sleep(0.5 * cm.get_rank())
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, write_script(tmp_path, script)]
    environment = {**os.environ, **place, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(command, env={**environment, "RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    printed = [rank.communicate(timeout=60)[1] for rank in reversed(ranks)]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert not re.search("TCPStore|frame #|Traceback", "".join(printed)), printed
