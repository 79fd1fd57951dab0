"""A real SLURM cluster of two nodes, with `srun`, `sbatch`, and other launchers inside an allocation."""

import os
import shlex
import shutil
import sys
import time

import pytest
from cluster import ENVIRONMENT, nodes, reports
from support import run, started, write_script

pytestmark = pytest.mark.slow


CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=node0
    SlurmUser=root
    AuthType=auth/none
    CredType=cred/none
    MpiDefault=none
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SlurmdParameters=config_overrides
    StateSaveLocation={folder}
    SlurmctldPidFile={folder}/controller.pid
    SlurmdPidFile={folder}/%n.pid
    SlurmdSpoolDir={folder}/%n-spool
    NodeName=node[0-1] CPUs=4
    PartitionName=all Nodes=ALL Default=YES
"""
PLACE = """
    import sys, torch, compmodel as cm
    from compmodel.runtime.getters import configuration

    cm.initialize(*sys.argv[1:], timeout=60)
    assert cm.all_reduce(torch.ones(100_000)).sum() == 100_000 * cm.get_world_size()
    place = cm.get_rank(), cm.hostname(), cm.get_node_rank(), cm.get_nnodes(), cm.get_local_rank(), cm.get_nproc_per_node()
    print("report", configuration()["launcher"], cm.backend(), *place)
"""
THREE_RANKS = ["0 node0 0 2 0 2", "1 node0 0 2 1 2", "2 node1 1 2 0 1"]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs one of SLURM's commands on the first node, and returns its output."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs SLURM's slurmctld, slurmd and srun")
    folder = tmp_path_factory.mktemp("slurm")
    environment = {**ENVIRONMENT, "SLURM_CONF": write_script(folder, CONFIGURATION.format(folder=folder), "slurm.conf")}
    # slurmd insists on a cgroup plugin. This one touches nothing unless tasks are confined, and here they are not.
    write_script(folder, "CgroupPlugin=cgroup/v1\n", "cgroup.conf")
    with nodes(folder) as cluster:
        for node, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
            (folder / f"node{node}-spool").mkdir(exist_ok=True)
            log = cluster.stack.enter_context((folder / f"{daemon}{node}.log").open("w"))
            cluster.stack.enter_context(started(cluster.on(node, [daemon, "-D"]), environment, stdout=log))

        def command(*words, env=None, **options):
            return run(cluster.on(0, words), {**environment, **(env or {})}, cwd=folder, **options)

        deadline = time.monotonic() + 30
        while command("sinfo", "--noheader", "--format=%D %T", check=False)[1] != "2 idle\n":
            assert time.monotonic() < deadline, [log.read_text() for log in folder.glob("*.log")]
            time.sleep(0.2)
        yield command


@pytest.fixture
def python(tmp_path):
    return [sys.executable, write_script(tmp_path, PLACE)]


@pytest.mark.parametrize(
    ("launcher", "backend", "found"),
    [
        (["srun", "-N2", "-n3"], "auto", "srun gloo"),
        (["srun", "-N2", "-n3", "--mpi=pmi2"], "mpi", "srun mpi"),
        (["salloc", "-N2", "-n3", "mpiexec"], "auto", "Hydra mpi"),
    ],
    ids=["srun", "srun with MPI", "mpiexec in an allocation"],
)
def test_nodes_with_unequal_rank_counts(slurm, python, launcher, backend, found):
    # With all of UCX's transports, MPICH's address can be longer than what SLURM's PMI reads at once.
    output = slurm(*launcher, *python, backend, env={"COMPMODEL_SHM": "0", "UCX_TLS": "tcp"})
    assert reports(output) == [f"report {found} {place}" for place in THREE_RANKS]
    assert "was not matched" not in output  # What MPICH says of a message that is never received.


def test_torchrun_inside_srun_gives_the_ranks(slurm, python):
    agent = [*python[:1], "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"]
    script = 'exec "$@" --node-rank=$SLURM_NODEID --nproc-per-node=$((2 - SLURM_NODEID)) "$0"'
    output = slurm("srun", "-N2", "-n2", "sh", "-c", script, python[1], *agent)
    assert reports(output) == [f"report torchrun gloo {place}" for place in THREE_RANKS]


def test_a_batch_script_without_srun_is_one_process(slurm, python, tmp_path):
    slurm("sbatch", "--wait", "-N2", "-n8", f"--output={tmp_path}/output", f"--wrap={shlex.join(python)}")
    assert reports((tmp_path / "output").read_text()) == ["report none serial 0 node0 0 1 0 1"]


def test_a_script_typed_into_an_interactive_step_is_one_process(slurm, python, tmp_path):
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{shlex.join(python)} > {tmp_path}/output; exit\n".encode())
    slurm("srun", "-N2", "-n3", "--pty", "sh", stdin=terminal, stdout=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert reports((tmp_path / "output").read_text()) == ["report srun gloo 0 node0 0 1 0 1"]


def test_a_task_that_ends_before_it_joins_is_named(slurm, tmp_path):
    script = write_script(tmp_path, "import compmodel as cm\nif cm.get_rank() != 2: cm.barrier(timeout=10)")
    code, output = slurm("srun", "-N2", "-n3", sys.executable, script, check=False)
    assert code != 0
    assert "rank 2 did not join within 10 s" in output
