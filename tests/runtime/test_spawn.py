"""`spawn` and `Parallel`, and what happens when a rank dies. These start their own processes."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time

import cloudpickle
import psutil
import pytest
import torch
from support import leftovers, run, started, torchrun, write_script

import compmodel as cm
from compmodel.transport.procfs import is_alive

pytestmark = pytest.mark.slow


def test_a_closure_and_its_classes_from_a_command_line():
    program = """
import dataclasses, compmodel as cm, torch

@dataclasses.dataclass
class Config:
    rate: float
def main(offset):
    def train(local_rank, scale):
        config = cm.broadcast(Config(0.5) if local_rank == 0 else None)
        return config, cm.all_reduce(torch.tensor(local_rank * scale + offset)).item(), cm.get_nproc_per_node()
    assert cm.spawn("GLOO", train, (10,), nproc_per_node=2) == [(Config(0.5), 12, 2)] * 2
main(1)
with cm.Parallel("auto", nproc_per_node=2) as parallel:
    assert parallel.run(lambda local_rank, a, b: (local_rank, a, b), 1, b=2) == [(0, 1, 2), (1, 1, 2)]
with cm.Parallel("auto") as parallel:
    assert parallel.run(lambda local_rank: (local_rank, cm.backend())) == [(0, "serial")]
"""
    run([sys.executable, "-c", program])


DEFINITIONS = """
import dataclasses, enum, functools, io, typing, torch, compmodel as cm
from torch.utils.data import DataLoader, Dataset

if typing.TYPE_CHECKING:
    from pandas import DataFrame
type Tree[Leaf] = Leaf | list[Tree[Leaf]]
OFFSET = 0

class Split(enum.Enum):
    TRAIN = 1

@dataclasses.dataclass(slots=True)
class Sample:
    number: int
    split: Split = Split.TRAIN
    history: list[int] = dataclasses.field(default_factory=list)

class Numbers(Dataset):
    @functools.cached_property
    def scale(self):
        return 10
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return Sample(self.scale * index + OFFSET)

def set_offset(worker):
    global OFFSET
    OFFSET = 5

def main(local_rank, method):
    loader = DataLoader(Numbers(), None, num_workers=1, worker_init_fn=set_offset, multiprocessing_context=method)
    samples = list(loader)
    assert all(type(sample) is Sample and not hasattr(sample, "__dict__") for sample in samples)
    torch.save(samples, io.BytesIO())
    assert typing.get_type_hints(Sample)["split"] is Split and Tree.__value__.__args__[1].__args__[0].__origin__ is Tree
    return samples

getter = Numbers.__getitem__
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_the_scripts_definitions_reach_loader_workers_and_come_back_as_its_own(tmp_path, method):
    check = (
        f"assert cm.spawn('gloo', main, ({method!r},)) == [[Sample(5), Sample(15)]] and getter is Numbers.__getitem__"
    )
    run([sys.executable, write_script(tmp_path, DEFINITIONS + check)])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_deferred_annotations_and_lazy_imports(tmp_path):
    script = """
        import dataclasses, typing, compmodel as cm
        lazy import xml.dom.minidom
        lazy from colorsys import rgb_to_hsv as to_hsv
        lazy import not_installed_anywhere
        if typing.TYPE_CHECKING:
            from pandas import DataFrame
        UNSET = sentinel("UNSET")

        @dataclasses.dataclass
        class Node:
            later: Later
            table: DataFrame | None = None
            def head[**P](self, rows: DataFrame, f: typing.Callable[P, int]) -> Node: ...

        class Later(typing.NamedTuple):
            text: str

        def train(local_rank: int, given, table: DataFrame = None) -> list[DataFrame]:
            @dataclasses.dataclass(slots=True)
            class Local:
                hue: float
            try:
                not_installed_anywhere.run()
            except ImportError:
                text = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return cm.broadcast(Node(Later(text))), Local(to_hsv(0, 1, 1)[0]), cm.broadcast(given) is UNSET, UNSET

        for node, local, is_same, unset in cm.spawn("gloo", train, (UNSET,), nproc_per_node=2):
            assert node == Node(Later("a")) and local.hue == 0.5 and is_same and unset is UNSET
    """
    if sys.version_info < (3, 15):
        script = script.replace("lazy import not_installed_anywhere", "").replace("lazy ", "")
        script = script.replace('sentinel("UNSET")', "None").replace("except ImportError", "except NameError")
    run([sys.executable, write_script(tmp_path, script)])


def test_the_first_failure_is_blamed_even_if_it_cannot_be_pickled(tmp_path):
    def train(rank):
        cm.barrier()
        if rank == 1:
            error = ZeroDivisionError("the cause")
            error.lock = threading.Lock()
            raise error
        try:
            cm.barrier()
        except cm.PeerError as error:
            (tmp_path / "seen").write_text(str(error))
            raise

    with pytest.raises(
        cm.PeerError, match=r"(?s)^rank 1 raised:.*test_spawn.py.*raise error.*ZeroDivisionError: the cause"
    ):
        cm.spawn("gloo", train, nproc_per_node=2)
    assert "ZeroDivisionError: the cause" in (tmp_path / "seen").read_text()


