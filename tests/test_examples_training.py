"""The training examples give on two ranks what they give in one process."""

import contextlib
import io
import re
import runpy
import signal
import sys

import pytest
import support
from support import BACKEND, ROOT
from torch.optim.optimizer import register_optimizer_step_post_hook

import compmodel as cm

pytestmark = pytest.mark.slow


on_gloo = pytest.mark.skipif(BACKEND != "gloo", reason="the example does not depend on the backend")


def run_here(name, *arguments):
    """What an example prints, and what its progress bars show, as the main script of this process."""
    argv, sys.argv = sys.argv, [name, *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as bars:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    finally:
        sys.argv = argv
        if plugin := sys.modules.get("compmodel.ignite"):
            plugin.uninstall()
    return output.getvalue(), bars.getvalue()


def numbers(pattern, output):
    return [float(number) for line in re.findall(pattern, output) for number in line]


@pytest.fixture
def two(rank_pools):
    ranks = rank_pools(2, BACKEND)
    ranks.run(support.restore_limits)
    ranks.restart(timeout=120)
    return ranks


@pytest.mark.every_backend
def test_any_backend_under_its_own_launcher():
    script, report = ROOT / "examples" / "any_backend.py", r"test loss ([\d.]+), (\d+) of (\d+) correct"
    launchers = {"gloo": support.torchrun, "mpi": support.mpiexec, "horovod": support.horovodrun}
    start = [*launchers[BACKEND](2), script] if BACKEND in launchers else [sys.executable, script, "--spawn=2"]
    output = support.run([*start, BACKEND, "--epochs=2"])
    alone = numbers(report, run_here(script.name, "serial", "--epochs=2")[0])
    assert f"backend {BACKEND}, world size 2" in output and "epoch 2: 100%" in output
    assert numbers(report, output) == pytest.approx(alone, abs=1e-4)
    assert alone[-1] == 297 and alone[-2] > 240


@on_gloo
def test_the_ignite_engine_resumes_where_a_signal_stopped_it(two, tmp_path):
    pytest.importorskip("ignite")
    report = r"epoch (\d): loss ([\d.]+), accuracy ([\d.]+), auc ([\d.]+)"

    def train(folder, signalled_at=None):
        steps = []

        def count(*_):
            steps.append(None)
            if len(steps) == signalled_at and cm.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)

        with register_optimizer_step_post_hook(count):
            return *run_here("ignite_engine.py", "--epochs=3", "--output", folder), len(steps)

    alone, _, all_steps = train(tmp_path / "alone")
    (stopped, bars, steps), other = two.run(train, tmp_path / "two", 33)
    assert steps == 33 and "Epoch [1/3]" in bars and other == ("", "", 33)
    (resumed, _, steps), _ = two.run(train, tmp_path / "two")
    assert "resuming after iteration 33" in resumed and steps == all_steps - 33
    assert len(numbers(report, alone)) == 12
    assert numbers(report, stopped + resumed) == pytest.approx(numbers(report, alone), abs=1e-4)
    assert [steps for *_, steps in two.run(train, tmp_path / "two")] == [0, 0]


@on_gloo
def test_hugging_face_generation_is_gathered_in_order(two):
    pytest.importorskip("transformers")
    prompts = ["The sea", "A café in Paris is", "To be, or not to be,"]
    alone, _ = run_here("huggingface.py", "--new-tokens=4", *prompts)
    assert all(line[1:].startswith(prompt) for line, prompt in zip(alone.splitlines()[::2], prompts, strict=True))
    (output, bars), (others, other_bars) = two.run(run_here, "huggingface.py", "--new-tokens=4", *prompts)
    assert (output, others) == (alone, "")
    assert "generating" in bars and "generating" not in other_bars
    (output, _), _ = two.run(run_here, "huggingface.py", "--new-tokens=4", prompts[0])
    assert output.splitlines()[0] == alone.splitlines()[0]


@on_gloo
def test_a_learner_takes_rollouts_from_two_workers(rank_pools):
    (ranks := rank_pools(3, BACKEND)).run(support.restore_limits)
    ranks.restart(timeout=120)
    first, last = numbers(r"([\d.]+) at first, ([\d.]+) at the end", ranks.run(run_here, "rollouts.py")[0][0])
    assert 6 <= last < first
