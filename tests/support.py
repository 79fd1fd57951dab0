"""What tests share: shrinking the thresholds, and running real programs under real launchers."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import compmodel as cm
from compmodel import limits
from compmodel.transport import connect
from compmodel.transport.procfs import process_space

BACKEND = os.environ.get("COMPMODEL_TEST_BACKEND", "gloo")
ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent

_USUAL = {name: value for name, value in vars(limits).items() if name.isupper()}
_TINY = {
    "INLINE_BYTES": 48,
    "SLOT_BYTES": 512,
    "WIDE_SLOT_BYTES": 2048,
    "FRAME_BYTES": 160,
    "CHUNK_BYTES": 4096,
    "DIRECT_BYTES": 2048,
    "STAGE_BYTES": 200,
    "LONG_TEXT": 100,
}


def shrink_limits():
    vars(limits).update(_TINY)


@contextlib.contextmanager
def counting_steps():
    """On a rank: yields a function that says how many rounds and steps the job's transport has taken in the block."""
    transport = cm.runtime.session.joined().world.comm.transport
    parts = [(transport.round, "agree"), (transport.host, "all_gather"), (transport.host, "all_to_all")]
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(part, name, wraps=getattr(part, name))) for part, name in parts]
        yield lambda: sum(spy.call_count for spy in spies)


def set_direct(setting):
    os.environ["COMPMODEL_DIRECT"] = setting


def restore_limits():
    vars(limits).update(_USUAL)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def gpu_ranks(rank_pools, size, backend, shared_memory=True):
    """Live ranks on this machine's GPUs, however few those are."""
    ranks = rank_pools(size, backend)
    ranks.run(_let_nccl_share_a_gpu)
    ranks.restart(shared_memory, timeout=60)
    return ranks


def _let_nccl_share_a_gpu():
    """NCCL refuses two ranks on one GPU of one host. Told that their hosts differ, it joins them by sockets."""
    if torch.cuda.device_count() < cm.get_world_size():
        os.environ |= {"NCCL_HOSTID": f"host-{cm.get_rank()}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def pretend_hosts(names, rank=None):
    """On a rank: pass for one on the host with this rank's letter of `names`. `None` undoes that."""
    connect.socket, connect.process_space = socket, process_space
    if names:
        name = names[cm.get_rank() if rank is None else rank]
        # A host cannot see another's processes.
        connect.socket, connect.process_space = types.SimpleNamespace(gethostname=lambda: name), lambda: name


def torchrun(nproc, *options):
    """The start of a command that runs a script under torchrun, on loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={nproc}", *options]


def mpiexec(nproc):
    return ["mpiexec", "-n", str(nproc), sys.executable]


def horovodrun(nproc):
    hosts = ["-H", f"localhost:{nproc}", "--network-interface", "lo"]
    return [str(BIN / "horovodrun"), "--gloo", "-np", str(nproc), *hosts, sys.executable]


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return str(path)


@contextlib.contextmanager
def started(command, env=None, **options):
    """A running command whose output is one text pipe. All that it started is ended afterwards."""
    environment = {**os.environ, **(env or {})}
    for name, folder in {"PATH": BIN, "PYTHONPATH": ROOT / "tests" / "whole_lines"}.items():
        environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in (*psutil.Process(process.pid).children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def run(command, env=None, timeout=180, check=True, **options):
    """Run a command to its end. Returns its output or, with `check=False`, its exit code and its output."""
    with started(command, env, **options) as process:
        output, _ = process.communicate(timeout=timeout)
    assert not check or process.returncode == 0, output
    return output if check else (process.returncode, output)


def leftovers():
    """compmodel's names in /dev/shm."""
    return {path.name for path in Path("/dev/shm").glob("*compmodel*")}