def test_a_rank_that_is_killed_is_blamed_and_a_stuck_one_is_ended(tmp_path):
    def train(rank):
        (tmp_path / str(os.getpid())).touch()
        cm.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(1000)

    with pytest.raises(cm.PeerError, match="rank 1 was killed by SIGKILL"):
        cm.spawn("gloo", train, nproc_per_node=2)
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def test_killed_ranks_leave_none_of_their_own_semaphores(tmp_path):
    def train(rank):
        lock = multiprocessing.get_context("spawn").Lock()
        (tmp_path / f"sem.{lock._semlock.name[1:]}").touch()
        cm.barrier()
        time.sleep(1000 / rank)

    with pytest.raises(cm.PeerError, match="ZeroDivisionError"):
        cm.spawn("gloo", train, nproc_per_node=2)
    names, deadline = {path.name for path in tmp_path.iterdir()}, time.monotonic() + 20
    assert len(names) == 2
    while names & set(os.listdir("/dev/shm")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_bad_arguments_are_refused_before_anything_starts():
    with pytest.raises(ValueError, match="Did you mean 'gloo'"):
        cm.spawn("glo", print)
    with pytest.raises(ValueError, match="nproc_per_node=0"):
        cm.spawn("gloo", print, nproc_per_node=0)
    with pytest.raises(ValueError, match="master_addr"):
        cm.spawn("gloo", print, nnodes=2)
    with pytest.raises(TypeError, match="callable"):
        cm.spawn(print, "gloo")


PARENT = """
    import os, signal, sys, time, compmodel as cm

    def train(rank):
        stops = []
        signal.signal(signal.SIGUSR1, lambda *_: stops.append(True))
        pids = cm.all_gather(os.getpid())
        if rank == 0:
            print("pids", *pids, flush=True)
        while not cm.all_reduce(len(stops), "all"):
            time.sleep(0.02)
        return len(stops)

    print("results", cm.spawn("gloo", train, nproc_per_node=2))
"""


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_are_passed_on_and_no_rank_outlives_the_parent(tmp_path, number):
    with started([sys.executable, write_script(tmp_path, PARENT)]) as parent:
        line = next(line for line in parent.stdout if line.startswith("pids"))
        ranks = [psutil.Process(int(pid)) for pid in line.split()[1:]]
        parent.send_signal(number)
        output, _ = parent.communicate(timeout=30)  # The ranks hold the pipe too.
    time.sleep(0.2)
    assert not any(map(is_alive, ranks))
    assert parent.returncode == (0 if number == signal.SIGUSR1 else -number)
    assert ("results [1, 1]" in output) == (number == signal.SIGUSR1)


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_a_rank_killed_in_the_middle_of_a_broadcast_is_named_within_two_seconds(tmp_path, shared_memory):
    def train(rank):
        value = torch.ones(30_000_000)
        cm.barrier()
        if rank == 1:
            threading.Timer(0.3, die).start()
        try:
            while True:
                cm.broadcast(value, src=1)
        except cm.PeerError as error:
            (tmp_path / str(rank)).write_text(f"{time.time() - float((tmp_path / 'died').read_text())} {error}")

    def die():
        (tmp_path / "died").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    before = leftovers()
    # Under `spawn` the parent would end the survivors. These ranks have no one to help them.
    run_unsupervised(train, 3, tmp_path, {"COMPMODEL_SHM": shared_memory})
    for rank in (0, 2):
        seconds, message = (tmp_path / str(rank)).read_text().split(" ", 1)
        assert "rank 1 died" in message
        assert float(seconds) < 2
    assert leftovers() <= before


def run_unsupervised(function, size, folder, env):
    (folder / "job").write_bytes(cloudpickle.dumps(function))
    program = "import compmodel as cm, pickle, sys; cm.initialize(init_method=sys.argv[2]); pickle.load(open(sys.argv[1], 'rb'))(cm.get_rank())"
    command = [sys.executable, "-c", program, folder / "job", (folder / "store").as_uri()]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started(command, {"RANK": str(r), "WORLD_SIZE": str(size), **env})) for r in range(size)
        ]
        for rank in ranks:
            print(rank.communicate(timeout=60)[0])


def test_under_torchrun_a_call_too_many_fails_and_a_failing_rank_exits(tmp_path):
    script = """
        import os, compmodel as cm

        rank = cm.get_rank()
        assert cm.all_reduce(1) == 2
        if os.fork() == 0:
            raise SystemExit  # Its exit must not end the parent's job.
        os.wait()
        assert cm.all_reduce(1) == 2
        if rank == 0:
            try:
                cm.barrier()
            finally:
                cm.barrier(async_op=True)
    """
    code, output = run([*torchrun(2), write_script(tmp_path, script)], check=False, timeout=60)
    assert code != 0
    assert "compmodel.PeerError: rank 1 had already finished" in output
    assert "rank 0 was in barrier() at script.py:12" in output
