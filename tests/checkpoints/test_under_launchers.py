"""Real launchers end real jobs, and no step is lost."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import nodes
from runs import PREEMPTED, check_no_step_is_lost
from runtime.test_slurm import slurm  # noqa: F401
from support import run, started, torchrun, write_script

pytestmark = pytest.mark.slow


def test_sigterm_to_torchrun_and_a_killed_rank(tmp_path):
    script, folder = write_script(tmp_path, PREEMPTED), tmp_path / "run"
    with started([*torchrun(2), script, folder, "wait"]) as job:
        lines = []
        while "waiting" not in "".join(lines[-1:]):
            lines.append(job.stdout.readline())
            assert lines[-1], "".join(lines)
        job.send_signal(signal.SIGTERM)
        output = "".join(lines) + job.communicate(timeout=120)[0]
    restarted = run([*torchrun(2, "--max-restarts=1"), script, folder, "kill"])
    assert restarted.count("resumed from") == 2
    check_no_step_is_lost(output + restarted)


def test_hosts_with_folders_of_their_own(tmp_path):
    """Rank 0 dies and its host's disk is lost. The other host has saved the copy that it kept."""
    source = PREEMPTED.replace(
        "sys.argv[1:]", f"f'{tmp_path}/{{os.environ['RUN']}}{{cm.hostname()}}', os.environ['FAULT']"
    )
    script, outputs = write_script(tmp_path, source), []
    with nodes(tmp_path) as cluster:
        for fault in ("kill", ""):
            agents = cluster.torchrun(script, (1, 1), env={"GLOO_SOCKET_IFNAME": "", "RUN": "on-", "FAULT": fault})
            outputs += [agent.communicate(timeout=180)[0] for agent in agents]
            if fault:
                (tmp_path / "on-node0").rename(tmp_path / "lost")
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    check_no_step_is_lost("".join(outputs))


def test_slurm_cancels_a_job(slurm, tmp_path):  # noqa: F811
    """It sends SIGTERM to every process of the step, the loader's workers too."""
    command, log = [sys.executable, write_script(tmp_path, PREEMPTED), tmp_path / "run"], tmp_path / "log"
    with ThreadPoolExecutor() as threads:
        job = threads.submit(slurm, "srun", "-N2", "-n2", "-Jtrain", f"--output={log}", *command, "wait", check=False)
        while not (log.exists() and log.read_text().count("waiting") == 2):
            assert not job.done(), job.result()
            time.sleep(0.1)
        slurm("scancel", "--name=train")
        assert job.result()[0] == 128 + signal.SIGTERM, job.result()
    check_no_step_is_lost(log.read_text() + slurm("srun", "-N2", "-n2", *command, "none"))
