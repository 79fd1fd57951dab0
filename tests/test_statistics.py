"""`cm.stats`, and calls in the profiler's traces."""

import time

import pytest
import torch
from support import BACKEND
from training.helpers import mlp, noise

import compmodel as cm


@pytest.mark.every_backend
def test_each_rank_is_charged_for_its_own_lateness(trio):
    def check():
        cm.barrier()
        before = cm.stats().delay_by_rank
        for step in range(8):
            time.sleep({1: 0.04, 2: 0.16}.get(cm.get_rank(), 0) * (step % 2 + 1 == cm.get_rank()))
            cm.all_reduce(torch.ones(50_000))
        report = cm.stats()
        return [report.delay_by_rank[rank] - before[rank] for rank in range(3)], report

    (delays, report), *others = trio.run(check)
    assert [other for _, other in others] == [report] * 2
    assert delays[2] > 0.5 and delays[2] > delays[1] > 0.1 and delays[0] < delays[2] / 2
    line = next(line for line in report.lines if line.call == "all_reduce")
    assert (line.calls, line.bytes) == (8, 8 * 3 * 200_000) and line.waited > 0.6
    assert line.line.startswith("test_statistics.py:") and line.line in str(report)


def test_lateness_in_a_groups_only_call_and_in_stats_itself(pair):
    def check():
        group = cm.new_group([0, 1])
        time.sleep(0.5 * cm.get_rank())
        cm.barrier(group=group)
        return cm.stats()

    report = pair.run(check)[0]
    assert report.delay_by_rank[1] > 0.4
    assert str(report).startswith("rank 1 has kept the others waiting longest")


def test_memory_stays_bounded_under_generated_code(pair):
    def check():
        for number in range(4200):
            exec("\n" * (number % 7) + "cm.barrier()", {"cm": cm})
        return len(cm.runtime.session.current.world.comm.activity.lines)

    assert max(pair.run(check)) <= 4096


@pytest.mark.skipif(BACKEND != "gloo", reason="it uses send")
def test_calls_show_in_the_profiler(pair):
    def check():
        model = cm.auto_model(mlp())
        with torch.profiler.profile() as profile:
            cm.all_gather(1)
            cm.recv(0) if cm.get_rank() else cm.send(1, 1)
            model(noise(2, 4)).sum().backward()
        return {event.name.removeprefix("compmodel::") for event in profile.events() if "compmodel::" in event.name}

    common = {"all_gather", "average_gradients", "all_reduce"}
    assert pair.run(check) == [common | {"send"}, common | {"recv"}]
