"""torchrun agents on separate nodes."""

import pytest
from cluster import nodes, reports
from support import write_script

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with nodes(tmp_path) as made:
        yield made


def finished(agents):
    outputs = [agent.communicate(timeout=200)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    return reports(*outputs)


def test_nodes_with_unequal_rank_counts(cluster, tmp_path):
    script = """
        import torch, compmodel as cm
        from compmodel.testing import check_backend

        check_backend("gloo")
        cm.initialize()
        total = torch.ones(1)
        torch.distributed.all_reduce(total, group=torch.distributed.new_group())
        local = cm.new_group([0, 1])
        assert total == 3 and (not local.is_member or cm.all_reduce(1, group=local) == 2)
        place = cm.get_rank(), cm.hostname(), cm.get_node_rank(), cm.get_nnodes(), cm.get_local_rank(), cm.get_nproc_per_node()
        print(f"report {place} {cm.get_transport()}; {local.is_member and local.transport}")
        cm.barrier()
    """
    across = "two levels (shared memory within 2 hosts, and direct connections between them)"
    within = "shared memory (the ranks share a host)"
    assert finished(cluster.torchrun(write_script(tmp_path, script), (2, 1))) == [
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
    agents = cluster.torchrun(write_script(tmp_path, script), (1, 1), ("node0", "node0"), (first_shm, "size=64m"))
    assert finished(agents) == ["report 2 ['direct', '/dev/shm cannot be used'] []"] * 2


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
    agents = cluster.torchrun(write_script(tmp_path, script), (1, 1))
    for agent in agents:
        next(line for line in agent.stdout if line.startswith("running"))
    cluster.ip(1, "link set eth0 down")
    for node, agent in enumerate(agents):
        report = next(line for line in agent.stdout if line.startswith("report"))
        assert report.startswith(f"report True rank {1 - node} did not arrive within 2 s")


def test_a_death_in_the_middle_of_a_transfer_is_named_without_waiting_for_the_timeout(cluster, tmp_path):
    script = """
        import os, signal, threading, torch, compmodel as cm

        value = torch.ones(30_000_000)
        cm.barrier()
        if cm.get_rank() == 1:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        try:
            cm.broadcast(value, src=1)
        except cm.PeerError as error:
            print("report", error, flush=True)
    """
    # On so slow a link, the first step is still under way.
    cluster.limit(1, "20mbit")
    survivor, _ = cluster.torchrun(write_script(tmp_path, script), (1, 1))
    report = next(line for line in survivor.stdout if line.startswith("report"))
    assert report.startswith("report rank 1 died, or has exited")


def test_hosts_that_cannot_connect_are_told_what_to_set_within_seconds(cluster, tmp_path):
    script = """
        import time, compmodel as cm

        start = time.monotonic()
        try:
            cm.barrier()
        except cm.SetupError as error:
            print("report", time.monotonic() - start < 40, "set GLOO_SOCKET_IFNAME" in str(error), flush=True)
            time.sleep(1)
    """
    agents = cluster.torchrun(write_script(tmp_path, script), (1, 1), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert finished(agents) == ["report True True"] * 2
