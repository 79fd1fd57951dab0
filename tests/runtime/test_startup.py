"""Starting, adopting and ending, under real launchers."""

import contextlib
import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist
from support import mpiexec, run, started, torchrun, write_script

import compmodel as cm
from compmodel.transport.shm import segment

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def here():
    """Calls in the test's own process, which no launcher started."""
    cm.finalize()
    yield
    cm.finalize()


def test_a_script_runs_alone_without_a_launcher(here):
    assert (cm.get_rank(), cm.get_world_size(), cm.get_local_rank(), cm.get_nnodes()) == (0, 1, 0, 1)
    assert (cm.backend(), cm.all_gather(1), cm.all_reduce(2, "mean")) == ("serial", [1], 2.0)
    assert not dist.is_initialized()
    cm.initialize("gloo")
    assert (cm.backend(), dist.get_world_size()) == ("gloo", 1)
    with pytest.raises(cm.SetupError, match="already running on gloo"):
        cm.initialize("serial")
    cm.finalize()
    assert not dist.is_initialized()


def test_getters_answer_from_the_environment_or_raise(here, monkeypatch, capsys):
    cm.barrier()  # Having been alone once must not hide a launcher.
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    before = dict(os.environ)
    assert (cm.get_rank(), cm.get_world_size()) == (1, 4)
    with pytest.raises(cm.SetupError, match="local_rank is not known yet"):
        cm.get_local_rank()
    cm.show_config()
    assert "launcher: torchrun\nbackend: " in capsys.readouterr().out
    with pytest.raises(cm.SetupError, match="MASTER_ADDR is not set"):
        cm.barrier()
    assert dict(os.environ) == before


def test_a_lone_rank_of_one_launcher_is_overtaken_by_another(here, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert cm.all_gather(1) == [1]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert cm.get_world_size() == 4


def test_a_rank_that_never_joins_is_named(here):
    with pytest.raises(cm.CollectiveTimeout, match="ranks 1-2 did not join within 0.2 s"):
        cm.initialize("gloo", timeout=0.2, rank=0, world_size=3, init_method=f"tcp://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("caller", [0, 1])
def test_under_torchrun_a_first_call_on_one_rank_only_fails_when_the_other_exits(tmp_path, caller):
    script = write_script(tmp_path, f"import compmodel as cm\nif cm.get_rank() == {caller}: cm.broadcast(1)")
    code, output = run([*torchrun(2), script], check=False, timeout=60)
    assert code != 0
    assert f"PeerError: rank {1 - caller} did not join, and a rank on this host has exited" in output
    assert f"rank {caller} was joining at script.py:2" in output


@pytest.mark.parametrize("wrapper", [[], ["--no-python", "sh", "-c", '"$0" "$1"; exit $?', sys.executable]])
def test_under_torchrun_a_rank_that_is_only_slow_to_join_is_waited_for(tmp_path, wrapper):
    script = "import time, compmodel as cm\ntime.sleep(3 * cm.get_rank())\nprint('sum', cm.all_reduce(1))"
    assert run([*torchrun(2, *wrapper), write_script(tmp_path, script)]).count("sum 2") == 2


def test_the_default_group_runs_beside_compmodels_and_may_be_destroyed(pair):
    def check():
        cm.finalize()
        assert not dist.is_initialized()
        if cm.get_rank() == 0:
            assert cm.get_world_size() == 2
        assert cm.all_reduce(1) == 2
        offered = dist.group.WORLD
        cm.initialize()
        assert dist.group.WORLD is offered is not None
        total = torch.ones(1)
        work = dist.all_reduce(total, async_op=True)
        assert cm.all_reduce(2) == 4
        work.wait()
        assert total == 2
        dist.destroy_process_group()
        assert cm.all_reduce(1) == 2

    pair.run(check)


def test_the_programs_own_group_is_adopted_and_outlives_finalize(pair, tmp_path):
    def check():
        cm.finalize()
        rank = 1 - cm.get_rank()  # Not what the environment says.
        dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2)
        assert cm.get_rank() == rank
        assert cm.all_gather(rank) == [0, 1]
        assert cm.get_local_rank() == rank
        cm.finalize()
        dist.barrier()
        dist.destroy_process_group()

    pair.run(check)


def test_a_torchrun_restart_rejoins(tmp_path):
    script = """
        import os, compmodel as cm

        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert cm.all_gather(attempt) == [attempt] * 2
        if attempt == 0 and cm.get_rank() == 1:
            os._exit(1)
        cm.initialize()
        print("attempt", attempt, "sum", cm.all_reduce(1), flush=True)
    """
    output = run([*torchrun(2, "--max-restarts=1", "--monitor-interval=0.1"), write_script(tmp_path, script)])
    assert output.count("attempt 1 sum 2") == 2


def test_the_lines_that_ranks_print_stay_whole(tmp_path):
    script = """
        import compmodel as cm

        for _ in range(300):
            cm.barrier()
            print(*"words")
    """
    assert run([*torchrun(2), write_script(tmp_path, script)]).count("w o r d s\n") == 600


REPORT = """
    import sys, compmodel as cm

    cm.initialize(sys.argv[1])
    sys.stdout.write(f"{cm.backend()} {cm.all_gather((cm.get_local_rank(), cm.get_nproc_per_node()))}\\n")
"""


def test_under_torchrun_ranks_meet_on_another_port_than_the_agents(tmp_path):
    script = f"""
        import os, compmodel as cm

        for port in ({free_port()}, os.environ["MASTER_PORT"]):
            cm.initialize(init_method=f"tcp://localhost:{{port}}", timeout=60)
            print("sum", cm.all_reduce(1))
            cm.finalize()
    """
    assert run([*torchrun(2), write_script(tmp_path, script)]).count("sum 2") == 4


def test_gloo_starts_under_mpiexec(tmp_path):
    assert run([*mpiexec(2), write_script(tmp_path, REPORT), "gloo"]) == "gloo [(0, 2), (1, 2)]\n" * 2


def test_gloo_starts_from_the_variables_of_a_slurm_step(tmp_path):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    command = [sys.executable, write_script(tmp_path, REPORT), "gloo"]
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(started(command, {**step, "SLURM_PROCID": rank})) for rank in "01"]
        assert [task.communicate(timeout=60)[0] for task in tasks] == ["gloo [(0, 2), (1, 2)]\n"] * 2


