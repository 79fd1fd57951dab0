"""The training examples give on two ranks what they give in one process."""

import contextlib
import io
import re
import runpy
import shutil
import signal
import sys

import pytest
import support
import torch
from support import BACKEND, ROOT
from torch.optim.optimizer import register_optimizer_step_post_hook

import compmodel as cm

pytestmark = pytest.mark.slow


on_gloo = pytest.mark.skipif(BACKEND != "gloo", reason="the example does not depend on the backend")


class Terminated(BaseException):
    """Stands for the death by SIGTERM of a rank that later tests need."""


def run_here(name, *arguments):
    """What an example prints, and what its progress bars show, as the main script of this process."""
    argv, sys.argv = sys.argv, [name, *map(str, arguments)]
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as bars,
            contextlib.suppress(Terminated),
        ):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    finally:
        sys.argv = argv
        if plugin := sys.modules.get("compmodel.ignite"):
            plugin.uninstall()
    return output.getvalue(), bars.getvalue()


def run_until_signalled(step, *command):
    """As `run_here`, with SIGTERM to rank 1 in that step of the optimizer. It also returns the number of steps."""
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == step and cm.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def terminate(*_):
        raise Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        with register_optimizer_step_post_hook(count):
            return *run_here(*command), len(steps)
    finally:
        signal.signal(signal.SIGTERM, previous)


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
        return run_until_signalled(signalled_at, "ignite_engine.py", "--epochs=3", "--output", folder)

    alone, _, all_steps = train(tmp_path / "alone")
    (stopped, bars, steps), other = two.run(train, tmp_path / "two", 33)
    assert steps == 33 and "Epoch [1/3]" in bars and other[::2] == ("", 33) and "Epoch" not in other[1]
    (resumed, _, steps), _ = two.run(train, tmp_path / "two")
    assert "resuming after iteration 33" in resumed and steps == all_steps - 33
    assert len(numbers(report, alone)) == 12
    assert numbers(report, stopped + resumed) == pytest.approx(numbers(report, alone), abs=1e-4)
    assert [steps for *_, steps in two.run(train, tmp_path / "two")] == [0, 0]
    # At an epoch's last batch, and with one more epoch than was first asked for.
    (stopped, *_), _ = two.run(run_until_signalled, 24, "ignite_engine.py", "--epochs=2", "--output", tmp_path / "end")
    (resumed, _, steps), _ = two.run(train, tmp_path / "end")
    assert steps == all_steps - 24 and numbers(report, stopped + resumed) == pytest.approx(
        numbers(report, alone), abs=1e-4
    )


@on_gloo
def test_fine_tuning_resumes_bit_for_bit(two, tmp_path):
    pytest.importorskip("transformers")
    (text := tmp_path / "text").write_text((ROOT / "docs/checkpoints.md").read_text()[:700])

    def train(folder, signalled_at=None):
        options = "--epochs=1", "--length=16", "--batch-size=2", "--text", text, "--output", tmp_path / folder
        return run_until_signalled(signalled_at, "fine_tune.py", *options)

    (whole, _, all_steps), _ = two.run(train, "whole", timeout=280)
    (stopped, _, steps), _ = two.run(train, "stopped", 1, timeout=280)
    (resumed, _, rest), _ = two.run(train, "stopped", timeout=280)
    assert (steps, rest) == (1, all_steps - 1) and rest and "resuming after step 1" in resumed
    assert "held-out" not in stopped and resumed.splitlines()[-1] == whole.splitlines()[-1]
    first, second = (cm.load_checkpoint(tmp_path / folder, "model") for folder in ("whole", "stopped"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    shutil.rmtree(tmp_path)  # It holds gigabytes.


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
