"""Reading a rank's place from each launcher's variables."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import compmodel as cm
from compmodel import Topology
from compmodel.runtime import registry
from compmodel.runtime.launchers import LAUNCHERS, NO_LAUNCHER, from_environment


@pytest.fixture(autouse=True, scope="module")
def _without_mpi():
    """Asking it for the size would start it in pytest's own process."""
    with mock.patch.object(registry.load("mpi"), "ask_topology", return_value=Topology(0, 1)):
        yield


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = variables(
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 "
    "SLURM_STEP_NUM_NODES=4 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[010-012],m7"
)
TORCHRUN = variables("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 GROUP_WORLD_SIZE=2")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1 "
    "OMPI_COMM_WORLD_NODE_RANK=0"
)


@pytest.mark.parametrize(
    ("environment", "launcher", "topology"),
    [
        (TORCHRUN, "torchrun", Topology(5, 8, 1, 4, 2, 1)),
        ({**SRUN, **TORCHRUN}, "torchrun", Topology(5, 8, 1, 4, 2, 1)),
        ({**SRUN, "RANK": " 1\r\n", "WORLD_SIZE": "2 "}, "torchrun", Topology(1, 2)),
        (SRUN, "srun", Topology(6, 7, 0, 1, 4, 3)),
        ({**SRUN, "SLURM_NODEID": "2", "WORLD_SIZE": "7", "RANK": ""}, "srun", Topology(6, 7, 0, 2, 4, 2)),
        ({**SRUN, "PMI_RANK": "6", "PMI_SIZE": "7"}, "srun", Topology(6, 7, 0, 1, 4, 3)),
        ({**SRUN, **OPEN_MPI}, "Open MPI", Topology(2, 3, 0, 1)),
        ({**SRUN, **variables("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")}, "Hydra", Topology(1, 2, 1, 2, 1, 0)),
        ({**OPEN_MPI, **variables("HOROVOD_RANK=2 HOROVOD_SIZE=3 HOROVOD_LOCAL_RANK=0")}, "horovodrun", Topology(2, 3, 0)),
        (variables("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2"), "torchrun", Topology(3, 4, 1, 2)),
        (variables("PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2"), "Hydra", Topology(3, 4, 1, 2)),
        (variables("PALS_RANKID=3 PMI_RANK=3 PMI_SIZE=4 PALS_LOCAL_RANKID=1"), "PALS", Topology(3, 4, 1)),
        ({**SRUN, **variables("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3")}, "Flux", Topology(3, 4, 1)),
        (variables("JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 PMIX_RANK=3"), "jsrun", Topology(3, 4)),
        (variables("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4"), "MVAPICH", Topology(3, 4)),
        (variables("PMIX_RANK=3 WORLD_SIZE=4"), "a PMIx launcher", Topology(3, 4)),
        (variables("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2"), "Lightning", Topology(1, 2, 1)),
        ({"WORLD_SIZE": "1"}, "torchrun", Topology(0, 1, 0, 1, 1, 0)),
    ],
)  # fmt: skip
def test_the_first_launcher_that_is_present_gives_all_the_fields(environment, launcher, topology):
    launch = from_environment(environment)
    assert (launch.launcher, launch.topology) == (launcher, topology)


def test_a_batch_script_without_srun_is_one_process():
    assert from_environment(variables("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0")) is NO_LAUNCHER


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("n[010-012],m7", "n010"), ("a,b", "a"), ("r[1-2]n[03,07].hpc", "r1n03.hpc"), ("gpu-[9,11-12]", "gpu-9")],
)
def test_slurms_master_is_the_steps_first_host(nodes, host):
    steps = [{**SRUN, "SLURM_STEP_NODELIST": nodes, "SLURM_STEP_ID": step} for step in "01"]
    first, second = (from_environment(step).address for step in steps)
    assert first.startswith(f"tcp://{host}:")
    assert first != second
    assert from_environment({**SRUN, "MASTER_ADDR": "::1", "MASTER_PORT": "1234"}).address == "tcp://[::1]:1234"


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ("RANK=1", "WORLD_SIZE is not set, though RANK is"),
        ("WORLD_SIZE=2", "RANK is not set, though WORLD_SIZE is"),
        ("PMI_RANK=0", "PMI_SIZE is not set"),
        ("PALS_RANKID=0", "PMI_SIZE is not set, though PALS_RANKID is"),
        ("PMIX_RANK=1", "WORLD_SIZE is not set, though PMIX_RANK is"),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4", "RANK is not set"),
        ("RANK=one WORLD_SIZE=2", "RANK='one' is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000"),
    ],
)
def test_an_incomplete_environment_names_the_variable(environment, words):
    with pytest.raises(cm.SetupError, match=words):
        from_environment(variables(environment))


NAMES = [name for launcher in LAUNCHERS for name in launcher.variables.values()]
NAMES += ["MASTER_ADDR", "MASTER_PORT", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"]
TEXTS = (
    st.sampled_from("0123") | st.text("0129(x),[]-: ²\udcff", max_size=12) | st.text(max_size=5) | st.just("9" * 5000)
)


@given(st.sampled_from([{}, SRUN, TORCHRUN, OPEN_MPI]), st.dictionaries(st.sampled_from(NAMES), TEXTS, max_size=4))
def test_any_variables_give_a_launch_or_a_clear_error(usual, changes):
    try:
        topology = from_environment({**usual, **changes}).topology
    except cm.SetupError as error:
        assert any(name in str(error) for name in NAMES)
    else:
        assert 0 <= topology.rank < topology.world_size


def test_backend_names():
    assert [registry.canonical(name) for name in (" Gloo ", "XLA-TPU", "AUTO")] == ["gloo", "xla", "auto"]
    with pytest.raises(ValueError, match="no backend 'ncl'. Did you mean 'nccl'"):
        cm.initialize("ncl")
    assert {"serial", "gloo"} <= set(cm.available_backends())
    for name in {"horovod", "xla", "mpi"} - set(cm.available_backends()):
        with pytest.raises(cm.SetupError, match="pip install"):
            cm.initialize(name)
    with pytest.raises(TypeError, match="subclass of cm.ComputationModel"):
        cm.register_backend("mine", object)
