"""`compmodel run`."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import needs_fsdp2, run, started, torchrun, write_script

from compmodel import cli

RUN = ["-m", "compmodel", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "package"),
    [
        pytest.param("torch", "torchmetrics", marks=needs_fsdp2),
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
    assert (plain, ours) == ("ProcessGroup", "CompmodelGroup")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_the_script_is_main_with_its_own_arguments_folder_and_exit_code(tmp_path):
    write_script(tmp_path, "VALUE = 7", "neighbour.py")
    script = write_script(tmp_path, "import sys, neighbour\nprint(__name__, sys.argv[1:])\nsys.exit(neighbour.VALUE)")
    assert run([sys.executable, *RUN, script, "--help", "-m", "x"], check=False) == (
        7,
        "__main__ ['--help', '-m', 'x']\n",
    )


def test_a_script_that_is_not_there(capsys):
    assert cli.main(["run", "trian.py"]) == 2
    assert "no file 'trian.py'" in capsys.readouterr().err


@pytest.mark.slow
def test_another_backend_is_left_alone_and_status_sees_the_job(tmp_path, capsys):
    script = """
        import time, torch.distributed as dist

        class Other(dist.ProcessGroup):
            group_name = "other"
            _set_group_name = _set_group_desc = lambda *_: None

        def sleep_in_the_script():
            print("running on", type(dist.group.WORLD).__name__, flush=True)
            time.sleep(60)

        dist.Backend.register_backend("other", lambda store, rank, size, timeout: Other(rank, size), devices=["cpu"])
        dist.init_process_group("other")
        sleep_in_the_script()
    """
    with started([*torchrun(2), *RUN, write_script(tmp_path, script, "elsewhere.py")]) as job:
        lines = (line for line in job.stdout if "running on" in line)
        assert [next(lines), next(lines)] == ["running on Other\n"] * 2
        cli.main(["status"])
    assert re.search(r"(?s)'elsewhere.py' on 2 ranks\n  ranks 0-1 .*in sleep_in_the_script", capsys.readouterr().out)
