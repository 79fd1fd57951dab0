"""The demo and the custom backend, run as a user would run them."""

import sys

import pytest
from support import ROOT, run, torchrun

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
