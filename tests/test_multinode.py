"""torchrun agents on separate nodes: network namespaces, each with its own host name and /dev/shm."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from support import run, started, write_script

# The two ends of one cable. Neither is reachable from outside the namespaces.
ADDRESSES = ("192.0.2.1", "192.0.2.2")


class Cluster:
    def __init__(self, stack):
        self.stack = stack
        self.names = [f"compmodel-{os.getpid()}-{node}" for node in range(2)]
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        self.ip(0, f"link add eth0 type veth peer name eth0 netns {self.names[1]}")
        for node, address in enumerate(ADDRESSES):
            for command in ("link set lo up", f"address add {address}/30 dev eth0", "link set eth0 up"):
                self.ip(node, command)

    def ip(self, node, command):
        run(["ip", "-n", self.names[node], *command.split()])

    def start(self, script, counts, host_names=("node0", "node1"), shm_options=("size=64m", "size=64m")):
        agents = []
        for node, count in enumerate(counts):
            hosts = write_script(
                os.path.dirname(script),
                "".join(f"{a} node{n}\n" for n, a in enumerate(ADDRESSES)) + "127.0.0.1 localhost\n",
                "hosts",
            )
            # Names are resolved from this file alone, so that nothing asks a name server.
            lookups = write_script(os.path.dirname(script), "hosts: files\npasswd: files\n", "nsswitch.conf")
            setup = (
                'hostname "$1" && mount -t tmpfs -o "$2" tmpfs /dev/shm && mount --bind "$3" /etc/hosts && '
                'mount --bind "$4" /etc/nsswitch.conf && shift 4 && exec "$@"'
            )
            isolate = ["ip", "netns", "exec", self.names[node], "unshare", "--mount", "--uts", "sh", "-c", setup, "sh"]
            job = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={count}", f"--master-addr={ADDRESSES[0]}"]
            command = [
                *isolate,
                host_names[node],
                shm_options[node],
                hosts,
                lookups,
                sys.executable,
                "-m",
                "torch.distributed.run",
                *job,
                script,
            ]
            agents.append(self.stack.enter_context(started(command, {"GLOO_SOCKET_IFNAME": "eth0"})))
        return agents


@pytest.fixture
def cluster():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need the programs ip and unshare")
    with contextlib.ExitStack() as stack:
        try:
            made = Cluster(stack)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        yield made


def reports(agents):
    outputs = [agent.communicate(timeout=200)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    return sorted(line for output in outputs for line in output.splitlines() if line.startswith("report"))


def test_nodes_with_unequal_rank_counts(cluster, tmp_path):
    script = """
        import compmodel as cm
        from compmodel.testing import check_backend

        check_backend("gloo")
        local = cm.new_group([0, 1])
        place = cm.get_rank(), cm.hostname(), cm.get_node_rank(), cm.get_nnodes(), cm.get_local_rank(), cm.get_nproc_per_node()
        print(f"report {place} {cm.get_transport()}; {local.is_member and local.transport}")
        cm.barrier()
    """
    across, within = "backend (the ranks are not all on one host)", "shared memory (the ranks share a host)"
    assert reports(cluster.start(write_script(tmp_path, script), (2, 1))) == [
        f"report (0, 'node0', 0, 2, 0, 2) {across}; {within}",
        f"report (1, 'node0', 0, 2, 1, 2) {across}; {within}",
        f"report (2, 'node1', 1, 2, 0, 1) {across}; False",
    ]


@pytest.mark.parametrize("first_shm", ["size=64m", "size=64k", "ro"], ids=["separate", "full", "read-only"])
def test_equal_host_names_prove_nothing(cluster, tmp_path, first_shm):
    script = """
        import os, compmodel as cm

        print("report", cm.all_reduce(1), cm.get_transport().split(" (")[:2], os.listdir("/dev/shm"))
    """
    agents = cluster.start(write_script(tmp_path, script), (1, 1), ("node0", "node0"), (first_shm, "size=64m"))
    assert reports(agents) == ["report 2 ['backend', '/dev/shm cannot be used'] []"] * 2


def test_a_cut_link_ends_in_an_error_by_the_timeout(cluster, tmp_path):
    script = """
        import time, torch, compmodel as cm

        cm.barrier()
        print("running", flush=True)
        try:
            while True:
                start = time.monotonic()
                cm.all_reduce(torch.ones(1_000_000), timeout=2)
        except cm.CollectiveTimeout as error:
            cm.finalize()
            print("report", time.monotonic() - start < 10, error, flush=True)
    """
    agents = cluster.start(write_script(tmp_path, script), (1, 1))
    for agent in agents:
        next(line for line in agent.stdout if line.startswith("running"))
    cluster.ip(1, "link set eth0 down")
    for node, agent in enumerate(agents):
        report = next(line for line in agent.stdout if line.startswith("report"))
        assert report.startswith(f"report True rank {1 - node} did not arrive within 2 s")
