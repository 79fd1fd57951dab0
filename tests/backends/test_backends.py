"""Each real backend: the conformance suite, its own launcher, and what is particular to it."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from exact import assert_exact
from support import BACKEND, horovodrun, mpiexec, run, torchrun, write_script

import compmodel as cm
from compmodel.testing import check_backend


@pytest.mark.every_backend
def test_conformance(rank_pools):
    requires = ["send"] if BACKEND == "xla" else ["groups", "send"]
    rank_pools(3, BACKEND).run(lambda: check_backend(BACKEND, requires=requires), timeout=240)


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND == "xla", reason="its ranks may be threads, which share a host name")
@pytest.mark.parametrize("trio", ["aba"], indirect=True)
def test_conformance_on_two_hosts(trio):
    assert all(transport.startswith("two levels") for transport in trio.run(cm.get_transport))
    trio.run(check_backend, BACKEND, timeout=240)


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_the_suite_catches_a_backend_that_has_lost_an_ability(pair, is_declared):
    def refuse(*arguments):
        raise cm.NotSupportedError("it is gone")

    def check():
        from compmodel.backends.native import GlooModel

        cm.register_backend("lesser", type("Lesser", (GlooModel,), {"subgroup": refuse if is_declared else None}))
        with pytest.raises((AssertionError, cm.Error), match="it is gone|has no groups"):
            check_backend("lesser", requires=[] if is_declared else ["groups"])

    pair.run(check)


def test_the_serial_model_conforms():
    check_backend("serial")


def test_the_suite_catches_a_backend_that_goes_through_float32(pair):
    def check():
        from compmodel.backends.native import GlooModel

        class Lossy(GlooModel):
            def broadcast(self, tensor, src):
                super().broadcast(tensor, src)()
                if self.topology.rank != src and len(tensor) > 100000:
                    cells = tensor[: len(tensor) // 4 * 4].clone().view(torch.int32)
                    tensor[: len(cells) * 4] = (cells + 2**25).float().int().sub(2**25).view(torch.uint8)

        cm.register_backend("lossy", Lossy)
        check_backend("lossy")

    with pytest.raises(cm.PeerError, match="AssertionError: broadcast of sample"):
        pair.run(check)


def test_a_backend_without_groups_refuses_them_on_either_transport(pair):
    def check():
        from compmodel.backends.native import GlooModel

        class Basic(GlooModel):
            subgroup = None

        cm.register_backend("basic", Basic)
        cm.finalize()
        cm.initialize("basic")
        if cm.get_rank() == 0:
            with pytest.raises(cm.NotSupportedError):
                cm.new_group([0])
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


@pytest.mark.every_backend
@pytest.mark.parametrize("pair", ["backend"], indirect=True)
def test_a_small_call_is_one_round(pair):
    def check():
        model = cm.runtime.session.joined().model
        value = {"loss": torch.tensor(0.5), "step": 3}
        for call in (cm.broadcast, cm.all_gather, cm.gather, cm.all_reduce, cm.all_gather_cat, cm.assert_same):
            link = cm.runtime.session.joined().world.comm.link
            with mock.patch.object(link, "block", wraps=link.block) as block:
                call(value)
            assert [made.args[1] for made in block.call_args_list] == [model.merge_frame], call

    pair.run(check)


LAUNCHED = """
    import sys, compmodel as cm

    def main(index=0):
        sys.stdout.write(f"found {cm.backend()} {cm.all_gather(cm.get_rank())}\\n")
        sys.stdout.flush()
        cm.barrier()
        if cm.get_rank() == 1:
            raise KeyError("the cause")
        cm.barrier()

    if __name__ == "__main__":
        if sys.argv[1] == "xla":
            import torch_xla
            torch_xla.launch(main)
        else:
            main()
