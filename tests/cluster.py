"""Two nodes on this machine: network namespaces, each with its own host name and /dev/shm."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from support import run, started, write_script

# The two ends of one cable. Neither is reachable from outside the namespaces.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0"}
_SETUP = (
    'hostname "$1" && mount -t tmpfs -o "$2" tmpfs /dev/shm && mount --bind "$3" /etc/hosts && '
    'mount --bind "$4" /etc/nsswitch.conf && shift 4 && exec "$@"'
)


class Cluster:
    def __init__(self, stack, folder):
        self.stack = stack
        self.names = [f"compmodel-{os.getpid()}-{folder.name}-{node}" for node in range(2)]
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        self.ip(0, f"link add eth0 type veth peer name eth0 netns {self.names[1]}")
        for node, address in enumerate(ADDRESSES):
            for command in ("link set lo up", f"address add {address}/30 dev eth0", "link set eth0 up"):
                self.ip(node, command)
        # Names are resolved from these files alone, so that nothing asks a name server.
        hosts = "".join(f"{address} node{node}\n" for node, address in enumerate(ADDRESSES)) + "127.0.0.1 localhost\n"
        self.lookups = [
            write_script(folder, hosts, "hosts"),
            write_script(folder, "hosts: files\npasswd: files\ngroup: files\n", "nsswitch.conf"),
        ]

    def ip(self, node, command, program="ip"):
        run([program, "-n", self.names[node], *command.split()])

    def on(self, node, command, host_name=None, shm_options="size=64m"):
        """`command`, made to run on a node."""
        isolate = ["ip", "netns", "exec", self.names[node], "unshare", "--mount", "--uts", "sh", "-c", _SETUP, "sh"]
        return [*isolate, host_name or f"node{node}", shm_options, *self.lookups, *command]

    def torchrun(self, script, counts, host_names=(None, None), shm_options=("size=64m", "size=64m")):
        """Start an agent on each node, with `counts[node]` ranks."""
        agents = []
        for node, count in enumerate(counts):
            job = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={count}", f"--master-addr={ADDRESSES[0]}"]
            # A node cannot see another's processes, unless it is to pass for the same host.
            alone = [] if host_names[node] else ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
            agent = [*alone, sys.executable, "-m", "torch.distributed.run", *job, script]
            command = self.on(node, agent, host_names[node], shm_options[node])
            agents.append(self.stack.enter_context(started(command, ENVIRONMENT)))
        return agents


@contextlib.contextmanager
def two_nodes(folder):
    """A `Cluster`, or a skipped test where there can be none."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need the programs ip and unshare")
    with contextlib.ExitStack() as stack:
        try:
            made = Cluster(stack, folder)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        yield made


def reports(*outputs):
    """The lines that ranks have printed for the test."""
    return sorted(line for output in outputs for line in output.splitlines() if line.startswith("report"))
