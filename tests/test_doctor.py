"""`compmodel doctor`."""

import contextlib
import io
import re
from unittest import mock

import pytest
from support import BIN, mpiexec, run

import compmodel as cm
from compmodel import cli


def test_alone():
    output = run([BIN / "compmodel", "doctor"])
    assert re.search(r"launcher: none\nbackend: serial \(.*\)\ntransport: none \(.*\)", output)
    assert output.endswith("missing: nothing\nresult: no faults\n")


def test_under_a_launcher():
    output = run([*mpiexec(2), "-m", "compmodel", "doctor"])
    for line in (
        "launcher: Hydra",
        "backend: mpi (",
        "transport: shared memory (",
        "all exact",
        "GB/s",
        "missing: nothing",
    ):
        assert output.count(line) == 1


def test_differing_versions_are_a_fault(pair):
    def check():
        with mock.patch("numpy.__version__", str(cm.get_rank())), contextlib.redirect_stdout(io.StringIO()) as output:
            return cli.main(["doctor"]), output.getvalue()

    (code, output), (other_code, _) = pair.run(check)
    assert code == other_code == 1
    assert "FAULT: rank 1 has numpy 1, unlike rank 0" in output


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_feature_that_the_system_denies_is_named(pair):
    def check():
        denied = mock.patch("compmodel.transport.features.memory_file", side_effect=PermissionError("not here"))
        with denied if cm.get_rank() else contextlib.nullcontext(), contextlib.redirect_stdout(io.StringIO()) as output:
            cm.show_config()
            return cli.main(["doctor"]), output.getvalue()

    (code, first), (_, second) = pair.run(check)
    assert code == 0
    assert "missing: nothing\n" in first and "missing on rank 1: compmodel status (not here)\n" in first
    assert "missing: compmodel status (not here); wide slots" in second


def test_a_broken_environment_is_a_fault(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    assert cli.main(["doctor"]) == 1
    assert "WORLD_SIZE is not set" in capsys.readouterr().err