"""
LAUNCHERS = {"gloo": torchrun(2), "mpi": mpiexec(2), "horovod": horovodrun(2), "xla": [sys.executable]}


@pytest.mark.every_backend
@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_auto_follows_the_launcher_and_an_exception_ends_the_job(tmp_path, shared_memory):
    command = [*LAUNCHERS[BACKEND], write_script(tmp_path, LAUNCHED), BACKEND]
    code, output = run(command, {"CPU_NUM_DEVICES": "2", "COMPMODEL_SHM": shared_memory}, timeout=90, check=False)
    assert output.count(f"found {BACKEND} [0, 1]") == 2, output
    assert code != 0
    assert "the cause" in output


@pytest.mark.xla
def test_a_replica_that_raises_before_it_joins_ends_the_job(tmp_path):
    script = write_script(tmp_path, LAUNCHED.replace("def main(index=0):", "def main(index):\n        1 / index"))
    code, output = run([sys.executable, script, "xla"], {"CPU_NUM_DEVICES": "2"}, timeout=90, check=False)
    assert code != 0
    assert "ZeroDivisionError" in output


@pytest.mark.mpi
def test_mpi_will_not_leave_torchruns_ranks_alone(tmp_path):
    script = write_script(tmp_path, "import compmodel as cm; cm.initialize('mpi')")
    _, output = run([sys.executable, script], {"RANK": "0", "WORLD_SIZE": "2"}, check=False)
    assert "torchrun started 2 ranks, but MPI sees 1" in output


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("mpi", "horovod")]
)
def test_a_rank_that_never_joins_ends_the_job_by_the_timeout(tmp_path, backend):
    script = write_script(
        tmp_path, "import compmodel as cm, time\ntime.sleep(999) if cm.get_rank() else cm.barrier(timeout=2)"
    )
    code, output = run([*LAUNCHERS[backend], script], timeout=90, check=False)
    assert code != 0
    assert "not every rank joined within 2 s" in output
    assert "rank 0 was joining at script.py:2" in output


@pytest.mark.mpi
@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_the_program_may_finalize_mpi_itself(tmp_path, shared_memory):
    script = """
        import time, compmodel as cm
        from mpi4py import MPI

        total = cm.all_reduce(1)
        MPI.Finalize()
        time.sleep(0.3)  # The watchdog must not touch MPI now.
        print("total", total)
    """
    assert run([*mpiexec(2), write_script(tmp_path, script)], {"COMPMODEL_SHM": shared_memory}).count("total 2") == 2


@pytest.mark.mpi
def test_an_exception_after_finalize_does_not_wait_for_the_other_ranks(tmp_path):
    script = "import compmodel as cm, time\ncm.barrier()\ncm.finalize()\ntime.sleep(999 / cm.get_rank())"
    code, output = run([*mpiexec(2), write_script(tmp_path, script)], timeout=60, check=False)
    assert code != 0
    assert "ZeroDivisionError" in output


@pytest.mark.horovod
def test_horovod_waits_for_a_rank_that_is_later_than_its_own_limit(tmp_path):
    script = "import compmodel as cm, time\ntime.sleep(33 * cm.get_rank())\nprint('total', cm.all_reduce(1))"
    assert run([*horovodrun(2), write_script(tmp_path, script)]).count("total 2") == 2


@pytest.mark.horovod
def test_ranks_end_quietly_however_far_apart(tmp_path):
    script = """
        import contextlib, torch, compmodel as cm, horovod.torch as hvd

        cm.new_group([0])
        if cm.get_rank() == 0:
            with contextlib.suppress(RuntimeError):
                hvd.allreduce(torch.ones(1))  # Ends when the other rank has shut Horovod down.
            cm.finalize()
            print("finalized")
    """
    output = run([*horovodrun(2), write_script(tmp_path, script)])
    assert "finalized" in output
    assert "Traceback" not in output


@pytest.mark.horovod
def test_a_live_horovod_is_chosen_whatever_launched_it(tmp_path):
    script = "import compmodel as cm, horovod.torch as hvd\nhvd.init()\nprint('found', cm.backend(), cm.all_reduce(1))"
    assert "found horovod 1" in run([sys.executable, write_script(tmp_path, script)])


@pytest.mark.horovod
@pytest.mark.parametrize("pair", ["backend"], indirect=True)
def test_horovods_own_calls_work_beside_dtypes_that_it_refuses(pair):
    def check():
        import horovod.torch as hvd

        for dtype in (torch.uint8, torch.bfloat16, torch.complex64):
            handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
            assert_exact(cm.all_reduce(torch.ones(70000, dtype=dtype)), torch.full((70000,), 2, dtype=dtype))
            assert hvd.synchronize(handle) == 2

    pair.run(check)


@pytest.mark.horovod
def test_horovods_unnamed_calls_pair_after_calls_that_only_some_ranks_made(trio):
    def check():
        import horovod.torch as hvd

        with cm.new_group([0, 2]) as group:
            if group.is_member:
                cm.barrier(group=group)
        cm.barrier()
        return hvd.allreduce(torch.ones(1), op=hvd.Sum).item(), hvd.allgather_object(cm.get_rank())

    assert trio.run(check, timeout=30) == [(3, [0, 1, 2])] * 3


@pytest.mark.xla
def test_a_thread_that_is_no_replica_is_refused(pair):
    def check():
        with ThreadPoolExecutor() as helper, pytest.raises(cm.UsageError, match="this thread is none of them"):
            helper.submit(cm.all_reduce, 10).result()
        return cm.all_reduce(1)

    assert pair.run(check, timeout=30) == [2, 2]


@pytest.mark.xla
def test_one_xla_device_is_not_left_for_the_cpu(tmp_path):
    script = """
        import torch, torch_xla, compmodel as cm

        model = cm.auto_model(torch.nn.Linear(1, 1).to(torch_xla.device()))
        print("found", cm.backend(), cm.all_reduce(model.weight.data).device)
    """
    assert "found xla xla:0" in run([sys.executable, write_script(tmp_path, script)])


@pytest.mark.xla
def test_a_wait_inside_xla_ends_by_the_timeout(tmp_path):
    script = """
        import threading, time, torch_xla, compmodel as cm

        def main(index):
            cm.barrier()
            # As if the replicas were in different processes, and so could meet only inside XLA.
            cm.runtime.session.joined().model._barrier = threading.Barrier(1)
            time.sleep(3) if index else cm.barrier(timeout=1)

        if __name__ == "__main__":
            torch_xla.launch(main)
    """
    environment = {"CPU_NUM_DEVICES": "2", "COMPMODEL_SHM": "0", "COMPMODEL_DIRECT": "0"}
    code, output = run([sys.executable, write_script(tmp_path, script)], environment, timeout=90, check=False)
    assert code == 1, output
    assert "rank 1 did not arrive within 1 s" in output


@pytest.mark.xla
def test_xla_tensors_come_out_on_each_replicas_device(pair):
    def check():
        rank, device = cm.get_rank(), cm.device()
        assert device == torch.device("xla", rank)
        exact = torch.tensor([2**53 + 1, rank])
        value = {"device": exact.to(device) + 0, "host": exact, "large": torch.ones(3_000_000, device=device)}
        for got, sender in ((cm.broadcast(value, 1), 1), (cm.all_gather(value)[0], 0), (cm.scatter([value] * 2), 0)):
            assert (got["device"].device, got["large"].device, got["host"].device.type) == (device, device, "cpu")
            assert (got["device"].tolist(), got["large"].sum().item()) == ([2**53 + 1, sender], 3_000_000)
        total = cm.all_reduce(value)
        assert (total["device"].device, total["device"].tolist()) == (device, [2**54 + 2, 1])
        assert cm.all_gather_cat(value["device"]).device == device
        assert cm.broadcast(exact, device="xla").device == device
        assert cm.all_gather(value, device="cpu")[rank]["device"].is_cpu
        assert cm.all_reduce(value["large"] if rank else value["large"].cpu()).device.type == ["cpu", "xla"][rank]
        cm.broadcast(value, inplace=True)
        assert value["device"].tolist() == [2**53 + 1, 0]
        assert cm.all_reduce(value["large"], inplace=True, async_op=True).result()[0].item() == 2

    pair.run(check)


@pytest.mark.xla
@pytest.mark.parametrize("pair", ["backend"], indirect=True)
def test_a_thousand_sizes_cause_few_compilations(pair):
    def check():
        from torch_xla.debug import metrics

        def compilations():
            cm.barrier()
            return (metrics.metric_data("CompileTime") or [0])[0]

        before = compilations()
        for number in range(1000):
            length = int(1.0135**number) + number
            tensor = torch.ones(length).to(cm.device())
            got = [lambda t: cm.broadcast(t), lambda t: cm.all_gather(t)[0], cm.all_reduce][number % 3](tensor)
            assert len(got.cpu()) == length
        return compilations() - before

    # The metric counts for the process, which holds both replicas.
    assert max(pair.run(check, timeout=240)) <= 40


@pytest.mark.xla
def test_lazy_tensors_are_computed_in_one_graph(tmp_path):
    script = """
        import torch, torch_xla, compmodel as cm
        from torch_xla.debug import metrics

        def main(index):
            start = torch.arange(6.0).to(cm.device())
            for call in (lambda value: cm.all_gather(value)[1], lambda value: cm.all_reduce(value, "max")):
                value = {n: (start * n + index).view(2, 3).T for n in range(20)}
                cm.barrier()
                before = (metrics.metric_data("ExecuteTime") or [0])[0]
                cm.barrier()
                got = call(value)
                graphs = metrics.metric_data("ExecuteTime")[0] - before
                cm.barrier()
                assert graphs <= 4, graphs  # The metric counts for both replicas.
                assert all(got[n].cpu().equal((torch.arange(6.0) * n + 1).view(2, 3).T) for n in value)
            got, expected = cm.all_gather(awkward(cm.device()), device="cpu")[1 - index], awkward("cpu")
            torch.testing.assert_close(got, expected, rtol=0, atol=0)

        def awkward(device):
            base = torch.arange(6.0).to(device)
            view = base[1::2]
            base += 1
            dtypes = torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.half, torch.double
            return [view, base.sum(), torch.complex(base, base).conj(), *map(base.to, dtypes)]

        if __name__ == "__main__":
            torch_xla.launch(main)
    """
    run([sys.executable, write_script(tmp_path, script)], {"CPU_NUM_DEVICES": "2"})


@pytest.mark.xla
def test_an_async_call_runs_beside_the_program_only_in_shared_memory(pair):
    def check():
        cm.barrier()
        time.sleep(0.5 * cm.get_rank())
        future = cm.all_reduce(1, async_op=True)
        return future.done(), future.result(), cm.get_transport().startswith("shared memory")

    was_done, total, shares_memory = pair.run(check)[0]
    assert (was_done, total) == (not shares_memory, 2)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("ranks", "spmd", "reason"), [(4, "0", "None"), (1, "0", "4 TPU chips and 1 ranks"), (4, "1", "SPMD")]
)
def test_a_tpu_job_without_a_replica_for_each_chip_is_refused_before_the_runtime_starts(tmp_path, ranks, spmd, reason):
    """Only the decision is tested, on a stand-in for the host's chips."""
    script = f"""
        import os, torch_xla, compmodel as cm
        from compmodel.backends.xla import XlaModel
        from compmodel.topology import Origin

        torch_xla._internal.tpu.num_available_chips = lambda: 4
        os.environ |= {{"PJRT_DEVICE": "TPU", "XLA_USE_SPMD": "{spmd}"}}
        launch = cm.Launch("torchrun", cm.Topology(0, 8, 0, {ranks}), ("xla",), origin=Origin.TORCHRUN)
        print(XlaModel.obstacle(launch), torch_xla._XLAC._xla_runtime_is_initialized(), flush=True)
        os._exit(0)
    """
    output = run([sys.executable, write_script(tmp_path, script)])
    assert reason in output and output.split()[-1] == "False"


@pytest.mark.mpi
def test_with_a_rank_and_no_size_mpi_is_asked(tmp_path):
    script = """
        import os, compmodel as cm
        from mpi4py import MPI
        for name in [name for name in os.environ if name.startswith(("PMI_", "OMPI_COMM", "MPI_LOCAL"))]:
            os.environ.pop(name)
        os.environ["PMIX_RANK"] = str(MPI.COMM_WORLD.rank)
        print("found", cm.get_world_size(), cm.backend(), cm.all_reduce(1))
    """
    assert run([*mpiexec(2), write_script(tmp_path, script)]).count("found 2 mpi 2") == 2
