"""The `ranks` fixture, in a project of a user's own that has only installed compmodel."""

import sys

import pytest
from support import run, write_script

pytestmark = pytest.mark.slow


USERS_TESTS = """
    import os

    import pytest

    import compmodel as cm

    pids = []

    def test_closure(ranks):
        offset = 10
        assert ranks.run(lambda scale: cm.all_reduce(cm.get_rank() * scale) + offset, 3) == [13, 13]
        pids.append(ranks.run(os.getpid))

    @pytest.mark.ranks(shared_memory=False)
    def test_marker(ranks):
        assert all(text.startswith("direct") for text in ranks.run(cm.get_transport))
        assert [ranks.run(os.getpid)] == pids

    def test_failure_on_one_rank(ranks):
        def body():
            assert cm.get_rank() == 0, "only the second rank minds"
            cm.barrier()

        ranks.run(body)

    @pytest.mark.parametrize("ranks", [1, 2], indirect=True)
    def test_sizes_after_a_failure(ranks):
        assert ranks.run(cm.all_gather, "x") == [["x"] * ranks.size] * ranks.size
"""


def test_a_users_suite_shares_ranks_and_survives_a_failure(tmp_path):
    write_script(tmp_path, USERS_TESTS, "test_mine.py")
    code, output = run([sys.executable, "-m", "pytest", "-q", "--strict-markers"], check=False, cwd=tmp_path)
    assert code == 1 and "1 failed, 4 passed" in output, output
    assert "rank 1 raised" in output and "only the second rank minds" in output


def test_imports_bring_in_no_more_than_they_need():
    script = (
        "import sys, compmodel\n"
        "assert not {'compmodel.testing', 'compmodel.workspace'} & sys.modules.keys()\n"
        "import compmodel.testing, compmodel.workspace\n"
        "print('pytest' in sys.modules)"
    )
    assert run([sys.executable, "-c", script]).splitlines()[-1] == "False"
