"""The distributed tests in torch's own wheel. Those that need a GPU, or another backend, skip themselves."""

import json
import sys
from pathlib import Path

import pytest
from support import run

pytest.importorskip("expecttest")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# These pass on gloo. Each expects an error, which compmodel raises in its own words.
GLOOS_WORDING = {
    "test_barrier_timeout_full_group": "looks for ' Timed out ', ' closed ' or ' timeout '",
    "test_monitored_barrier_gloo": "looks for 'failed to pass monitoredBarrier'",
    "test_monitored_barrier_gloo_subgroup": "looks for 'failed to pass monitoredBarrier'",
    "test_monitored_barrier_gloo_rank_0_timeout": "looks for 'timed out in monitoredBarrier', after a timeout of 0",
}
# torch's C++ names a group after the type of its backend, and has no type for a plugin's own name.
BUILT_IN_NAME = {"test_ddp_logging_data_cpu": "compares get_backend() with the name that DDP's C++ has logged"}


def outcomes(mode, folder):
    printed = run([sys.executable, Path(__file__).with_name("torch_suite.py"), mode, folder / "suite"], timeout=800)
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    passed = [name for name, outcome in found.items() if outcome == "passed"]
    return passed, {name: outcome for name, outcome in found.items() if outcome not in ("passed", "skipped")}


def test_by_its_own_name(tmp_path):
    passed, failed = outcomes("compmodel", tmp_path)
    assert {name: outcome for name, outcome in failed.items() if name not in BUILT_IN_NAME} == {}
    assert len(passed) >= 60


def test_under_gloos_name_which_adds_the_tests_that_ask_for_gloo(tmp_path):
    passed, failed = outcomes("replaced", tmp_path)
    assert {name: outcome for name, outcome in failed.items() if name not in GLOOS_WORDING | BUILT_IN_NAME} == {}
    assert len(passed) >= 80