@pytest.mark.parametrize(
    "start",
    [
        "from lightning_fabric import Fabric; job = Fabric(accelerator='cpu', devices=2); job.launch(); rank = job.global_rank",
        "from accelerate import Accelerator; job = Accelerator(cpu=True); rank = job.process_index",
    ],
    ids=["fabric", "accelerate"],
)
def test_inside_another_frameworks_script(tmp_path, start):
    script = f"""
        import sys, torch, compmodel as cm

        {start}
        assert (cm.get_rank(), cm.get_local_rank()) == (rank, rank)
        gathered = cm.all_gather_cat(torch.full((rank + 1,), rank))
        sys.stdout.write(f"gathered {{gathered.tolist()}} {{cm.get_transport()}}\\n")
    """
    # Fabric starts its own ranks.
    launcher = [sys.executable] if "Fabric" in start else torchrun(2)
    assert run([*launcher, write_script(tmp_path, script)]).count("gathered [0, 1, 1] shared memory") == 2


def test_the_shared_memory_switch_as_people_type_it(monkeypatch):
    for typed in ("0", " Off\r", "FALSE"):
        monkeypatch.setenv("COMPMODEL_SHM", typed)
        assert segment.obstacle().startswith("COMPMODEL_SHM=")
    monkeypatch.setenv("COMPMODEL_SHM", "disabled")
    with pytest.raises(cm.SetupError, match="neither 0 nor 1"):
        segment.obstacle()


ASKING_WORKERS = """
    import sys, torch, torch.distributed as dist, compmodel as cm

    class Places(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield f"{cm.get_rank()} of {cm.get_world_size()} has {list(cm.shard(range(4)))}"

    def main(rank, address=None):
        if address:
            dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
            cm.get_rank()
        else:
            cm.barrier()
        for place in torch.utils.data.DataLoader(Places(), None, num_workers=1, multiprocessing_context="spawn"):
            print(f"rank {rank}'s worker: {place}")

    if __name__ == "__main__":
        if sys.argv[1] == "xla":
            import torch_xla
            torch_xla.launch(main)
        else:
            cm.get_rank()
            torch.multiprocessing.spawn(main, (sys.argv[2],), nprocs=2)
"""


@pytest.mark.parametrize("start", ["process group", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_spawned_dataloader_worker_knows_its_rank_without_a_launcher(tmp_path, start):
    script = write_script(tmp_path, ASKING_WORKERS)
    output = run([sys.executable, script, start, (tmp_path / "store").as_uri()], {"CPU_NUM_DEVICES": "2"})
    assert "rank 0's worker: 0 of 2 has [0, 1]" in output
    assert "rank 1's worker: 1 of 2 has [2, 3]" in output


def test_a_rank_that_lightning_starts_knows_its_place_before_fit(tmp_path):
    pytest.importorskip("lightning_fabric")
    script = """
        import compmodel as cm, lightning_fabric
        early = cm.get_rank()
        if early:
            try:
                cm.barrier()
            except cm.SetupError as error:
                print(error)
        lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
        print("ranks", cm.all_gather(early))
    """
    printed = run([sys.executable, write_script(tmp_path, script)])
    assert printed.count("ranks [0, 1]") == 2 and "after Lightning has made its process group" in printed
