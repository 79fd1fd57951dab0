"""The demo and the custom backend, run as a user would run them."""

import signal
import sys
from pathlib import Path

import psutil
import pytest
from cluster import nodes
from support import ROOT, run, started, torchrun

from compmodel.transport.procfs import is_alive
from compmodel.waiting import Deadline, wait

pytestmark = pytest.mark.slow


EXAMPLES = ROOT / "examples"


def results(output):
    return [line for line in output.splitlines() if line.startswith(("epoch", "accuracy"))]


def test_two_ranks_train_to_the_numbers_of_one_process():
    alone, together = run([sys.executable, EXAMPLES / "digits.py"]), run([*torchrun(2), EXAMPLES / "digits.py"])
    assert "ranks: 2, backend: gloo, transport: shared memory" in together
    assert results(together) == results(alone)
    _, accuracy, _, count, _ = results(together)[-1].split()
    assert float(accuracy) > 0.9
    assert count == "357"


def test_a_backend_with_only_all_reduce_conforms():
    script = EXAMPLES / "custom_backend.py"
    assert len(script.read_text().splitlines()) < 100
    assert "conforms" in run([sys.executable, script])


def test_ending_the_hosts_script_leaves_nothing(tmp_path):
    with nodes(tmp_path, 1):  # This skips the test where there can be no hosts.
        pass
    with started([sys.executable, ROOT / "scripts/hosts.py", "sh", "-c", "echo up; exec sleep 99"]) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["up\n"] * 2
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.terminate()
        assert script.wait(20) == 128 + signal.SIGTERM
        deadline = Deadline(10)
        wait(lambda: not any(map(is_alive, descendants)) or deadline.has_passed())
        assert not any(map(is_alive, descendants))
    assert not list(Path("/run/netns").glob(f"compmodel-{script.pid}-*"))
