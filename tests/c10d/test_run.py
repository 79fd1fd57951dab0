"""`compmodel run`."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import run, started, torchrun, write_script

from compmodel import cli

RUN = ["-m", "compmodel", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "package"),
    [
        ("torch", "torchmetrics"),
        ("accelerate", "accelerate"),
        ("lightning", "lightning"),
        ("trainer", "transformers"),
    ],
)
def test_an_unchanged_script_gives_what_it_gives_on_gloo(tmp_path, program, package):
    pytest.importorskip(package)

    def result(*how):
        script = [Path(__file__).with_name("unchanged_script.py"), program, tmp_path / str(len(how))]
        printed = run([*torchrun(2), *how, *script], {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
        return json.loads(re.search("^result (.*)", printed, re.MULTILINE)[1])

    (plain, expected), (ours, found) = result(), result(*RUN)
    assert (plain, ours) == ("ProcessGroupGloo", "Backend")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_the_script_is_main_with_its_own_arguments_folder_and_exit_code(tmp_path):
    write_script(tmp_path, "VALUE = 7", "neighbour.py")
    script = write_script(tmp_path, "import sys, neighbour\nprint(__name__, sys.argv[1:])\nsys.exit(neighbour.VALUE)")
    assert run([sys.executable, *RUN, script, "--help", "-m", "x"], check=False) == (
        7,
        "__main__ ['--help', '-m', 'x']\n",
    )


def test_it_serves_the_cpu_half_of_a_mixed_group(tmp_path):
    script = """
        import torch, torch.distributed as dist

        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
        dist.init_process_group("cpu:gloo,cuda:other", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.get_backend(), [type(dist.get_backend_impl(device=torch.device(d))).__name__ for d in ("cpu", "cuda")])
    """
    printed = run([sys.executable, *RUN, write_script(tmp_path, script)])
    assert "cpu:gloo,cuda:other ['Backend', 'ProcessGroupGloo']" in printed


def test_a_script_that_is_not_there(capsys):
    assert cli.main(["run", "trian.py"]) == 2
    assert "no file 'trian.py'" in capsys.readouterr().err


@pytest.mark.slow
def test_another_backend_is_left_alone_and_status_sees_the_job(tmp_path, capsys):
    script = """
        import time, torch.distributed as dist

        def sleep_in_the_script():
            print("running on", type(dist.get_backend_impl()).__name__, flush=True)
            time.sleep(60)

        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
        dist.init_process_group("other")
        sleep_in_the_script()
    """
    with started([*torchrun(2), *RUN, write_script(tmp_path, script, "elsewhere.py")]) as job:
        lines = (line for line in job.stdout if "running on" in line)
        assert [next(lines), next(lines)] == ["running on ProcessGroupGloo\n"] * 2
        cli.main(["status"])
    assert re.search(r"(?s)'elsewhere.py' on 2 ranks\n  ranks 0-1 .*in sleep_in_the_script", capsys.readouterr().out)
