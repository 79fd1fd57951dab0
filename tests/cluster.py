"""Nodes on this machine, and torchrun's agents on them."""

import contextlib
import shutil
import subprocess
import sys

import pytest
from hosts import OWN_PROCESSES, Hosts
from support import started

ADDRESSES = ("192.0.2.1", "192.0.2.2")
# The other tests name the loopback interface. Here compmodel must find the right one itself.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": ""}


class Cluster(Hosts):
    def __init__(self, stack, folder, count, version):
        super().__init__(stack, folder, count, version)
        self.stack = stack
        self.network = self.names, self.addresses[0] if version == 4 else f"[{self.addresses[0]}]"
        """What `forked.join_on` needs."""

    def torchrun(self, script, counts, host_names=(None, None), shm_options=("size=64m", "size=64m"), env=ENVIRONMENT):
        """Start an agent on each node, with `counts[node]` ranks."""
        agents = []
        for node, count in enumerate(counts):
            job = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={count}", "--master-addr=node0"]
            # A node cannot see another's processes, unless it is to pass for the same host.
            agent = [
                *([] if host_names[node] else OWN_PROCESSES),
                sys.executable,
                "-m",
                "torch.distributed.run",
                *job,
                script,
            ]
            command = self.on(node, agent, host_names[node], shm_options[node], like_debian=True)
            agents.append(self.stack.enter_context(started(command, env)))
        return agents


@contextlib.contextmanager
def nodes(folder, count=2, version=4):
    """A `Cluster`, or a skipped test where there can be none."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need the programs ip and unshare")
    with contextlib.ExitStack() as stack:
        try:
            made = Cluster(stack, folder, count, version)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        yield made


def reports(*outputs):
    """The lines that ranks have printed for the test."""
    return sorted(line for output in outputs for line in output.splitlines() if line.startswith("report"))
